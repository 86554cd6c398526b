"""`mask_tokens` and `logit_bias`: for the fused sampler, or as a hook on the model."""

import dataclasses
import math
from typing import Any

import torch
from torch import nn

from atom_fast.interventions._active import Hook, Stage
from atom_fast.interventions._anatomy import check_index, check_model
from atom_fast.interventions._hooks import Kwargs, named_arguments
from atom_fast.interventions._json import number
from atom_fast.interventions._schema import EditLists
from atom_fast.sampling import SamplingParams

_LOSS_OPTIONS = ("num_items_in_batch", "ignore_index", "shift_labels")


def _checked_biases(edits: EditLists, vocab_size: int) -> dict[int, float]:
    """Checks the ids of both fields, and sums each token's biases."""
    for at, (_, last) in enumerate(edits.mask_tokens):
        check_index(f"mask_tokens[{at}]", "token", last, vocab_size)
    biases: dict[int, float] = {}
    for at, (token, bias) in enumerate(edits.logit_bias):
        check_index(f"logit_bias[{at}]", "token", token, vocab_size)
        biases[token] = number(f"logit_bias[{at}]: the sum", biases.get(token, 0.0) + bias)
    return biases


def added_to(params: SamplingParams, edits: EditLists, vocab_size: int) -> SamplingParams:
    biases = _checked_biases(edits, vocab_size)
    for token, bias in params.logit_bias:
        biases[token] = biases.get(token, 0.0) + bias
    changes: Kwargs = {"logit_bias": biases, "mask_ranges": params.mask_ranges + edits.mask_tokens}
    return dataclasses.replace(params, **changes)


def hooks(edits: EditLists, model: Any) -> tuple[Hook, ...]:
    """On the whole model, not its head: Gemma's soft cap would turn -inf into -30."""
    if not edits.mask_tokens and not edits.logit_bias:
        return ()
    check_model(model)
    if model.get_output_embeddings() is None:
        field = "mask_tokens" if edits.mask_tokens else "logit_bias"
        raise ValueError(f"{field}: a {type(model).__name__} has no logits")
    vocab_size = model.config.get_text_config().vocab_size
    biases = _checked_biases(edits, vocab_size)
    shift = torch.zeros(vocab_size, dtype=torch.float32, device=model.device)
    shift[list(biases)] = shift.new_tensor(list(biases.values()))
    masked = torch.zeros_like(shift, dtype=torch.bool)
    for first, last in edits.mask_tokens:
        masked[first : last + 1] = True

    def call(_: nn.Module, args: Any, kwargs: Kwargs, output: Any) -> Any:
        labels = named_arguments(model, args, kwargs).get("labels")
        logits = output[0 if labels is None else 1]
        # The sum stays in float32, as in the sampler: bfloat16 would round a small bias away.
        logits = (logits + shift.to(logits.device)).masked_fill(masked.to(logits.device), -math.inf)
        changed = {"logits": logits}
        if labels is not None:
            options = {name: kwargs[name] for name in _LOSS_OPTIONS if name in kwargs}
            # The model's loss may hold terms besides this one, such as a router's.
            before, after = (
                model.loss_function(values, labels, vocab_size, **options)
                for values in (output[1], logits)
            )
            rest = torch.where(before.isinf(), 0, output[0] - before)
            changed = {"loss": after + rest, **changed}
        if isinstance(output, tuple):
            return (*changed.values(), *output[len(changed) :])
        return dataclasses.replace(output, **changed)

    return (Hook(model, Stage.ADD, call),)
