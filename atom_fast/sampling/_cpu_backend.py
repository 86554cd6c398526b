"""Hands a sampler's tables and tensors to the C++ step."""

import torch

from atom_fast._native import SamplerTables
from atom_fast.sampling._row_state import RowState

FLOAT_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}  # as in float_types.h

# rows; the logits' address, type and two strides; the bitmask's address, row stride and words (-1
# for none); the addresses of the slots and of the status; threads.
_Inputs = tuple[int, int, int, int, int, int, int, int, int, int, int]


class CpuBackend:
    def __init__(self, state: RowState, fill_token: int) -> None:
        self._state = state
        self._fill_token = fill_token
        self._bound = self._bind()

    def step(
        self,
        logits: torch.Tensor,
        bitmask: torch.Tensor | None,
        slots: torch.Tensor | None,
        out: torch.Tensor,
        logprobs: torch.Tensor | None,
    ) -> bool:
        inputs = self._inputs(logits, bitmask, slots)
        if logprobs is None:
            return self._tables().step(inputs, out.data_ptr(), out.stride()[0], 0, 0)
        return self._tables().step(
            inputs, out.data_ptr(), out.stride()[0], logprobs.data_ptr(), logprobs.stride()[0]
        )

    def probabilities(
        self,
        logits: torch.Tensor,
        bitmask: torch.Tensor | None,
        slots: torch.Tensor | None,
        out: torch.Tensor,
    ) -> bool:
        return self._tables().probabilities(self._inputs(logits, bitmask, slots), out.data_ptr())

    def _inputs(
        self, logits: torch.Tensor, bitmask: torch.Tensor | None, slots: torch.Tensor | None
    ) -> _Inputs:
        rows = self._state.rows if slots is None else slots.numel()
        row_stride, token_stride = logits.stride()
        return (
            rows,
            logits.data_ptr(),
            FLOAT_TYPES[logits.dtype],
            row_stride,
            token_stride,
            0 if bitmask is None else bitmask.data_ptr(),
            0 if bitmask is None else bitmask.stride()[0],
            -1 if bitmask is None else bitmask.shape[1],
            0 if slots is None else slots.data_ptr(),
            # Never cached: callers get views of the status, and `share_memory_` on one moves it.
            self._state.status.data_ptr(),
            torch.get_num_threads() if rows > 1 else 1,
        )

    def _tables(self) -> SamplerTables:
        history, entries, tables = self._bound
        if history is not self._state.history or entries is not self._state.entries:
            _, _, tables = self._bound = self._bind()
        return tables

    def _bind(self) -> tuple[torch.Tensor, torch.Tensor, SamplerTables]:
        """The two tables that can be replaced, and the C++ view that keeps all of them alive."""
        state = self._state
        history, entries = state.history, state.entries
        arrays = (table.numpy() for table in (state.header, state.permitted, history, entries))
        return history, entries, SamplerTables(state.vocab_size, self._fill_token, *arrays)
