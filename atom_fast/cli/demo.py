"""`atom-fast demo`"""

import os
from typing import BinaryIO

import click

from atom_fast.cli._display import escape

_MOST_BYTES = 1 << 20


@click.command()
@click.argument("file", type=click.File("rb"), required=False)
def demo(file: BinaryIO | None) -> None:
    """Atomize a text, then decode from a language model.

    Each half is checked against the reference and timed. The text is the first megabyte of FILE,
    or else Python's language reference. The model, distilgpt2, is downloaded on first use (350 MB);
    without it, a byte n-gram model is counted from the text.
    """
    if file is None:
        source, text = "Python's language reference", _language_reference()
    else:
        source, text = escape(os.fsencode(getattr(file, "name", "-"))), file.read(_MOST_BYTES)
    if not text:
        raise ValueError(f"{source} is empty")

    from atom_fast.cli._demo import show_atomizer, show_sampler

    if not all([show_atomizer(source, text), show_sampler(text)]):
        raise click.ClickException("a fast path disagrees with the reference")


def _language_reference() -> bytes:
    from pydoc_data.topics import topics

    # The chapter on objects goes first: it opens with prose, not with grammar rules.
    names = sorted(topics, key=lambda name: name != "objects")
    return "\n".join(topics[name] for name in names).encode()
