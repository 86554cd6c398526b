"""Options that several commands share."""

from collections.abc import Callable

import click


def span_options(command: Callable[..., None]) -> Callable[..., None]:
    command = click.option(
        "--pack-mode",
        type=click.Choice(["linguistic", "eager"], case_sensitive=False),
        default="linguistic",
        show_default=True,
    )(command)
    return click.option(
        "-k", "--max-span-bytes", type=click.IntRange(min=1), default=32, show_default=True
    )(command)
