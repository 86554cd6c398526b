"""How `demo` and `check` lay out what they found."""

import time
from collections.abc import Callable

import click


def heading(title: str, detail: str = "") -> None:
    click.echo(f"\n{click.style(title, bold=True)}  {detail}".rstrip())


def line(label: str, text: str) -> None:
    click.echo(f"  {label:<22}{text}")


def failure(label: str, text: str) -> None:
    line(label, f"{click.style('FAILED', fg='red')}: {text}")


def agreement(label: str, same: int, total: int, things: str) -> bool:
    tally = f"{same:,} of {total:,} {things} match the reference"
    if same == total:
        line(label, f"{click.style('ok', fg='green')}: {tally}")
    else:
        failure(label, tally)
    return same == total


def best_seconds(*contenders: Callable[[], object], rounds: int) -> list[float]:
    """The shortest time of each. They take turns, so a busy spell slows them alike."""
    best = [float("inf")] * len(contenders)
    for _ in range(rounds):
        for index, contender in enumerate(contenders):
            start = time.perf_counter()
            contender()
            best[index] = min(best[index], time.perf_counter() - start)
    return best
