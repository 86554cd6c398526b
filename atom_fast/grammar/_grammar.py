"""A grammar, compiled for one vocabulary."""

from collections.abc import Callable, Mapping
from typing import Any

from atom_fast import _native
from atom_fast._base.pickles import PickledByName
from atom_fast.grammar._llguidance import json_schema_engine, regex_engine, schema_engine
from atom_fast.grammar._matcher import Engine, Matcher
from atom_fast.grammar._network import compile_network
from atom_fast.grammar._processor import GrammarProcessor
from atom_fast.grammar._schema import schema_text
from atom_fast.grammar._vocabulary import Vocabulary, vocabulary_of
from atom_fast.reference import gbnf

_CACHE_BYTES = 128 << 20


class Grammar(PickledByName):
    """GBNF text whose rule `start` describes the whole output. Raises `GrammarError`."""

    def __init__(self, text: str, vocabulary: Vocabulary, start: str = "root") -> None:
        self._compile(_ebnf_engine, text, vocabulary, start, _CACHE_BYTES)

    @classmethod
    def from_json_schema(
        cls, schema: str | bool | Mapping[str, Any], vocabulary: Vocabulary
    ) -> "Grammar":
        """JSON that is valid under `schema`, through llguidance."""
        return _compiled(cls, schema_engine, schema_text(schema), vocabulary)

    @classmethod
    def from_regex(cls, pattern: str, vocabulary: Vocabulary) -> "Grammar":
        """Text that matches `pattern` from start to end, through llguidance."""
        return _compiled(cls, regex_engine, pattern, vocabulary)

    @property
    def vocabulary(self) -> Vocabulary:
        return self._vocabulary

    @property
    def _is_json(self) -> bool:
        return self._recipe[0] in (json_schema_engine, schema_engine)

    def matcher(self) -> Matcher:
        """A matcher at the start of an output."""
        return Matcher(self._engine.fork(), self._vocabulary)

    def logits_processor(self) -> GrammarProcessor:
        """A callable from `(ids, scores)` to masked scores, as `model.generate` takes."""
        return GrammarProcessor(self.matcher())

    def __getstate__(self) -> dict[str, Any]:
        make, *arguments = self._recipe
        kind = next(kind for kind, each in _ENGINES.items() if each is make)
        return {"kind": kind, "arguments": arguments}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._compile(_ENGINES[state["kind"]], *state["arguments"])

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


class GrammarSampler(PickledByName):
    """torch-grammar's interface. `tokenizer` may also be a `Vocabulary`."""

    def __init__(self, text: str, start_rule_name: str, tokenizer: Any) -> None:
        self._grammar = Grammar(text, vocabulary_of(tokenizer), start_rule_name)

    def logits_processor(self) -> GrammarProcessor:
        """A callable from `(ids, scores)` to masked scores, for one generation."""
        return self._grammar.logits_processor()


# The first release's pickles name this function and the three engines' makers, with their files.
def _compiled(cls: type[Grammar], *recipe: Any) -> Grammar:
    grammar = object.__new__(cls)
    grammar._compile(*recipe)
    return grammar


def _ebnf_engine(text: str, vocabulary: Vocabulary, start: str, cache_bytes: int) -> Engine:
    network = compile_network(gbnf.parse(text, start), vocabulary)
    return _native.GrammarWalk(network, *vocabulary._tables, cache_bytes)


_ENGINES: dict[str, Callable[..., Engine]] = {
    "gbnf": _ebnf_engine,
    "json_schema": json_schema_engine,
    "json_schema-v2": schema_engine,
    "regex": regex_engine,
}
