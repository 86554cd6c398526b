"""The `Sampler`: it checks a call, and hands a backend one request."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from atom_fast._base import arguments
from atom_fast._base.arguments import (
    MAX_SEED,
    integer,
    items,
    known_length,
    one_per_row,
    optional_flag,
)
from atom_fast._base.pickles import PickledByName
from atom_fast._base.tensors import LOGIT_TYPES, check_tensor, resolve_device
from atom_fast._contract.layout import pack
from atom_fast._contract.params import MAX_ENTRIES, MAX_HISTORY, MAX_VOCAB, checked_params
from atom_fast._contract.params import SamplingParams as SamplingParams
from atom_fast._contract.request import MAX_TOP, Report, Request
from atom_fast.kernels.backends import choose_backend
from atom_fast.sampling._alarm import Alarm
from atom_fast.sampling._arguments import (
    check_host_slots,
    check_output,
    checked_bitmask,
    checked_indices,
    count_indices,
    refuse_rows,
    token_ids,
)
from atom_fast.sampling._backends import new_backend
from atom_fast.sampling._compile import (
    fits_the_operation,
    fits_the_report,
    new_handle,
    outside_graphs,
    sampler_peek,
    sampler_step,
    sampler_step_with_logprobs,
    sampler_verify,
)
from atom_fast.sampling._draws import (
    Draws,
    check_draws,
    checked_mode,
    contiguous_stand_ins,
    copy_draws,
    new_draws,
)
from atom_fast.sampling._errors import error_from_status
from atom_fast.sampling._head import OutputHead
from atom_fast.sampling._row_state import RowState
from atom_fast.sampling._rows import (
    MAX_STREAM,
    RowValues,
    loaded_rows,
    new_rows,
    resolve_seed,
    saved_state,
)
from atom_fast.sampling._screen import screened_logits
from atom_fast.sampling._speculation import Verified, checked_after, checked_positions


class Sampler(PickledByName):
    """A fixed number of rows, each with its parameters, history, step, status and random key.

    Args:
        params: one for all rows, which then draw independently, or one per row.
        vocab_size: the width of the logits, up to 1,048,576.
        rows: defaults to one for each params given.
        device: where the logits will be.
        backend: "auto" is "triton" on CUDA and "cpu" elsewhere; "reference" is the oracle.
        strict: True raises a row's failure in its own call, and False leaves it to `check`. None is
            True, except on a GPU, where that would wait: there a later call raises it.
        fill_token: what a failed or skipped row gives.
        max_history: room for a row's history, in tokens. None grows until a graph is captured.
        max_entries: likewise for the ids in a row's `logit_bias`, `forced`, `stop_tokens` and
            `bad_words` together.
    """

    @outside_graphs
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
        vocab_size = integer("vocab_size", vocab_size, 1, MAX_VOCAB)
        fill_token = integer("fill_token", fill_token, -(2**31), 2**31 - 1)
        if max_history is not None:
            max_history = integer("max_history", max_history, 0, MAX_HISTORY)
        if max_entries is not None:
            max_entries = integer("max_entries", max_entries, 0, MAX_ENTRIES)
        device = resolve_device(device)
        listed = new_rows(params, rows)
        strict = None if strict is None else optional_flag("strict", strict, True)
        self._start(
            listed, vocab_size, device, backend, strict, fill_token, max_history, max_entries
        )
        self._handle = new_handle(self)

    def _start(
        self,
        rows: Sequence[RowValues],
        vocab_size: int,
        device: torch.device,
        backend: str,
        strict: bool | None,
        fill_token: int = 0,
        max_history: int | None = None,
        max_entries: int | None = None,
    ) -> None:
        chosen, home = choose_backend(backend, device)
        self._alarm = Alarm(home) if strict is None and _is_asynchronous(home) else None
        self._device, self._strict = device, strict is not False and self._alarm is None
        self._backend_name, self._fill_token = backend, fill_token
        self._state = RowState(rows, vocab_size, home, max_history, max_entries)
        alarm = None if self._alarm is None else self._alarm.words
        self._backend = new_backend(chosen, self._state, fill_token, device, alarm)
        self._slots_on_host = home.type == "cpu"
        self._loaded_failures = False  # A backend reports only its own.
        # Quicker than torch.empty, which has a type and a device to parse.
        self._new_tokens = torch.empty(0, dtype=torch.int64, device=device).new_empty

    def step(
        self,
        logits: torch.Tensor,
        bitmask: torch.Tensor | None = None,
        *,
        slots: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
        logprobs_out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Draws one token per row and adds it to the row's history.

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
        if is_dynamo_compiling():
            if not fits_the_operation(logits, bitmask, slots, out, logprobs_out):
                return self._untraced_step(
                    logits, bitmask, slots=slots, out=out, logprobs_out=logprobs_out
                )
            if out is None:
                out = logits.new_empty(logits.shape[0], dtype=torch.int64)
            sampler_step(self._handle, logits.detach(), bitmask, slots, out, logprobs_out)
            return out

        count, request = self._request(logits, bitmask, slots)
        if out is None:
            out = self._new_tokens(count)
        else:
            check_output("out", out, torch.int64, count, self._device)
        if logprobs_out is not None:
            check_output("logprobs_out", logprobs_out, torch.float32, count, self._device)
        if count:
            request.tokens, request.logprobs, request.record = out, logprobs_out, True
            self._state.make_room()
            if (self._backend.run(request) or self._loaded_failures) and self._strict:
                self._check(out)
        return out

    _eager_step = step
    _untraced_step = outside_graphs(step)

    def step_with_logprobs(
        self,
        logits: torch.Tensor,
        bitmask: torch.Tensor | None = None,
        *,
        slots: torch.Tensor | None = None,
        top: int = 0,
        mode: str = "raw",
        out: Draws | None = None,
    ) -> Draws:
        """Does what `step` does, and reports log-probabilities and entropy with the tokens.

        A skipped row has a log-probability and an entropy of 0, and a failed row has NaN.

        Args:
            logits: as for `step`, and so are `bitmask` and `slots`.
            top: how many of the likeliest tokens to list for each row, up to 1,024.
            mode: the distribution to report. "raw" is the softmax of the logits as given, "scaled"
                the same at the row's temperature (1 in place of 0), and "processed" what
                `probabilities` gives.
            out: tensors to write to, with the shapes and types that this call returns.

        Returns:
            `out`, or fresh `Draws`.
        """
        if is_dynamo_compiling():
            if not (fits_the_operation(logits, bitmask, slots) and fits_the_report(top, mode, out)):
                return self._untraced_step_with_logprobs(
                    logits, bitmask, slots=slots, top=top, mode=mode, out=out
                )
            if out is None:
                out = new_draws(logits, logits.shape[0], top)
            sampler_step_with_logprobs(
                self._handle, logits.detach(), bitmask, slots, top, mode, *out
            )
            return out

        count, request = self._request(logits, bitmask, slots)
        top, chosen = integer("top", top, 0, MAX_TOP), checked_mode(mode)
        if out is None:
            written = out = new_draws(logits, count, top)
        else:
            check_draws(out, count, top, self._device)
            written = contiguous_stand_ins(out)
        if count:
            request.tokens, request.record = written.tokens, True
            request.report = Report(chosen, *written[1:])
            self._state.make_room()
            may_have_failed = self._backend.run(request) or self._loaded_failures
            if written is not out:
                copy_draws(written, out)
            if may_have_failed and self._strict:
                self._check(out.tokens, out)
        return out

    _eager_step_with_logprobs = step_with_logprobs
    _untraced_step_with_logprobs = outside_graphs(step_with_logprobs)

    @outside_graphs
    def step_from_hidden(
        self,
        hidden: torch.Tensor,
        head: OutputHead,
        bitmask: torch.Tensor | None = None,
        *,
        slots: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Does what `step` does with `head.logits(hidden)`, and on a CPU computes few of them.

        Args:
            hidden: float32, float16 or bfloat16 `[n, width]`, the input of the model's head.
            head: has `vocab_size` tokens.
            bitmask: as for `step`, and so are `slots` and `out`.
        """
        logits = screened_logits(self, hidden, head, bitmask, slots)
        return self._eager_step(logits, bitmask, slots=slots, out=out)

    def peek(
        self,
        logits: torch.Tensor,
        bitmask: torch.Tensor | None = None,
        *,
        after: torch.Tensor | None = None,
        slots: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The tokens that `step` would give, as int64 `[rows]`. The rows do not move on.

        Args:
            logits: as for `step`, and so are `bitmask` and `slots`.
            after: integer `[rows, n]`, with n up to 1,024. Each row draws as if it had first
                accepted these tokens, up to its first -1.
        """
        if is_dynamo_compiling():
            if not fits_the_operation(logits, bitmask, after, slots):
                return self._untraced_peek(logits, bitmask, after=after, slots=slots)
            tokens: torch.Tensor = sampler_peek(
                self._handle, logits.detach(), bitmask, after, slots
            )
            return tokens

        count, request = self._request(logits, bitmask, slots)
        after = checked_after(after, request, on_host=self._slots_on_host)
        tokens = request.tokens = self._new_tokens(count)
        if count:
            self._state.lend_room(after.shape[1] + 1)
            if (self._backend.peek(request, after) or self._loaded_failures) and self._strict:
                self._check(tokens)
        return tokens

    _eager_peek = peek
    _untraced_peek = outside_graphs(peek)

    def verify(
        self,
        logits: torch.Tensor,
        drafts: torch.Tensor,
        bitmask: torch.Tensor | None = None,
        *,
        slots: torch.Tensor | None = None,
    ) -> Verified:
        """Steps each row through its positions, up to the first token that is not its draft.

        The tokens are those of plain steps, whatever the drafts are.

        Args:
            logits: `[rows, n + 1, vocab_size]`. Position j follows the first j drafts.
            drafts: integer `[rows, n]`, padded with -1, with n from 0 to 1,024.
            bitmask: int32 `[rows, n + 1, words]`.
            slots: as for `step`.
        """
        if is_dynamo_compiling():
            if drafts is None or not fits_the_operation(
                logits, drafts, bitmask, slots, dimensions=3
            ):
                return self._untraced_verify(logits, drafts, bitmask, slots=slots)
            return Verified(*sampler_verify(self._handle, logits.detach(), drafts, bitmask, slots))

        logits, drafts, bitmask = checked_positions(logits, drafts, bitmask, self._device)
        count, request = self._request(logits[:, 0], None, slots)
        positions = logits.shape[1]
        result = Verified(self._new_tokens(count, positions), self._new_tokens(count))
        if count:
            request.logits, request.bitmask, request.tokens = logits, bitmask, result.tokens
            self._state.make_room(positions)
            may_have_failed = self._backend.verify(request, drafts, result.counts)
            if (may_have_failed or self._loaded_failures) and self._strict:
                self._check(result.tokens, result)
        return result

    _eager_verify = verify
    _untraced_verify = outside_graphs(verify)

    @outside_graphs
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
        count, request = self._request(logits, bitmask, slots)
        request.probabilities = torch.empty(logits.shape, dtype=torch.float32, device=self._device)
        self._state.pin_if_capturing()
        if ((count and self._backend.run(request)) or self._loaded_failures) and self._strict:
            self._check()
        return request.probabilities

    @outside_graphs
    def reset(
        self,
        row: int,
        params: SamplingParams | None = None,
        history: Sequence[int] | torch.Tensor = (),
        *,
        stream: int | None = None,
    ) -> None:
        """Restarts one row at step 0 with this history. Without `params` it keeps its own.

        Rows with one seed draw independently if their `stream` differs: 0 to 2**31 - 1. By default
        it is 0 with `params`, and without them the row keeps its own.
        """
        state = self._state
        row = integer("row", row, 0, state.rows - 1)
        if stream is None:
            stream = int(state.written["stream"][row]) if params is None else 0
        stream = integer("stream", stream, 0, MAX_STREAM)
        params = state.params[row] if params is None else checked_params(params)
        tokens = token_ids("history", history, state.vocab_size, state.history_limit)
        # Any refusal comes before the seed, so that it leaves torch's generator alone too.
        state.fit(len(tokens), len(pack(params, state.vocab_size).entries))
        state.write(row, [RowValues(params, resolve_seed(params), stream, tokens)])

    @outside_graphs
    def accept(
        self, tokens: torch.Tensor | Sequence[int], *, slots: torch.Tensor | None = None
    ) -> None:
        """Records integer `[n]` tokens, one per row, as if they had been drawn."""
        state = self._state
        count = state.rows if slots is None else count_indices("slots", slots, self._device)
        if (found := known_length(tokens)) not in (0, count):
            if slots is None:
                refuse_rows("tokens", found, count)
            refuse_rows("slots", count, found)
        if isinstance(tokens, torch.Tensor):
            tokens = checked_indices("tokens", tokens, count, self._device).to(state.device)
        else:
            listed = items("tokens", tokens, count)
            listed = [integer("tokens", token, -(2**63)) for token in listed]
            tokens = torch.tensor(listed, dtype=torch.int64, device="cpu")
        if slots is not None:
            slots = self._checked_slots(slots, len(tokens))
        elif len(tokens) != state.rows:
            refuse_rows("tokens", len(tokens), state.rows)
        else:
            slots = torch.arange(state.rows, device=state.device)
        if tokens.is_cpu and slots.is_cpu:
            token_ids("tokens", tokens[slots >= 0], state.vocab_size)
        if self._alarm:
            self._heed(self._alarm)
        state.accept(tokens.to(state.device, non_blocking=True), slots)
        if self._alarm:
            self._alarm.follow(state.status)
        elif self._strict:
            self._check()

    @outside_graphs
    def rollback(self, counts: int | Sequence[int] | torch.Tensor) -> None:
        """Forgets the last tokens: one count, or one per row, up to the row's step."""
        self._state.rollback(arguments.counts("counts", counts, self._state.rows))

    @outside_graphs
    def reorder(
        self,
        rows: Sequence[int] | torch.Tensor,
        *,
        seeds: Sequence[int | None] | torch.Tensor | None = None,
    ) -> None:
        """Makes row i a copy of row `rows[i]`, random key included.

        Copies of one row draw alike. `seeds` parts them: a seed per row, or None to keep a key.
        """
        state = self._state
        sources = [
            integer("a value in rows", source, 0, state.rows - 1)
            for source in one_per_row("rows", rows, state.rows)
        ]
        given = [] if seeds is None else one_per_row("seeds", seeds, state.rows)
        new_seeds = {
            row: integer("a value in seeds", seed, 0, MAX_SEED)
            for row, seed in enumerate(given)
            if seed is not None
        }
        state.reorder(sources)
        for row, seed in new_seeds.items():
            state.rekey(row, dataclasses.replace(state.params[row], seed=seed), seed)

    @property
    @outside_graphs
    def status(self) -> torch.Tensor:
        """int32 `[rows]` on the device: 0, or why the row failed since the last `check`."""
        return self._state.status[:-1].to(self._device)

    @outside_graphs
    def check(self) -> None:
        """Raises `SamplingError` if any row has failed, and clears the status."""
        self._check()

    @outside_graphs
    def state_dict(self) -> dict[str, Any]:
        """Every row's parameters, key, history, step and status, as plain Python values."""
        return saved_state(self._state.read(), self._state.vocab_size)

    @outside_graphs
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resumes from `state_dict` of a sampler with as many rows and tokens, on any backend."""
        rows = loaded_rows(
            state, self._state.rows, self._state.vocab_size, self._state.history_limit
        )
        self._state.write(0, rows)
        self._loaded_failures |= any(row.status for row in rows)
        if self._alarm and self._loaded_failures:
            self._alarm.set(True)

    def __getstate__(self) -> dict[str, Any]:
        options = {
            "vocab_size": self._state.vocab_size,
            "rows": self._state.rows,
            "device": str(self._device),
            "backend": self._backend_name,
            "strict": None if self._alarm else self._strict,
            "fill_token": self._fill_token,
            "max_history": self._state.max_history,
            "max_entries": self._state.max_entries,
        }
        return {"options": options, "state": self.state_dict()}

    def __setstate__(self, saved: Mapping[str, Any]) -> None:
        Sampler.__init__(self, SamplingParams(seed=0), **saved["options"])
        self.load_state_dict(saved["state"])

    def _request(
        self, logits: torch.Tensor, bitmask: torch.Tensor | None, slots: torch.Tensor | None
    ) -> tuple[int, Request]:
        """The number of rows of logits, and the checked inputs with no output asked for yet."""
        state = self._state
        count, width = check_tensor("logits", logits, LOGIT_TYPES, 2, self._device)
        if width != state.vocab_size:
            raise ValueError(f"logits has {width} columns, but vocab_size is {state.vocab_size}")
        if slots is not None:
            slots = self._checked_slots(slots, count)
        elif count != state.rows:
            raise ValueError(
                f"logits has {count} rows, but the sampler has {state.rows}: "
                "pass slots to step some"
            )
        if bitmask is not None:
            bitmask = checked_bitmask(bitmask, count, self._device)
        if logits.is_neg():  # A view whose sign torch has yet to apply.
            logits = logits.resolve_neg()
        if self._alarm:
            self._heed(self._alarm)
        return count, Request(logits, bitmask, slots)

    def _heed(self, alarm: Alarm) -> None:
        if alarm.is_heard():
            self._check()

    def _checked_slots(self, slots: torch.Tensor, count: int) -> torch.Tensor:
        slots = checked_indices("slots", slots, count, self._device)
        if self._slots_on_host:
            slots = slots.cpu()
            check_host_slots(slots.tolist(), self._state.rows)
        return slots

    def _check(
        self, tokens: torch.Tensor | None = None, result: Draws | Verified | None = None
    ) -> None:
        self._loaded_failures = False
        status = self._state.status.tolist()
        if self._alarm:
            self._alarm.set(False)
        if any(status):
            self._state.status.zero_()
            raise error_from_status(status, tokens, result)


def _is_asynchronous(device: torch.device) -> bool:
    return device.type == "cuda"
