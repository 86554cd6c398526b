"""Prompts as the ids that the model reads."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from atom_fast._adapters.models import context_length
from atom_fast._adapters.tokenizers import adapted

Prompts = str | Sequence[str | Sequence[int] | torch.Tensor]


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
        return adapted(tokenizer).prompt_ids(prompt)
    if isinstance(prompt, bytes | bytearray):
        raise TypeError("each prompt must be a str or a list of ids, not bytes")
    try:
        return list(map(operator.index, prompt.tolist() if hasattr(prompt, "tolist") else prompt))
    except TypeError:
        raise TypeError(f"each prompt must be a str or a list of ids, not {prompt!r:.60}") from None
