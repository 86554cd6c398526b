"""The backends that compute on the host, and the choice among all three."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from atom_fast import _native
from atom_fast._base.bitmask import WORD
from atom_fast._base.errors import Status
from atom_fast._base.tensors import LOGIT_TYPES
from atom_fast._contract.layout import HEADER
from atom_fast._contract.request import Backend, Report, Request
from atom_fast.reference import sampler as reference
from atom_fast.reference.report import Ranking, ranking
from atom_fast.sampling._row_state import RowState


def new_backend(
    name: str, state: RowState, fill_token: int, device: torch.device, alarm: torch.Tensor | None
) -> Backend:
    """`name` is `choose_backend`'s answer, and `device` is where the requests' tensors will be."""
    backend: Backend
    if name == "triton":
        from atom_fast.kernels.sampler import TritonBackend

        backend = TritonBackend(state, fill_token, alarm)
    else:
        backend = (CpuBackend if name == "cpu" else ReferenceBackend)(state, fill_token)
    return backend if device == state.device else ThroughHost(backend)


def check_native_layout() -> None:
    found = _native.sampler_row_layout()
    expected = {
        "header": [(name, HEADER[name]) for name in HEADER.names or ()],
        "word": WORD,
        "statuses": {status.name: status.value for status in Status},
    }
    for part, value in expected.items():
        if found.get(part) != value:
            raise ImportError(
                f"the compiled extension's {part} is {found.get(part)}, but Python's is {value}: "
                "bring csrc/sampling/rows.h in line, and build again"
            )


check_native_layout()


class CpuBackend:
    def __init__(self, state: RowState, fill_token: int) -> None:
        self._state = state
        self._fill_token = fill_token
        self._bound = self._bind()
        self.unscreened_calls = 0  # How many more are to go without an output head's table.

    def run(self, request: Request) -> bool:
        state = self._state
        history, entries, tables = self._bound
        if history is not state.history or entries is not state.entries:
            _, _, tables = self._bound = self._bind()
        threads = torch.get_num_threads() if state.rows > 1 else 1
        # The status is never bound: callers get views of it, and `share_memory_` on one moves it.
        return tables.run(request, LOGIT_TYPES[request.logits.dtype], state.status, threads)

    def peek(self, request: Request, after: torch.Tensor) -> bool:
        return self.tables().peek(request, *self._settings(request), after)

    def verify(self, request: Request, drafts: torch.Tensor, counts: torch.Tensor) -> bool:
        return self.tables().verify(request, *self._settings(request), drafts, counts)

    def tables(self) -> _native.SamplerTables:
        """`run` has this and `_settings` inline, where two calls would show."""
        history, entries, _ = self._bound
        if history is not self._state.history or entries is not self._state.entries:
            self._bound = self._bind()
        return self._bound[2]

    def _settings(self, request: Request) -> tuple[int, torch.Tensor, int]:
        return LOGIT_TYPES[request.logits.dtype], self._state.status, torch.get_num_threads()

    def _bind(self) -> tuple[torch.Tensor, torch.Tensor, _native.SamplerTables]:
        """The two tables that can be replaced, and the C++ view that keeps all of them alive."""
        state = self._state
        history, entries = state.history, state.entries
        tables = _native.SamplerTables(
            state.vocab_size,
            self._fill_token,
            state.header.numpy(),
            state.permitted.numpy(),
            history.numpy(),
            entries.numpy(),
            state.histories,
        )
        return history, entries, tables


class ReferenceBackend:
    """Runs `atom_fast.reference.sampler` on each row."""

    def __init__(self, state: RowState, fill_token: int) -> None:
        self._state = state
        self._fill_token = fill_token

    def run(self, request: Request) -> bool:
        state = self._state
        rows = range(state.rows) if request.slots is None else request.slots.tolist()
        for index, row in enumerate(rows):
            token, logprob = self._fill_token, 0.0
            distribution = (np.arange(state.vocab_size) == token).astype(np.float64)
            ranked = None
            try:
                if row >= 0:
                    distribution, token = self._draw(request, index, row)
                    logprob = math.log(distribution[token])
                    if request.report is not None:
                        ranked = ranking(request.report.mode, *self._inputs(request, index, row))
                    if request.record:
                        self._record(row, token)
            except reference.RowFailure as failure:
                state.status[row], logprob = int(failure.code), math.nan
            for output, value in (
                (request.tokens, token),
                (request.logprobs, logprob),
                (request.probabilities, distribution),
            ):
                if output is not None:
                    # Through NumPy, which unlike torch may write to a tensor of inference mode.
                    output.detach().numpy()[index] = value
            if request.report is not None:
                self._report(request.report, index, token, ranked, skipped=row < 0)
        return True

    def peek(self, request: Request, after: torch.Tensor) -> bool:
        state, tokens = self._state, self._filled_tokens(request)
        for index, row in self._named_rows(request):
            saved = state.headers()[row].copy()
            try:
                for token in itertools.takewhile(lambda token: token != -1, after[index].tolist()):
                    self._check_room(row)
                    self._record(row, token)
                self._check_room(row)
                tokens[index] = self._draw(request, index, row)[1]
            except reference.RowFailure as failure:
                state.status[row] = int(failure.code)
            finally:
                state.headers()[row] = saved
        return True

    def verify(self, request: Request, drafts: torch.Tensor, counts: torch.Tensor) -> bool:
        tokens, counted = self._filled_tokens(request), counts.numpy()
        counted[:] = 0
        for index, row in self._named_rows(request):
            # The row's positions stand where a step has its rows.
            bitmask = None if request.bitmask is None else request.bitmask[index]
            positions = Request(request.logits[index], bitmask, record=True)
            try:
                for position, draft in enumerate([*drafts[index].tolist(), -1]):
                    token = tokens[index, position] = self._draw(positions, position, row)[1]
                    self._record(row, token)
                    counted[index] += 1
                    if token != draft:
                        break
            except reference.RowFailure as failure:
                self._state.status[row] = int(failure.code)
        return True

    def _named_rows(self, request: Request) -> list[tuple[int, int]]:
        """Each row of logits that is not skipped, with its state row."""
        rows = range(self._state.rows) if request.slots is None else request.slots.tolist()
        return [(index, row) for index, row in enumerate(rows) if row >= 0]

    def _filled_tokens(self, request: Request) -> NDArray[np.int64]:
        assert request.tokens is not None
        tokens = request.tokens.numpy()
        tokens[:] = self._fill_token
        return tokens

    def _check_room(self, row: int) -> None:
        if self._state.headers()[row]["length"] >= self._state.history_capacity:
            raise reference.RowFailure(Status.HISTORY_FULL)

    def _report(
        self, report: Report, index: int, token: int, ranked: Ranking | None, *, skipped: bool
    ) -> None:
        logprobs, entropy, top_tokens, top_logprobs = (each.detach().numpy() for each in report[1:])
        top_tokens[index] = self._fill_token
        top_logprobs[index] = -math.inf if skipped or ranked else math.nan
        if ranked is None:
            logprobs[index] = entropy[index] = 0 if skipped else math.nan
            return
        listed = min(top_tokens.shape[1], len(ranked.tokens))
        with np.errstate(over="ignore"):  # Below the range of a float32 is -inf.
            logprobs[index], entropy[index] = ranked.logprob(token), ranked.entropy()
            top_tokens[index, :listed] = ranked.tokens[:listed]
            top_logprobs[index, :listed] = ranked.logprobs[:listed]

    def _draw(self, request: Request, index: int, row: int) -> tuple[NDArray[np.float64], int]:
        state = self._state
        header = state.headers()[row]
        if request.record:
            self._check_room(row)
        seed, stream, step = (int(header[name]) for name in ("seed", "stream", "step"))
        distribution = reference.probabilities(*self._inputs(request, index, row))
        return distribution, reference.draw(distribution, seed, stream, step)

    def _inputs(self, request: Request, index: int, row: int) -> tuple[Any, ...]:
        """The row's logits, parameters, history, step and bitmask."""
        state = self._state
        header = state.headers()[row]
        return (
            request.logits[index].float().numpy(force=True),
            state.params[row],
            state.history[row, : header["length"]].tolist(),
            int(header["step"]),
            None if request.bitmask is None else request.bitmask[index].numpy(),
        )

    def _record(self, row: int, token: int) -> None:
        header = self._state.headers()[row]
        self._state.history[row, header["length"]] = token
        header["length"] += 1
        header["step"] += 1


class ThroughHost:
    """Serves tensors of another device by copying them to a host backend and back."""

    _INPUTS = ("logits", "bitmask")  # The slots are on the host already, where they were checked.
    _OUTPUTS = ("tokens", "logprobs", "probabilities")

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def run(self, request: Request) -> bool:
        return self._serve(request, self._backend.run)

    def peek(self, request: Request, after: torch.Tensor) -> bool:
        return self._serve(request, lambda on_host: self._backend.peek(on_host, after.cpu()))

    def verify(self, request: Request, drafts: torch.Tensor, counts: torch.Tensor) -> bool:
        counted = _blank_on_host(counts)
        failed = self._serve(
            request, lambda on_host: self._backend.verify(on_host, drafts.cpu(), counted)
        )
        counts.copy_(counted)
        return failed

    def _serve(self, request: Request, run: Callable[[Request], bool]) -> bool:
        given = {name: getattr(request, name) for name in (*self._INPUTS, *self._OUTPUTS)}
        copies: dict[str, Any] = {
            name: tensor.detach().cpu() if name in self._INPUTS else _blank_on_host(tensor)
            for name, tensor in given.items()
            if tensor is not None
        }
        on_host = dataclasses.replace(request, **copies)
        if request.report is not None:
            on_host.report = Report(request.report.mode, *map(_blank_on_host, request.report[1:]))
        failed = run(on_host)
        for name in copies.keys() & self._OUTPUTS:
            given[name].detach().copy_(copies[name])
        if request.report is not None and on_host.report is not None:
            for wanted, written in zip(request.report[1:], on_host.report[1:], strict=True):
                wanted.detach().copy_(written)
        return failed


def _blank_on_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty(tensor.shape, device="cpu")
