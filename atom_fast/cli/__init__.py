"""The `atom-fast` command. Each subcommand is one module here.

Commands import torch inside their functions, so that `--help` answers at once.
"""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import click

from atom_fast import __version__
from atom_fast._base.printable import printable
from atom_fast.cli.atomize import atomize
from atom_fast.cli.check import check
from atom_fast.cli.corpus import corpus
from atom_fast.cli.demo import demo
from atom_fast.cli.generate import generate
from atom_fast.cli.score import score
from atom_fast.cli.verify import verify


class _Commands(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _plain_reports():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> object:
        with _plain_reports():
            return super().invoke(ctx)


@contextlib.contextmanager
def _plain_reports() -> Iterator[None]:
    """Reports what a user can put right as one line, with no traceback and no raw escapes."""
    usual, warnings.showwarning = warnings.showwarning, _show_warning
    try:
        yield
    except (BrokenPipeError, click.exceptions.NoArgsIsHelpError):
        raise  # click ends the run quietly, or prints the help.
    except click.ClickException as error:
        error.message = printable(error.message)  # type: ignore[misc]
        raise
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        raise click.ClickException(printable(f"{place}{error.strerror or error}")) from error
    except (ValueError, ImportError) as error:
        raise click.ClickException(printable(str(error), keep="\n")) from error
    except MemoryError as error:
        raise click.ClickException("out of memory") from error
    finally:
        warnings.showwarning = usual


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    click.echo(f"Warning: {printable(str(message))}", err=True)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="atom-fast")
def main() -> None:
    """A C++ byte-span atomizer and a fused, exact, seeded sampler."""


main.add_command(atomize)
main.add_command(check)
main.add_command(corpus)
main.add_command(demo)
main.add_command(generate)
main.add_command(score)
main.add_command(verify)
