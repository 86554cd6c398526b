"""Logits that are exact wherever a sampler's next draw can depend on them."""

import torch

from atom_fast.sampling._head import OutputHead
from atom_fast.sampling._sampler import Sampler


def screened_logits(
    sampler: Sampler,
    hidden: torch.Tensor,
    head: OutputHead,
    bitmask: torch.Tensor | None = None,
    slots: torch.Tensor | None = None,
    drafts: torch.Tensor | None = None,
) -> torch.Tensor:
    """Stands in for `head.logits(hidden)` in the sampler's next call with the same arguments.

    That call is `verify` if `hidden` is `[rows, drafts + 1, width]`. If it is `[rows, width]`, it
    is `step`, or `peek` after the drafts. The values are good for nothing else.
    """
    return head.logits(hidden.flatten(0, -2)).unflatten(0, hidden.shape[:-1])
