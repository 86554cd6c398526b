"""Reads a GPU run's journal, or pytest-benchmark's JSON as `harness` labels it."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks.gpu.journal import read_records
from benchmarks.harness import Target


@dataclass
class Case:
    """Times are median seconds for one unit of work."""

    table: str
    name: str
    unit: str
    ours: float = 0.0
    work: float = 1.0  # in one call of ours
    targets: list[Target] = field(default_factory=list)
    others: dict[str, float] = field(default_factory=dict)
    limits: set[str] = field(default_factory=set)

    def add(self, labels: dict[str, Any], seconds: float, work: float = 1.0) -> None:
        if labels["role"] == "ours":
            self.ours, self.work = seconds / work, work
            target = labels.get("target") or []
            self.targets = target if isinstance(target, list) else [target]
        else:
            self.others[labels["label"]] = seconds / work
        if labels["role"] == "limit":
            self.limits.add(labels["label"])

    @property
    def speed(self) -> str:
        if self.unit == "bytes" and self.work >= 1000:
            return f"{figure(1e-6 / self.ours)} MB/s"
        return duration(self.ours * self.work if self.unit in ("bytes", "rows") else self.ours)

    def versus(self, label: str) -> str:
        """A limit as ours / its time, and anything else as our speed-up."""
        if label not in self.others:
            return ""
        ratio = self.ours / self.others[label]
        return f"{figure(ratio if label in self.limits else 1 / ratio)}x"

    def verdict(self, target: Target) -> tuple[str, str, bool] | None:
        """The target in words, the figure that answers it, and whether it is met."""
        if "microseconds" in target:
            limit = float(target["microseconds"])
            return f"at most {limit:g} µs", duration(self.ours), self.ours * 1e6 <= limit
        if (other := self.others.get(str(target.get("versus")))) is None:
            return None
        if "at_most" in target:
            ratio, limit = self.ours / other, float(target["at_most"])
            return f"at most {limit:g}x {target['versus']}", f"{figure(ratio)}x", ratio <= limit
        gain, least = other / self.ours, float(target["at_least"])
        return (
            f"at least {least:g}x as fast as {target['versus']}",
            f"{figure(gain)}x",
            gain >= least,
        )


@dataclass
class Run:
    kind: str  # "cpu" or "gpu"
    commit: str
    hardware: str
    versions: str
    cases: list[Case]
    grids: dict[str, dict[str, dict[str, str]]] = field(default_factory=dict)  # table, row, column
    flaw: str | None = None  # Why its figures must stay out of the docs.

    def add_cells(self, record: dict[str, Any]) -> None:
        for cell in record.get("cells", ()):
            table, row, column = cell["at"]
            cells = self.grids.setdefault(table, {}).setdefault(row, {})
            cells[column] = cell.get("text") or f"{figure(cell['value'])} {cell['unit']}"

    def tables(self) -> dict[str, list[list[str]]]:
        """By title. The first row holds the headings."""
        tables = {
            title: _case_rows([case for case in self.cases if case.table == title])
            for title in dict.fromkeys(case.table for case in self.cases)
        }
        for title, grid in self.grids.items():
            columns = list(dict.fromkeys(column for cells in grid.values() for column in cells))
            body = [[row, *(cells.get(x, "") for x in columns)] for row, cells in grid.items()]
            tables[title] = [["Case", *columns], *body]
        return tables


def _case_rows(cases: Sequence[Case]) -> list[list[str]]:
    labels = list(dict.fromkeys(label for case in cases for label in case.others))
    limits = {label for case in cases for label in case.limits}
    headings = [
        f"time / {label}" if label in limits else f"speed-up on {label}" for label in labels
    ]
    body = [[case.name, case.speed, *map(case.versus, labels)] for case in cases]
    return [["Case", "atom_fast", *headings], *body]


def commit_name(info: dict[str, Any]) -> str:
    """From pytest-benchmark's record, whose id is a word if git cannot tell."""
    return info["id"][:7] if len(info["id"]) >= 40 else "(unknown)"


def software_versions() -> dict[str, str]:
    versions = {}
    for name in ("torch", "triton", "numpy", "transformers"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def read_run(path: Path) -> Run:
    return _read_gpu_run(path) if path.suffix == ".jsonl" else _read_cpu_run(path)


def _read_cpu_run(path: Path) -> Run:
    results = json.loads(path.read_text())
    cases: dict[str, Case] = {}
    for entry in results["benchmarks"]:
        info = entry["extra_info"]
        if "times" in info:  # From `harness.record`.
            for each in info["times"]:
                case = Case(each["table"], each["case"], each["unit"])
                case = cases.setdefault(f"{case.table}: {case.name}", case)
                case.add(each, each["seconds"], each["work"])
            continue
        name = entry["group"].removeprefix(f"{info['table']}: ")
        case = cases.setdefault(entry["group"], Case(info["table"], name, info["unit"]))
        case.add(info, entry["stats"]["median"], info["work"])
    machine = results["machine_info"]
    cpu = f"{machine['cpu'].get('brand_raw', machine['machine'])}, {machine['cpu']['count']} cores"
    versions = {"Python": machine["python_version"], **machine["software"]}
    measured = [case for case in cases.values() if case.ours]
    run = Run(
        "cpu",
        commit_name(results["commit_info"]),
        f"{cpu}, {machine['isa']}",
        _listed(versions),
        measured,
    )
    for entry in results["benchmarks"]:
        run.add_cells(entry["extra_info"])
    return run


def _read_gpu_run(path: Path) -> Run:
    machine, *records = read_records(path)
    run = Run("gpu", machine["commit"], machine["hardware"], _listed(machine["versions"]), [])
    cases: dict[tuple[str, str], Case] = {}
    for record in records:
        for entry in record.get("times", ()):
            key = entry["table"], entry["case"]
            cases.setdefault(key, Case(*key, "steps")).add(entry, entry["quartiles"][1])
        run.add_cells(record)
    run.cases = [case for case in cases.values() if case.ours]
    passed = {each["stage"] for each in records if "jobs" in each and each["outcome"] == "passed"}
    if machine["rehearsal"]:
        run.flaw = f"{path} is from a rehearsal, which measures no GPU"
    elif unproven := {"tokens", "steps"} - passed:
        run.flaw = f"in {path}, the stage '{max(unproven)}' did not pass"
    return run


def _listed(versions: dict[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def figure(value: float) -> str:
    """Three significant digits, never with an exponent."""
    return f"{float(f'{value:.3g}'):,.10g}"


def duration(seconds: float) -> str:
    return f"{figure(seconds * 1e6)} µs" if seconds < 1e-3 else f"{figure(seconds * 1e3)} ms"
