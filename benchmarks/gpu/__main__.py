"""Checks and times the kernels on a GPU within a time budget, and saves each result as it comes."""

import argparse
import os
import platform
import signal
import sys
import time
from pathlib import Path

from pytest_benchmark.utils import get_commit_info

from benchmarks import report
from benchmarks.gpu import stages
from benchmarks.gpu.journal import Record, append, read_records
from benchmarks.gpu.runner import run_stages
from benchmarks.results import commit_name, read_run, software_versions

_MOST_LISTED = 10


def argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("stages", nargs="*", help="only these: see benchmarks/gpu/stages.py")
    parser.add_argument("-k", dest="keywords", default="", help="only these cases, as in pytest")
    parser.add_argument("--results", type=Path, default=Path("build/results"), help="a folder")
    parser.add_argument("--seconds", type=float, default=560, help="the budget of the whole run")
    parser.add_argument(
        "--rehearse", action="store_true", help="tiny sizes in Triton's interpreter, with no GPU"
    )
    return parser


def gpu_name() -> str:
    import torch  # Slow, and a rehearsal does without.

    if not torch.cuda.is_available():
        sys.exit("there is no CUDA device: `make gpu-rehearsal` runs the cases without one")
    return torch.cuda.get_device_name()


def new_journal(options: argparse.Namespace) -> Path:
    """Only a whole run on a GPU has the name that `make report` reads."""
    machine = {
        "commit": commit_name(get_commit_info()),
        "hardware": "a rehearsal with no GPU" if options.rehearse else gpu_name(),
        "versions": {"Python": platform.python_version(), **software_versions()},
        "rehearsal": options.rehearse,
    }
    parts = ["rehearsal" if options.rehearse else "gpu", *options.stages]
    name = "-".join(parts) + ("-some" if options.keywords else "")
    journal: Path = options.results.resolve() / f"{name}.jsonl"
    journal.parent.mkdir(parents=True, exist_ok=True)
    for earlier in (journal, journal.with_suffix(".log")):
        earlier.unlink(missing_ok=True)
    append(journal, machine)
    return journal


def print_outcome(stage: Record, records: list[Record]) -> None:
    cases = [each for each in records if "case" in each and each["stage"] == stage["stage"]]
    passed, failed, skipped = (
        [each for each in cases if each["outcome"] == outcome]
        for outcome in ("passed", "failed", "skipped")
    )
    counts = f"{len(passed)} passed, {len(failed)} failed, {len(skipped)} skipped" if cases else ""
    print(f"{stage['stage']:11} {stage['outcome']:8} {stage['seconds']:4.0f} s  {counts}".rstrip())
    for each in failed[:_MOST_LISTED]:
        print(f"  {each['case']}: {each['reason'][:200]}")
    if stage["outcome"] == "failed" and not failed:
        for output in (job["output"] for job in stage["jobs"] if job["status"]):
            print("  " + output.strip().rpartition("\n")[2][:300])


def main() -> None:
    parser = argument_parser()
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds
    try:
        chosen = stages.chosen(options.stages, options.rehearse, options.keywords)
    except ValueError as error:
        parser.error(str(error))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # So that the jobs end too.
    os.environ["TRITON_INTERPRET"] = str(int(options.rehearse))
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # Jobs share the cores.
    if options.rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""

    journal = new_journal(options)
    passed = run_stages(chosen, journal, deadline)
    if not options.rehearse:
        report.print_results(read_run(journal))
    print(f"\nResults are in {journal}, and the jobs' output is in the .log beside it.")
    records = read_records(journal)
    for stage in (each for each in records if "jobs" in each):
        print_outcome(stage, records)
    sys.exit(not passed if any("case" in each for each in records) else "no case ran")


if __name__ == "__main__":
    main()
