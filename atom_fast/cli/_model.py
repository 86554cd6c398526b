"""The options that choose a model, for the commands that run one."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import click

from atom_fast._adapters.hub import model_for_command

_OPTIONS = [
    click.option(
        "-m", "--model", "name", required=True, help="A name on the Hugging Face hub, or a folder."
    ),
    click.option("--device", default="cpu", show_default=True, help="Such as cuda."),
    click.option(
        "--dtype",
        type=click.Choice(["auto", "float32", "bfloat16", "float16"], case_sensitive=False),
        default="auto",
        help="Of the weights. With auto they stay as they were saved.",
    ),
    click.option(
        "--invariant/--no-invariant",
        default=None,
        help="Run the model on our operations, whose results do not depend on the batch or the "
        "threads.  [default: on a CPU, if the model allows]",
    ),
]


@dataclasses.dataclass(frozen=True)
class ModelChoice:
    name: str
    device: str
    dtype: str
    invariant: bool | None

    def load(self) -> tuple[Any, Any]:
        """The model and its tokenizer."""
        from atom_fast._adapters.models import steady_positions
        from atom_fast.invariance import invariant

        model, tokenizer = model_for_command(self.name, self.device, self.dtype)
        enter = click.get_current_context().with_resource
        if self.invariant:
            enter(invariant(model))
        # A model that is invariant only up to some length would fail on a long text.
        elif self.invariant is None and steady_positions(model) is None:
            with contextlib.suppress(ValueError):
                enter(invariant(model))
        return model, tokenizer

    def load_draft(self, name: str) -> Any:
        return dataclasses.replace(self, name=name, invariant=self.invariant and None).load()[0]


def model_options(command: Callable[..., None]) -> Callable[..., None]:
    """The command gets them as `choice`."""

    @functools.wraps(command)
    def gathered(**options: Any) -> None:
        chosen = {field.name: options.pop(field.name) for field in dataclasses.fields(ModelChoice)}
        command(choice=ModelChoice(**chosen), **options)

    return functools.reduce(lambda inner, option: option(inner), reversed(_OPTIONS), gathered)
