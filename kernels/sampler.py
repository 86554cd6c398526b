"""The Triton backend: prepare, scan and finish, and for wide rows split and finish_wide."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton

from atom_fast._contract.layout import FIELD
from atom_fast._contract.request import Report, Request, Tables
from atom_fast.kernels.launch import INTERPRETED, Kernel, address
from atom_fast.kernels.prepare import STAGED_SLOT
from atom_fast.kernels.sizes import Sizes, Tiles, scratch_sizes
from atom_fast.kernels.variants import Variant, variant

_NO_LIMIT = 2**31 - 1
_MOST_SHAPES = 1024


class _Shape(NamedTuple):
    """All that the launches depend on, but for the tensors of one request."""

    rows: int
    dtype: torch.dtype
    strides: tuple[int, ...]
    misalignment: int
    record: bool


class _Launch(NamedTuple):
    run: Callable[..., None]
    arguments: tuple[object, ...]  # those after the request's own


class _Step(NamedTuple):
    kernels: Variant
    batch: tuple[object, ...]  # after the logits
    no_bitmask: tuple[object, ...]
    no_slots: tuple[object, ...]
    no_tokens: tuple[object, ...]
    no_logprobs: tuple[object, ...]
    prepare: _Launch
    scan: _Launch
    finish: _Launch
    wide: tuple[_Launch, _Launch] | None


class _Speculation(NamedTuple):
    drafts: torch.Tensor
    counts: torch.Tensor | None  # None for `peek`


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

    def run(self, request: Request, speculation: _Speculation | None = None) -> bool:
        if INTERPRETED:
            stream, capturing = 0, False
        elif torch.cuda.current_device() == self._index:
            stream = self._current_stream(self._index)
            capturing = torch.cuda.is_current_stream_capturing()
        else:
            with torch.cuda.device(self._index):
                return self.run(request, speculation)

        logits, bitmask, slots = request.logits, request.bitmask, request.slots
        rows, start = logits.shape[0], logits.data_ptr()
        shape = (rows, logits.dtype, logits.stride(), start & 15, request.record)
        if capturing:
            # A graph owns its scratch memory, and its rows may be given any parameters later.
            scratch = self._state.status.new_empty(self._scratch_size(rows))
            step = self._plan(_Shape(*shape), scratch, wide=True)
        elif self._revision != self._state.revision or self._stream != stream:
            step = self._plan_anew(_Shape(*shape), stream)
        else:
            step = self._steps.get(shape) or self._plan_anew(_Shape(*shape), stream)

        _, batch, masks, chosen, tokens, logprobs, prepare, scan, finish, wide = step
        batch = (address(logits) if INTERPRETED else start, *batch)
        if bitmask is not None:
            words = bitmask.shape[1]
            first = address(bitmask) if words else masks[0]
            masks = (first, bitmask.stride()[0], words if words < _NO_LIMIT else _NO_LIMIT)
        if speculation is not None:
            self._speculate(request, speculation, step, batch, masks, stream)
            return True
        if slots is not None:
            chosen = (address(slots), rows)
        if request.tokens is not None:
            tokens = (address(request.tokens), request.tokens.stride()[0])
        if request.logprobs is not None:
            logprobs = (address(request.logprobs), request.logprobs.stride()[0])
        outputs = tokens + logprobs

        prepare.run(batch, masks + chosen, *prepare.arguments, stream=stream)
        scan.run(batch, *scan.arguments, stream=stream)
        finish.run(batch, outputs, *finish.arguments, stream=stream)
        if wide is not None:
            split, finish = wide
            split.run(batch, *split.arguments, stream=stream)
            finish.run(batch, outputs, *finish.arguments, stream=stream)
        if request.probabilities is not None:
            tiles = self._scan_tiles()
            distribution = address(request.probabilities)
            step.kernels.probabilities.launch(rows * tiles, stream, batch, tiles, distribution)
        if request.report is not None:
            self._report(request.report, step, batch, stream)
        return True  # Only the device knows.

    def peek(self, request: Request, after: torch.Tensor) -> bool:
        # Planned as a step that records, which is one that can find its history full.
        rows = Request(request.logits, request.bitmask, request.slots, request.tokens, record=True)
        return self.run(rows, _Speculation(after, None))

    def verify(self, request: Request, drafts: torch.Tensor, counts: torch.Tensor) -> bool:
        # The kernels know one stride between rows, so positions that are unevenly apart are copied.
        logits = request.logits.detach().flatten(0, 1)
        bitmask = None if request.bitmask is None else request.bitmask.flatten(0, 1)
        positions = Request(logits, bitmask, request.slots, request.tokens, record=True)
        return self.run(positions, _Speculation(drafts, counts))

    def _speculate(
        self,
        request: Request,
        speculation: _Speculation,
        step: _Step,
        batch: tuple[object, ...],
        masks: tuple[object, ...],
        stream: int,
    ) -> None:
        """A step's launches on staged positions. `speculation.py` describes their memory."""
        state, kernels, (drafts, counts) = self._state, step.kernels, speculation
        (rows, draft_count), positions = drafts.shape, request.logits.shape[0]
        widths = (len(FIELD), STAGED_SLOT.value, 1, 1)
        memory = state.header.new_empty(positions * sum(widths))
        *wide, narrow = memory.split_with_sizes([positions * width for width in widths])
        (headers, slots, drawn), failures = map(address, wide), address(narrow.view(torch.int32))
        first = address(drafts) if draft_count else headers
        staging = (first, draft_count, headers, slots, failures, drawn)
        rooms = (address(state.header), address(state.history), state.history.stride(0))
        heard, unheard = address(self._alarm), address(self._alarm[1:])
        tables = (*rooms, address(state.status), heard, self._fill_token, 0)  # Nothing is recorded.
        chosen = step.no_slots if request.slots is None else (address(request.slots), rows)
        tokens, peeking = address(request.tokens), counts is None
        ending = tables if peeking else (*rooms, failures, unheard, self._fill_token, 0)
        outputs = (tokens if peeking else drawn, 1, *step.no_logprobs)

        sizes = (state.rows, state.vocab_size)
        kernels.stage_drafts.launch(rows, stream, staging, tables, *chosen, *sizes, int(peeking))
        inputs = (*masks, slots, -1)
        step.prepare.run(batch, inputs, headers, *step.prepare.arguments[1:], stream=stream)
        step.scan.run(batch, *step.scan.arguments, stream=stream)
        step.finish.run(batch, outputs, ending, *step.finish.arguments[1:], stream=stream)
        if step.wide is not None:
            split, finish = step.wide
            split.run(batch, *split.arguments, stream=stream)
            finish.run(batch, outputs, ending, *finish.arguments[1:], stream=stream)
        if not peeking:
            kernels.record_verified.launch(rows, stream, staging, tables, tokens, address(counts))

    def _report(self, report: Report, step: _Step, batch: tuple[object, ...], stream: int) -> None:
        (rows, top), tiles, mode = report.top_tokens.shape, self._scan_tiles(), int(report.mode)
        tops = (report.top_tokens, report.top_logprobs)
        places = tuple(map(address, tops)) if top else (step.no_tokens[0], address(report.entropy))
        outputs = (mode, address(report.logprobs), address(report.entropy), *places, top)
        step.kernels.survey.launch(rows * tiles, stream, batch, mode, tiles)
        step.kernels.describe.launch(rows, stream, batch, outputs, tiles, self._fill_token)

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
        wide = ((top_k > self._tiles.short_top_k) | ((top_k == 0) & filtered)).any()
        step = self._steps[shape] = self._plan(shape, self._scratch, wide=bool(wide))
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
        tables = (headers, histories, history_stride)
        failures = (address(state.status), address(self._alarm))
        ending = (*tables, *failures, self._fill_token, int(shape.record))
        # Bound even if unused, so that neither new parameters nor a capture compile anything.
        wide_launches = (
            _bind(kernels.split, rows * self._tiles.parts, sizes.part_room),
            _bind(kernels.finish_wide, rows, ending, sizes.part_room),
        )
        return _Step(
            kernels,
            (*shape.strides, state.vocab_size, address(scratch), *sizes[:3]),
            # An absent tensor is never read, but its place needs a pointer of the right type.
            no_bitmask=(histories, 0, -1),
            no_slots=(headers, 0),
            no_tokens=(headers, -1),
            no_logprobs=(histories, -1),
            prepare=_bind(
                kernels.prepare,
                rows,
                *tables,
                address(state.entries),
                state.entries.stride(0),
                address(state.permitted),
                state.rows,
                history_stride - 1 if shape.record else _NO_LIMIT,
            ),
            scan=_bind(kernels.scan, rows * scan_tiles, scan_tiles),
            finish=_bind(kernels.finish, rows, ending, sizes.part_room),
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
