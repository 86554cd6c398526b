"""All that is needed only to resume a stream that was saved as `packet-stream-v1`."""

import hashlib
import os
import re

from atom_fast.atoms._stream_files import Listed, Record, StreamFiles, parsed, refuse

VERSION = "packet-stream-v1"
_SAMPLED_BYTES, _BLOCK = 1 << 30, 1 << 16
_PASSED_OVER = re.compile(
    r"(?i:readme|(un)?licen[cs]e|copying|copyright|notice|citation|changelog|changes|contributing"
    r"|authors|contributors|patents)|(LICEN[CS]E|COPYING)[-_][A-Za-z]+[-\d.]*|[A-Z]+-LICEN[CS]E"
    r"|(LICEN[CS]E|COPYING)\.(LESSER|LIB|MIT|BSD|APACHE|L?GPL)[-\d.]*|CITATION\.(cff|bib)"
)


def listing_of_v1(listing: list[Listed]) -> list[Listed]:
    """That version passed over files such as `authors` and `LICENSE`, unless they were named."""
    return [
        each
        for each in listing
        if not (each.source and _PASSED_OVER.fullmatch(os.path.basename(each.path)))
    ]


def records_from_v1(saved: list[Record], files: StreamFiles) -> list[Record]:
    """Checks its digests, which cover about 1 GiB of evenly spaced blocks, and makes whole ones."""
    files.check_names_and_sizes(saved)
    step = max(1, -(-sum(files.sizes) // _SAMPLED_BYTES)) * _BLOCK
    changed = []
    for file, record in zip(files.known, saved, strict=True):
        digest, last = hashlib.sha256(), max(0, file.size - 1) // _BLOCK * _BLOCK
        for offset in (*range(0, last, step), last):
            digest.update(file.read(offset, _BLOCK))
        if digest.hexdigest()[:16] != record.digest:
            changed.append(file.path)
    refuse(changed=changed)
    return parsed(files.lines(files.known))
