"""Progress bars, on standard error."""

from typing import NoReturn

from tqdm import tqdm


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # No thread that outlives the bar.


def progress_bar(
    label: str, total: int, show: bool | None, *, done: int = 0, unit: str = "B"
) -> "tqdm[NoReturn]":
    """With the rate and the time left. If `show` is None, it shows only on a terminal."""
    hidden = None if show is None else not show
    return _Bar(desc=label, total=total, initial=done, unit=unit, unit_scale=True, disable=hidden)
