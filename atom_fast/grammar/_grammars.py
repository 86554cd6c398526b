"""A grammar, compiled for one vocabulary."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from atom_fast import _migrations, _native
from atom_fast._base.pickles import PickledByName
from atom_fast.grammar._guided import GuidedWalk, regex_engine, schema_engine
from atom_fast.grammar._matcher import Engine, Matcher
from atom_fast.grammar._network import compile_network
from atom_fast.grammar._processor import GrammarProcessor
from atom_fast.grammar._schema import is_model, kind_of, schema_text
from atom_fast.grammar._vocabularies import GrammarError, Vocabulary, vocabulary_of
from atom_fast.reference import gbnf

_CACHE_BYTES = 128 << 20
_ESCAPES = {code: f"\\x{code:02X}" for code in (*range(0x20), *b'"\\')}


class Grammar(PickledByName):
    """GBNF text whose rule `start` describes the whole output. Raises `GrammarError`."""

    def __init__(self, text: str, vocabulary: Vocabulary, start: str = "root") -> None:
        self._compile("gbnf", text, vocabulary, start, _CACHE_BYTES)

    @classmethod
    def from_choices(cls, choices: Iterable[str], vocabulary: Vocabulary) -> "Grammar":
        """Exactly one of these texts."""
        if isinstance(choices, str | bytes) or not isinstance(choices, Iterable):
            raise TypeError(f"choices must be a list of texts, not {choices!r:.60}")
        literals = []
        for number, choice in enumerate(choices):
            if not isinstance(choice, str):
                raise TypeError(f"choice {number} must be a str, not {choice!r:.60}")
            if re.search("[\ud800-\udfff]", choice):
                raise GrammarError(f"choice {number} is not valid Unicode: it has a lone surrogate")
            literals.append(f'"{choice.translate(_ESCAPES)}"')
        if not literals:
            raise GrammarError("choices is empty: an output needs at least one")
        return cls(f"root ::= {' | '.join(literals)}", vocabulary)

    @classmethod
    def from_json_schema(
        cls, schema: str | bool | Mapping[str, Any] | type, vocabulary: Vocabulary
    ) -> "Grammar":
        """JSON that is valid under `schema`, which may be a Pydantic model. Needs llguidance."""
        if is_model(schema):
            from atom_fast.grammar._pydantic import model_schema

            schema = model_schema(schema)
        return cls._of("json_schema-v2", schema_text(schema), vocabulary)

    @classmethod
    def from_regex(cls, pattern: str, vocabulary: Vocabulary) -> "Grammar":
        """Text that matches `pattern` from start to end, through llguidance."""
        return cls._of("regex", pattern, vocabulary)

    @property
    def vocabulary(self) -> Vocabulary:
        return self._vocabulary

    @property
    def _is_json(self) -> bool:
        return self._kind.startswith("json_schema")

    def matcher(self) -> Matcher:
        """A matcher at the start of an output."""
        return Matcher(self._engine.fork(), self._vocabulary)

    def logits_processor(self) -> GrammarProcessor:
        """A callable from `(ids, scores)` to masked scores, as `model.generate` takes."""
        return GrammarProcessor(self.matcher())

    def __getstate__(self) -> dict[str, Any]:
        return {"kind": self._kind, "arguments": self._arguments}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._compile(state["kind"], *state["arguments"])

    @classmethod
    def _of(cls, kind: str, *arguments: Any) -> "Grammar":
        grammar = object.__new__(cls)
        grammar._compile(kind, *arguments)
        return grammar

    def _compile(self, kind: str, source: Any, vocabulary: Vocabulary, *options: Any) -> None:
        if not isinstance(vocabulary, Vocabulary):
            given = type(vocabulary).__name__
            raise TypeError(f"expected a Vocabulary, not {given}: see Vocabulary.from_tokenizer")
        self._kind, self._arguments = kind, [source, vocabulary, *options]
        self._engine, self._vocabulary = _ENGINES[kind](*self._arguments), vocabulary

    @classmethod
    def _with_cache_bytes(cls, text: str, vocabulary: Vocabulary, limit: int) -> "Grammar":
        return cls._of("gbnf", text, vocabulary, "root", limit)

    def _cache_bytes(self) -> int:
        assert isinstance(self._engine, _native.GrammarWalk)
        return self._engine.cache_bytes()


class GrammarSampler(PickledByName):
    """torch-grammar's interface. `tokenizer` may also be a `Vocabulary`."""

    def __init__(self, text: str, start_rule_name: str, tokenizer: Any) -> None:
        self._grammar = Grammar(text, vocabulary_of(tokenizer), start_rule_name)

    def logits_processor(self) -> GrammarProcessor:
        """A callable from `(ids, scores)` to masked scores, for one generation."""
        return self._grammar.logits_processor()


def grammar_of(given: Any, vocabulary: Vocabulary) -> Grammar:
    """From GBNF text, a JSON Schema as a mapping, or a Pydantic model."""
    if isinstance(given, str):
        return Grammar(given, vocabulary)
    if isinstance(given, Mapping) or is_model(given):
        return Grammar.from_json_schema(given, vocabulary)
    kinds = "a Grammar, GBNF text, a JSON Schema dict or a Pydantic model class"
    raise TypeError(f"grammar must be {kinds}, not {kind_of(given)}")


def _gbnf_engine(text: str, vocabulary: Vocabulary, start: str, cache_bytes: int) -> Engine:
    network = compile_network(gbnf.parse(text, start), vocabulary)
    return _native.GrammarWalk(network, *vocabulary._tables, cache_bytes)


# By the kind that a pickle holds.
_ENGINES: dict[str, Callable[..., Engine]] = {
    "gbnf": _gbnf_engine,
    "json_schema": functools.partial(_migrations.schema_engine_v1, schema_engine, GuidedWalk),
    "json_schema-v2": schema_engine,
    "regex": regex_engine,
}
