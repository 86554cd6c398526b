"""`atom-fast check`"""

import importlib.metadata
import platform
from collections.abc import Callable

import click

from atom_fast import __version__
from atom_fast.cli import _display as display


@click.command()
def check() -> None:
    """Run every backend of this machine against the reference.

    Also prints the versions, instruction set and device, which belong in any bug report.
    """
    from atom_fast.cli._checks import checks

    _show_machine()
    display.heading("Backends")
    failed = [label for label, run in checks() if not _passes(label, run)]
    if failed:
        raise click.ClickException(f"failed: {'; '.join(failed)}")


def _passes(label: str, run: Callable[[], tuple[int, int, str]]) -> bool:
    try:
        return display.agreement(label, *run())
    except Exception as error:  # A backend that cannot even run must not hide the others.
        display.failure(label, f"{type(error).__name__}: {error}")
        return False


def _show_machine() -> None:
    import torch

    from atom_fast import _native

    display.heading("Versions")
    display.line("atom_fast", __version__)
    display.line("Python", platform.python_version())
    for package in ("torch", "numpy", "triton"):
        try:
            display.line(package, importlib.metadata.version(package))
        except importlib.metadata.PackageNotFoundError:
            display.line(package, "not installed")

    display.heading("Machine")
    display.line("system", f"{platform.system()} {platform.machine()}")
    display.line(
        "instruction set", f"{_native.active_isa()} (of {', '.join(_native.available_isas())})"
    )
    display.line(
        "device", torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU only"
    )
