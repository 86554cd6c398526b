"""Makes rows from what callers give: parameters, a history and a key."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from atom_fast.sampling._params import SamplingParams
from atom_fast.sampling._row_state import Row
from atom_fast.sampling._values import MAX_ROWS, MAX_SEED, integer, items, one_a_row

_NO_HISTORY = np.zeros(0, np.int32)


def checked_params(params: Any) -> SamplingParams:
    if not isinstance(params, SamplingParams):
        raise TypeError(f"params must be SamplingParams, not {type(params).__name__}")
    return params


def resolve_seed(params: SamplingParams) -> int:
    if params.seed is not None:
        return params.seed
    return int(torch.randint(-(2**63), 2**63 - 1, (), device="cpu")) & MAX_SEED


def new_rows(params: SamplingParams | Sequence[SamplingParams], rows: int | None) -> list[Row]:
    if rows is not None:
        rows = integer("rows", rows, 0, MAX_ROWS)
    if isinstance(params, SamplingParams):
        seed = resolve_seed(params)
        streams = range(1 if rows is None else rows)
        return [Row(params, seed, stream, _NO_HISTORY) for stream in streams]
    if not isinstance(params, Sequence):
        checked_params(params)
    listed = items("params", params) if rows is None else one_a_row("params", params, rows)
    integer("the number of params", len(listed), 0, MAX_ROWS)
    return [Row(each, resolve_seed(checked_params(each)), 0, _NO_HISTORY) for each in listed]
