"""The `atom-fast` command. Each subcommand is one module here.

Commands import torch inside their functions, so that `--help` answers at once.
"""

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
    """Reports what a user can put right as one line, without a traceback."""

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends the run quietly.
        except OSError as error:
            place = f"{printable(str(error.filename))}: " if error.filename else ""
            raise click.ClickException(f"{place}{error.strerror or error}") from error
        except (ValueError, ImportError) as error:
            raise click.ClickException(printable(str(error), keep="\n")) from error
        except MemoryError as error:
            raise click.ClickException("out of memory") from error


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
