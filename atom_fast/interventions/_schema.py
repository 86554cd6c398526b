"""The items of NeuronDump's two objects: what each holds, read from JSON values and back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from atom_fast._base.arguments import MAX_SEED
from atom_fast.interventions import _json
from atom_fast.sampling import SamplingParams

BLOCKS = ("attention", "ffn", "moe", "ssm")


class EmbedEdit(NamedTuple):
    token: int
    scale: float | None = None
    replace_with: int | None = None


class Steer(NamedTuple):
    layer: int
    a: str
    b: str
    strength: float


class Patch(NamedTuple):
    layer: int
    source: str
    head: int | None = None
    all_positions: bool = False


@dataclass(frozen=True, kw_only=True, repr=False)
class EditLists:
    """The fields of an `Intervention`, checked and kept as tuples."""

    skip_layers: tuple[int, ...] = ()
    zero_blocks: tuple[tuple[int, str], ...] = ()
    scale_blocks: tuple[tuple[int, str, float], ...] = ()
    scale_layers: tuple[tuple[int, float], ...] = ()
    zero_heads: tuple[tuple[int, int], ...] = ()
    scale_heads: tuple[tuple[int, int, float], ...] = ()
    zero_neurons: tuple[tuple[int, int, int], ...] = ()
    scale_neurons: tuple[tuple[int, int, int, float], ...] = ()
    zero_experts: tuple[tuple[int, int], ...] = ()
    scale_experts: tuple[tuple[int, int, float], ...] = ()
    zero_tensors: tuple[str, ...] = ()
    embed_edits: tuple[EmbedEdit, ...] = ()
    steer: tuple[Steer, ...] = ()
    patch: tuple[Patch, ...] = ()
    mask_tokens: tuple[tuple[int, int], ...] = ()
    logit_bias: tuple[tuple[int, float], ...] = ()

    def __post_init__(self) -> None:
        vars(self).update({field: read_field(field, items) for field, items in vars(self).items()})

    def is_empty(self) -> bool:
        return not any(vars(self).values())


def _block(where: str, value: Any) -> str:
    if value not in BLOCKS:
        raise ValueError(f"{where} must be one of {', '.join(BLOCKS)}, not {_json.shown(value)}")
    return str(value)


# A part's name decides its type, whichever field it is in.
_PARTS: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys(("layer", "head", "expert", "first", "last"), _json.index),
    **dict.fromkeys(("token", "replace_with", "step"), _json.index),
    **dict.fromkeys(("factor", "bias", "scale", "strength"), _json.number),
    **dict.fromkeys(("name", "a", "b", "source"), _json.text),
    "block": _block,
    "all_positions": _json.flag,
}
_SCALARS = {"skip_layers": "layer", "zero_tensors": "name"}
_OBJECTS: dict[str, Any] = {"embed_edits": EmbedEdit, "steer": Steer, "patch": Patch}
_ARRAYS = {
    "zero_blocks": ("layer", "block"),
    "scale_blocks": ("layer", "block", "factor"),
    "scale_layers": ("layer", "factor"),
    "zero_heads": ("layer", "head"),
    "scale_heads": ("layer", "head", "factor"),
    "zero_neurons": ("layer", "first", "last"),
    "scale_neurons": ("layer", "first", "last", "factor"),
    "zero_experts": ("layer", "expert"),
    "scale_experts": ("layer", "expert", "factor"),
    "mask_tokens": ("first", "last"),
    "logit_bias": ("token", "bias"),
    "forced": ("step", "token"),
}


def read_field(field: str, values: Any) -> tuple[Any, ...]:
    items = enumerate(_json.array(field, values))
    return tuple(_read_item(field, f"{field}[{at}]", item) for at, item in items)


def write_field(field: str, items: tuple[Any, ...]) -> list[Any]:
    if field not in _OBJECTS:
        return list(items)
    return [
        {key: part for key, part in item._asdict().items() if part is not None} for item in items
    ]


def _read_item(field: str, where: str, item: Any) -> Any:
    if field in _SCALARS:
        return _PARTS[_SCALARS[field]](where, item)
    if field in _OBJECTS:
        return _read_object(where, item, _OBJECTS[field])
    names = _ARRAYS[field]
    if not isinstance(item, list | tuple) or len(item) != len(names):
        raise ValueError(f"{where} must be [{', '.join(names)}], not {_json.shown(item)}")
    parts = _read_parts(where, dict(zip(names, item, strict=True)))
    if "first" in parts and parts["first"] > parts["last"]:
        raise ValueError(f"{where}: first ({parts['first']}) is above last ({parts['last']})")
    return tuple(parts.values())


def _read_object(where: str, item: Any, kind: Any) -> Any:
    given = _json.members(where, item._asdict() if isinstance(item, kind) else item, kind._fields)
    for name in kind._fields:
        if name not in given and name not in kind._field_defaults:
            raise ValueError(f"{where} lacks the field {name!r}")
    return kind(**_read_parts(where, given))


def _read_parts(where: str, given: dict[str, Any]) -> dict[str, Any]:
    return {name: _PARTS[name](f"{where}: {name}", value) for name, value in given.items()}


def read_sampling(document: str | bytes) -> SamplingParams:
    what = "the sampling object"
    known = ("temperature", "top_k", "top_p", "seed", "forced")
    given = _json.members(what, _json.load(what, document), known)
    return SamplingParams(
        temperature=max(0.0, _json.number("temperature", given.get("temperature", 0))),
        top_k=_json.index("top_k", given.get("top_k", 0)),
        top_p=_json.number("top_p", given.get("top_p", 1)),
        seed=_json.index("seed", given["seed"], MAX_SEED) if "seed" in given else None,
        # Reversed, so that the first entry for a step wins.
        forced=dict(reversed(read_field("forced", given.get("forced", ())))),
    )
