"""A grammar, compiled for one vocabulary."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from atom_fast import _gbnf, _native
from atom_fast.grammar._matcher import Engine, Matcher
from atom_fast.grammar._network import compile_network
from atom_fast.grammar._vocabulary import Vocabulary

if TYPE_CHECKING:
    from atom_fast.grammar._processor import GrammarProcessor

_CACHE_BYTES = 128 << 20


class Grammar:
    """GBNF text whose rule `start` describes the whole output. Raises `GrammarError`."""

    __module__ = "atom_fast.grammar"

    def __init__(self, text: str, vocabulary: Vocabulary, start: str = "root") -> None:
        self._compile(_ebnf_engine, text, vocabulary, start, _CACHE_BYTES)

    @classmethod
    def from_json_schema(
        cls, schema: str | bool | Mapping[str, Any], vocabulary: Vocabulary
    ) -> "Grammar":
        """JSON that is valid under `schema`, through llguidance."""
        from atom_fast.grammar._llguidance import json_schema_engine, schema_text

        return _compiled(cls, json_schema_engine, schema_text(schema), vocabulary)

    @classmethod
    def from_regex(cls, pattern: str, vocabulary: Vocabulary) -> "Grammar":
        """Text that matches `pattern` from start to end, through llguidance."""
        from atom_fast.grammar._llguidance import regex_engine

        return _compiled(cls, regex_engine, pattern, vocabulary)

    @property
    def vocabulary(self) -> Vocabulary:
        return self._vocabulary

    def matcher(self) -> Matcher:
        """A matcher at the start of an output."""
        return Matcher(self._engine.fork(), self._vocabulary)

    def logits_processor(self) -> "GrammarProcessor":
        """A callable from `(ids, scores)` to masked scores, as `model.generate` takes."""
        from atom_fast.grammar._processor import GrammarProcessor

        return GrammarProcessor(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _compiled, (type(self), *self._recipe)

    def _compile(
        self, make: Callable[..., Engine], source: Any, vocabulary: Vocabulary, *options: Any
    ) -> None:
        if not isinstance(vocabulary, Vocabulary):
            kind = type(vocabulary).__name__
            raise TypeError(f"expected a Vocabulary, not {kind}: see Vocabulary.from_tokenizer")
        self._engine = make(source, vocabulary, *options)
        self._vocabulary, self._recipe = vocabulary, (make, source, vocabulary, *options)

    @classmethod
    def _with_cache_bytes(cls, text: str, vocabulary: Vocabulary, limit: int) -> "Grammar":
        return _compiled(cls, _ebnf_engine, text, vocabulary, "root", limit)

    def _cache_bytes(self) -> int:
        assert isinstance(self._engine, _native.GrammarWalk)
        return self._engine.cache_bytes()


def _compiled(cls: type[Grammar], *recipe: Any) -> Grammar:
    grammar = object.__new__(cls)
    grammar._compile(*recipe)
    return grammar


def _ebnf_engine(text: str, vocabulary: Vocabulary, start: str, cache_bytes: int) -> Engine:
    network = compile_network(_gbnf.parse(text, start))
    return _native.GrammarWalk(network, *vocabulary._tables, cache_bytes)
