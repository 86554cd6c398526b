"""Runs stages of processes in order, and stops each in time for those after it."""

import contextlib
import os
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.gpu.journal import JOURNAL_VARIABLE, STAGE_VARIABLE, Record, append, read_records

Command = Sequence[str]

ROOT = Path(__file__).parents[2]
_NO_CASE_SELECTED = 5  # pytest's exit status
_KEPT_OUTPUT = 2000


@dataclass(frozen=True)
class Stage:
    name: str
    reserved: float  # Seconds that the stages before this one must leave to it.
    jobs: Sequence[Command]  # They run side by side.
    meanwhile: Sequence[Command] = ()  # These are stopped when the jobs end, and cannot fail.
    may_be_cut: bool = False


def run_stages(stages: Sequence[Stage], journal: Path, deadline: float) -> bool:
    """Whether no job failed, and every stage ended that must. `deadline` is a monotonic time."""
    passed = True
    for place, stage in enumerate(stages):
        start = time.monotonic()
        left = deadline - start
        spare = left - sum(later.reserved for later in stages[place + 1 :])
        limit = min(left, max(spare, stage.reserved))
        print(f"{stage.name}: up to {max(limit, 0):.0f} s", flush=True)
        jobs = _run_jobs(stage, journal, start + limit) if limit > 0 else []
        statuses = {job["status"] for job in jobs} or {None}
        # A job that is cut off has no status to show that one of its cases failed.
        seen = {(each.get("stage"), each.get("outcome")) for each in read_records(journal)}
        if statuses - {0, _NO_CASE_SELECTED, None} or (stage.name, "failed") in seen:
            outcome = "failed"
        else:
            outcome = "cut off" if None in statuses else "passed"
        seconds = time.monotonic() - start
        append(journal, {"stage": stage.name, "outcome": outcome, "seconds": seconds, "jobs": jobs})
        passed &= outcome == "passed" or (outcome == "cut off" and stage.may_be_cut)
    return passed


def _run_jobs(stage: Stage, journal: Path, end: float) -> list[Record]:
    """A job's status is None if it was cut off."""
    with contextlib.ExitStack() as running:
        started = [
            running.enter_context(_started(command, stage, journal))
            for command in (*stage.jobs, *stage.meanwhile)
        ][: len(stage.jobs)]
        for process, _ in started:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(end - time.monotonic(), 0))
    return [job for _, job in started]


@contextlib.contextmanager
def _started(
    command: Command, stage: Stage, journal: Path
) -> Iterator[tuple[subprocess.Popen[bytes], Record]]:
    """Leaving stops the process with all that it started, and completes the record."""
    variables = {
        JOURNAL_VARIABLE: str(journal),
        STAGE_VARIABLE: stage.name,
        "PYTHONUNBUFFERED": "1",
    }
    job: Record = {"command": shlex.join(command)}
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env={**os.environ, **variables},
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            yield process, job
        finally:
            job["status"] = process.poll()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            output.seek(0)
            text = output.read()
            job["output"] = text[-_KEPT_OUTPUT:]
            with journal.with_suffix(".log").open("a", encoding="utf-8") as log:
                print(f"== {stage.name}: {job['command']}\n{text}", file=log)
