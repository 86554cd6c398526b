"""The Triton backend: a step is the launches prepare, scan and finish, whatever the parameters."""

import torch
import triton

from atom_fast._base.bitmask import WORD, words_for
from atom_fast._contract.request import Request, Tables
from atom_fast.kernels.finish import list_size
from atom_fast.kernels.launch import INTERPRETED, address
from atom_fast.kernels.variants import ROOM_MULTIPLE, Tiles, Variant, variant
from atom_fast.kernels.workspace import row_size

_NO_LIMIT = 2**31 - 1


class TritonBackend:
    tiles = Tiles()

    def __init__(self, state: Tables, fill_token: int) -> None:
        self._state = state
        self._fill_token = fill_token
        self._variants: dict[tuple[torch.dtype, bool], Variant] = {}
        words = words_for(state.vocab_size)
        self._word_room = _round_up(words, ROOM_MULTIPLE)
        self._scan_tiles = triton.cdiv(self._word_room, self.tiles.scan_words)
        self._finishers = 2
        if not INTERPRETED:
            self._finishers *= torch.cuda.get_device_properties(state.device).multi_processor_count

    def run(self, request: Request) -> bool:
        index = self._state.device.index
        if INTERPRETED:
            self._launch(request, 0)
        elif torch.cuda.current_device() == index:
            self._launch(request, triton.runtime.driver.active.get_current_stream(index))
        else:
            with torch.cuda.device(index):
                self.run(request)
        return True  # Only the device knows.

    def _launch(self, request: Request, stream: int) -> None:
        state = self._state
        logits, bitmask, slots = request.logits, request.bitmask, request.slots
        out, logprobs, distribution = request.tokens, request.logprobs, request.probabilities
        rows, vocab_size = logits.shape
        history_stride, entry_stride = state.history.stride(0), state.entries.stride(0)
        mentions = history_stride + entry_stride // 2 + WORD
        edit_room = _round_up(min(mentions, vocab_size), ROOM_MULTIPLE)
        finishers = min(rows, self._finishers)
        lists_offset = rows * row_size(self._word_room, edit_room)
        # Nothing in it outlives the step, so it comes from torch's allocator, like an activation.
        workspace = state.status.new_empty(lists_offset + finishers * list_size(self._word_room))

        kernels = self._variant(logits)
        batch = (
            address(logits),
            *logits.stride(),
            vocab_size,
            address(workspace),
            self._word_room,
            edit_room,
        )
        tables = (address(state.header), address(state.history), history_stride)
        # An absent tensor is never read, but its place needs a pointer of the right type.
        no_int32, no_int64 = tables[1], tables[0]
        kernels.prepare.launch(
            rows,
            stream,
            batch,
            *tables,
            address(state.entries),
            entry_stride,
            address(state.permitted),
            state.rows,
            *((no_int32, 0, -1) if bitmask is None else _bitmask_arguments(bitmask, no_int32)),
            *((no_int64, 0) if slots is None else (address(slots), rows)),
            history_stride - 1 if request.record else _NO_LIMIT,
        )
        kernels.scan.launch(rows * self._scan_tiles, stream, batch, self._scan_tiles)
        kernels.finish.launch(
            finishers,
            stream,
            batch,
            rows,
            lists_offset,
            *tables,
            address(state.status),
            self._fill_token,
            *((no_int64, -1) if out is None else (address(out), out.stride(0))),
            *((no_int32, -1) if logprobs is None else (address(logprobs), logprobs.stride(0))),
            int(request.record),
        )
        if distribution is not None:
            kernels.probabilities.launch(
                rows * self._scan_tiles, stream, batch, self._scan_tiles, address(distribution)
            )

    def _variant(self, logits: torch.Tensor) -> Variant:
        row_stride, column_stride = logits.stride()
        dtype = logits.dtype
        aligned = column_stride == 1 and (logits.data_ptr() | row_stride * dtype.itemsize) % 16 == 0
        found = self._variants.get((dtype, aligned))
        if found is None:
            found = variant(dtype, aligned, self.tiles, self._state.device.index)
            self._variants[dtype, aligned] = found
        return found


def _bitmask_arguments(bitmask: torch.Tensor, stand_in: object) -> tuple[object, int, int]:
    words = min(bitmask.shape[1], _NO_LIMIT)
    return address(bitmask) if words else stand_in, bitmask.stride(0), words


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
