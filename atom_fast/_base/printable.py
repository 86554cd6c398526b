"""Users' text, made safe to show."""

import re

# Controls, the marks that reorder a line, and surrogates, which stand for bytes that were not text.
_STEERING = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, keep: str = "") -> str:
    """`text` with an escape for each character that could steer a terminal and is not in `keep`."""
    return _STEERING.sub(
        lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text
    )
