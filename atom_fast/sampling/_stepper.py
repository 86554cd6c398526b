"""The part that `Sampler` and `sample` share: checking tensors and running a backend on them."""

from collections.abc import Sequence

import torch

from atom_fast.sampling import _tensors as tensors
from atom_fast.sampling._backend import choose_backend
from atom_fast.sampling._errors import error_from_status
from atom_fast.sampling._row_state import Row, RowState


class Stepper:
    def __init__(
        self,
        rows: Sequence[Row],
        vocab_size: int,
        device: torch.device,
        backend: str,
        *,
        strict: bool,
        fill_token: int = 0,
        max_history: int | None = None,
        max_entries: int | None = None,
    ) -> None:
        make_backend, home = choose_backend(backend, device)
        self.device = device
        self.strict = strict
        self.loaded_failures = False  # A backend reports only its own.
        self.state = RowState(rows, vocab_size, home, max_history, max_entries)
        self._backend = make_backend(self.state, fill_token)
        self._through_cpu = home != device
        self._slots_on_host = home.type == "cpu"
        # Quicker than torch.empty, which has a type and a device to parse.
        self._new_tokens = torch.empty(0, dtype=torch.int64, device=device).new_empty

    def step(
        self,
        logits: torch.Tensor,
        bitmask: torch.Tensor | None = None,
        slots: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
        logprobs_out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        count, logits, bitmask, slots = self._inputs(logits, bitmask, slots)
        if out is None:
            out = self._new_tokens(count)
        else:
            tensors.check_output("out", out, torch.int64, count, self.device)
        if logprobs_out is not None:
            tensors.check_output("logprobs_out", logprobs_out, torch.float32, count, self.device)
        if not count:
            return out

        self.state.make_room()
        if self._through_cpu:
            tokens = torch.empty(count, dtype=torch.int64, device="cpu")
            logprobs = torch.empty(count, dtype=torch.float32, device="cpu")
            failed = self._backend.step(logits, bitmask, slots, tokens, logprobs)
            out.copy_(tokens)
            if logprobs_out is not None:
                logprobs_out.detach().copy_(logprobs)
        else:
            failed = self._backend.step(logits, bitmask, slots, out, logprobs_out)
        if (failed or self.loaded_failures) and self.strict:
            self.check(out)
        return out

    def probabilities(
        self, logits: torch.Tensor, bitmask: torch.Tensor | None, slots: torch.Tensor | None
    ) -> torch.Tensor:
        count, logits, bitmask, slots = self._inputs(logits, bitmask, slots)
        out = torch.empty(logits.shape, dtype=torch.float32, device=logits.device)
        self.state.pin_if_capturing()
        failed = count and self._backend.probabilities(logits, bitmask, slots, out)
        if (failed or self.loaded_failures) and self.strict:
            self.check()
        return out.to(self.device)

    def check(self, tokens: torch.Tensor | None = None) -> None:
        self.loaded_failures = False
        status = self.state.status.tolist()
        if any(status):
            self.state.status.zero_()
            raise error_from_status(status, tokens)

    def checked_slots(self, slots: torch.Tensor, count: int) -> torch.Tensor:
        slots = tensors.checked_indices("slots", slots, self.device)
        if len(slots) != count:
            tensors.refuse_rows("slots", len(slots), count)
        if self._slots_on_host:
            slots = slots.cpu()
            tensors.check_host_slots(slots.tolist(), self.state.rows)
        return slots

    def _inputs(
        self, logits: torch.Tensor, bitmask: torch.Tensor | None, slots: torch.Tensor | None
    ) -> tuple[int, torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
        state = self.state
        count, width = tensors.check_tensor("logits", logits, tensors.LOGIT_TYPES, 2, self.device)
        if width != state.vocab_size:
            raise ValueError(f"logits has {width} columns, but vocab_size is {state.vocab_size}")
        if slots is not None:
            slots = self.checked_slots(slots, count)
        elif count != state.rows:
            raise ValueError(
                f"logits has {count} rows, but the sampler has {state.rows}: "
                "pass slots to step some"
            )
        if bitmask is not None:
            bitmask = tensors.checked_bitmask(bitmask, count, self.device)
        if logits.is_neg():  # A view whose sign torch has yet to apply.
            logits = logits.resolve_neg()
        if self._through_cpu:
            return count, logits.detach().cpu(), None if bitmask is None else bitmask.cpu(), slots
        return count, logits, bitmask, slots
