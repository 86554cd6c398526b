"""Works an intervention out for one model: checks each item and turns it into hooks."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from atom_fast.interventions import _hooks
from atom_fast.interventions._active import Hook, Prepared, Stage, suspended
from atom_fast.interventions._anatomy import (
    Anatomy,
    check_index,
    check_model,
    input_width,
)
from atom_fast.interventions._clean_runs import CleanRuns
from atom_fast.interventions._patching import Patcher, cache_off
from atom_fast.interventions._schema import EditLists
from atom_fast.interventions._tensors import zeroed


def prepare(edits: EditLists, model: Any, tokenizer: Any) -> Prepared:
    if replace(edits, mask_tokens=(), logit_bias=()).is_empty():
        return Prepared(model, (), (), forbids_cache=False)
    check_model(model)
    anatomy = Anatomy(model)
    # Tensors made in inference mode would break a later backward pass through the hooks.
    with suspended(model), torch.inference_mode(False), torch.no_grad():
        swaps = zeroed(model, edits.zero_tensors)
        hooks = [
            *(_hooks.skip(anatomy.layer(*item)) for item in _items(edits, "skip_layers")),
            *_blocks(edits, anatomy),
            *_heads_and_neurons(edits, anatomy),
            *_experts(edits, anatomy),
            *_embeddings(edits, anatomy),
            *_steers_and_patches(edits, anatomy, tokenizer),
        ]
    if edits.patch:
        swaps += cache_off(model)
    return Prepared(model, tuple(hooks), tuple(swaps), forbids_cache=bool(edits.patch))


def _items(edits: EditLists, field: str) -> Iterator[tuple[str, Any]]:
    return ((f"{field}[{at}]", item) for at, item in enumerate(getattr(edits, field)))


def _scalings(edits: EditLists, part: str) -> Iterator[tuple[str, Any, float]]:
    """The items of `zero_<part>` and `scale_<part>` as (where, place, factor)."""
    for where, item in _items(edits, f"zero_{part}"):
        yield where, item, 0.0
    for where, item in _items(edits, f"scale_{part}"):
        yield where, item[:-1], item[-1]


class _Factors(dict[nn.Module, Tensor]):
    """One vector a module, however many items name it."""

    def multiply(self, module: nn.Module, width: int, columns: slice | int, factor: float) -> None:
        if module not in self:
            device = next(module.parameters()).device
            # An offloaded module has no device yet; the hooks move what they need.
            self[module] = torch.ones(
                width, dtype=torch.float32, device="cpu" if device.type == "meta" else device
            )
        self[module][columns] *= factor


def _blocks(edits: EditLists, anatomy: Anatomy) -> Iterator[Hook]:
    found = _Factors()
    for where, place, factor in _scalings(edits, "blocks"):
        found.multiply(anatomy.block(where, *place), 1, 0, factor)
    for where, (layer, factor) in _items(edits, "scale_layers"):
        for block in anatomy.blocks(where, layer).values():
            found.multiply(block, 1, 0, factor)
    for block, factors in found.items():
        yield _hooks.on_output(block, Stage.SCALE, partial(_hooks.scaled, factors=factors))


def _heads_and_neurons(edits: EditLists, anatomy: Anatomy) -> Iterator[Hook]:
    found = _Factors()
    for part, find in (("heads", anatomy.head), ("neurons", anatomy.neurons)):
        for where, place, factor in _scalings(edits, part):
            projection, columns = find(where, *place)
            found.multiply(projection, input_width(projection), columns, factor)
    for projection, factors in found.items():
        yield _hooks.on_input(projection, Stage.SCALE, partial(_hooks.scaled, factors=factors))


def _experts(edits: EditLists, anatomy: Anatomy) -> Iterator[Hook]:
    found = _Factors()
    for where, (layer, expert), factor in _scalings(edits, "experts"):
        experts = anatomy.experts(where, layer, expert)
        found.multiply(experts, experts.num_experts, expert, factor)
    for experts, factors in found.items():
        yield _hooks.scale_experts(experts, factors)


def _embeddings(edits: EditLists, anatomy: Anatomy) -> Iterator[Hook]:
    if not edits.embed_edits:
        return
    yield _hooks.require_ids(anatomy.trunk("embed_edits"))
    table = anatomy.model.get_input_embeddings()
    rows = table.num_embeddings
    sources = torch.full((rows,), -1, device=anatomy.model.device)
    found = _Factors()
    for where, edit in _items(edits, "embed_edits"):
        check_index(where, "token", edit.token, rows)
        if edit.replace_with is not None:
            sources[edit.token] = check_index(where, "replace_with", edit.replace_with, rows)
        found.multiply(table, rows, edit.token, 1.0 if edit.scale is None else edit.scale)
    yield _hooks.replace_rows(table, sources)
    yield _hooks.scale_rows(table, found[table])


def _steers_and_patches(edits: EditLists, anatomy: Anatomy, tokenizer: Any) -> Iterator[Hook]:
    runs = CleanRuns(anatomy, tokenizer)
    steers, patches = [], []
    for where, steer in _items(edits, "steer"):
        layer = anatomy.layer(where, steer.layer)
        runs.ask(f"{where}: a", steer.a, layer)
        runs.ask(f"{where}: b", steer.b, layer)
        steers.append((steer, layer))
    for where, patch in _items(edits, "patch"):
        if patch.head is None:
            module, columns = anatomy.layer(where, patch.layer), slice(None)
        else:
            module, columns = anatomy.head(where, patch.layer, patch.head)
        runs.ask(f"{where}: source", patch.source, module, its_input=patch.head is not None)
        patches.append((patch, module, columns))
    clean = runs.run()

    for steer, layer in steers:
        a, b = (clean[prompt][layer].float().mean(0) for prompt in (steer.a, steer.b))
        shift = partial(_hooks.shifted, shift=steer.strength * (a - b))
        yield _hooks.on_output(layer, Stage.ADD, shift)
    if patches:
        patcher = Patcher(anatomy.trunk("patch"), anatomy.layout("patch").recurrent)
        yield patcher.watch
        for patch, module, columns in patches:
            source = clean[patch.source][module][0 if patch.all_positions else -1 :, columns]
            place = _hooks.on_output if patch.head is None else _hooks.on_input
            yield place(module, Stage.PATCH, patcher.edit(source, columns))
