"""A build: list the documents, lay them out, write the shards, and publish them."""

import concurrent.futures
import dataclasses
import errno
import functools
import os
from pathlib import Path
from typing import Any

from atom_fast._base.arguments import integer
from atom_fast.corpus import _folder, _settings
from atom_fast.corpus._inputs import Inputs, Paths, find_inputs
from atom_fast.corpus._manifest import BOUNDARY_LABELS, ID_STREAM, VERSION, Manifest, Shard
from atom_fast.corpus._problems import CorpusError, Tally
from atom_fast.corpus._read import ReadTask, divide
from atom_fast.corpus._records import import_pyarrow
from atom_fast.corpus._run import executor_for, running, usable_cores
from atom_fast.corpus._settings import Settings
from atom_fast.corpus._write import STORES_NAME, ShardPlan, WriteTask, Written, lay_out

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_WORTH_A_PROCESS = 8 << 20


class _Hopeless(CorpusError):
    """The same job would fail in the same way, so its work is not worth keeping."""


def build_corpus(
    sources: Paths,
    out: str | os.PathLike[str],
    *,
    format: str | None = None,
    separator: str | None = None,
    field: str | None = None,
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
    An interrupted build resumes, and a finished one is returned as it is.
    """
    given = locals()
    settings = Settings(**{each.name: given[each.name] for each in dataclasses.fields(Settings)})
    if workers is not None:
        workers = integer("workers", workers, 1, 1024, error=CorpusError)
        if scheduler is not None:
            raise CorpusError("give workers or a scheduler, not both: a cluster has its own")
    out = Path(out).expanduser().absolute()
    inputs = find_inputs(sources, format, functools.partial(_folder.is_output, out))
    _stop_at_problem(inputs.tally, settings, CorpusError)
    if any(source.format == "parquet" for source in inputs.sources):
        import_pyarrow()
    job = {"settings": dataclasses.asdict(settings), "inputs": inputs.summary()}
    if workers is None:
        workers = min(usable_cores(), 1 + job["inputs"]["bytes"] // _WORTH_A_PROCESS)

    with _folder.locked(out):
        if not overwrite and (finished := _folder.finished_corpus(out, job)):
            return finished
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
    if not tally.documents:
        left_out = f"{tally.empty} empty, {tally.too_short} too short"
        first = "".join(f". The first: {problem}" for problem in tally.examples[:1])
        raise _Hopeless(f"no documents: {left_out}, {sum(tally.skipped.values())} skipped{first}")

    plans = lay_out(folder.work, len(reads), tally.documents, settings)
    _folder.write_json(folder.work / STORES_NAME, stores)
    writes = [WriteTask(folder, settings, plan) for plan in plans]
    with running(writes, executor, folder.work, "writing", progress) as results:
        return _manifest(job, tally, inputs.repeated_files, plans, list(results))


def _stop_at_problem(tally: Tally, settings: Settings, error: type[CorpusError]) -> None:
    if tally.examples and not settings.skip_bad:
        raise error(f"{tally.examples[0]}. To leave out and count such input, use --skip-bad")


def _manifest(
    job: dict[str, Any], tally: Tally, repeated: int, plans: list[ShardPlan], written: list[Written]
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
        repeated_files=repeated,
    )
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
