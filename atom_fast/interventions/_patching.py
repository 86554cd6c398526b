"""`patch`: writes recorded activations over the last positions of each row."""

import threading
from typing import Any

import torch
from torch import Tensor, nn

from atom_fast._adapters.models import CACHE_NAMES
from atom_fast.interventions._active import Hook, Stage, Swap
from atom_fast.interventions._hooks import Edit, Kwargs, named_arguments


def cache_off(model: Any) -> list[Swap]:
    config = getattr(model, "generation_config", None)
    if config is None:
        return []
    return [Swap(config, "use_cache", False), Swap(config, "cache_implementation", None)]


class Patcher:
    """Notes the padding of each forward pass, for the patches that then run inside it."""

    def __init__(self, trunk: nn.Module, recurrent: bool) -> None:
        self.watch = Hook(trunk, Stage.PATCH, self._begin, before=True)
        self._recurrent = recurrent
        self._latest: Tensor | None = None  # For layers that a backward pass runs again.
        self._pass = threading.local()  # Two threads may run the model at once.

    def _begin(self, trunk: nn.Module, args: Any, kwargs: Kwargs) -> None:
        given = named_arguments(trunk, args, kwargs)
        if any(self._is_filled(given.get(name)) for name in CACHE_NAMES):
            raise ValueError(
                "patch follows the last position, so it cannot continue from a cache:"
                " pass the whole sequence as input_ids, with use_cache=False"
            )
        mask = given.get("attention_mask")
        if mask is not None and getattr(mask, "ndim", None) != 2:
            raise ValueError("patch needs an attention_mask of shape [rows, positions], or none")
        self._pass.mask = self._latest = mask

    def _is_filled(self, cache: Any) -> bool:
        if cache is None:
            return False
        if not self._recurrent:
            return bool(cache.get_seq_length() > 0)
        # Early releases of transformers 5 cannot say whether a recurrent cache was used.
        return not hasattr(cache, "has_previous_state") or bool(cache.has_previous_state())

    def edit(self, source: Tensor, columns: slice) -> Edit:
        """`source` is [positions, columns]; its last position goes to each row's last."""

        def patched(values: Tensor) -> Tensor:
            mask = getattr(self._pass, "mask", self._latest)
            mask = torch.ones_like(values[..., 0]) if mask is None else mask
            real = mask.to(values.device) != 0
            # real  0 1 1 1 0
            # back  3 3 2 1 0   so the last token takes source[-1], wherever the padding is
            back = real.flip(1).cumsum(1).flip(1)
            aligned = source.to(values)[-back.clamp(1, len(source))]
            chosen = (real & (back <= len(source)))[..., None]
            result = values.clone()
            result[..., columns] = torch.where(chosen, aligned, values[..., columns])
            return result

        return patched
