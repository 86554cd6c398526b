"""What `Sampler` asks of a backend."""

import enum
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

MAX_TOP = 1024
MAX_DRAFTS = 1024


class Mode(enum.IntEnum):
    """Which distribution a `Report` describes."""

    RAW = 0  # the softmax of the logits as given
    SCALED = 1  # the same at the header's `scale`
    PROCESSED = 2  # what the row draws from


class Report(NamedTuple):
    """Contiguous outputs that describe each row's distribution, in nats.

    Places past the support hold the fill token and -inf. A skipped row has no support, and a
    log-probability and an entropy of 0. A failed row has fill tokens and NaN throughout, and so
    has a raw or scaled row with a NaN, a +inf or nothing but -inf among its logits.
    """

    mode: Mode
    logprobs: torch.Tensor  # float32 [n], of the drawn token
    entropy: torch.Tensor  # float32 [n]
    top_tokens: torch.Tensor  # int64 [n, top], best first, for a top of 0 to MAX_TOP
    top_logprobs: torch.Tensor  # float32 [n, top]


@dataclass(slots=True)
class Request:
    """Checked tensors on the tables' device, for n >= 1 rows of logits.

    It asks for `tokens` or for `probabilities`. A row that fails sets its status. Such a row and a
    skipped one give the fill token, with a log-probability of NaN and of 0.
    """

    logits: torch.Tensor  # [n, vocab], with any strides
    bitmask: torch.Tensor | None = None  # int32 [n, words], each row contiguous
    slots: torch.Tensor | None = None  # int64 [n], contiguous
    tokens: torch.Tensor | None = None  # int64 [n], with any stride
    logprobs: torch.Tensor | None = None  # float32 [n], with any stride; needs `tokens`
    probabilities: torch.Tensor | None = None  # float32 [n, vocab], contiguous
    record: bool = False  # Whether each row appends its token. If not, the rows stay as they are.
    report: Report | None = None  # needs `tokens`, and goes without `logprobs`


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

    def peek(self, request: Request, after: torch.Tensor) -> bool:
        """Draws `tokens` as if each row had first accepted its part of `after`, and records none.

        `after` is contiguous int64 [n, 0 to MAX_DRAFTS], and a row of it ends at its first -1.
        """

    def verify(self, request: Request, drafts: torch.Tensor, counts: torch.Tensor) -> bool:
        """Steps each row until a token is not its draft, and writes how many tokens it recorded.

        `drafts` is like `after`, with d columns. Here the request's logits, bitmask and tokens have
        a second dimension of d + 1 positions. The tokens and `counts`, int64 [n], are contiguous.
        """
