"""One output's place in a grammar. An engine follows the text, and the rest is done here."""

import operator
from collections.abc import Iterable
from typing import Any, Protocol, SupportsIndex

import torch

from atom_fast._base.arguments import integer, items
from atom_fast._base.bitmask import set_bits, words_for
from atom_fast._base.errors import GrammarError
from atom_fast.grammar._vocabularies import Vocabulary

MAX_DRAFTS = 1024
MAX_FORCED_BYTES = 256
_FORMS_SHOWN = 5  # In an error message.


class Engine(Protocol):
    """Is never given EOS or a marker."""

    def fill(self, address: int, /) -> bool:
        """Writes the mask's words, EOS included. Returns whether any bit is set."""

    def accept(self, token: int, /) -> bool:
        """A refusal changes nothing."""

    def rollback(self, count: int, /) -> None: ...

    def fork(self) -> "Engine": ...

    def is_sentence(self) -> bool: ...

    def next_bytes(self) -> bytes:
        """Those that may come next, as far as the engine can tell."""

    def forced_bytes(self, most: int, /) -> bytes:
        """Up to `most` of the bytes that every sentence goes on with."""

    def next_token_forms(self) -> list[tuple[int, bool]]:
        """Those that may come next: an id, and whether it is negated."""


class Matcher:
    """Follows one output, a token at a time. `Grammar.matcher` makes one."""

    def __init__(self, engine: Engine, vocabulary: Vocabulary) -> None:
        self._engine, self._vocabulary = engine, vocabulary
        self._texts, self._eos_ids = vocabulary.tokens, vocabulary.eos_ids
        self._kept_from_engine = frozenset((*self._eos_ids, *vocabulary._markers))
        self._shape = (words_for(len(self._texts)),)
        self._tokens: list[int] = []
        self._is_finished = False

    @property
    def can_stop(self) -> bool:
        """Whether EOS is allowed."""
        return self._engine.is_sentence()

    @property
    def is_finished(self) -> bool:
        """Whether EOS was accepted. Only EOS may follow it."""
        return self._is_finished

    def bitmask(self, out: torch.Tensor | None = None) -> torch.Tensor:
        """int32 `[words]`: token t may come next if bit t % 32 of word t // 32 is set.

        `out` may be on any device. Words of it past the vocabulary's are cleared.
        """
        if out is None:
            out = torch.empty(self._shape, dtype=torch.int32, device="cpu")
        elif not (
            type(out) is torch.Tensor
            and out.shape == self._shape
            and out.dtype is torch.int32
            and out.is_cpu
            and out.is_contiguous()
        ):
            return self._copied_to(out)
        if not self._fill(out):
            raise GrammarError(f"the vocabulary cannot spell what comes next: {self._expected()}")
        return out

    def bitmasks(self, drafts: Iterable[SupportsIndex]) -> torch.Tensor:
        """int32 `[len(drafts) + 1, words]`: row j is the mask after the first j drafts.

        Rows after a refused draft, or after -1, allow nothing. The matcher stays where it is.
        """
        tokens = [integer("each draft", each, -1) for each in items("drafts", drafts, MAX_DRAFTS)]
        if (highest := max(tokens, default=0)) >= len(self._texts):
            raise GrammarError(f"token {highest} is outside the vocabulary of {len(self._texts):,}")
        masks = torch.zeros((len(tokens) + 1, *self._shape), dtype=torch.int32, device="cpu")
        self.bitmask(masks[0])
        accepted = len(self._tokens)
        try:
            for row, token in enumerate(tokens, 1):
                # A dead end is no error here, as the output may never take the draft before it.
                if token < 0 or not self._take(token) or not self._fill(masks[row]):
                    break
        finally:
            self.rollback(len(self._tokens) - accepted)
        return masks

    def forced_bytes(self) -> bytes:
        """The bytes that every sentence goes on with from here, or the first 256 of them.

        They end where there is a choice, the sentence may end, or a token form may come.
        """
        return self._engine.forced_bytes(MAX_FORCED_BYTES)

    def accept(self, token: SupportsIndex) -> None:
        """Raises `GrammarError`, and stays as it was, if the mask does not allow `token`."""
        token = operator.index(token)
        if not 0 <= token < len(self._texts):
            raise GrammarError(f"token {token} is outside the vocabulary of {len(self._texts):,}")
        if not self._take(token):
            raise self._refusal(token)

    def rollback(self, count: SupportsIndex) -> None:
        """Takes back the last `count` tokens."""
        count = operator.index(count)
        if not 0 <= count <= len(self._tokens):
            raise ValueError(f"cannot roll back {count} tokens: {len(self._tokens)} were accepted")
        kept = len(self._tokens) - count
        self._engine.rollback(
            sum(each not in self._kept_from_engine for each in self._tokens[kept:])
        )
        del self._tokens[kept:]
        self._is_finished = kept > 0 and self._tokens[-1] in self._eos_ids

    def fork(self) -> "Matcher":
        """A copy that goes its own way."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _engine=self._engine.fork(), _tokens=self._tokens.copy())
        return twin

    __copy__ = fork

    def __deepcopy__(self, memo: dict[int, Any]) -> "Matcher":
        return self.fork()

    def _fill(self, out: torch.Tensor) -> bool:
        """Returns whether the vocabulary has a way on."""
        if self._is_finished:
            set_bits(out.zero_().numpy(), self._eos_ids)
        elif not self._engine.fill(out.data_ptr()):
            return False
        elif self._vocabulary._markers and self._ends_a_character():
            set_bits(out.numpy(), self._vocabulary._markers)
        return True

    def _take(self, token: int) -> bool:
        if token not in self._kept_from_engine:
            is_allowed = not self._is_finished and self._engine.accept(token)
        elif token in self._eos_ids:
            is_allowed = self._is_finished = self._engine.is_sentence()
        else:
            is_allowed = self._ends_a_character()
        if is_allowed:
            self._tokens.append(token)
        return is_allowed

    def _copied_to(self, out: torch.Tensor) -> torch.Tensor:
        (words,) = self._shape
        if not isinstance(out, torch.Tensor):
            raise TypeError(f"out must be a tensor, not {type(out).__name__}")
        if out.dtype != torch.int32 or out.ndim != 1 or len(out) < words:
            found = f"{out.dtype} {list(out.shape)}"
            raise ValueError(f"out must be int32 [{words}] or longer, not {found}")
        out[:words] = self.bitmask()
        out[words:] = 0
        return out

    def _spells(self, token: int, start: bytes) -> bool:
        """Whether the token's text starts with these bytes."""
        return token < len(self._texts) and (self._texts[token] or b"").startswith(start)

    def _ends_a_character(self) -> bool:
        """For the id stream, where a token below 256 is that byte."""
        for length, token in enumerate(reversed(self._tokens[-4:]), 1):
            if not 0x80 <= token < 256:
                return token < 0x80 and length == 1
            if token >= 0xC0:  # Token forms can take bytes that are not UTF-8.
                text = bytes(self._tokens[-length:]).decode(errors="surrogateescape")
                return len(text) == 1 < length
        return False

    def _refusal(self, token: int) -> GrammarError:
        text = self._texts[token]
        starts_well = text and not self._is_finished and text[0] in self._engine.next_bytes()
        reason = "only its start fits the grammar" if starts_well else self._expected()
        return GrammarError(f"token {self._described(token)} is not allowed: {reason}")

    def _described(self, token: int) -> str:
        text = self._texts[token]
        shown = self._vocabulary._names.get(token) if text is None else text
        meaning = "EOS" if token in self._eos_ids else "no text" if shown is None else repr(shown)
        return f"{token} ({meaning:.80})"

    def _expected(self) -> str:
        if self._is_finished:
            return "the output has ended, so only EOS may follow"
        names = self._vocabulary._names
        texts = (self._texts[each] or names.get(each, "").encode() for each in self._tokens[-40:])
        text = b"".join(texts)[-40:]
        place = f"after {text.decode(errors='replace')!r}" if text else "at the start"
        following = self._engine.next_bytes()
        options = [f"a byte of {following!r:.120}"] * bool(following)
        forms = sorted(set(self._engine.next_token_forms()))
        for token, is_negated in forms[:_FORMS_SHOWN]:
            options.append(f"{'any token but' if is_negated else 'token'} {self._described(token)}")
        options += ["further tokens"] * (len(forms) > _FORMS_SHOWN) + ["EOS"] * self.can_stop
        return f"{place} the grammar needs {' or '.join(options) or 'other text'}"
