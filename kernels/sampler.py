"""The Triton backend: prepare, scan and finish, and for wide rows split and finish_wide."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton

from atom_fast._contract.layout import FIELD
from atom_fast._contract.request import PEEK, PROBABILITIES, VERIFY, Kind, Report, Request, Tables
from atom_fast.kernels.launch import INTERPRETED, Kernel, address
from atom_fast.kernels.prepare import STAGED_SLOT
from atom_fast.kernels.sizes import Sizes, Tiles, scratch_sizes
from atom_fast.kernels.variants import Variant, variant

_NO_LIMIT = 2**31 - 1
_MOST_SHAPES = 1024

_Arguments = tuple[object, ...]


class _Shape(NamedTuple):
    """All that the launches depend on, but for the tensors of one request."""

    rows: int
    dtype: torch.dtype
    strides: tuple[int, ...]
    misalignment: int
    kind: Kind


class _Launch(NamedTuple):
    run: Callable[..., None]
    arguments: tuple[object, ...]  # those after the request's own


class _Step(NamedTuple):
    kernels: Variant
    batch: _Arguments  # after the logits
    no_bitmask: _Arguments
    no_slots: _Arguments
    no_ids: _Arguments  # for the tokens or the counts
    no_logprobs: _Arguments
    headers: object
    tables: _Arguments  # as `deliver` unpacks them
    prepare: _Launch
    scan: _Launch
    finish: _Launch
    wide: tuple[_Launch, _Launch] | None


class _Staged(NamedTuple):
    """What a step with drafts reads and writes in place of the rows: see `speculation.py`."""

    memory: torch.Tensor
    staging: _Arguments
    slots: _Arguments
    headers: object
    tables: _Arguments
    outputs: _Arguments


class TritonBackend:
    """Keeps its scratch memory and its launches' arguments from step to step."""

    tiles = Tiles()

    def __init__(self, state: Tables, fill_token: int, alarm: torch.Tensor | None) -> None:
        """A failed row sets the first of `alarm`'s two int32, which the host may be watching."""
        self._state = state
        self._alarm = state.status.new_zeros(2) if alarm is None else alarm
        self._fill_token = fill_token
        self._tiles = self.tiles
        self._index = state.device.index
        self._scratch: torch.Tensor | None = None
        self._steps: dict[tuple[object, ...], _Step] = {}
        self._revision = self._stream = -1  # What the steps and the scratch memory were made for.
        if not INTERPRETED:
            self._current_stream = triton.runtime.driver.active.get_current_stream

    def run(self, request: Request) -> bool:
        if INTERPRETED:
            stream, capturing = 0, False
        elif torch.cuda.current_device() == self._index:
            stream = self._current_stream(self._index)
            capturing = torch.cuda.is_current_stream_capturing()
        else:
            with torch.cuda.device(self._index):
                return self.run(request)

        logits, bitmask, kind = request.logits, request.bitmask, request.kind
        if kind is VERIFY:
            # Each position is a row to the kernels. They know one stride, so this may copy.
            logits = logits.detach().flatten(0, 1)
            bitmask = None if bitmask is None else bitmask.flatten(0, 1)
        rows, start = logits.shape[0], logits.data_ptr()
        shape = (rows, logits.dtype, logits.stride(), start & 15, kind)
        if capturing:
            # A graph owns its scratch memory, and its rows may be given any parameters later.
            scratch = self._state.status.new_empty(self._scratch_size(rows))
            step = self._plan(_Shape(*shape), scratch, wide=True)
        elif self._revision != self._state.revision or self._stream != stream:
            step = self._plan_anew(_Shape(*shape), stream)
        else:
            step = self._steps.get(shape) or self._plan_anew(_Shape(*shape), stream)

        kernels, batch, masks, slots, no_ids, logprobs, headers, tables = step[:8]
        batch = (address(logits) if INTERPRETED else start, *batch)
        if bitmask is not None:
            words = bitmask.shape[1]
            first = address(bitmask) if words else masks[0]
            masks = (first, bitmask.stride()[0], words if words < _NO_LIMIT else _NO_LIMIT)
        if request.slots is not None:
            slots = (address(request.slots), request.slots.shape[0])
        tokens = counts = no_ids
        if request.tokens is not None:
            tokens = (address(request.tokens), request.tokens.stride()[0])
        if request.logprobs is not None:
            logprobs = (address(request.logprobs), request.logprobs.stride()[0])
        if request.counts is not None:
            counts = (address(request.counts), 1)
        outputs = tokens + logprobs + counts

        staged = None
        if request.drafts is not None:
            staged = self._stage(request.drafts, kind, step, slots, outputs, stream)
            _, _, slots, headers, tables, outputs = staged
        prepare, scan, finish, wide = step[8:]
        prepare.run(batch, masks + slots, headers, *prepare.arguments, stream=stream)
        scan.run(batch, *scan.arguments, stream=stream)
        finish.run(batch, outputs, tables, *finish.arguments, stream=stream)
        if wide is not None:
            split, finish = wide
            split.run(batch, *split.arguments, stream=stream)
            finish.run(batch, outputs, tables, *finish.arguments, stream=stream)
        if staged is not None and request.counts is not None:
            arguments = (staged.staging, step.tables, tokens[0], counts[0], *batch[4:6])
            kernels.record_verified.launch(len(request.counts), stream, *arguments)
        if request.probabilities is not None:
            tiles, distribution = self._scan_tiles(), address(request.probabilities)
            kernels.probabilities.launch(rows * tiles, stream, batch, tiles, distribution)
        if request.kept is not None:
            tiles = self._scan_tiles()
            kernels.mark_kept.launch(rows * tiles, stream, batch, tiles, address(request.kept))
        if request.report is not None:
            self._report(request.report, rows, step, batch, stream)
        return True  # Only the device knows.

    def _stage(
        self,
        drafts: torch.Tensor,
        kind: Kind,
        step: _Step,
        slots: _Arguments,
        outputs: _Arguments,
        stream: int,
    ) -> _Staged:
        state, (rows, draft_count) = self._state, drafts.shape
        positions = rows if kind is PEEK else rows * (draft_count + 1)
        widths = (len(FIELD), STAGED_SLOT.value, 1, 1)
        memory = state.header.new_empty(positions * sum(widths))
        *wide, narrow = memory.split_with_sizes([positions * width for width in widths])
        (headers, places, drawn), failures = map(address, wide), address(narrow.view(torch.int32))
        staging = (address(drafts), draft_count, headers, places, failures, drawn)
        sizes = (state.rows, state.vocab_size, int(kind is PEEK))
        step.kernels.stage_drafts.launch(rows, stream, staging, step.tables, *slots, *sizes)
        tables = step.tables
        if kind is VERIFY:  # No position is recorded, and none fails its row, until it is reached.
            tables = (*tables[:3], failures, address(self._alarm[1:]), self._fill_token, 0)
            outputs = (drawn, 1, *step.no_logprobs, *step.no_ids)
        return _Staged(memory, staging, (places, -1), headers, tables, outputs)

    def _report(
        self, report: Report, rows: int, step: _Step, batch: _Arguments, stream: int
    ) -> None:
        tiles, mode = self._scan_tiles(), int(report.code)
        logprobs, entropy, *tops = map(address, report.figures)
        outputs = (mode, logprobs, entropy, *(tops if report.top else (step.headers, entropy)))
        step.kernels.survey.launch(rows * tiles, stream, batch, mode, tiles)
        step.kernels.describe.launch(
            rows, stream, batch, (*outputs, report.top), tiles, self._fill_token
        )

    def _plan_anew(self, shape: _Shape, stream: int) -> _Step:
        state, size = self._state, self._scratch_size(shape.rows)
        if self._scratch is None or stream != self._stream or size > len(self._scratch):
            # torch reuses memory on the stream that allocated it, after that stream's launches.
            self._steps, self._scratch, self._stream = {}, None, stream
            rows = max(min(triton.next_power_of_2(shape.rows), state.rows), shape.rows)
            self._scratch = state.status.new_empty(self._scratch_size(rows))
        if self._revision != state.revision or len(self._steps) >= _MOST_SHAPES:
            self._steps, self._revision = {}, state.revision
        top_k, written = state.written["top_k"], state.written
        filtered = (written["nucleus"] < 1) | (written["min_gap"] > -math.inf)
        wide = (top_k > self._tiles.short_top_k) | ((top_k == 0) & filtered)
        wide |= written["xtc_probability"] > 0
        step = self._steps[shape] = self._plan(shape, self._scratch, wide=bool(wide.any()))
        return step

    def _plan(self, shape: _Shape, scratch: torch.Tensor, *, wide: bool) -> _Step:
        state, rows, sizes = self._state, shape.rows, self._sizes()
        row_stride, column_stride = shape.strides
        aligned = column_stride == 1 and (
            (shape.misalignment | row_stride * shape.dtype.itemsize) % 16 == 0
        )
        kernels = variant(shape.dtype, aligned, self._tiles, self._index)
        headers, histories = address(state.header), address(state.history)
        history_stride, scan_tiles = state.history.stride(0), self._scan_tiles()
        failures = (address(state.status), address(self._alarm), self._fill_token)
        # Bound even if unused, so that neither new parameters nor a capture compile anything.
        wide_launches = (
            _bind(kernels.split, rows * self._tiles.parts, sizes.part_room),
            _bind(kernels.finish_wide, rows, sizes.part_room),
        )
        return _Step(
            kernels,
            (*shape.strides, state.vocab_size, address(scratch), *sizes[:3]),
            # An absent tensor is never read, but its place needs a pointer of the right type.
            no_bitmask=(histories, 0, -1),
            no_slots=(headers, 0),
            no_ids=(headers, -1),
            no_logprobs=(histories, -1),
            headers=headers,
            tables=(headers, histories, history_stride, *failures, int(shape.kind < PEEK)),
            prepare=_bind(
                kernels.prepare,
                rows,
                histories,
                history_stride,
                address(state.entries),
                state.entries.stride(0),
                address(state.permitted),
                state.rows,
                _NO_LIMIT if shape.kind is PROBABILITIES else history_stride - 1,
            ),
            scan=_bind(kernels.scan, rows * scan_tiles, scan_tiles),
            finish=_bind(kernels.finish, rows, sizes.part_room),
            wide=wide_launches if wide else None,
        )

    def _sizes(self) -> Sizes:
        state = self._state
        mentions = state.history.shape[1] + state.entries.shape[1]
        return scratch_sizes(state.vocab_size, mentions, self._tiles)

    def _scratch_size(self, rows: int) -> int:
        return rows * self._sizes().row

    def _scan_tiles(self) -> int:
        return -(-self._sizes().word_room // self._tiles.scan_words)


def _bind(kernel: Kernel, programs: int, *arguments: object) -> _Launch:
    return _Launch(kernel.bind(programs), (*arguments, *kernel.constants))
