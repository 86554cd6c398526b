"""One interface to the models that a decode loop can drive."""

from typing import Any, Protocol

from torch import Tensor

from atom_fast._adapters.causal_driver import CausalDriver, Memory
from atom_fast._adapters.models import is_causal
from atom_fast._adapters.stateful_driver import StatefulDriver, is_stateful


class Batch(Protocol):
    """Rows of tokens, and what the model remembers of them.

    The caller turns gradients off, and never lets a row's length plus the longest extension pass
    the driver's `context`.
    """

    def start(self, prompts: list[list[int]], *, use_cache: bool) -> Tensor:
        """`[rows, vocabulary]`. Equal prompts share one prefill where the cache can be copied."""

    def extend(self, tokens: list[list[int]], *, use_cache: bool) -> Tensor:
        """`[rows, longest, vocabulary]`: `[r, j]` follows `tokens[r][j]`, and the rest is junk.

        Each row gains one token, or any number from one up in a batch that takes back.
        """

    def take_back(self, counts: list[int]) -> None:
        """Each row forgets its own number of last tokens."""

    def leave_memory(self) -> None:
        """Gives the rows to the batch's memory as they stand, and no more after that."""

    def keep(self, rows: list[int]) -> None:
        """These rows, in ascending order, are numbered anew from 0.

        The others leave the batch where the cache allows it, and are only hidden otherwise.
        """


class Driver(Protocol):
    context: int | None  # The hard limit on a row's length.
    known_tokens: int | None  # How many ids the model can read.
    width: int | None  # Of the logits, if known before a pass.
    bos_id: int | None
    pads: bool  # False if the prompts of one batch must have equal lengths.

    def check_can_take_back(self, what: str = ...) -> None:
        """Raises `ValueError`, with the model's class and the reason, if it cannot."""

    def new_batch(self, *, takes_back: bool, memory: Memory | None = None) -> Batch:
        """A batch with a memory must be able to take back. Rows go there as they leave."""


def driver_of(model: Any) -> Driver:
    if is_causal(model):
        return CausalDriver(model)
    if is_stateful(model):
        return StatefulDriver(model)
    raise TypeError(
        "expected a Hugging Face causal model, or a model with start(ids) and push(ids), "
        f"not {type(model).__name__}"
    )
