"""What an earlier run left is kept if it still holds, and only then."""

import dataclasses
import hashlib
import json
import os
from pathlib import Path

import pytest

from atom_fast.corpus import CorpusError
from atom_fast.corpus._folder import Folder
from tests.corpus.support import assert_holds, build, json_lines, numbered, sizes, snapshot, write

TEXTS = numbered(10)


@pytest.fixture(params=["a.jsonl", "a.txt"])
def interrupted(request):
    """An input, whose build stopped with all shards written, and how to go on with it."""
    is_text = request.param == "a.txt"
    path = write(request.param, "|".join(TEXTS) if is_text else json_lines(TEXTS))

    def resume():
        return build(path, shard_ids=150, separator="|" if is_text else None)

    def stop(*_):
        raise KeyboardInterrupt

    with sizes(IN_PLACE_BYTES=0):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Folder, "publish", stop)
            with pytest.raises(KeyboardInterrupt):
                resume()
        yield path, resume


def change_status(path, change):
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # The kernel's clock is coarse.
        change()
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def identities(pattern):
    return {(path.stat().st_ino, path.stat().st_mtime_ns) for path in Path("out").rglob(pattern)}


def test_a_chmod_is_no_change(interrupted):
    path, resume = interrupted
    written = identities("*.part")
    change_status(path, lambda: path.chmod(0o400))
    resume()
    assert_holds(TEXTS)
    if path.suffix == ".jsonl":  # A text that is read in place has no copy to be compared with.
        assert identities("*.i16") == written


def test_an_edit_whose_time_was_set_back_is_not_taken_for_a_chmod(interrupted):
    path, resume = interrupted
    change_status(path, lambda: write(path, path.read_bytes().replace(b"end", b"fin")))
    resume()
    assert_holds([text.replace("end", "fin") for text in TEXTS])


def as_the_first_release_left_it(read, unknown, **settings):
    """Rewrites the manifest in `out`, with the fingerprint spelled out as that release made it."""
    message = "its suffix names no known format (--format gives one)"
    examples = ", ".join(
        f"Problem(cause='unknown_type', path={os.path.abspath(name)!a}, line=None, "
        f"message={message!a}, unit='line')"
        for name in unknown
    )
    skipped = {"unknown_type": len(unknown)} if unknown else {}
    tally = f"documents=0, empty=0, too_short=0, lines=0, skipped={skipped}, examples=[{examples}]"
    text, size = f"(Tally({tally}), 0)", 0
    for name in read:
        status = os.stat(name)
        size += status.st_size
        facts = status.st_size, status.st_mtime_ns, status.st_ctime_ns
        text += ascii((os.path.abspath(name), "jsonl", *facts))
    manifest = dataclasses.asdict(build(read))
    manifest["settings"].update(settings)
    fingerprint = hashlib.sha256(text.encode()).hexdigest()
    manifest["inputs"] = {"files": len(read), "bytes": size, "fingerprint": fingerprint}
    write("out/manifest.json", json.dumps(manifest))
    return snapshot()


@pytest.mark.filterwarnings("error")
def test_a_corpus_of_the_first_release_is_still_finished():
    write("in/a.jsonl", json_lines(TEXTS))
    unknown = [write("in/_SUCCESS", ""), write("in/b.zip", "")]
    options = {"skip_bad": True, "separator": "|", "field": "text"}
    before = as_the_first_release_left_it(["in/a.jsonl"], unknown, **options)
    build("in", **options)
    assert snapshot() == before
    write("in/a.jsonl", json_lines(TEXTS[1:]))
    with pytest.raises(CorpusError, match="another corpus"):
        build("in", **options)


def test_a_corpus_for_which_the_first_release_chose_other_files():
    read = [write(name, json_lines(TEXTS)) for name in ("in/.copy.jsonl", "in/a.jsonl")]
    before = as_the_first_release_left_it(read, [write("in/b.csv", "text\nb")], skip_bad=True)
    with pytest.warns(UserWarning, match="earlier release.*--overwrite"):
        build("in", skip_bad=True)
    assert snapshot() == before
