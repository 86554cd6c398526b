"""A request with a head: its logits are computed only where the draw can depend on them."""

import math

import torch

from atom_fast import _native
from atom_fast._adapters.writes import typed
from atom_fast._contract.request import VERIFY, Backend, Mode, Request, Tables
from atom_fast.sampling._arguments import refuse_rows
from atom_fast.sampling._backends import CpuBackend
from atom_fast.sampling._head import OutputHead

# After a call on which the table cost more than it saved, a sampler goes without it for so long
# that the loss comes to this share of the time.
_BEARABLE_LOSS = 0.04


def take_hidden(request: Request, state: Tables, device: torch.device) -> torch.Tensor:
    """Returns the request's hidden states, and leaves unwritten logits in their place."""
    hidden, head = request.logits, request.head
    if not isinstance(head, OutputHead):
        raise TypeError(f"head must be an OutputHead, not {type(head).__name__}")
    request.logits = logits = head._room_for(hidden, 3 if request.kind is VERIFY else 2)
    if (tokens := logits.shape[-1]) != state.vocab_size:
        raise ValueError(f"the head has {tokens} tokens, but vocab_size is {state.vocab_size}")
    if logits.device != device:
        raise ValueError(f"the head is on {logits.device}, but the sampler is on {device}")
    if request.slots is None and len(logits) != state.rows:
        refuse_rows("hidden", len(logits), state.rows)
    return hidden.flatten(0, -2)


def write_logits(request: Request, hidden: torch.Tensor, backend: Backend) -> None:
    """They are good for this request alone."""
    head: OutputHead = request.head
    reports_logits = request.report is not None and request.report.code is not Mode.PROCESSED
    if not isinstance(backend, CpuBackend) or reports_logits:
        request.logits = head.logits(hidden).view(request.logits.shape)
        return
    table = None if backend.unscreened_calls else head._table.current()
    screened = _native.screen_head(
        backend.tables(), request, head._parts(), table, typed(hidden), torch.get_num_threads()
    )
    rest = math.ceil((screened.cost - 1) / _BEARABLE_LOSS)
    backend.unscreened_calls = max(backend.unscreened_calls - 1, rest, 0)
