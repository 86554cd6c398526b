"""Feeds a batch of sequences to a Hugging Face causal model, a token at a time."""

from typing import Any

import torch

from atom_fast._adapters.models import CACHE_NAMES, forward_arguments


class Batch:
    """The rows, padded on the left so that they end together, and the model's cache."""

    def __init__(self, model: Any, prompts: list[list[int]], context: int | None) -> None:
        self._model, self._arguments = model, forward_arguments(model)
        self._cache_name = next((name for name in CACHE_NAMES if name in self._arguments), None)
        self._cache: Any = None
        self._context = context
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

    def append(self, tokens: torch.Tensor, running: list[int]) -> None:
        positions = self._positions[:, -1:] + 1
        if self._context is not None:  # A row that has reached the end stays while others go on.
            positions.clamp_(max=self._context - 1)
        self._ids = torch.cat([self._ids, tokens.to(self._ids.device)[:, None]], dim=1)
        self._positions = torch.cat([self._positions, positions], dim=1)
        self._mask = torch.cat([self._mask, self._mask[:, -1:]], dim=1)
        if self._context is not None and self._ids.shape[1] > self._context:
            # GPT-Neo and MPT count padding against their limit, so the running rows shed theirs.
            width = int(self._mask[running].sum(1).max())
            columns = (self._ids, self._positions, self._mask)
            self._ids, self._positions, self._mask = (each[:, -width:] for each in columns)
            self._cache = None
