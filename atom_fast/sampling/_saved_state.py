"""The format of `Sampler.state_dict`: plain Python values, the same on every backend."""

from collections.abc import Mapping, Sequence
from typing import Any

from atom_fast._rows import Failure
from atom_fast.sampling._params import SamplingParams
from atom_fast.sampling._row_state import Row
from atom_fast.sampling._values import MAX_ROWS, MAX_SEED, integer, one_a_row, token_ids

VERSION = "sampler-v1"


def save(rows: Sequence[Row], vocab_size: int) -> dict[str, Any]:
    return {
        "version": VERSION,
        "vocab_size": vocab_size,
        "rows": [
            {**row._asdict(), "params": dict(vars(row.params)), "history": row.history.tolist()}
            for row in rows
        ],
    }


def load(state: Any, rows: int, vocab_size: int) -> list[Row]:
    version = _field(state, "version", "state")
    if version != VERSION:
        raise ValueError(f"state has version {version!r}, but this release reads {VERSION!r}")
    saved_size = _field(state, "vocab_size", "state")
    if saved_size != vocab_size:
        raise ValueError(f"state has vocab_size {saved_size}, but the sampler has {vocab_size}")
    saved_rows = one_a_row("state['rows']", _field(state, "rows", "state"), rows)
    return [
        _load_row(saved, f"state['rows'][{index}]", vocab_size)
        for index, saved in enumerate(saved_rows)
    ]


def _load_row(saved: Any, where: str, vocab_size: int) -> Row:
    params, seed, stream, tokens, step, status = (_field(saved, key, where) for key in Row._fields)
    if not isinstance(params, Mapping):
        raise TypeError(f"{where}['params'] must be a dict, not {type(params).__name__}")
    history = token_ids(f"{where}['history']", tokens, vocab_size)
    try:
        loaded = SamplingParams(**params)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{where}['params']: {error}") from None
    return Row(
        loaded,
        integer(f"{where}['seed']", seed, 0, MAX_SEED),
        integer(f"{where}['stream']", stream, 0, MAX_ROWS),
        history,
        integer(f"{where}['step']", step, 0, len(history)),
        integer(f"{where}['status']", status, 0, int(Failure.REPEATED_SLOT)),
    )


def _field(saved: Any, key: str, where: str) -> Any:
    if not isinstance(saved, Mapping):
        raise TypeError(f"{where} must be a dict, not {type(saved).__name__}")
    if key not in saved:
        raise ValueError(f"{where} has no {key!r}")
    return saved[key]
