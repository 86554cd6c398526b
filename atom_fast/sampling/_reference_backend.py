"""Serves a request by running `atom_fast.reference.sampler` on each position."""

import itertools
import math

import numpy as np
import torch
from numpy.typing import ArrayLike

from atom_fast._base.bitmask import pack_bits
from atom_fast._base.errors import Status
from atom_fast._contract.request import PEEK, STEP, VERIFY, Mode, Report, Request
from atom_fast.reference import sampler as reference
from atom_fast.reference.report import Ranking, ranking
from atom_fast.sampling._row_state import RowState

_Position = tuple[int, ...]  # An index into the logits.


class ReferenceBackend:
    def __init__(self, state: RowState, fill_token: int) -> None:
        self._state = state
        self._fill_token = fill_token

    def run(self, request: Request) -> bool:
        for at in np.ndindex(request.logits.shape[:-1]):
            self._put_blank(request, at, 0)
        rows = range(self._state.rows) if request.slots is None else request.slots.tolist()
        for index, row in enumerate(rows):
            _put(request.counts, (index,), 0 if row < 0 else self._serve(request, index, row))
        return True

    def _serve(self, request: Request, index: int, row: int) -> int:
        """Returns how many tokens the row drew."""
        headers, count = self._state.headers(), 0
        before = headers[row].copy()
        drafts = [] if request.drafts is None else request.drafts[index].tolist()
        at = (index, 0) if request.kind is VERIFY else (index,)
        try:
            if request.kind is PEEK:
                for token in itertools.takewhile(lambda token: token != -1, drafts):
                    self._record(row, token)
            for draft in [*drafts, -1] if request.kind is VERIFY else [-1]:
                token, count = self._draw(request, at, row), count + 1
                if request.kind in (STEP, VERIFY):
                    self._record(row, token)
                if token != draft:
                    break
                at = (index, count)
        except reference.RowFailure as failure:
            self._state.status[row] = int(failure.code)
            self._put_blank(request, at, math.nan)
        finally:
            if request.kind is PEEK:
                headers[row] = before
        return count

    def _draw(self, request: Request, at: _Position, row: int) -> int:
        state = self._state
        if request.tokens is not None:
            self._check_room(row)
        header = state.headers()[row]
        seed, stream, step = (int(header[name]) for name in ("seed", "stream", "step"))
        logits = request.logits[at].float().numpy(force=True)
        history = state.history[row, : header["length"]].tolist()
        bitmask = None if request.bitmask is None else request.bitmask[at].numpy()
        inputs = logits, state.params[row], history, step, bitmask

        distribution = reference.probabilities(*inputs)
        token = reference.draw(distribution, seed, stream, step)
        _put(request.tokens, at, token)
        _put(request.logprobs, at, math.log(distribution[token]))
        _put(request.probabilities, at, distribution)
        if request.kept is not None and (kept := ranking(Mode.PROCESSED, *inputs)):
            _put(request.kept, at, pack_bits(np.isin(np.arange(len(logits)), kept.tokens)))
        if report := request.report:
            if (ranked := ranking(report.code, *inputs)) is None:
                self._put_blank_report(report, at, math.nan)
            else:
                _put_report(report, at, token, ranked)
        return token

    def _record(self, row: int, token: int) -> None:
        self._check_room(row)
        header = self._state.headers()[row]
        self._state.history[row, header["length"]] = token
        header["length"] += 1
        header["step"] += 1

    def _check_room(self, row: int) -> None:
        if self._state.headers()[row]["length"] >= self._state.history_capacity:
            raise reference.RowFailure(Status.HISTORY_FULL)

    def _put_blank(self, request: Request, at: _Position, logprob: float) -> None:
        _put(request.tokens, at, self._fill_token)
        _put(request.logprobs, at, logprob)
        _put(request.probabilities, at, np.arange(self._state.vocab_size) == self._fill_token)
        _put(request.kept, at, 0)
        if request.report:
            self._put_blank_report(request.report, at, logprob)

    def _put_blank_report(self, report: Report, at: _Position, logprob: float) -> None:
        values = logprob, logprob, self._fill_token, logprob - math.inf
        for figure, value in zip(report.figures, values, strict=True):
            _put(figure, at, value)


@np.errstate(over="ignore")  # Below the range of a float32 is -inf.
def _put_report(report: Report, at: _Position, token: int, ranked: Ranking) -> None:
    logprobs, entropy, top_tokens, top_logprobs = report.figures
    listed = min(report.top, len(ranked.tokens))
    _put(logprobs, at, ranked.logprob(token))
    _put(entropy, at, ranked.entropy())
    _put(top_tokens[..., :listed], at, ranked.tokens[:listed])
    _put(top_logprobs[..., :listed], at, ranked.logprobs[:listed])


def _put(output: torch.Tensor | None, at: _Position, value: ArrayLike) -> None:
    if output is not None:
        # Through NumPy, which unlike torch may write to a tensor of inference mode.
        output.detach().numpy()[at] = value
