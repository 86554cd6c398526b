"""The texts that a caller gives, checked."""

from collections.abc import Iterable, Iterator

Texts = str | Iterable[str]


def checked_texts(texts: Texts, name: str) -> Iterator[str]:
    """Those that are not empty. Raises at the end if there was none."""
    if not isinstance(texts, Iterable) or isinstance(texts, bytes | dict):
        raise TypeError(f"{name} must be a str or several, not {type(texts).__name__}")
    has_text = False
    for index, text in enumerate([texts] if isinstance(texts, str) else texts):
        if not isinstance(text, str):
            raise TypeError(f"{name}[{index}] must be a str, not {type(text).__name__}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"{name}[{index}] has a lone surrogate at {error.start}") from None
        if text:
            has_text = True
            yield text
    if not has_text:
        raise ValueError(f"there is no text in {name}")
