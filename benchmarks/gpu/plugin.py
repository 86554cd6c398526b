"""A pytest plugin: it saves each test's result at once, and ends a worker that cannot go on."""

import faulthandler
import os
import sys
from collections.abc import Generator
from pathlib import Path

import pytest

from benchmarks.gpu.journal import JOURNAL_VARIABLE, STAGE_VARIABLE, append

_HUNG_AFTER_SECONDS = 120


def pytest_configure(config: pytest.Config) -> None:
    # With xdist, every report reaches the controller, and so does the death of a worker.
    config.pluginmanager.register(_Watchdog() if hasattr(config, "workerinput") else _Recorder())


class _Recorder:
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._save(report, seconds=report.duration)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._save(report)

    def _save(self, report: pytest.TestReport | pytest.CollectReport, **more: object) -> None:
        record = {"stage": os.environ[STAGE_VARIABLE], "case": report.nodeid}
        record |= {"outcome": report.outcome, **more}
        if report.passed:
            for name, value in report.user_properties:
                record.setdefault(name, []).append(value)
        elif isinstance(report.longrepr, tuple):  # Where and why it was skipped.
            record["reason"] = report.longrepr[2]
        else:
            crash = getattr(report.longrepr, "reprcrash", None)
            reason = crash.message if crash else report.longreprtext
            record |= {"reason": reason.partition("\n")[0], "traceback": report.longreprtext}
        append(Path(os.environ[JOURNAL_VARIABLE]), record)


class _Watchdog:
    def __init__(self) -> None:
        self._stderr = os.dup(2)  # During a test, pytest has that descriptor.

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        faulthandler.dump_traceback_later(_HUNG_AFTER_SECONDS, exit=True, file=self._stderr)
        result = yield
        if _cuda_is_spoilt():
            os._exit(1)
        faulthandler.cancel_dump_traceback_later()
        return result


def _cuda_is_spoilt() -> bool:
    """After a fault every CUDA call fails, and a failed capture leaves its stream current."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return False
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        return True
    return torch.cuda.current_stream() != torch.cuda.default_stream()
