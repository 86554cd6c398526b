import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from atom_fast.sampling import _saved_state as saved_state
from atom_fast.sampling import _tensors as tensors
from atom_fast.sampling import _values as values
from atom_fast.sampling._new_rows import checked_params, new_rows, resolve_seed
from atom_fast.sampling._packing import pack
from atom_fast.sampling._params import SamplingParams
from atom_fast.sampling._row_state import Row
from atom_fast.sampling._stepper import Stepper


class Sampler:
    """A fixed number of rows, each with its parameters, history, step, status and random key.

    Args:
        params: one for all rows, which then draw independently, or one a row.
        vocab_size: the width of the logits, up to 1,048,576.
        rows: defaults to one for each params given.
        device: where the logits will be.
        backend: "auto" is "triton" on CUDA and "cpu" elsewhere; "reference" is the oracle.
        strict: whether each call checks for failed rows at once. None means yes, except on a GPU,
            where that would synchronise: call `check` there when you read tokens back.
        fill_token: what a failed or skipped row gives.
        max_history: room for a row's history, in tokens. None grows until a graph is captured.
        max_entries: likewise for the ids in a row's `logit_bias`, `forced`, `stop_tokens` and
            `bad_words` together.
    """

    def __init__(
        self,
        params: SamplingParams | Sequence[SamplingParams],
        vocab_size: int,
        *,
        rows: int | None = None,
        device: torch.device | str | int = "cpu",
        backend: str = "auto",
        strict: bool | None = None,
        fill_token: int = 0,
        max_history: int | None = None,
        max_entries: int | None = None,
    ) -> None:
        vocab_size = values.integer("vocab_size", vocab_size, 1, values.MAX_VOCAB)
        fill_token = values.integer("fill_token", fill_token, -(2**31), 2**31 - 1)
        if max_history is not None:
            max_history = values.integer("max_history", max_history, 0, values.MAX_HISTORY)
        if max_entries is not None:
            max_entries = values.integer("max_entries", max_entries, 0, values.MAX_ENTRIES)
        device = resolve_device(device)
        self._backend = backend
        self._fill_token = fill_token
        self._stepper = Stepper(
            new_rows(params, rows),
            vocab_size,
            device,
            backend,
            strict=values.optional_flag("strict", strict, device.type != "cuda"),
            fill_token=fill_token,
            max_history=max_history,
            max_entries=max_entries,
        )
        self._state = self._stepper.state

    def step(
        self,
        logits: torch.Tensor,
        bitmask: torch.Tensor | None = None,
        *,
        slots: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
        logprobs_out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Draws one token a row and adds it to the row's history.

        Args:
            logits: float32, float16 or bfloat16 `[n, vocab_size]`, with any strides. Only read.
            bitmask: int32 `[n, words]`; bit `t % 32` of word `t // 32` allows token `t`, and tokens
                past its end are masked.
            slots: integer `[n]`, the state row for each row of logits, or -1 to skip it. Without
                it, n is the sampler's number of rows.
            out: int64 `[n]` to write the tokens to.
            logprobs_out: float32 `[n]` for each token's log-probability under the final
                distribution: 0 for a skipped row and NaN for a failed one.

        Returns:
            int64 `[n]`: `out`, or a fresh tensor.
        """
        return self._stepper.step(logits, bitmask, slots, out, logprobs_out)

    def probabilities(
        self,
        logits: torch.Tensor,
        bitmask: torch.Tensor | None = None,
        *,
        slots: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """What `step` would draw from, as float32 `[n, vocab_size]`. The rows do not move on.

        A failed or skipped row has all its mass on `fill_token`.
        """
        return self._stepper.probabilities(logits, bitmask, slots)

    def reset(
        self,
        row: int,
        params: SamplingParams | None = None,
        history: Sequence[int] | torch.Tensor = (),
    ) -> None:
        """Restarts one row at step 0 with this history. Without `params` it keeps its own."""
        state = self._state
        row = values.integer("row", row, 0, state.rows - 1)
        stream = state.streams[row] if params is None else 0
        params = state.params[row] if params is None else checked_params(params)
        tokens = values.token_ids("history", history, state.vocab_size)
        # Any refusal comes before the seed, so that it leaves torch's generator alone too.
        state.fit(len(tokens), len(pack(params, state.vocab_size).entries))
        state.write(row, [Row(params, resolve_seed(params), stream, tokens)])

    def accept(
        self, tokens: torch.Tensor | Sequence[int], *, slots: torch.Tensor | None = None
    ) -> None:
        """Records integer `[n]` tokens, one a row, as if they had been drawn."""
        state, stepper = self._state, self._stepper
        if isinstance(tokens, torch.Tensor):
            tokens = tensors.checked_indices("tokens", tokens, stepper.device).to(state.device)
        else:
            listed = values.items("tokens", tokens)
            listed = [values.integer("tokens", token, -(2**63)) for token in listed]
            tokens = torch.tensor(listed, dtype=torch.int64, device="cpu")
        if slots is not None:
            slots = stepper.checked_slots(slots, len(tokens))
        elif len(tokens) != state.rows:
            tensors.refuse_rows("tokens", len(tokens), state.rows)
        else:
            slots = torch.arange(state.rows, device=state.device)
        if tokens.is_cpu and slots.is_cpu:
            values.token_ids("tokens", tokens[slots >= 0], state.vocab_size)
        state.accept(tokens.to(state.device, non_blocking=True), slots)
        if stepper.strict:
            stepper.check()

    def rollback(self, counts: int | Sequence[int] | torch.Tensor) -> None:
        """Forgets the last tokens: one count, or one a row. A count may not exceed a row's step."""
        self._state.rollback(values.counts("counts", counts, self._state.rows))

    def reorder(
        self,
        rows: Sequence[int] | torch.Tensor,
        *,
        seeds: Sequence[int | None] | torch.Tensor | None = None,
    ) -> None:
        """Makes row i a copy of row `rows[i]`, random key included.

        Copies of one row draw alike. `seeds` parts them: a new seed a row, or None to keep a key.
        """
        state = self._state
        sources = [
            values.integer("a value in rows", source, 0, state.rows - 1)
            for source in values.one_a_row("rows", rows, state.rows)
        ]
        given = [] if seeds is None else values.one_a_row("seeds", seeds, state.rows)
        new_seeds = {
            row: values.integer("a value in seeds", seed, 0, values.MAX_SEED)
            for row, seed in enumerate(given)
            if seed is not None
        }
        state.reorder(sources)
        for row, seed in new_seeds.items():
            state.rekey(row, dataclasses.replace(state.params[row], seed=seed), seed)

    @property
    def status(self) -> torch.Tensor:
        """int32 `[rows]` on the device: 0, or why the row failed since the last `check`."""
        return self._state.status[:-1].to(self._stepper.device)

    def check(self) -> None:
        """Raises `SamplingError` if any row has failed, and clears the status."""
        self._stepper.check()

    def state_dict(self) -> dict[str, Any]:
        """Every row's parameters, key, history, step and status, as plain Python values."""
        return saved_state.save(self._state.read(), self._state.vocab_size)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resumes from `state_dict` of a sampler with as many rows and tokens, on any backend."""
        rows = saved_state.load(state, self._state.rows, self._state.vocab_size)
        self._state.write(0, rows)
        self._stepper.loaded_failures |= any(row.status for row in rows)

    def __getstate__(self) -> dict[str, Any]:
        options = {
            "vocab_size": self._state.vocab_size,
            "rows": self._state.rows,
            "device": str(self._stepper.device),
            "backend": self._backend,
            "strict": self._stepper.strict,
            "fill_token": self._fill_token,
            "max_history": self._state.max_history,
            "max_entries": self._state.max_entries,
        }
        return {"options": options, "state": self.state_dict()}

    def __setstate__(self, saved: Mapping[str, Any]) -> None:
        Sampler.__init__(self, SamplingParams(seed=0), **saved["options"])
        self.load_state_dict(saved["state"])


def resolve_device(device: torch.device | str | int) -> torch.device:
    """The device as its tensors will report it: "cuda" becomes "cuda:0"."""
    try:
        resolved = torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(f"device {device!r} cannot be used: {reason}") from error
    if resolved.type == "meta":
        raise ValueError("device 'meta' cannot be used: it holds no values")
    return resolved
