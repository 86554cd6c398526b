"""The output folder: whose it is, what a build may resume, and the order that makes it finished."""

import contextlib
import dataclasses
import fcntl
import json
import os
import shutil
import uuid
from collections.abc import Iterator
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
_WORK_FORMAT = 3

OTHER_INPUTS = "the inputs have other paths or bytes, or another release read them"

# What the shards' bytes depend on: "settings" and "inputs", as the manifest has them. "digests" has
# the stamp and the digest of each input. A fingerprint is 32 digits for the inputs' bytes, and
# then 32 for their stamps.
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


def finished_corpus(out: Path, settings: dict[str, Any]) -> Manifest | None:
    """The corpus in `out`, if there is one. Raises if it is damaged, or has other settings."""
    if not (out / MANIFEST_NAME).exists():
        return None
    try:
        manifest = Manifest.read(out)
    except CorpusError:
        raise occupied(out, f"a {MANIFEST_NAME} that this release cannot read") from None
    if change := _other_setting(manifest.settings, settings):
        raise occupied(out, f"another corpus: {change}")
    for shard in manifest.shards:
        if not _has_ids(out / shard.file, shard.ids):
            raise occupied(out, f"a corpus, but {shard.file} is missing or damaged")
    unfinished = unfinished_job(out)
    if not unfinished or (unfinished["settings"], unfinished["inputs"]) == (
        manifest.settings,
        manifest.inputs,
    ):
        discard_work(out)  # A kill came just after the manifest was written.
    return manifest


def unfinished_job(out: Path) -> Job:
    """Empty if there is none."""
    return read_json(out / _UNFINISHED / _JOB_NAME) or {}


def check_free(out: Path, job: Job) -> None:
    """Raises if a folder with no manifest holds anything that this job would overwrite."""
    unfinished = unfinished_job(out)
    if unfinished and (change := _change(unfinished, job)):
        raise occupied(out, f"an unfinished build of another corpus: {change}")
    if not unfinished and _shard_names(out):
        raise occupied(out, "shards with no manifest")


def start_or_resume(out: Path, job: Job, division: str) -> Folder:
    """Work is resumed only by the release that began it, and with the inputs divided alike."""
    job_path, method = out / _UNFINISHED / _JOB_NAME, [__version__, _WORK_FORMAT, division]
    saved = read_json(job_path)
    if saved is None or _change(saved, job) or saved["method"] != method:
        discard_work(out)
        saved = {"method": method, "work": uuid.uuid4().hex}
        (job_path.parent / saved["work"]).mkdir(parents=True)
    write_json(job_path, {**saved, **job})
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


def _other_setting(saved: dict[str, Any], settings: dict[str, Any]) -> str | None:
    for name in {**settings, **saved}:
        if (before := saved.get(name)) != (value := settings.get(name)):
            return f"the setting {name} was {before!r}, and is now {value!r}"
    return None


def _change(saved: Job, job: Job) -> str | None:
    if change := _other_setting(saved["settings"], job["settings"]):
        return change
    if saved["inputs"]["fingerprint"][:32] == job["inputs"]["fingerprint"][:32]:
        return None
    for path, (_, digest) in saved.get("digests", {}).items():
        if path in job["digests"] and job["digests"][path][1] != digest:
            return f"{path} has changed"
    return OTHER_INPUTS


def occupied(out: Path, what: str) -> CorpusError:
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
