"""Kept sets as trainers hold them: each position's ids, padded with -1."""

from typing import NamedTuple

import torch
from torch import Tensor

from atom_fast._base.tensors import check_tensor
from atom_fast.reference.nats import IGNORED
from atom_fast.scoring._logit_rows import check_range

PADDING = -1


class KeptSets(NamedTuple):
    """Checked. A *pair* is an id in a set, and the pairs are sorted by id and then by position."""

    is_member: Tensor  # bool, in the shape of `kept`. An ignored position has none.
    places: Tensor  # Of each target in its set, or IGNORED.
    ids: Tensor  # int64 [pairs]
    cells: Tensor  # int64 [pairs], where each lies in the flattened `kept`


def checked_sets(kept: Tensor, targets: Tensor, vocab_size: int) -> KeptSets:
    """On a GPU it waits for the device."""
    shape = check_tensor("kept", kept, (torch.int64, torch.int32, torch.int16))
    if not shape or shape[:-1] != targets.shape or not shape[-1]:
        raise ValueError(
            "kept must have the shape of targets and then at least one id, "
            f"but kept is {list(shape)} and targets is {list(targets.shape)}"
        )
    if kept.device != targets.device:
        raise ValueError(f"kept is on {kept.device}, but targets is on {targets.device}")
    targets = targets.long()
    check_range(targets, vocab_size)
    is_scored, size = targets != IGNORED, shape[-1]
    is_member = (kept != PADDING) & is_scored[..., None]
    cells = is_member.flatten().nonzero()[:, 0]
    ids, order = kept.flatten()[cells].long().sort(stable=True)
    cells = cells[order]
    positions = cells // size

    def refuse(is_bad: Tensor, fault: str) -> None:
        if is_bad.any():
            pair = int(is_bad.nonzero()[0])
            where = [int(each) for each in torch.unravel_index(cells[pair], shape)[:-1]]
            raise ValueError(f"the kept set at {where} has the id {int(ids[pair])}{fault}")

    outside = f", outside a vocabulary of {vocab_size}; only {PADDING} is padding"
    refuse((ids < 0) | (ids >= vocab_size), outside)
    refuse((ids[1:] == ids[:-1]) & (positions[1:] == positions[:-1]), " more than once")
    found = cells[ids == targets.flatten()[positions]]
    places = targets.new_full(targets.shape, IGNORED)
    places.view(-1)[found // size] = found % size
    if (is_missing := is_scored & (places == IGNORED)).any():
        where = is_missing.nonzero()[0].tolist()
        raise ValueError(
            f"target {int(targets[tuple(where)])} at {where} is not in its kept set: shift the "
            f"sets as the targets are, and give {IGNORED} to a position that was not drawn"
        )
    return KeptSets(is_member, places, ids, cells)
