"""The edits to activations. None writes in place: its input may be the residual stream itself."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from atom_fast.interventions._active import Hook, Stage

Edit = Callable[[Tensor], Tensor]
Kwargs = dict[str, Any]


def on_input(module: nn.Module, stage: Stage, edit: Edit) -> Hook:
    def call(_: nn.Module, args: Any, kwargs: Kwargs) -> Any:
        return (edit(args[0]), *args[1:]), kwargs

    return Hook(module, stage, call, before=True)


def on_output(module: nn.Module, stage: Stage, edit: Edit) -> Hook:
    def call(_: nn.Module, args: Any, kwargs: Kwargs, output: Any) -> Any:
        return _edit_first(output, edit)

    return Hook(module, stage, call)


def _edit_first(output: Any, edit: Edit) -> Any:
    return (edit(output[0]), *output[1:]) if isinstance(output, tuple) else edit(output)


def named_arguments(module: nn.Module, args: Any, kwargs: Kwargs) -> Kwargs:
    if len(args) < 2:
        # The first is always input_ids, which no hook looks up.
        return kwargs
    return dict(zip(inspect.signature(module.forward).parameters, args, strict=False)) | kwargs


def scaled(values: Tensor, factors: Tensor) -> Tensor:
    """Rounds once, so a factor keeps float32 precision. Zero also clears infinities and NaNs."""
    factors = factors.to(values.device)
    return (values * factors).to(values.dtype).masked_fill(factors == 0, 0)


def shifted(values: Tensor, shift: Tensor) -> Tensor:
    return (values + shift.to(values.device)).to(values.dtype)


def skip(layer: nn.Module) -> Hook:
    """The layer still runs: a cache takes its length from layer 0, and expects every layer."""

    def call(_: nn.Module, args: Any, kwargs: Kwargs, output: Any) -> Any:
        return _edit_first(output, lambda _: args[0] if args else kwargs["hidden_states"])

    return Hook(layer, Stage.REPLACE, call)


def scale_experts(experts: nn.Module, factors: Tensor) -> Hook:
    """Scales the routing weights once they are chosen and normalised, so the others keep theirs."""

    def call(_: nn.Module, args: Any, kwargs: Kwargs) -> Any:
        hidden, chosen, weights = args
        return (hidden, chosen, scaled(weights, factors.to(chosen.device)[chosen])), kwargs

    return Hook(experts, Stage.SCALE, call, before=True)


def replace_rows(table: nn.Module, sources: Tensor) -> Hook:
    """`sources` gives each token the row that it takes, or -1."""

    def call(_: nn.Module, args: Any, kwargs: Kwargs, output: Tensor) -> Tensor:
        rows = sources.to(args[0].device)[args[0]]
        # forward() runs no hooks, so it reads the original table, with Gemma's scale.
        replacements = table.forward(rows.clamp(min=0))
        return torch.where(rows[..., None].to(output.device) >= 0, replacements, output)

    return Hook(table, Stage.REPLACE, call)


def scale_rows(table: nn.Module, factors: Tensor) -> Hook:
    def call(_: nn.Module, args: Any, kwargs: Kwargs, output: Tensor) -> Tensor:
        return scaled(output, factors.to(args[0].device)[args[0]][..., None])

    return Hook(table, Stage.SCALE, call)


def require_ids(trunk: nn.Module) -> Hook:
    def call(_: nn.Module, args: Any, kwargs: Kwargs) -> None:
        if named_arguments(trunk, args, kwargs).get("inputs_embeds") is not None:
            raise ValueError("embed_edits needs input_ids: inputs_embeds bypasses the table")

    return Hook(trunk, Stage.REPLACE, call, before=True)
