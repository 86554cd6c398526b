"""What `Sampler` asks of a backend."""

import enum
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

MAX_TOP = 1024
MAX_DRAFTS = 1024


class Kind(enum.IntEnum):
    """What a row does. The first two record their tokens."""

    STEP = 0  # draws one token
    VERIFY = 1  # draws one at each position, up to the first that is not its draft
    PEEK = 2  # draws one as if it had accepted its drafts, up to their first -1
    PROBABILITIES = 3  # draws none, and gives the distribution


STEP, VERIFY, PEEK, PROBABILITIES = Kind


class Mode(enum.IntEnum):
    """Which distribution a `Report` describes."""

    RAW = 0  # the softmax of the logits as given
    SCALED = 1  # the same at the header's `scale`
    PROCESSED = 2  # what the row draws from


MODES = {mode.name.lower(): mode for mode in Mode}


def checked_mode(name: str, mode: object) -> str:
    if not isinstance(mode, str):
        raise TypeError(f"{name} must be a string, not {type(mode).__name__}")
    if mode not in MODES:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, MODES))}, not {mode!r}")
    return mode


@dataclass(slots=True)
class Report:
    """Describes the distribution at each position, in nats.

    Places past the support hold the fill token and -inf. A position that is skipped or not reached
    has no support, and a log-probability and an entropy of 0. A failed one has fill tokens and NaN
    throughout, and so has a raw or scaled one with a NaN, a +inf or nothing but -inf as logits.
    """

    mode: str
    top: int
    # The token's log-probability and the entropy, float32 [positions]. Then the likeliest tokens,
    # int64 [positions, top], and their log-probabilities. A backend gets them contiguous.
    figures: tuple[torch.Tensor, ...] = ()

    @property
    def code(self) -> Mode:
        return MODES[self.mode]


@dataclass(slots=True)
class Request:
    """One call. A backend gets it checked, with n >= 1 rows and every output that its kind has.

    `[positions]` is `[n, d + 1]` for VERIFY, and otherwise `[n]`. A row that fails sets its status.
    A position that failed gives the fill token and a log-probability of NaN, and one that is
    skipped or not reached gives the fill token and 0.
    """

    logits: torch.Tensor  # [positions, vocab], with any strides
    bitmask: torch.Tensor | None = None  # int32 [positions, words], the last dimension contiguous
    slots: torch.Tensor | None = None  # int64 [n], contiguous
    tokens: torch.Tensor | None = None  # int64 [positions]; contiguous for VERIFY
    logprobs: torch.Tensor | None = None  # float32 [n], with any stride; optional, for a bare STEP
    kind: Kind = STEP
    drafts: torch.Tensor | None = None  # int64 [n, d], contiguous, or None where d is 0
    report: Report | None = None
    head: Any = None  # An `OutputHead`. The caller then gives hidden states in place of `logits`.
    counts: torch.Tensor | None = None  # int64 [n], contiguous: the tokens that VERIFY recorded
    probabilities: torch.Tensor | None = None  # float32 [n, vocab], contiguous
    # int32 [positions, words], contiguous: a bit for each token that the draw could have given.
    kept: torch.Tensor | None = None


class Tables(Protocol):
    """The rows, laid out as `layout` says. Each table has one spare row past `rows`.

    `history` and `entries` are replaced when they grow, and `status` may move to shared memory.
    """

    rows: int
    vocab_size: int
    device: torch.device
    revision: int  # Changes when a table is replaced, or a row's parameters are.
    written: NDArray[np.void]  # The headers on the host. Lengths, steps and seeds may be outdated.
    header: torch.Tensor  # int64 [rows + 1, fields]
    status: torch.Tensor  # int32 [rows + 1]
    permitted: torch.Tensor  # int32 [rows + 1, words]
    history: torch.Tensor  # int32 [rows + 1, capacity + 1]
    entries: torch.Tensor  # int32 [rows + 1, room + 1, 2]


class Backend(Protocol):
    def run(self, request: Request) -> bool:
        """Fills the request's outputs. Returns False only if no row failed."""
