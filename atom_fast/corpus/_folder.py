"""The output folder: whose it is, what a build may resume, and the order that makes it finished."""

import contextlib
import dataclasses
import fcntl
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from atom_fast import __version__
from atom_fast._base.files import UNFINISHED_SUFFIX, whole_file
from atom_fast._base.printable import printable
from atom_fast.corpus._manifest import MANIFEST_NAME, SHARD_NAME, Manifest
from atom_fast.corpus._problems import CorpusError

_UNFINISHED = ".unfinished"
_JOB_NAME = "job.json"
# There while the folder may hold only some of a corpus's shards. It outlives a discarded job.
_INCOMPLETE = ".incomplete"
_WORK_FORMAT = 2

# What the shards' bytes depend on: "settings" and "inputs". Unfinished work goes by "resumable", a
# fingerprint that a chmod leaves alone.
Job = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Folder:
    out: Path
    work: Path  # A new job gets a new one, which a stray worker of an older job cannot know.

    def waiting_shard(self, name: str) -> Path:
        return self.work / f"{name}.part"

    def has_shard(self, name: str, ids: int) -> bool:
        """Whether one that this job wrote is still there: waiting, or moved out before a kill."""
        was_moved = not (self.out / MANIFEST_NAME).exists() and _has_ids(self.out / name, ids)
        return _has_ids(self.waiting_shard(name), ids) or was_moved

    def publish(self, manifest: Manifest) -> None:
        names = [shard.file for shard in manifest.shards]
        waiting = [name for name in names if self.waiting_shard(name).exists()]
        (self.out / _INCOMPLETE).touch()
        (self.out / MANIFEST_NAME).unlink(missing_ok=True)
        _sync(self.out)
        for stale in set(_shard_names(self.out)) - (set(names) - set(waiting)):
            (self.out / stale).unlink()
        for name in waiting:
            self.waiting_shard(name).replace(self.out / name)
        _sync(self.out)
        write_json(self.out / MANIFEST_NAME, dataclasses.asdict(manifest), self.work)
        _sync(self.out)
        discard_work(self.out)


def is_output(out: Path, path: str) -> bool:
    """Whether a build in `out` makes `path`, which then is not among its inputs."""
    parent, name = os.path.split(path)
    is_ours = name in (MANIFEST_NAME, _UNFINISHED) or SHARD_NAME.match(name)
    if not (is_ours and out.exists() and out.samefile(parent)):
        return False
    if name == MANIFEST_NAME:
        try:
            Manifest.read(out)
        except CorpusError:
            message = f"{path} is an input, and the manifest would replace it: use another folder"
            raise CorpusError(printable(message)) from None
    return True


@contextlib.contextmanager
def locked(out: Path) -> Iterator[None]:
    """Makes the folder, and removes it again if it is new and stays empty."""
    is_new = not out.exists()
    if not (is_new or out.is_dir()):
        raise CorpusError(f"{printable(str(out))} is not a folder")
    out.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        descriptor = os.open(out, os.O_RDONLY)
        stack.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CorpusError(f"another build is running in {printable(str(out))}") from None
        except OSError:
            pass  # Some network file systems cannot lock a folder.
        try:
            yield
        finally:
            if is_new and not os.listdir(out):
                out.rmdir()


def finished_corpus(out: Path, job: Job, first_release: Callable[[], Job]) -> Manifest | None:
    """The corpus in `out` if it is this job's. Raises if anything else would be overwritten.

    `first_release` gives the job that the first release made of the same command.
    """
    unfinished = read_json(out / _UNFINISHED / _JOB_NAME)
    if (out / MANIFEST_NAME).exists():
        try:
            manifest = Manifest.read(out)
        except CorpusError:
            raise _occupied(out, f"a {MANIFEST_NAME} that this release cannot read") from None
        saved = dataclasses.asdict(manifest)
        if (change := _change(saved, job)) and _change(saved, first_release()):
            raise _occupied(out, f"another corpus: {change}")
        for shard in manifest.shards:
            if not _has_ids(out / shard.file, shard.ids):
                raise _occupied(out, f"this corpus, but {shard.file} is missing or damaged")
        if unfinished is None or not _change(unfinished, job):
            discard_work(out)
        return manifest
    change = None if unfinished is None else _change(unfinished, job)
    if change and _change(unfinished, first_release()):
        raise _occupied(out, f"an unfinished build of another corpus: {change}")
    if unfinished is None and _shard_names(out):
        raise _occupied(out, "shards with no manifest")
    return None


def start_or_resume(out: Path, job: Job, division: str) -> Folder:
    """Work is resumed only by the release that began it, and with the inputs divided alike."""
    job_path, method = out / _UNFINISHED / _JOB_NAME, [__version__, _WORK_FORMAT, division]
    saved = read_json(job_path)
    if saved is None or _change(saved, job) or saved["method"] != method:
        discard_work(out)
        saved = {**job, "method": method, "work": uuid.uuid4().hex}
        (job_path.parent / saved["work"]).mkdir(parents=True)
        write_json(job_path, saved)
    work = job_path.parent / saved["work"]
    for leftover in work.glob(f"*{UNFINISHED_SUFFIX}"):
        leftover.unlink(missing_ok=True)
    return Folder(out, work)


def is_unfinished(out: Path) -> bool:
    return (out / _UNFINISHED / _JOB_NAME).exists() or (out / _INCOMPLETE).exists()


def discard_work(out: Path) -> None:
    # With this gone first, what a kill leaves of the rest is never trusted.
    (out / _UNFINISHED / _JOB_NAME).unlink(missing_ok=True)
    shutil.rmtree(out / _UNFINISHED, ignore_errors=True)
    if (out / MANIFEST_NAME).exists():
        (out / _INCOMPLETE).unlink(missing_ok=True)


def _change(saved: Job, job: Job) -> str | None:
    for name, value in job["settings"].items():
        if (before := saved["settings"].get(name)) != value:
            return f"the setting {name} was {before!r}, and is now {value!r}"
    key = "resumable" if "resumable" in saved else "inputs"
    if saved[key] != job[key]:
        return "the inputs have changed in their paths, sizes or times"
    return None


def _occupied(out: Path, what: str) -> CorpusError:
    return CorpusError(printable(f"{out} holds {what}. Use another folder, or --overwrite"))


def _shard_names(out: Path) -> list[str]:
    return list(filter(SHARD_NAME.match, os.listdir(out)))


def _has_ids(path: Path, ids: int) -> bool:
    return path.exists() and path.stat().st_size == 2 * ids


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Not every file system can.
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_json(path: Path, value: Any, scratch: Path | None = None) -> None:
    with whole_file(path, scratch) as file:
        file.write(f"{json.dumps(value, indent=2)}\n".encode())


def read_json(path: Path) -> Any:
    """None if there is no such file."""
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
