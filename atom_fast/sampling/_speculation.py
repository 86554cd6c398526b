"""What `Sampler.verify` returns, and the checks of its own arguments and of `peek`'s."""

from typing import NamedTuple

import numpy as np
import torch

from atom_fast._base.bitmask import words_for
from atom_fast._base.pickles import PickledByName
from atom_fast._base.tensors import LOGIT_TYPES, check_tensor
from atom_fast._contract.params import MAX_VOCAB
from atom_fast._contract.request import MAX_DRAFTS, Request
from atom_fast.sampling._arguments import INDEX_TYPES, refuse_rows, token_ids


class _Tensors(NamedTuple):
    tokens: torch.Tensor
    counts: torch.Tensor


class Verified(PickledByName, _Tensors):
    """The tokens that each row recorded in one `verify`. A named tuple.

    Attributes:
        tokens: int64 `[rows, n + 1]`, padded with `fill_token`.
        counts: int64 `[rows]`: the accepted drafts and one more token. A failed row counts the
            tokens before its failure, and a skipped row has 0.
    """

    __slots__ = ()


def checked_after(after: torch.Tensor | None, request: Request, *, on_host: bool) -> torch.Tensor:
    """Off the host, the kernels check the ids, and report through the status."""
    rows, vocab_size = request.logits.shape
    if after is None:
        return request.logits.new_empty(rows, 0, dtype=torch.int64)
    after = _checked_drafts("after", after, rows, request.logits.device)
    if on_host:
        ids = after.numpy(force=True)
        if request.slots is not None:
            ids = ids[request.slots.numpy() >= 0]
        token_ids("after", ids[np.logical_and.accumulate(ids != -1, axis=1)], vocab_size, ids.size)
    return after


def checked_positions(
    logits: torch.Tensor, drafts: torch.Tensor, bitmask: torch.Tensor | None, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """The three as a backend takes them, if they agree on the rows and positions."""
    rows, positions, _ = check_tensor("logits", logits, LOGIT_TYPES, 3, device)
    drafts = _checked_drafts("drafts", drafts, rows, device)
    if positions != drafts.shape[1] + 1:
        raise ValueError(
            f"logits has {positions} positions, but {drafts.shape[1]} drafts per row need "
            f"{drafts.shape[1] + 1}"
        )
    if bitmask is not None:
        shape = check_tensor("bitmask", bitmask, (torch.int32,), 3, device)
        if shape[:2] != (rows, positions):
            raise ValueError(
                f"bitmask must have shape [{rows}, {positions}, words], not {list(shape)}"
            )
        if bitmask.stride()[2] != 1:
            bitmask = bitmask[:, :, : words_for(MAX_VOCAB)].contiguous()
    return logits.resolve_neg(), drafts, bitmask


def _checked_drafts(
    name: str, drafts: torch.Tensor, rows: int, device: torch.device
) -> torch.Tensor:
    found, columns = check_tensor(name, drafts, INDEX_TYPES, 2, device)
    if found != rows:
        refuse_rows(name, found, rows)
    if columns > MAX_DRAFTS:
        raise ValueError(f"{name} has {columns} tokens per row, but the limit is {MAX_DRAFTS}")
    return drafts.long().contiguous().resolve_neg()
