"""A build: list the documents, lay them out, write the shards, and publish them."""

import concurrent.futures
import dataclasses
import errno
import functools
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from atom_fast._base.arguments import integer
from atom_fast._base.printable import printable
from atom_fast._base.sources import Paths, source_names
from atom_fast._base.warnings import warn
from atom_fast.corpus import _folder, _settings
from atom_fast.corpus._arrow import import_pyarrow
from atom_fast.corpus._inputs import Inputs, find_inputs
from atom_fast.corpus._manifest import BOUNDARY_LABELS, ID_STREAM, VERSION, Manifest, Shard
from atom_fast.corpus._problems import CorpusError, Tally
from atom_fast.corpus._read import ReadTask, divide
from atom_fast.corpus._run import executor_for, running, usable_cores
from atom_fast.corpus._settings import Settings
from atom_fast.corpus._write import STORES_NAME, ShardPlan, WriteTask, Written, lay_out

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
    keep_bytes: bool = False,
    skip_bad: bool = False,
    min_bytes: int = 1,
    dedupe: bool = False,
    shuffle: bool = False,
    seed: int = 0,
    val_share: float = 0.01,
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
    find = functools.partial(find_inputs, source_names(sources, CorpusError), format, is_output)
    inputs = find()
    _stop_at_problem(inputs.tally, settings, CorpusError)
    job = _job(settings, inputs)
    if workers is None:
        workers = min(usable_cores(), 1 + job["inputs"]["bytes"] // _WORTH_A_PROCESS)

    with _folder.locked(out):
        if not overwrite and (
            finished := _folder.finished_corpus(
                out, job, lambda: _job(settings, find(as_first_release=True))
            )
        ):
            if any(finished.inputs[key] != job["inputs"][key] for key in ("files", "bytes")):
                message = f"{out} is from an earlier release, which read other files of the sources"
                warn(printable(f"{message}. --overwrite builds it again"))
            return finished
        _check_inputs(inputs, settings)
        try:
            with executor_for(workers, scheduler) as executor:
                folder = _folder.start_or_resume(out, job, str(_settings.TASK_BYTES))
                manifest = _build(folder, inputs, job, settings, executor, progress)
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


def _job(settings: Settings, inputs: Inputs) -> _folder.Job:
    return {
        "settings": dataclasses.asdict(settings),
        "inputs": inputs.summary(),
        "resumable": inputs.fingerprint(with_status=False),
    }


def _check_inputs(inputs: Inputs, settings: Settings) -> None:
    formats = {source.format for source in inputs.sources}
    settings.check_applies(formats)
    if formats.intersection(_settings.COLUMN_FORMATS):
        import_pyarrow()
    advice = "is read as text, though it may only describe the records. A glob can leave it out"
    _warn_of([f"{path} {advice}" for path in inputs.descriptions])


def _check_reading(tally: Tally) -> None:
    for field, count in tally.lacking.items():
        if count == tally.joined:
            raise _Hopeless(f"no record has the field {field!r}")
        warn(f"the field {field!r} is missing from {count:,} of {tally.joined:,} records")
    if tally.unread:
        warn(f"left out of the chats: {', '.join(tally.unread)}")
    _warn_of(tally.remarks)


def _warn_of(remarks: list[str]) -> None:
    for remark in remarks[:_MOST_WARNINGS]:
        warn(printable(remark))
    if len(remarks) > _MOST_WARNINGS:
        warn(f"there are {len(remarks) - _MOST_WARNINGS:,} more such warnings")


def _build(
    folder: _folder.Folder,
    inputs: Inputs,
    job: dict[str, Any],
    settings: Settings,
    executor: concurrent.futures.Executor,
    progress: bool | None,
) -> Manifest:
    groups, stores = divide(inputs.sources, settings)
    reads = [ReadTask(folder.work, settings, *numbered) for numbered in enumerate(groups)]
    tally = Tally()
    tally.add(inputs.tally)
    with running(reads, executor, folder.work, "reading", progress) as tallies:
        for task, of_task in zip(reads, tallies, strict=True):
            tally.add(of_task, same_file=task.pieces[0].start > 0)
            _stop_at_problem(tally, settings, _Hopeless)
    _check_reading(tally)
    if not tally.documents:
        left_out = f"{tally.empty} empty, {tally.too_short} too short"
        first = "".join(f". The first: {problem}" for problem in tally.examples[:1])
        raise _Hopeless(f"no documents: {left_out}, {sum(tally.skipped.values())} skipped{first}")

    plans = lay_out(folder.work, len(reads), tally.documents, settings)
    _folder.write_json(folder.work / STORES_NAME, stores)
    edition = hashlib.sha256("".join(task.edition() for task in reads).encode()).hexdigest()
    writes = [WriteTask(folder, settings, plan, edition) for plan in plans]
    with running(writes, executor, folder.work, "writing", progress) as results:
        return _manifest(job, tally, inputs, plans, list(results))


def _stop_at_problem(tally: Tally, settings: Settings, error: type[CorpusError]) -> None:
    if tally.examples and not settings.skip_bad:
        raise error(f"{tally.examples[0]}. To leave out and count such input, use --skip-bad")


def _manifest(
    job: dict[str, Any],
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
    if inputs.passed_over:  # Otherwise the manifest is the same as the first release wrote.
        counts["passed_over"] = inputs.passed_over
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
