"""Logits that are exact wherever a sampler's next draw can depend on them."""

import math
from typing import Protocol

import torch

from atom_fast import _native
from atom_fast._contract.request import Backend, Request
from atom_fast.sampling._arguments import refuse_rows
from atom_fast.sampling._backends import CpuBackend
from atom_fast.sampling._head import OutputHead
from atom_fast.sampling._head_table import typed
from atom_fast.sampling._row_state import RowState
from atom_fast.sampling._speculation import checked_after, checked_positions

# After a call on which the table cost more than it saved, a sampler goes without it for so long
# that the loss comes to this share of the time.
_BEARABLE_LOSS = 0.04


class _Sampler(Protocol):
    _state: RowState
    _backend: Backend
    _device: torch.device

    def _request(
        self, logits: torch.Tensor, bitmask: torch.Tensor | None, slots: torch.Tensor | None
    ) -> tuple[int, Request]: ...


def screened_logits(
    sampler: _Sampler,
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
    if not isinstance(head, OutputHead):
        raise TypeError(f"head must be an OutputHead, not {type(head).__name__}")
    verifies = drafts is not None and hidden.ndim == 3
    logits = head._room_for(hidden, 3 if verifies else 2)
    state, backend = sampler._state, sampler._backend
    _check_fit(sampler, logits, slots)
    states = hidden.flatten(0, 1) if verifies else hidden
    if not (isinstance(backend, CpuBackend) and len(logits)):
        return head.logits(states).view(logits.shape)

    if drafts is not None and verifies:
        _, drafts, bitmask = checked_positions(logits, drafts, bitmask, logits.device)
        request = sampler._request(logits[:, 0], None, slots)[1]
        request.logits, request.bitmask = logits, bitmask
    else:
        request = sampler._request(logits, bitmask, slots)[1]
        drafts = None if drafts is None else checked_after(drafts, request, on_host=True)
    if drafts is not None:
        state.lend_room(drafts.shape[1] + 1)

    call = backend.tables(), request, drafts, len(states) // len(logits), head._parts()
    inputs = typed(states), torch.get_num_threads()
    table = None if backend.unscreened_calls else head._table.current()
    screened = _native.screen_head(*call, table, *inputs)
    rest = math.ceil((screened.cost - 1) / _BEARABLE_LOSS)
    backend.unscreened_calls = max(backend.unscreened_calls - 1, rest, 0)
    return logits


def _check_fit(sampler: _Sampler, logits: torch.Tensor, slots: torch.Tensor | None) -> None:
    """In the caller's terms, where a step would speak of logits."""
    state, rows, tokens = sampler._state, len(logits), logits.shape[-1]
    if tokens != state.vocab_size:
        raise ValueError(f"the head has {tokens} tokens, but vocab_size is {state.vocab_size}")
    if logits.device != sampler._device:
        raise ValueError(f"the head is on {logits.device}, but the sampler is on {sampler._device}")
    if slots is None and rows != state.rows:
        refuse_rows("hidden", rows, state.rows)
