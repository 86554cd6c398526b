from typing import Any

import numpy as np
from numpy.typing import NDArray

def available_isas() -> list[str]: ...
def active_isa() -> str: ...
def set_isa(name: str) -> None: ...
def sampler_row_layout() -> dict[str, Any]: ...

class SamplerTables:
    def __init__(
        self,
        vocab_size: int,
        fill_token: int,
        header: NDArray[np.int64],
        permitted: NDArray[np.int32],
        history: NDArray[np.int32],
        entries: NDArray[np.int32],
        /,
    ) -> None: ...
    def step(
        self,
        inputs: tuple[int, ...],
        tokens: int,
        token_stride: int,
        logprobs: int,
        logprob_stride: int,
        /,
    ) -> bool: ...
    def probabilities(self, inputs: tuple[int, ...], out: int, /) -> bool: ...
