"""The README's chart. Figures span several powers of ten, so they are dots on a log axis."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.results import Run, duration, figure

OURS = "atom_fast"
STYLES = (("#0b6bcb", "o"), ("#c96f00", "s"), ("#5f656e", "D"), ("#2f8555", "^"), ("#8e44ad", "v"))


def save_chart(run: Run, table: str, path: Path) -> None:
    steps = {}
    for case in run.cases:
        peers = {name: case.others[name] for name in case.others if name not in case.limits}
        peers.pop("reference", None)
        if case.table == table and peers:
            times = {OURS: case.ours, **peers}
            steps[case.name.replace("; ", "\n")] = {name: 1e6 * times[name] for name in times}
    chart = _dots(f"One sampling step on one thread ({run.hardware})", steps)
    # The same results give the same file.
    with matplotlib.rc_context({"svg.hashsalt": OURS, "svg.fonttype": "none"}):
        chart.savefig(path, metadata={"Date": None, "Creator": None})


def _dots(title: str, rows: dict[str, dict[str, float]]) -> Figure:
    """Each entry of a row has its own line, so that labels cannot collide."""
    names = list(dict.fromkeys(name for values in rows.values() for name in values))
    chart = Figure(figsize=(8, 1.2 + (0.1 + 0.15 * len(names)) * len(rows)), layout="constrained")
    axes = chart.subplots()
    for place, (name, (colour, marker)) in enumerate(zip(names, STYLES, strict=False)):
        offset = (place + 0.5) * 0.8 / len(names) - 0.4
        points = [(row[name], at + offset) for at, row in enumerate(rows.values()) if name in row]
        axes.scatter(*zip(*points, strict=True), label=name, color=colour, marker=marker)
        for point in points:
            text = duration(point[0] / 1e6)
            axes.annotate(text, point, (7, 0), textcoords="offset points", va="center", fontsize=8)
    for at in range(0, len(rows), 2):
        axes.axhspan(at - 0.5, at + 0.5, color="#f1f3f5", zorder=0)
    axes.set_yticks(range(len(rows)), list(rows), fontsize=9)
    axes.set(
        xscale="log", xlabel="µs per step (log scale, left is faster)", ylim=(len(rows) - 0.5, -0.5)
    )
    axes.set_xlim(right=axes.get_xlim()[1] * 3)
    axes.xaxis.set_major_formatter(lambda value, _: figure(value))
    axes.tick_params(left=False)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=len(names), frameon=False)
    chart.suptitle(title, fontsize=11)
    return chart
