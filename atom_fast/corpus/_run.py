"""Runs tasks, and shows their progress.

A task reports through a small file, which works alike for a thread, a process and another machine.
It also ends by that means: once the folder for reports is gone, its next report fails.
"""

import concurrent.futures
import contextlib
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Protocol, TypeVar

from atom_fast._base.progress import progress_bar

Result_co = TypeVar("Result_co", covariant=True)

_REPORT_SECONDS = 0.1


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
