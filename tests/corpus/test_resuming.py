"""A build goes on, or resumes, if its inputs have the same bytes, and only then."""

import itertools
import os
from pathlib import Path

import pytest

from atom_fast.corpus import CorpusError
from atom_fast.corpus._folder import Folder
from atom_fast.corpus._read import ReadTask
from atom_fast.corpus._write import WriteTask
from tests.corpus.support import assert_holds, build, json_lines, numbered, sizes, write

TEXTS = numbered(10)


@pytest.fixture(params=["a.jsonl", "a.txt"])
def job(request):
    """An input of several tasks, which is copied or read again in place, and its build."""
    is_text = request.param == "a.txt"
    path = write(request.param, "|".join(TEXTS) if is_text else json_lines(TEXTS))
    with sizes(IN_PLACE_BYTES=0, TASK_BYTES=100):
        yield path, lambda: build(path, shard_ids=150, separator="|" if is_text else None)


@pytest.fixture(params=[(ReadTask, "run"), (Folder, "publish")], ids=["at once", "at the end"])
def interrupted(job, request):
    def stop(*_):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(*request.param, stop)
        with pytest.raises(KeyboardInterrupt):
            job[1]()
    return job


def change_status(path, change):
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # The kernel's clock is coarse.
        change()
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def identities(pattern):
    return {(path.stat().st_ino, path.stat().st_mtime_ns) for path in Path("out").rglob(pattern)}


def replace(path, old, new):
    change_status(path, lambda: write(path, path.read_bytes().replace(old, new)))


@pytest.mark.parametrize(
    "change",
    [
        lambda path: os.utime(path, (1, 1)),
        lambda path: change_status(path, lambda: path.chmod(0o400)),
        lambda path: write("copy", path.read_bytes()).replace(path),
    ],
    ids=["touch", "chmod", "copy"],
)
def test_the_same_bytes_resume_and_keep_their_shards(interrupted, change):
    path, resume = interrupted
    written = identities("*.part")
    change(path)
    resume()
    assert_holds(TEXTS)
    assert identities("*.i16") >= written


def test_an_edit_whose_time_was_set_back_does_not_resume(interrupted):
    path, resume = interrupted
    replace(path, b"end", b"fin")
    with pytest.raises(CorpusError, match=f"{path} has changed.*--overwrite"):
        resume()


@pytest.fixture(params=[ReadTask, WriteTask])
def around_tasks(request, monkeypatch):
    """Takes what to do before and after each task of one pass, given how many came before."""
    run, numbers = request.param.run, itertools.count()

    def around(before, after=lambda _: None):
        def disturbed(*arguments):
            before(number := next(numbers))
            try:
                return run(*arguments)
            finally:
                after(number)

        monkeypatch.setattr(request.param, "run", disturbed)

    return around


def test_a_build_goes_on_however_often_its_input_is_touched(job, around_tasks):
    path, start = job
    around_tasks(lambda number: os.utime(path, (number, number)))
    assert start() == start()
    assert_holds(TEXTS)


def test_an_edit_stops_the_build_until_it_is_undone(job, around_tasks):
    path, start = job
    around_tasks(lambda number: number == 1 and replace(path, b"end", b"fin"))
    with pytest.raises(CorpusError, match=f"{path} changed during the build"):
        start()
    replace(path, b"fin", b"end")
    start()
    assert_holds(TEXTS)


def test_an_edit_that_is_undone_leaves_no_trace(job, around_tasks):
    path, start = job
    around_tasks(
        lambda number: number == 1 and replace(path, b"end", b"fin"),
        lambda number: number == 1 and replace(path, b"fin", b"end"),
    )
    start()
    assert_holds(TEXTS)
