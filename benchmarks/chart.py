"""The README's charts: one sampling step, ours beside each peer."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.results import Run, duration

OURS = "atom_fast"
COLOURS = ("#0b6bcb", "#e08a1e", "#8a8f98", "#4a9c6d")


def draw_chart(run: Run, path: Path) -> None:
    steps = {}
    for case in run.cases:
        peers = {name: case.others[name] for name in case.others if name not in case.limits}
        peers.pop("reference", None)
        if case.table.endswith("targets") and peers:
            steps[case.name] = {OURS: case.ours, **peers}
    names = list(dict.fromkeys(name for times in steps.values() for name in times))

    figure = Figure(figsize=(8, 1.2 + 0.24 * len(names) * len(steps)), layout="constrained")
    axes = figure.subplots()
    height = 0.8 / len(names)
    for place, (name, colour) in enumerate(zip(names, COLOURS, strict=False)):
        found = {row: times[name] for row, times in enumerate(steps.values()) if name in times}
        rows = [row - 0.4 + (place + 0.5) * height for row in found]
        micros = [seconds * 1e6 for seconds in found.values()]
        bars = axes.barh(rows, micros, height * 0.9, label=name, color=colour)
        axes.bar_label(bars, list(map(duration, found.values())), padding=3, fontsize=8)
    axes.set_yticks(range(len(steps)), [name.replace("; ", "\n") for name in steps], fontsize=9)
    axes.set(xscale="log", xlabel=f"µs a step on {run.hardware} (log scale)")
    axes.set_xlim(1, axes.get_xlim()[1] * 3)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(names), frameon=False)
    # The same results give the same file.
    with matplotlib.rc_context({"svg.hashsalt": OURS, "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
