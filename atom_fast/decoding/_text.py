"""Turns tokens into text as they come, in time linear in their number."""

import functools
from collections.abc import Iterable
from typing import Any, NoReturn, SupportsIndex

from atom_fast._adapters.tokenizer_kinds import check_tokenizer
from atom_fast._adapters.tokenizers import adapted
from atom_fast._base.arguments import integer, items
from atom_fast.decoding._stops import Stops, search_for
from atom_fast.decoding._stops import checked_stops as checked_stops

_REPLACEMENT = "\ufffd"  # What the start of a character decodes to, and also a character itself.
_LONGEST_CHARACTER = 4  # In bytes, and so in tokens.
_MOST_BEFORE = 2 * _LONGEST_CHARACTER
_MAX_ID = (1 << 31) - 1


class TextStream:
    """The text of one output, a token at a time. It ends before the first of the `stop` strings.

    `prompt` holds the ids that the output continues. Its text is neither returned nor searched.
    A special token adds no text, but a stop string may hold its name.
    """

    def __init__(
        self, tokenizer: Any, prompt: Iterable[SupportsIndex] = (), stop: Stops = ()
    ) -> None:
        if not hasattr(tokenizer, "decode"):  # `generate` takes stand-ins that have little else.
            check_tokenizer(tokenizer)
        if isinstance(prompt, str | bytes):
            raise TypeError("prompt must be token ids, not text: encode it first")
        ids = [integer("each id of prompt", each, 0, _MAX_ID) for each in items("prompt", prompt)]
        self._stops = checked_stops(stop)
        self._search = search_for(self._stops)
        self._decoder = _Decoder(tokenizer, ids)
        self._state = 0
        # The state's characters, which may yet become a stop string. Those of a name are "".
        self._held: list[str] = []
        self._stopped = self._is_finished = False

    @classmethod
    def _of_sentence(cls, tokenizer: Any, stop: Stops = ()) -> "TextStream":
        """For a grammar's sentence. It stands alone, and shows the special tokens it holds."""
        stream = cls(tokenizer, stop=stop)
        stream._decoder = _Decoder(tokenizer, [], specials=True)
        return stream

    @property
    def stopped(self) -> bool:
        """Whether a stop string has ended the text."""
        return self._stopped

    def push(self, token: SupportsIndex) -> str:
        """The text that is now certain, which may be none. After a stop string it is always ""."""
        token = integer("token", token, 0, _MAX_ID)
        if self._is_finished:
            raise ValueError("the stream is finished: make a new TextStream for more tokens")
        if self._stopped:
            return ""
        text = self._released(new := self._decoder.add(token))
        if self._stops and not new:
            name = self._decoder.hidden_name(token)
            if name and any(name in stop for stop in self._stops):
                text = self._released(self._decoder.flush())
                return text if self._stopped else text + self._released(name, is_shown=False)
        # A token may complete a stop string, and go on into a character that has to wait.
        waiting = self._decoder.rest().rstrip(_REPLACEMENT)
        if waiting and not self._stopped and self._search.read(self._state, waiting)[1] is not None:
            text += self._released(waiting)
        return text

    def finish(self) -> str:
        """Ends the stream, and returns the text that was held back."""
        is_over, self._is_finished = self._is_finished or self._stopped, True
        if is_over:
            return ""
        text = self._released(self._decoder.rest())
        return text if self._stopped else text + "".join(self._held)

    def __reduce__(self) -> NoReturn:
        raise TypeError("cannot pickle or copy a TextStream: push its tokens into a new one")

    def _released(self, new: str, *, is_shown: bool = True) -> str:
        self._state, start = self._search.read(self._state, new)
        self._stopped = start is not None
        end = len(self._held) + (
            len(new) - self._search.lengths[self._state] if start is None else start
        )
        self._held += new if is_shown else [""] * len(new)
        text = "".join(self._held[:end])
        del self._held[:end]
        return text


class _Decoder:
    """Decodes new tokens after the last ones that gave text, since a decoder looks back.

    The text continues `prompt`: the two together are the decoding of all the ids.
    """

    def __init__(self, tokenizer: Any, prompt: list[int], *, specials: bool = False) -> None:
        self._tokenizer = adapted(tokenizer)
        self._decode = functools.partial(self._tokenizer.decode, specials=specials)
        self._held: list[int] = []
        self._held_text = ""
        self._settle(self._end_of(prompt))

    def add(self, token: int) -> str:
        text = self._text_of([*self._held, token])
        if text == self._held_text and self._tokenizer.is_never_text(token):
            return ""  # No decoder looks back to it.
        self._held.append(token)
        self._held_text = text
        if not text.endswith(_REPLACEMENT) or self._is_whole(token):
            return self.flush()
        return self._release_oldest() if len(self._held) == _LONGEST_CHARACTER else ""

    def flush(self) -> str:
        """Gives up the text that is held back."""
        text = self._held_text
        # ByT5 decodes the start of a character to nothing, so those tokens are kept too.
        self._settle(self._held if text else (self._before + self._held)[-_MOST_BEFORE:])
        self._held, self._held_text = [], ""
        return text

    def hidden_name(self, token: int) -> str:
        """The name of a special token that adds no text, and otherwise ""."""
        return "" if self._decode([token]) else self._tokenizer.decode([token], specials=True)

    def rest(self) -> str:
        """The text of the tokens that are held back."""
        return self._held_text

    def _settle(self, tokens: list[int]) -> None:
        self._before, self._before_text = tokens, self._decode(tokens)

    def _text_of(self, tokens: list[int]) -> str:
        text, known = self._decode(self._before + tokens), self._before_text
        if not text.startswith(known):  # A prompt of ids may end inside a character.
            known = known.removesuffix(_REPLACEMENT)
        return text[len(known) :] if text.startswith(known) else self._decode(tokens)

    def _is_whole(self, token: int) -> bool:
        """Whether the token is how the tokenizer writes its text, so that no byte of it waits."""
        *lead, last = self._tokenizer.text_ids(self._decode([token])).tolist() or [None]
        return bool(last == token) and not self._decode(lead)

    def _release_oldest(self) -> str:
        """Every character that starts in the oldest held token has ended by now, or never will."""
        given = len(self._decode(self._before + self._held)) - len(self._held_text)
        oldest, *self._held = self._held
        # A character's start counts as one character, as it will once it is whole.
        length = max(0, len(self._decode([*self._before, oldest])) - given)
        text, self._held_text = self._held_text[:length], self._held_text[length:]
        self._settle([*self._before, oldest][-_LONGEST_CHARACTER:])
        self._before_text = self._decode(self._before + self._held)[: len(self._before_text)]
        return text

    def _end_of(self, prompt: list[int]) -> list[int]:
        """Enough of the last tokens to hold some text, and to start on a whole character."""
        count = 1
        while count < len(prompt) and self._decode(prompt[-count:])[:1] in ("", _REPLACEMENT):
            count += 1 if count < 2 * _LONGEST_CHARACTER else count
        return prompt[-count:]
