"""Records what the unedited model computes on a prompt."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from atom_fast._adapters.models import context_length, evaluating
from atom_fast._adapters.tokenizers import adapted
from atom_fast.interventions._anatomy import Anatomy, check_index
from atom_fast.interventions._json import shown


class CleanRuns:
    """Ask for everything, then `run`: each distinct prompt takes one forward pass."""

    def __init__(self, anatomy: Anatomy, tokenizer: Any) -> None:
        self._anatomy = anatomy
        self._tokenizer = tokenizer
        self._ids: dict[str, list[int]] = {}
        self._wanted: dict[str, dict[nn.Module, bool]] = {}

    def ask(self, where: str, prompt: str, module: nn.Module, *, its_input: bool = False) -> None:
        if prompt not in self._ids:
            self._ids[prompt] = self._encode(where, prompt)
        self._wanted.setdefault(prompt, {})[module] = its_input

    def run(self) -> dict[str, dict[nn.Module, Tensor]]:
        """prompt -> module -> [positions, width]"""
        return {prompt: self._record(self._ids[prompt], at) for prompt, at in self._wanted.items()}

    def _encode(self, where: str, prompt: str) -> list[int]:
        if self._tokenizer is None:
            raise ValueError(f"{where} is a prompt, so apply needs the tokenizer")
        ids = adapted(self._tokenizer).prompt_ids(prompt)
        if not ids:
            raise ValueError(f"{where}: the prompt {shown(prompt)} has no tokens")
        limit = context_length(self._anatomy.model)
        if limit is not None and len(ids) > limit:
            raise ValueError(f"{where} has {len(ids):,} tokens, and the model takes {limit:,}")
        check_index(where, "token", max(ids), self._anatomy.config.vocab_size)
        return ids

    def _record(self, ids: list[int], wanted: dict[nn.Module, bool]) -> dict[nn.Module, Tensor]:
        found = {}

        def keep(module: nn.Module, args: Any, output: Any) -> None:
            values = args if wanted[module] else output
            found[module] = (values[0] if isinstance(values, tuple) else values)[0].clone()

        model = self._anatomy.model
        with ExitStack() as undo, evaluating(model):
            for module in wanted:
                undo.enter_context(module.register_forward_hook(keep))
            tokens = torch.tensor([ids], device=model.device)
            mask = torch.ones_like(tokens)
            model.base_model(input_ids=tokens, attention_mask=mask, use_cache=False)
        return found
