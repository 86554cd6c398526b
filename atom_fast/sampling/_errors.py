from collections.abc import Mapping, Sequence

import torch

from atom_fast._rows import Failure

_CAUSES = {
    Failure.NO_ALLOWED_TOKEN: "no allowed token: every one is masked or has a score of -inf",
    Failure.NOT_FINITE: "NaN or +inf on an allowed token",
    Failure.HISTORY_FULL: "the history is full: reserve more with max_history",
    Failure.BAD_TOKEN: "accept was given a token id outside the vocabulary",
    Failure.REPEATED_SLOT: "slots names this row more than once",
}
_ROWS_NAMED = 20


class SamplingError(ValueError):
    """Some rows could not be sampled. They kept their state, and the other rows moved on.

    Attributes:
        causes: state row -> what went wrong there.
        tokens: from a strict step, every row's token, with `fill_token` for those that failed.
    """

    def __init__(
        self,
        message: str,
        causes: Mapping[int, str] | None = None,
        tokens: torch.Tensor | None = None,
    ) -> None:
        super().__init__(message)
        self.causes = dict(causes or {})
        self.tokens = tokens


def error_from_status(status: Sequence[int], tokens: torch.Tensor | None) -> SamplingError:
    """`status` has a code for each row, then one for a bad slot or a row since replaced."""
    *codes, rowless = status
    causes = {row: _CAUSES[Failure(code)] for row, code in enumerate(codes) if code}
    parts = [f"row {row}: {cause}" for row, cause in list(causes.items())[:_ROWS_NAMED]]
    if len(causes) > _ROWS_NAMED:
        parts.append(f"and {len(causes) - _ROWS_NAMED} more rows")
    if rowless == Failure.BAD_SLOT:
        parts.append(f"slots held a value outside -1 to {len(codes) - 1}")
    elif rowless:
        parts.append(f"a row that has since been replaced: {_CAUSES[Failure(rowless)]}")
    return SamplingError("; ".join(parts), causes, tokens)
