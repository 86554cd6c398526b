"""Runs tasks, here or on a cluster, and shows their progress.

A task reports through a small file, which works alike for a thread, a process and another machine.
It also ends by that means: once the folder for reports is gone, its next report fails.
"""

import concurrent.futures
import contextlib
import os
import shutil
import signal
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Protocol, TypeVar

from atom_fast._base.extras import import_extra
from atom_fast._base.printable import printable
from atom_fast._base.progress import progress_bar
from atom_fast._base.warnings import warn
from atom_fast.corpus._problems import CorpusError

Result_co = TypeVar("Result_co", covariant=True)

_REPORT_SECONDS = 0.1

_RESUME = "Run the same command to resume"
_CONNECT_SECONDS = 10


class Task(Protocol[Result_co]):
    @property
    def size(self) -> int: ...

    def earlier_result(self) -> Result_co | None: ...

    def run(self, advance: Callable[[int], None]) -> Result_co: ...


@contextlib.contextmanager
def running(
    tasks: Sequence[Task[Result_co]],
    executor: concurrent.futures.Executor,
    work: Path,
    label: str,
    show: bool | None,
) -> Iterator[Iterator[Result_co]]:
    """Gives the results in the tasks' order, so the first error is the same with any workers."""
    earlier = [task.earlier_result() for task in tasks]
    reports = work / f"progress_{uuid.uuid4().hex}"
    reports.mkdir()
    futures = {
        number: executor.submit(_run, task, reports / str(number))
        for number, task in enumerate(tasks)
        if earlier[number] is None
    }
    total = sum(task.size for task in tasks)
    resumed = total - sum(tasks[number].size for number in futures)

    def results() -> Iterator[Result_co]:
        for number, result in enumerate(earlier):
            while result is None:
                with contextlib.suppress(concurrent.futures.TimeoutError):
                    futures[number].exception(_REPORT_SECONDS)
                if futures[number].done():
                    result = futures[number].result()
                if not bar.disable:
                    done = sum(tasks[each].size for each in futures if futures[each].done())
                    bar.update(max(0, min(total, resumed + done + _reported(reports)) - bar.n))
            yield result

    try:
        with progress_bar(label, total, show, done=resumed) as bar:
            yield results()
            bar.update(total - bar.n)
    finally:
        shutil.rmtree(reports.rename(reports.with_suffix(".over")), ignore_errors=True)


def _run(task: Task[Result_co], report: Path) -> Result_co:
    done, due = 0, 0.0

    def advance(count: int) -> None:
        nonlocal done, due
        done += count
        if time.monotonic() >= due:
            with open(os.open(report, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
                file.write(done.to_bytes(8, "little", signed=True))
            due = time.monotonic() + _REPORT_SECONDS

    advance(0)
    try:
        return task.run(advance)
    finally:
        report.unlink(missing_ok=True)


def _reported(reports: Path) -> int:
    total = 0
    for report in reports.iterdir():
        with contextlib.suppress(OSError):
            total += int.from_bytes(report.read_bytes(), "little", signed=True)
    return total


def executor_for(
    workers: int, scheduler: str | None
) -> contextlib.AbstractContextManager[concurrent.futures.Executor]:
    """Where tasks run: in this process, in local ones or on a Dask cluster."""
    if scheduler is not None:
        return _cluster(scheduler)
    return concurrent.futures.ThreadPoolExecutor(1) if workers == 1 else _processes(workers)


def usable_cores() -> int:
    import loky

    return int(loky.cpu_count())  # It knows of a container's quota.


@contextlib.contextmanager
def _processes(workers: int) -> Iterator[concurrent.futures.Executor]:
    # Unlike the standard pool, loky's neither forks a process that may have threads nor runs the
    # caller's script again.
    import loky

    pool = loky.ProcessPoolExecutor(
        workers,
        initializer=_follow_parent,
        initargs=(os.getpid(),),
        env={"OPENBLAS_NUM_THREADS": "1"},
    )
    try:
        yield pool
    except BaseException as error:
        pool.shutdown(kill_workers=True)
        if isinstance(error, concurrent.futures.BrokenExecutor):
            raise CorpusError(f"a worker was killed. {_RESUME}") from error
        raise
    pool.shutdown()


def _follow_parent(parent: int) -> None:
    """The parent decides what Ctrl-C means, and no worker outlives it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


@contextlib.contextmanager
def _cluster(address: str) -> Iterator[concurrent.futures.Executor]:
    dask = import_extra("distributed", "dask", "a scheduler")
    try:
        client = dask.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise CorpusError(printable(f"no Dask scheduler answers at {address}: {error}")) from error
    with client:
        if not client.nthreads():
            warn(f"waiting for the first worker of {address}")
        executor = client.get_executor(pure=False)
        try:
            yield executor
        except (dask.KilledWorker, concurrent.futures.CancelledError) as error:
            raise CorpusError(f"the cluster lost its workers or scheduler. {_RESUME}") from error
        finally:
            executor.shutdown(wait=False)
