"""JSON Schema and regular expressions: llguidance, as an engine for `Matcher`."""

import contextlib
import copy
import ctypes
import json
import re
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from atom_fast._base.bitmask import Words, pack_bits, unpack_bits
from atom_fast._base.errors import GrammarError
from atom_fast._base.extras import import_extra
from atom_fast.grammar._schema import DEFINITIONS, corrected, fields_of, subschemas, unwrapped
from atom_fast.grammar._schema_lark import schema_lark
from atom_fast.grammar._vocabularies import Vocabulary

# Otherwise, where the grammar fixes the text, only one way to split it into tokens is allowed.
_LARK_OPTIONS = '%llguidance {"no_forcing": true}\n'
_MAX_TOKEN_BYTES = 1024  # Its trie panics on a longer one.
# Places in the Lark text that is made here, which the caller never saw.
_LARK_PLACES = re.compile(r"^at \d+\(\d+\): |\n +\d+ \| .*|\n<non-verbose/>.*", re.DOTALL)


def schema_engine(text: str, vocabulary: Vocabulary) -> "GuidedWalk":
    try:
        return _schema_walk(text, vocabulary)
    except GrammarError as error:
        with contextlib.suppress(RecursionError):
            if name := _field_at_fault(text, vocabulary, str(error)):
                raise GrammarError(f"in {name}: {error}") from None
        raise


def _field_at_fault(text: str, vocabulary: Vocabulary, message: str) -> str | None:
    """llguidance names no place, so this looks for a field that gives the same error alone."""
    root = unwrapped(json.loads(text))
    tables = {name: root[name] for name in DEFINITIONS if isinstance(root.get(name), dict)}
    for name, field in fields_of(root):
        used = set(map(id, subschemas(field, root)))
        alone = {"allOf": [field], "x-guidance": root["x-guidance"]}
        for kind, table in tables.items():
            alone[kind] = {key: each for key, each in table.items() if id(each) in used}
        try:
            _schema_walk(json.dumps(alone), vocabulary)
        except GrammarError as error:
            if str(error).partition("\n")[0] == message.partition("\n")[0]:  # Later lines vary.
                return name
    return None


def _schema_walk(text: str, vocabulary: Vocabulary) -> "GuidedWalk":
    try:
        lark = schema_lark(corrected(text))
    except (TypeError, AttributeError, RecursionError) as error:
        raise GrammarError(f"the schema is malformed: {error}") from None
    return GuidedWalk(lark, vocabulary, "the schema")


def regex_engine(pattern: str, vocabulary: Vocabulary) -> "GuidedWalk":
    if not isinstance(pattern, str):
        raise TypeError(f"pattern must be a str, not {type(pattern).__name__}")
    try:
        grammar = _llguidance().LLMatcher.grammar_from_regex(pattern)
    except ValueError as error:
        raise GrammarError(f"the pattern cannot be used: {error}") from None
    return GuidedWalk(json.loads(grammar)["grammars"][0]["lark_grammar"], vocabulary, "the pattern")


def _llguidance() -> Any:
    return import_extra("llguidance", "llguidance", "A grammar from a JSON Schema or a regex")


class _Alphabet:
    """llguidance's view of a vocabulary: our ids, then further texts, then an EOS of its own.

    The further texts are the single bytes, and what tokens mean at the start of an output.
    """

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        # llguidance never allows an empty token, and reads the byte FF as the mark of a special.
        self.tokens = [_usable(text) for text in vocabulary.tokens]
        if max(map(len, self.tokens)) > _MAX_TOKEN_BYTES:
            raise GrammarError(f"llguidance takes no token of over {_MAX_TOKEN_BYTES:,} bytes")
        ids = {text: token for token, text in enumerate(self.tokens)}

        def id_of(text: bytes) -> int:
            if text not in ids:
                ids[text] = len(self.tokens)
                self.tokens.append(text)
            return ids[text]

        self.byte_ids = [id_of(bytes([byte])) for byte in range(255)]
        self.first_ids = np.array([id_of(_usable(text)) for text in vocabulary._first_tokens])
        self.eos_token_id = id_of(b"\xff<eos>")
        self.texts = vocabulary._first_tokens, vocabulary.tokens
        # These pairs are for the first token and for later ones.
        self.usable = [pack_bits([bool(_usable(text)) for text in each]) for each in self.texts]
        self.empty = [pack_bits([text == b"" for text in each]) for each in self.texts]
        self.eos = pack_bits(np.isin(np.arange(len(vocabulary)), vocabulary.eos_ids))

    def __call__(self, text: bytes) -> list[int]:
        return [self.byte_ids[byte] for byte in text]


_KNOWN: "weakref.WeakKeyDictionary[Vocabulary, tuple[_Alphabet, Any]]" = weakref.WeakKeyDictionary()


class _Compiled:
    """Copies of `start` share its lexer, which grows with use and fails for good once full."""

    def __init__(self, lark: str, tokenizer: Any) -> None:
        self._lark, self._tokenizer = _LARK_OPTIONS + lark, tokenizer
        self.renew()

    def renew(self) -> None:
        llguidance = _llguidance()
        limits = llguidance.LLParserLimits(verbose_errors=False)
        self.start = llguidance.LLMatcher(self._tokenizer, self._lark, log_level=0, limits=limits)


class GuidedWalk:
    def __init__(self, lark: str, vocabulary: Vocabulary, subject: str) -> None:
        llguidance = _llguidance()
        if vocabulary not in _KNOWN:
            alphabet = _Alphabet(vocabulary)
            try:
                tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(alphabet))
            except ValueError as error:
                raise GrammarError(f"llguidance cannot use this vocabulary: {error}") from None
            _KNOWN[vocabulary] = alphabet, tokenizer
        self._alphabet, tokenizer = _KNOWN[vocabulary]
        self._compiled = _Compiled(lark, tokenizer)
        self._origin = self._compiled.start
        self._matcher = self._origin.deep_copy()
        self._matcher.compute_bitmask()  # Shows an empty language now.
        if self._matcher.is_error():
            raise GrammarError(f"{subject} cannot be used: {_error_of(self._matcher)}")
        self._history: list[int | None] = []  # In the alphabet's ids, with None for no text.

    def fill(self, address: int, /) -> bool:
        alphabet, is_later = self._alphabet, bool(self._history)
        found = self._mask()
        if not is_later:
            found = pack_bits(unpack_bits(found)[alphabet.first_ids])
        words = found[: len(alphabet.eos)] & alphabet.usable[is_later] | alphabet.empty[is_later]
        if self.is_sentence():
            words |= alphabet.eos
        ctypes.memmove(address, words.ctypes.data, words.nbytes)
        return bool(words.any())

    def accept(self, token: int, /) -> bool:
        text = self._alphabet.texts[bool(self._history)][token]
        if text == b"":
            self._history.append(None)
            return True
        if not _usable(text):
            return False
        own = token if self._history else int(self._alphabet.first_ids[token])
        # A full lexer refuses tokens in silence, and only a mask brings that out.
        is_taken = self._take(own) or (bool(unpack_bits(self._mask())[own]) and self._take(own))
        if is_taken:
            self._history.append(own)
        return is_taken

    def rollback(self, count: int, /) -> None:
        kept = len(self._history) - count
        texts = sum(token is not None for token in self._history[kept:])
        del self._history[kept:]
        # This must work after llguidance gave up, too. The next question then reads the history.
        if self._origin is self._compiled.start and not self._matcher.rollback(texts):
            self._compiled.renew()

    def fork(self) -> "GuidedWalk":
        twin = copy.copy(self)
        twin._matcher, twin._history = self._matcher.deep_copy(), self._history.copy()
        return twin

    def is_sentence(self) -> bool:
        return bool(self._ask(lambda matcher: matcher.is_accepting()))

    def next_bytes(self) -> bytes:
        return bytes(np.flatnonzero(unpack_bits(self._mask())[self._alphabet.byte_ids]).tolist())

    def forced_bytes(self, most: int, /) -> bytes:
        def forced(matcher: Any) -> bytes:
            # On a copy, because llguidance's parser moves past the bytes that it finds.
            found: bytes = matcher.deep_copy().compute_ff_bytes()
            if found:  # A full lexer hides choices in silence. A mask shows it, and is quick here.
                matcher.compute_bitmask()
            return found

        return bytes(self._ask(forced)[:most])

    def next_token_forms(self) -> list[tuple[int, bool]]:
        return []

    def _take(self, token: int) -> bool:
        return bool(self._ask(lambda matcher: matcher.try_consume_tokens([token])))

    def _mask(self) -> Words:
        return np.frombuffer(self._ask(lambda matcher: matcher.compute_bitmask()), np.int32)

    def _ask(self, question: Callable[[Any], Any]) -> Any:
        """Tries twice, as it may be other outputs that filled the lexer."""
        for _ in range(2):
            if self._origin is not self._compiled.start:
                self._origin = self._compiled.start
                self._matcher = self._origin.deep_copy()
                self._matcher.consume_tokens([each for each in self._history if each is not None])
            answer = question(self._matcher)
            if not self._matcher.is_error():
                return answer
            message = _error_of(self._matcher)
            self._compiled.renew()
        raise GrammarError(f"llguidance gave up: {message}")


def _error_of(matcher: Any) -> str:
    message = _LARK_PLACES.sub("", matcher.get_error()).strip()
    return "no text can match it" if message == "NoExtensionBias" else message[:500]


def _usable(text: bytes | None) -> bytes:
    return b"" if text is None or 0xFF in text else text
