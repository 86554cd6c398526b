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
from atom_fast._base.tensors import resolve_device
from atom_fast._contract.checks import MAX_ENTRIES, MAX_HISTORY, MAX_VOCAB
from atom_fast._contract.layout import pack
from atom_fast._contract.params import SamplingParams as SamplingParams
from atom_fast._contract.params import checked_params
from atom_fast._contract.request import PEEK, PROBABILITIES, VERIFY, Report, Request
from atom_fast.kernels.backends import choose_backend
from atom_fast.sampling._alarm import Alarm
from atom_fast.sampling._arguments import (
    checked_indices,
    checked_slots,
    count_indices,
    refuse_rows,
    token_ids,
)
from atom_fast.sampling._backends import ThroughCopies, new_backend
from atom_fast.sampling._compile import new_handle, outside_graphs, serve_in_graph
from atom_fast.sampling._draws import Draws, Verified
from atom_fast.sampling._errors import error_from_status
from atom_fast.sampling._head import OutputHead
from atom_fast.sampling._requests import add_outputs, check_request, has_strided_outputs
from atom_fast.sampling._row_state import RowState
from atom_fast.sampling._rows import (
    MAX_STREAM,
    RowValues,
    loaded_rows,
    new_rows,
    resolve_seed,
    saved_state,
)
from atom_fast.sampling._screen import take_hidden, write_logits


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
        max_entries: likewise for the ids in a row's `logit_bias`, `forced`, `stop_tokens`,
            `bad_words`, `dry_breakers` and thinking tags together.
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
        kept_out: torch.Tensor | None = None,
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
            kept_out: int32 `[n, words]`, laid out as a bitmask, for the tokens that each draw could
                have given. A skipped or failed row has none.

        Returns:
            int64 `[n]`: `out`, or a fresh tensor.
        """
        request = Request(logits, bitmask, slots, out, logprobs_out)
        request.kept = kept_out
        tokens: torch.Tensor = self._serve(request).tokens
        return tokens

    def step_with_logprobs(
        self,
        logits: torch.Tensor,
        bitmask: torch.Tensor | None = None,
        *,
        slots: torch.Tensor | None = None,
        top: int = 0,
        mode: str = "raw",
        out: Draws | None = None,
        head: OutputHead | None = None,
        kept_out: torch.Tensor | None = None,
    ) -> Draws:
        """Does what `step` does, and reports log-probabilities and entropy with the tokens.

        A skipped row has a log-probability and an entropy of 0, and a failed row has NaN.

        Args:
            logits: as for `step`, and so are `bitmask`, `slots` and `kept_out`.
            top: how many of the likeliest tokens to list for each row, up to 1,024.
            mode: the distribution to report. "raw" is the softmax of the logits as given, "scaled"
                the same at the row's temperature (1 in place of 0), and "processed" what
                `probabilities` gives.
            out: tensors to write to, with the shapes and types that this call returns.
            head: with one, `logits` is hidden states, as for `step_from_hidden`.

        Returns:
            `out`, or fresh `Draws`.
        """
        if out is not None and not isinstance(out, Draws):
            raise TypeError(f"out must be a Draws, not {type(out).__name__}")
        tokens, report = (out[0], Report(mode, top, out[1:])) if out else (None, Report(mode, top))
        request = Request(logits, bitmask, slots, tokens, report=report, head=head, kept=kept_out)
        served = self._serve(request)
        return out or Draws(served.tokens, *report.figures)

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
        if head is None:
            raise TypeError("head must be an OutputHead, not NoneType")
        tokens: torch.Tensor = self._serve(Request(hidden, bitmask, slots, out, head=head)).tokens
        return tokens

    def peek(
        self,
        logits: torch.Tensor,
        bitmask: torch.Tensor | None = None,
        *,
        after: torch.Tensor | None = None,
        slots: torch.Tensor | None = None,
        head: OutputHead | None = None,
    ) -> torch.Tensor:
        """The tokens that `step` would give, as int64 `[rows]`. The rows do not move on.

        Args:
            logits: as for `step`, and so are `bitmask` and `slots`.
            after: integer `[rows, n]`, with n up to 1,024. Each row draws as if it had first
                accepted these tokens, up to its first -1.
            head: with one, `logits` is hidden states, as for `step_from_hidden`.
        """
        request = Request(logits, bitmask, slots, kind=PEEK, drafts=after, head=head)
        tokens: torch.Tensor = self._serve(request).tokens
        return tokens

    def verify(
        self,
        logits: torch.Tensor,
        drafts: torch.Tensor,
        bitmask: torch.Tensor | None = None,
        *,
        slots: torch.Tensor | None = None,
        head: OutputHead | None = None,
    ) -> Verified:
        """Steps each row through its positions, up to the first token that is not its draft.

        The tokens are those of plain steps, whatever the drafts are.

        Args:
            logits: `[rows, n + 1, vocab_size]`. Position j follows the first j drafts.
            drafts: integer `[rows, n]`, padded with -1, with n from 0 to 1,024.
            bitmask: int32 `[rows, n + 1, words]`.
            slots: as for `step`.
            head: with one, `logits` is hidden states, as for `step_from_hidden`.
        """
        served = self._serve(Request(logits, bitmask, slots, kind=VERIFY, drafts=drafts, head=head))
        return Verified(served.tokens, served.counts)

    def verify_with_logprobs(
        self,
        logits: torch.Tensor,
        drafts: torch.Tensor,
        bitmask: torch.Tensor | None = None,
        *,
        slots: torch.Tensor | None = None,
        top: int = 0,
        mode: str = "raw",
        head: OutputHead | None = None,
        kept_out: torch.Tensor | None = None,
    ) -> tuple[Draws, torch.Tensor]:
        """Does what `verify` does, and reports on each position as `step_with_logprobs` does.

        Returns:
            `Draws` with a second dimension of positions, which `kept_out` has too, and `verify`'s
            counts. A position that is not reached has the figures of a skipped row.
        """
        report = Report(mode, top)
        served = self._serve(
            Request(logits, bitmask, slots, None, None, VERIFY, drafts, report, head, kept=kept_out)
        )
        return Draws(served.tokens, *report.figures), served.counts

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
        request = Request(logits, bitmask, slots, kind=PROBABILITIES)
        probabilities: torch.Tensor = self._serve(request).probabilities
        return probabilities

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
            slots = checked_slots(slots, len(tokens), self._device, state.rows, self._slots_on_host)
        elif len(tokens) != state.rows:
            refuse_rows("tokens", len(tokens), state.rows)
        else:
            slots = torch.arange(state.rows, device=state.device)
        if tokens.is_cpu and slots.is_cpu:
            token_ids("tokens", tokens[slots >= 0], state.vocab_size)
        if self._alarm and self._alarm.is_heard():
            self._check()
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

    def _resume(self, row: int, drawn: torch.Tensor) -> None:
        """Accepts many tokens for a row that was just reset. They are trusted, and not read."""
        self._state.extend(row, drawn)

    def _serve(self, request: Request) -> Any:
        """The one operation behind every kind of step. Returns the request, with its outputs."""
        if is_dynamo_compiling():
            return serve_in_graph(self, request)
        state, device, backend = self._state, self._device, self._backend
        hidden = None if request.head is None else take_hidden(request, state, device)
        rows = check_request(request, state, device, self._slots_on_host)
        if self._alarm and self._alarm.is_heard():
            self._check()
        if (request.report or request.kept is not None) and has_strided_outputs(request):
            backend = ThroughCopies(backend, device)
        add_outputs(request, rows, self._new_tokens)
        if rows:
            room = 1 if request.drafts is None else request.drafts.shape[1] + 1
            if request.kind < PEEK:
                state.make_room(room)
            else:
                state.lend_room(room)
            if hidden is not None:
                write_logits(request, hidden, backend)
            if (backend.run(request) or self._loaded_failures) and self._strict:
                self._check(request)
        return request

    def _check(self, request: Request | None = None) -> None:
        self._loaded_failures = False
        status = self._state.status.tolist()
        if self._alarm:
            self._alarm.set(False)
        if any(status):
            self._state.status.zero_()
            raise error_from_status(status, request)


def _is_asynchronous(device: torch.device) -> bool:
    return device.type == "cuda"
