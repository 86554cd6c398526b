"""`make gpu-check`, as far as it goes with no GPU."""

import contextlib
import math
import subprocess
import sys
import time

import psutil
import pytest

from atom_fast import SamplingParams
from benchmarks.gpu.journal import append, read_records
from benchmarks.gpu.runner import ROOT, Stage, run_stages
from benchmarks.results import read_run

pytestmark = pytest.mark.slow

# The case that a dying worker had queued goes to the end, behind the one that hangs.
TROUBLED_CASES = """
import os, sys, time
from pathlib import Path
from unittest import mock

def test_first(record_property):
    record_property("figures", 7)

def test_dies():
    os._exit(1)

def test_queued(): ...

def test_spoils_cuda():
    sys.modules["torch"] = mock.Mock(**{"cuda.synchronize.side_effect": RuntimeError})
    raise RuntimeError("an illegal memory access")

def test_queued_too(): ...

def test_in_a_fresh_process():
    assert "torch" not in sys.modules

def test_hangs():
    Path(__file__).with_name("pid").write_text(str(os.getpid()))
    time.sleep(600)
"""


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def outcomes(journal, key):
    return [(each[key], each["outcome"]) for each in read_records(journal) if key in each]


def test_a_rehearsal_saves_its_cases_and_stays_out_of_the_docs(tmp_path):
    pytest.importorskip("triton")
    chosen = ("steps", "-k", "266 and not by_kernel")
    run = python("-m", "benchmarks.gpu", "--rehearse", "--results", tmp_path, *chosen)
    assert run.returncode == 0, run.stdout + run.stderr
    journal = tmp_path / "rehearsal-steps-some.jsonl"
    (case,) = read_run(journal).cases
    assert (case.table, case.limits) == ("GPU by size", {"torch.amax"})
    assert "from a rehearsal" in python("-m", "benchmarks.report", "--write", journal).stderr


def test_a_wrong_token_fails(monkeypatch):
    pytest.importorskip("triton")
    from benchmarks.gpu.test_tokens import near_ties
    from benchmarks.gpu.workloads import Workload

    def reseeded(workload, backend="triton"):
        sampler = usual(workload, backend)
        if backend == "triton":
            sampler.reset(0, SamplingParams(seed=1), workload.history)
        return sampler

    workload, usual = Workload("no filter", 1, "flat", 266), Workload.sampler
    assert near_ties(workload, 1, replays=2) == 0
    monkeypatch.setattr(Workload, "sampler", reseeded)
    with pytest.raises(AssertionError, match="with no near-tie"):
        near_ties(workload, 1)


def test_crashes_and_a_cut_off_lose_no_other_result(tmp_path, monkeypatch):
    cases, journal, pid = (tmp_path / name for name in ("test_cases.py", "gpu.jsonl", "pid"))
    cases.write_text(TROUBLED_CASES)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # Each worker starts sooner.
    plugins = ("-p", "xdist.plugin", "-p", "benchmarks.gpu.plugin")
    job = [sys.executable, "-m", "pytest", *plugins, "-n1", "--maxschedchunk=1", str(cases)]
    wait = subprocess.Popen.wait

    def until_it_hangs(process, timeout=None):
        """The time runs out when the last case has begun, however slow this machine is."""
        while timeout and not (pid.exists() and pid.read_text()) and process.poll() is None:
            time.sleep(0.02)
        return wait(process, timeout and 0)

    monkeypatch.setattr(subprocess.Popen, "wait", until_it_hangs)
    append(journal, {})
    assert not run_stages([Stage("cases", 0, [job], may_be_cut=True)], journal, math.inf)
    ended = [(case.partition("::")[2], outcome) for case, outcome in outcomes(journal, "case")]
    assert [each for each in ended if "queued" not in each[0]] == [
        ("test_first", "passed"),
        ("test_dies", "failed"),
        ("test_spoils_cuda", "failed"),
        ("test_spoils_cuda", "failed"),  # The end of its worker.
        ("test_in_a_fresh_process", "passed"),
    ]
    assert read_records(journal)[1]["figures"] == [7]
    with contextlib.suppress(psutil.NoSuchProcess):
        worker = psutil.Process(int(pid.read_text()))
        psutil.wait_procs([worker], 1)
        assert worker.status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize("may_be_cut", [False, True])
def test_a_slow_stage_leaves_later_ones_their_time(tmp_path, may_be_cut):
    journal = tmp_path / "gpu.jsonl"
    append(journal, {})
    stages = [Stage("slow", 0.1, [["sleep", "600"]], (), may_be_cut), Stage("next", 60, [["true"]])]
    assert run_stages(stages, journal, time.monotonic() + 60) == may_be_cut
    assert outcomes(journal, "stage") == [("slow", "cut off"), ("next", "passed")]
