"""Rows as plain values: made from a caller's parameters, saved by `state_dict`, and loaded."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from atom_fast._base.arguments import MAX_SEED, integer, items, one_per_row
from atom_fast._base.errors import Status
from atom_fast._contract.params import SamplingParams, as_dict, checked_params
from atom_fast.sampling._arguments import NO_TOKENS, token_ids

MAX_ROWS = 1 << 20
MAX_STREAM = (1 << 31) - 1  # One word of the generator's counter, which the kernels read as int32.

# Each has parameters that the one before lacks, and those take their defaults.
_VERSIONS = ("sampler-v1", "sampler-v2", "sampler-v3")


class RowValues(NamedTuple):
    params: SamplingParams
    seed: int
    stream: int
    history: NDArray[np.int32]
    step: int = 0
    status: int = 0


def resolve_seed(params: SamplingParams) -> int:
    if params.seed is not None:
        return params.seed
    return int(torch.randint(-(2**63), 2**63 - 1, (), device="cpu")) & MAX_SEED


def new_rows(
    params: SamplingParams | Sequence[SamplingParams], rows: int | None
) -> list[RowValues]:
    if rows is not None:
        rows = integer("rows", rows, 0, MAX_ROWS)
    if isinstance(params, SamplingParams):
        seed = resolve_seed(params)
        streams = range(1 if rows is None else rows)
        return [RowValues(params, seed, stream, NO_TOKENS) for stream in streams]
    if not isinstance(params, Sequence):
        checked_params(params)
    listed = (
        items("params", params, MAX_ROWS) if rows is None else one_per_row("params", params, rows)
    )
    return [RowValues(each, resolve_seed(checked_params(each)), 0, NO_TOKENS) for each in listed]


def saved_state(rows: Sequence[RowValues], vocab_size: int) -> dict[str, Any]:
    saved = [
        {**row._asdict(), "params": as_dict(row.params), "history": row.history.tolist()}
        for row in rows
    ]
    return {"version": _VERSIONS[-1], "vocab_size": vocab_size, "rows": saved}


def loaded_rows(state: Any, rows: int, vocab_size: int, max_history: int) -> list[RowValues]:
    version = _field(state, "version", "state")
    if version not in _VERSIONS:
        known = ", ".join(map(repr, _VERSIONS))
        raise ValueError(f"state has version {version!r}, but this release reads {known}")
    saved_size = _field(state, "vocab_size", "state")
    if saved_size != vocab_size:
        raise ValueError(f"state has vocab_size {saved_size}, but the sampler has {vocab_size}")
    saved_rows = one_per_row("state['rows']", _field(state, "rows", "state"), rows)
    return [
        _load_row(saved, f"state['rows'][{index}]", vocab_size, max_history)
        for index, saved in enumerate(saved_rows)
    ]


def _load_row(saved: Any, where: str, vocab_size: int, max_history: int) -> RowValues:
    params, seed, stream, tokens, step, status = (
        _field(saved, key, where) for key in RowValues._fields
    )
    if not isinstance(params, Mapping):
        raise TypeError(f"{where}['params'] must be a dict, not {type(params).__name__}")
    history = token_ids(f"{where}['history']", tokens, vocab_size, max_history)
    try:
        loaded = SamplingParams(**params)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{where}['params']: {error}") from None
    return RowValues(
        loaded,
        integer(f"{where}['seed']", seed, 0, MAX_SEED),
        integer(f"{where}['stream']", stream, 0, MAX_STREAM),
        history,
        integer(f"{where}['step']", step, 0, len(history)),
        integer(f"{where}['status']", status, 0, int(Status.REPEATED_SLOT)),
    )


def _field(saved: Any, key: str, where: str) -> Any:
    if not isinstance(saved, Mapping):
        raise TypeError(f"{where} must be a dict, not {type(saved).__name__}")
    if key not in saved:
        raise ValueError(f"{where} has no {key!r}")
    return saved[key]
