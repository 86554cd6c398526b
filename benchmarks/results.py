"""Reads pytest-benchmark's JSON, as labelled by `harness.measure`, into cases."""

import json
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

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


class MissingCase(LookupError):
    """The results come from only part of the benchmarks."""


@dataclass
class Run:
    kind: str  # "cpu" or "gpu"
    hardware: str
    versions: str
    cases: list[Case]

    def find(self, table: str, pattern: str) -> Case:
        """The first case of `table` whose name matches the shell-style `pattern`."""
        for case in self.cases:
            if case.table == table and fnmatchcase(case.name, pattern):
                return case
        raise MissingCase(f"the {self.kind} results have no case '{table}: {pattern}'")


def read_run(path: Path) -> Run:
    results = json.loads(path.read_text())
    cases: dict[str, Case] = {}
    gpu = None
    for entry in results["benchmarks"]:
        info = entry["extra_info"]
        name = entry["group"].removeprefix(f"{info['table']}: ")
        case = cases.setdefault(entry["group"], Case(info["table"], name, info["unit"]))
        seconds = entry["stats"]["median"] / info["work"]
        if info["role"] == "ours":
            case.ours, case.work = seconds, info["work"]
            target = info.get("target") or []
            case.targets = target if isinstance(target, list) else [target]
        else:
            case.others[info["label"]] = seconds
        if info["role"] == "limit":
            case.limits.add(info["label"])
        gpu = info.get("gpu", gpu)
    machine = results["machine_info"]
    cpu = f"{machine['cpu'].get('brand_raw', machine['machine'])}, {machine['cpu']['count']} cores"
    versions = {"Python": machine["python_version"], **machine["software"]}
    return Run(
        "gpu" if gpu else "cpu",
        gpu or f"{cpu}, {machine['isa']}",
        ", ".join(f"{name} {version}" for name, version in versions.items()),
        [case for case in cases.values() if case.ours],
    )


def figure(value: float) -> str:
    """Three significant digits, never with an exponent."""
    return f"{float(f'{value:.3g}'):,.10g}"


def duration(seconds: float) -> str:
    return f"{figure(seconds * 1e6)} µs" if seconds < 1e-3 else f"{figure(seconds * 1e3)} ms"
