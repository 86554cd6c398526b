"""`atom-fast check`"""

import importlib.metadata
import platform
from collections.abc import Callable

import click

from atom_fast import __version__
from atom_fast.cli import _report as report


@click.command()
def check() -> None:
    """Run every backend of this machine against the reference.

    Also prints the versions, instruction set and device, which belong in any bug report.
    """
    from atom_fast.cli._checks import checks

    _show_machine()
    report.heading("Backends")
    failed = [label for label, run in checks() if not _passes(label, run)]
    if failed:
        raise click.ClickException(f"failed: {'; '.join(failed)}")


def _passes(label: str, run: Callable[[], tuple[int, int, str]]) -> bool:
    try:
        return report.agreement(label, *run())
    except Exception as error:  # A backend that cannot even run must not hide the others.
        report.failure(label, f"{type(error).__name__}: {error}")
        return False


def _show_machine() -> None:
    import torch

    from atom_fast import _native

    report.heading("Versions")
    report.line("atom_fast", __version__)
    report.line("Python", platform.python_version())
    for package in ("torch", "numpy", "triton"):
        try:
            report.line(package, importlib.metadata.version(package))
        except importlib.metadata.PackageNotFoundError:
            report.line(package, "not installed")

    report.heading("Machine")
    report.line("system", f"{platform.system()} {platform.machine()}")
    report.line(
        "instruction set", f"{_native.active_isa()} (of {', '.join(_native.available_isas())})"
    )
    report.line("device", torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU only")
