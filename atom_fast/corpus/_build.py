"""A build: list the documents, lay them out, write the shards, and publish them."""

import concurrent.futures
import dataclasses
import errno
import functools
import os
from collections.abc import Sequence
from pathlib import Path

from atom_fast._base.arguments import integer
from atom_fast._base.printable import printable
from atom_fast._base.sources import Paths, source_names
from atom_fast._base.warnings import warn
from atom_fast.corpus import _folder, _settings
from atom_fast.corpus._arrow import import_pyarrow
from atom_fast.corpus._digests import Digests
from atom_fast.corpus._inputs import Inputs, Source, find_inputs
from atom_fast.corpus._layout import ShardPlan, lay_out
from atom_fast.corpus._manifest import BOUNDARY_LABELS, ID_STREAM, VERSION, Manifest, Shard
from atom_fast.corpus._problems import CorpusError, Tally
from atom_fast.corpus._read import ReadTask, divide, stores_among
from atom_fast.corpus._run import executor_for, running, usable_cores
from atom_fast.corpus._settings import Settings
from atom_fast.corpus._write import STORES_NAME, WriteTask, Written

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_WORTH_A_PROCESS = 8 << 20
_MOST_WARNINGS = 5


class _Hopeless(CorpusError):
    """The same job would fail in the same way, so its work is not worth keeping."""


def build_corpus(
    sources: Paths,
    out: str | os.PathLike[str],
    *,
    format: str | None = None,
    separator: str | None = None,
    field: str | Sequence[str] | None = None,
    encoding: str = "utf-8",
    header_line: int | None = None,
    quotes: str | None = None,
    keep_bytes: bool = False,
    skip_bad: bool = False,
    min_bytes: int = 1,
    dedupe: bool = False,
    shuffle: bool = False,
    seed: int = 0,
    val_share: float = _settings.VAL_SHARE,
    split_by: str | None = None,
    shard_ids: int = 100_000_000,
    max_span_bytes: int = 32,
    pack_mode: str = "linguistic",
    workers: int | None = None,
    scheduler: str | None = None,
    overwrite: bool = False,
    progress: bool | None = False,
) -> Manifest:
    """Turns files, folders and globs into shards of the id stream in the folder `out`.

    The options are those of `atom-fast corpus`. `progress=None` shows a bar on a terminal only.
    Several fields are joined by newlines. An interrupted build resumes, and a finished one is
    returned as it is.
    """
    given = locals()
    settings = Settings(**{each.name: given[each.name] for each in dataclasses.fields(Settings)})
    if workers is not None:
        workers = integer("workers", workers, 1, 1024, error=CorpusError)
        if scheduler is not None:
            raise CorpusError("give workers or a scheduler, not both: a cluster has its own")
    out = Path(out).expanduser().absolute()
    is_output = functools.partial(_folder.is_output, out)
    inputs = find_inputs(source_names(sources, CorpusError), format, split_by, is_output)
    _stop_at_problem(inputs.tally, settings, CorpusError)
    size = sum(source.size for source in inputs.sources)
    workers = workers or min(usable_cores(), 1 + size // _WORTH_A_PROCESS)
    of_stamps = inputs.fingerprint(source.stamp for source in inputs.sources)

    with _folder.locked(out):
        finished = None if overwrite else _folder.finished_corpus(out, settings.as_json())
        before = str(finished.inputs.get("fingerprint")) if finished else ""
        if finished and before.endswith(of_stamps):
            return finished
        _check_inputs(inputs, settings)
        try:
            with executor_for(workers, scheduler) as executor:
                known = _folder.unfinished_job(out).get("digests", {})
                digests = Digests(inputs.sources, known, executor, progress)
                of_bytes = inputs.fingerprint(digest for _, digest in digests.known.values())
                if finished:
                    if before.startswith(of_bytes):
                        return finished
                    raise _folder.occupied(out, f"another corpus: {_folder.OTHER_INPUTS}")
                summary = {"files": len(inputs.sources), "bytes": size}
                job = {
                    "settings": settings.as_json(),
                    "inputs": {**summary, "fingerprint": of_bytes + of_stamps},
                    "digests": digests.known,
                }
                if not overwrite:
                    _folder.check_free(out, job)
                folder = _folder.start_or_resume(out, job, str(_settings.TASK_BYTES))
                manifest = _build(folder, inputs, digests, job, settings, executor, progress)
            folder.publish(manifest)
        except _Hopeless as error:
            _folder.discard_work(out)
            raise CorpusError(*error.args) from None
        except OSError as error:
            if error.errno not in _NO_ROOM:
                raise
            reason = f"{os.strerror(error.errno)}. Make room, and run the same command to resume"
            raise OSError(error.errno, reason, str(out)) from None
    return manifest


def _check_inputs(inputs: Inputs, settings: Settings) -> None:
    formats = {source.format for source in inputs.sources}
    settings.check_applies(formats)
    if formats.intersection(_settings.COLUMN_FORMATS):
        import_pyarrow()
    if _has_stated_val(inputs) and settings.val_share not in (0, _settings.VAL_SHARE):
        held_out = f"{printable(inputs.sources[0].path)} is held out by its name"
        warn(f"{held_out}, so --val-share has no effect. --split-by share ignores the names")


def _has_stated_val(inputs: Inputs) -> bool:
    return any(source.is_held_out for source in inputs.sources)


def _check_reading(tally: Tally) -> None:
    for field, count in tally.lacking.items():
        if count == tally.joined:
            raise _Hopeless(f"no record has the field {field!r}")
        warn(f"the field {field!r} is missing from {count:,} of {tally.joined:,} records")
    if tally.unread:
        warn(f"left out of the chats: {', '.join(tally.unread)}")
    for remark in tally.remarks[:_MOST_WARNINGS]:
        warn(printable(remark))
    if len(tally.remarks) > _MOST_WARNINGS:
        warn(f"there are {len(tally.remarks) - _MOST_WARNINGS:,} more such warnings")
    if not tally.documents:
        left_out = f"{tally.empty} empty, {tally.too_short} too short"
        first = "".join(f". The first: {problem}" for problem in tally.examples[:1])
        raise _Hopeless(f"no documents: {left_out}, {sum(tally.skipped.values())} skipped{first}")


def _build(
    folder: _folder.Folder,
    inputs: Inputs,
    digests: Digests,
    job: _folder.Job,
    settings: Settings,
    executor: concurrent.futures.Executor,
    progress: bool | None,
) -> Manifest:
    def read(sources: list[Source]) -> tuple[Tally, list[str]]:
        groups = divide(sources, settings)
        reads = [ReadTask(folder.work, settings, *numbered) for numbered in enumerate(groups)]
        tally, of_tasks = Tally(), []
        tally.add(inputs.tally)
        with running(reads, executor, folder.work, "reading", progress) as results:
            for task, result in zip(reads, results, strict=True):
                tally.add(result.tally, same_file=task.pieces[0].start > 0)
                _stop_at_problem(tally, settings, _Hopeless)
                of_tasks.append(result.digest)
        return tally, of_tasks

    def write(sources: list[Source]) -> list[Written]:
        _folder.write_json(folder.work / STORES_NAME, stores_among(sources))
        writes = [WriteTask(folder, settings, plan) for plan in plans]
        with running(writes, executor, folder.work, "writing", progress) as results:
            return list(results)

    tally, of_tasks = digests.undisturbed(read)
    _check_reading(tally)
    is_stated = _has_stated_val(inputs)
    plans = lay_out(folder.work, len(of_tasks), tally.documents, settings, is_stated=is_stated)
    if is_stated and plans[0].split != "train":
        raise _Hopeless("the training files hold no document that the validation files lack")
    if is_stated and plans[-1].split != "val":
        raise _Hopeless(f"{printable(inputs.sources[0].path)} is held out, but has no documents")
    return _manifest(job, tally, inputs, plans, digests.undisturbed(write))


def _stop_at_problem(tally: Tally, settings: Settings, error: type[CorpusError]) -> None:
    if tally.examples and not settings.skip_bad:
        raise error(f"{tally.examples[0]}. To leave out and count such input, use --skip-bad")


def _manifest(
    job: _folder.Job,
    tally: Tally,
    inputs: Inputs,
    plans: list[ShardPlan],
    written: list[Written],
) -> Manifest:
    counts = {
        f"{split}_{what}": sum(getattr(plan, what) for plan in plans if plan.split == split)
        for split in ("train", "val")
        for what in ("documents", "ids")
    }
    counts.update(
        text_bytes=sum(plan.text_bytes for plan in plans),
        empty=tally.empty,
        too_short=tally.too_short,
        duplicates=tally.documents - sum(plan.documents for plan in plans),
        skipped=sum(tally.skipped.values()),
        repeated_files=inputs.repeated_files,
    )
    files = {"passed_over": inputs.passed_over, "test_files": inputs.test_files}
    counts.update({key: count for key, count in files.items() if count})
    markers = map(sum, zip(*(each.markers for each in written), strict=True))
    return Manifest(
        version=VERSION,
        id_stream=ID_STREAM,
        settings=job["settings"],
        inputs=job["inputs"],
        counts=counts,
        skipped=dict(sorted(tally.skipped.items())),
        skipped_examples=list(map(str, tally.examples)),
        boundaries=dict(zip(BOUNDARY_LABELS, markers, strict=True)),
        shards=tuple(
            Shard(plan.file, plan.split, plan.documents, plan.ids, each.sha256)
            for plan, each in zip(plans, written, strict=True)
        ),
    )
