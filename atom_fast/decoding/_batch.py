"""Feeds a batch of sequences to a Hugging Face causal model, a token at a time."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from atom_fast._models import context_length, forward_arguments, prompt_ids

Prompts = str | Sequence[str | Sequence[int] | torch.Tensor]

# transformers has had several names for it.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


def encode_prompts(model: Any, tokenizer: Any, prompts: Prompts) -> list[list[int]]:
    if not hasattr(model, "prepare_inputs_for_generation") or model.config.is_encoder_decoder:
        raise TypeError(f"expected a Hugging Face causal model, not {type(model).__name__}")
    if isinstance(prompts, Mapping):
        raise TypeError("prompts must be texts or lists of ids, not a mapping: give its input_ids")
    rows = [
        _ids_of(each, tokenizer) for each in ([prompts] if isinstance(prompts, str) else prompts)
    ]
    context, known = context_length(model), len(model.get_input_embeddings().weight)
    for row, ids in enumerate(rows):
        if not ids:
            if (start := model.generation_config.bos_token_id) is None:
                raise ValueError(f"prompt {row} is empty, and the model has no BOS to start from")
            ids.append(start)
        if context is not None and len(ids) > context:
            sizes = f"{len(ids):,} tokens, and the model's context holds {context:,}"
            raise ValueError(f"prompt {row} is too long: it has {sizes}")
        if strays := [token for token in ids if not 0 <= token < known]:
            raise ValueError(f"prompt {row} has the id {strays[0]}, outside the model's {known:,}")
    return rows


def _ids_of(prompt: Any, tokenizer: Any) -> list[int]:
    if isinstance(prompt, str):
        try:
            prompt.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"a prompt is not valid Unicode at character {error.start}") from None
        return prompt_ids(tokenizer, prompt)
    if isinstance(prompt, bytes | bytearray):
        raise TypeError("each prompt must be a str or a list of ids, not bytes")
    try:
        return list(map(operator.index, prompt.tolist() if hasattr(prompt, "tolist") else prompt))
    except TypeError:
        raise TypeError(f"each prompt must be a str or a list of ids, not {prompt!r:.60}") from None


class Batch:
    """The rows, padded on the left so that they end together, and the model's cache."""

    def __init__(self, model: Any, prompts: list[list[int]]) -> None:
        self._model, self._arguments = model, forward_arguments(model)
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._arguments), None)
        self._cache: Any = None
        self._context = context_length(model)
        width = max(map(len, prompts))
        padded = [[0] * (width - len(ids)) + ids for ids in prompts]
        padding = torch.tensor([[width - len(ids)] for ids in prompts], device=model.device)
        self._ids = torch.tensor(padded, device=model.device)
        self._positions = torch.arange(width, device=model.device) - padding
        self._mask = (self._positions >= 0).long()
        self._positions.clamp_(min=0)

    def next_logits(self, *, use_cache: bool) -> torch.Tensor:
        """`[rows, vocabulary]`, for the position after the last."""
        cache = self._cache if use_cache else None
        offered = {
            "attention_mask": self._mask,
            "position_ids": self._positions,
            "logits_to_keep": 1,
        }
        given = {name: value for name, value in offered.items() if name in self._arguments}
        if self._cache_name and cache is not None:
            given[self._cache_name] = cache
        # Each architecture knows what to slice, and when a cache has gone stale.
        inputs = self._model.prepare_inputs_for_generation(
            self._ids,
            next_sequence_length=None if cache is None else 1,
            is_first_iteration=cache is None,
            use_cache=use_cache,
            **given,
        )
        output = self._model(**inputs, return_dict=True)
        self._cache = output.get(self._cache_name) if use_cache else None
        logits: torch.Tensor = output.logits[:, -1]
        return logits.float() if logits.dtype == torch.float64 else logits

    def append(self, tokens: torch.Tensor) -> None:
        positions = self._positions[:, -1:] + 1
        if self._context is not None:  # A row that has reached the end stays while others go on.
            positions.clamp_(max=self._context - 1)
        self._ids = torch.cat([self._ids, tokens.to(self._ids.device)[:, None]], dim=1)
        self._positions = torch.cat([self._positions, positions], dim=1)
        self._mask = torch.cat([self._mask, self._mask[:, -1:]], dim=1)
