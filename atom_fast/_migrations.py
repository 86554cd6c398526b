"""All that exists only so that the pickles and states of earlier releases load.

`atom_fast` imports this first, so it imports nothing of the package. Like `pickle`, it finds a
class by its name when a pickle asks for it.
"""

import functools
import hashlib
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pkgutil import resolve_name
from types import ModuleType
from typing import Any, TypeVar

_Engine = TypeVar("_Engine")

# Pickles of 15c5930, which name classes and functions by the modules that held them.


def _restored(cls: Any, **state: Any) -> Any:
    instance = object.__new__(cls)
    instance.__setstate__(state)
    return instance


def _grammar(cls: type, kind: str, *arguments: Any) -> Any:
    return _restored(cls, kind=kind, arguments=arguments)


def _vocabulary(cls: type, *parts: Any) -> Any:
    names = ("tokens", "eos_ids", "first_tokens", "markers", "pad_id")
    return _restored(cls, **dict(zip(names, parts, strict=True)))


class _Attributes(dict[str, Any]):
    """Loads a pickled object as the dict of its attributes."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.update(state)


class Place:
    """Loads as the `Position` that replaced it in `reference.grammar`."""

    def __new__(
        cls, row: object, partial: bytes, has_begun: bool, ended_character: bool, is_finished: bool
    ) -> Any:
        position = resolve_name("atom_fast.reference.grammar:Position")
        last_bytes = b" " if ended_character else partial
        return position({partial: row}, has_begun, last_bytes, is_finished)


# Modules that are gone, and how to get what each name in them now stands for.
FORMER_MODULES: dict[str, dict[str, Callable[[], object]]] = {
    "_gbnf": {"Characters": lambda: resolve_name("atom_fast.reference.gbnf:Characters")},
    "decoding._logits_processor": {"_Run": lambda: _Attributes},
    "grammar._grammar": {"_compiled": lambda: _grammar, "_ebnf_engine": lambda: "gbnf"},
    "grammar._llguidance": {
        "json_schema_engine": lambda: "json_schema",
        "regex_engine": lambda: "regex",
    },
    "grammar._vocabulary": {"_built": lambda: _vocabulary},
    "scoring._merging_tokenizer": {
        "MergingTokenizer": lambda: resolve_name("atom_fast:MergingTokenizer")
    },
}

# Where those pickles look for each class that `torch.load` could be allowed to make.
_FORMER_HOMES = {
    "atoms": ("AtomBatch", "AtomPacket", "AtomTokenizer", "Atomizer", "Spans"),
    "corpus": ("CorpusDataset", "CorpusError", "Manifest", "Shard"),
    "decoding": ("Completion", "Delta", "Intervention", "SamplerLogitsProcessor"),
    "grammar": ("GrammarError",),
    "sampling": ("Sampler", "SamplingError", "SamplingParams"),
    "scoring": ("Score",),
    "scoring._merging_tokenizer": ("MergingTokenizer",),
}


def add_former_modules() -> None:
    for path, names in FORMER_MODULES.items():
        module = sys.modules[f"atom_fast.{path}"] = ModuleType(f"atom_fast.{path}")
        vars(module).update(__file__=__file__, __getattr__=functools.partial(_former_name, names))


def _former_name(names: Mapping[str, Callable[[], object]], name: str) -> object:
    if name not in names:
        raise AttributeError(name)
    return names[name]()


def former_classes(blank: Callable[..., object]) -> Iterator[tuple[type, str]]:
    """For `add_safe_globals`: each former name, with a class that calls `blank(name, *args)`."""

    def new(cls: type, *arguments: object) -> object:
        return blank(cls.__name__, *arguments)

    for home, names in _FORMER_HOMES.items():
        for name in names:
            yield type(name, (), {"__new__": new}), f"atom_fast.{home}.{name}"


# Grammars of the kind `json_schema`, which 15c5930 and e897d74 gave to llguidance unchecked.


def schema_engine_v1(
    checked: Callable[..., _Engine], from_lark: Callable[..., _Engine], text: str, vocabulary: Any
) -> _Engine:
    """A stored grammar must load even if its schema is refused today."""
    try:
        return checked(text, vocabulary)
    except resolve_name("atom_fast:GrammarError") as refusal:
        warnings.warn(f"this stored grammar may break its schema: {refusal}", stacklevel=1)
        return from_lark(f"start: %json {text}", vocabulary, "the schema")


# `packet-stream-v1`

STREAM_V1 = "packet-stream-v1"
_SAMPLED_BYTES, _BLOCK = 1 << 30, 1 << 16
_PASSED_OVER = (
    r"(?i:readme|(un)?licen[cs]e|copying|copyright|notice|citation|changelog|changes|contributing"
    r"|authors|contributors|patents)|(LICEN[CS]E|COPYING)[-_][A-Za-z]+[-\d.]*|[A-Z]+-LICEN[CS]E"
    r"|(LICEN[CS]E|COPYING)\.(LESSER|LIB|MIT|BSD|APACHE|L?GPL)[-\d.]*|CITATION\.(cff|bib)"
)


def stream_listing_v1(listing: Sequence[Any]) -> list[Any]:
    """That version passed over files such as `authors` and `LICENSE`, unless they were named."""
    return [
        each
        for each in listing
        if not (each.source and re.fullmatch(_PASSED_OVER, os.path.basename(each.path)))
    ]


def changed_since_stream_v1(files: Sequence[Any], records: Sequence[Any]) -> list[str]:
    """The paths that fail its digests, which cover about 1 GiB of evenly spaced blocks."""
    step = max(1, -(-sum(file.size for file in files) // _SAMPLED_BYTES)) * _BLOCK
    changed = []
    for file, record in zip(files, records, strict=True):
        digest, last = hashlib.sha256(), max(0, file.size - 1) // _BLOCK * _BLOCK
        for offset in (*range(0, last, step), last):
            digest.update(file.read(offset, _BLOCK))
        if digest.hexdigest()[:16] != record.digest:
            changed.append(file.path)
    return changed


# `lanes-v1`


def lanes_state(state: Mapping[str, Any], ids: Any) -> Mapping[str, Any]:
    """As `lanes-v2`. Version 1 knew bare shards by 64 samples of 4,096 ids, built ones as now."""
    if state.get("version") != "lanes-v1":
        return state
    import numpy as np  # Too slow for `import atom_fast`.

    digest, sample = hashlib.sha256(), np.empty(min(4096, len(ids)), "<i2")
    for number in range(64):
        ids.read((len(ids) - len(sample)) * number // 63, sample)
        digest.update(sample.tobytes())
    is_same = state.get("fingerprint") == digest.hexdigest()
    renewed = {"fingerprint": ids.fingerprint()} if is_same else {}
    return {**state, "version": "lanes-v2", **renewed}
