"""What a failed row raises."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from atom_fast._base.errors import Status as Status
from atom_fast._base.errors import listed_by_row
from atom_fast._base.pickles import PickledError
from atom_fast._base.workers import SentAsCopy
from atom_fast._contract.request import Request
from atom_fast.sampling._draws import Draws, Verified

_CAUSES = {
    Status.NO_ALLOWED_TOKEN: "no allowed token: every one is masked or has a score of -inf",
    Status.NOT_FINITE: "NaN or +inf on an allowed token",
    Status.HISTORY_FULL: "the history is full: reserve more with max_history",
    Status.BAD_TOKEN: "accept was given a token id outside the vocabulary, or peek was",
    Status.REPEATED_SLOT: "slots names this row more than once",
}


class SamplingError(PickledError, SentAsCopy):
    """Some rows could not be sampled. They kept their state, and the other rows moved on.

    Attributes:
        causes: state row -> what went wrong there.
        tokens: from a strict step, every row's token, with `fill_token` for those that failed.
        draws: from a strict call with log-probabilities, all its figures. Otherwise None.
        verified: from a strict call that verifies, its tokens and counts. Otherwise None.
        completions: from `generate`, what every row made. Otherwise None.
    """

    draws: Draws | None = None
    verified: Verified | None = None
    completions: list[Any] | None = None

    def __init__(
        self,
        message: str,
        causes: Mapping[int, str] | None = None,
        tokens: torch.Tensor | None = None,
    ) -> None:
        super().__init__(message)
        self.causes = dict(causes or {})
        self.tokens = tokens


def cause_of(status: int) -> str:
    return _CAUSES[Status(status)]


def error_from_status(status: Sequence[int], request: Request | None) -> SamplingError:
    """`status` has a code for each row, then one for a bad slot or a row since replaced."""
    *codes, rowless = status
    causes = {row: cause_of(code) for row, code in enumerate(codes) if code}
    parts = [listed_by_row(causes)] if causes else []
    if rowless == Status.BAD_SLOT:
        parts.append(f"slots held a value outside -1 to {len(codes) - 1}")
    elif rowless:
        parts.append(f"a row that has since been replaced: {cause_of(rowless)}")
    error = SamplingError("; ".join(parts), causes)
    if request is not None and request.tokens is not None:
        error.tokens = request.tokens
        if request.report is not None:
            error.draws = Draws(request.tokens, *request.report.figures)
        if request.counts is not None:
            error.verified = Verified(request.tokens, request.counts)
    return error
