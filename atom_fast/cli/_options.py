"""Options that several commands share."""

from collections.abc import Callable

import click

from atom_fast._contract.params import DECLARATIONS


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


def model_options(command: Callable[..., None]) -> Callable[..., None]:
    command = click.option("--device", default="cpu", show_default=True, help="Such as cuda.")(
        command
    )
    return click.option(
        "-m",
        "--model",
        "model_name",
        required=True,
        help="A name on the Hugging Face hub, or a folder.",
    )(command)


def sampling_options(command: Callable[..., None]) -> Callable[..., None]:
    """An option for each sampling parameter that declares one."""
    for name, declared in reversed(DECLARATIONS.items()):
        if (option := declared.option) is not None:
            is_list = declared.default == ()
            command = click.option(
                option.flag or f"--{name.replace('_', '-')}",
                name,
                type=option.type,
                multiple=is_list,
                help=option.help,
                **({} if is_list else {"default": declared.default}),
            )(command)
    return command
