"""The tables that hold a sampler's rows. Backends read them, and append to the history."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from atom_fast import _native
from atom_fast._base.bitmask import words_for
from atom_fast._base.errors import Status
from atom_fast._contract.checks import MAX_HISTORY
from atom_fast._contract.layout import FIELD, HEADER, PackedParams, pack
from atom_fast._contract.params import SamplingParams
from atom_fast.sampling._rows import RowValues

# Room kept free where none was reserved. A GPU keeps more: a graph may be captured at any time.
_SPARE_HISTORY = {"cpu": 64, "cuda": 2048}
_SPARE_ENTRIES = {"cpu": 1, "cuda": 1024}
_LENGTH_AND_STEP = slice(FIELD["length"], FIELD["step"] + 1)
_STEPS_BETWEEN_LOOKS = 512


class RowState:
    """A row is its parameters, key and history. Nothing else is saved.

    On a GPU each step derives counts and bans anew from the history. On a CPU, `histories` keeps
    an index of each long one, and knows which rows share a prefix. It finds appended tokens by
    itself, but must be told whenever a row loses tokens: see csrc/sampling/histories.h.

    The tables have one spare row at the end. It takes the writes of skipped rows in `accept`, and
    its status keeps the failures that belong to no row: see `error_from_status`.
    """

    def __init__(
        self,
        rows: Sequence[RowValues],
        vocab_size: int,
        device: torch.device,
        max_history: int | None = None,
        max_entries: int | None = None,
    ) -> None:
        self.rows = len(rows)
        self.vocab_size = vocab_size
        self.device = device
        self.params = [row.params for row in rows]
        self.written = np.zeros(self.rows, HEADER)
        self.revision = 0
        self.max_history = max_history
        self.max_entries = max_entries
        self._is_cuda = device.type == "cuda"
        self._bound = _HistoryBound()
        self._spare = _SPARE_HISTORY[device.type]

        self.header = self._table(len(FIELD), dtype=torch.int64)
        self.status = self._table()
        self.permitted = self._table(words_for(vocab_size))
        # A column more than the capacity, so that no table is empty.
        self.history = self._table((max_history or 0) + 1)
        entries = _SPARE_ENTRIES[device.type] if max_entries is None else max_entries
        self.entries = self._table(entries + 1, 2)
        self.histories = _native.Histories(self.rows, vocab_size)
        self.write(0, rows, replacing=False)

    @property
    def history_capacity(self) -> int:
        return self.history.shape[1] - 1

    @property
    def history_limit(self) -> int:
        return MAX_HISTORY if self.max_history is None else self.max_history

    def write(self, first: int, rows: Sequence[RowValues], *, replacing: bool = True) -> None:
        """Replaces the rows from `first` on, or raises and changes none."""
        distinct = {id(row.params): row.params for row in rows}
        packs = {key: self._pack(params, rows) for key, params in distinct.items()}
        longest = max((len(row.history) for row in rows), default=0)
        most_entries = max((len(packed.entries) for packed in packs.values()), default=0)
        self.fit(longest, most_entries)

        header = np.empty((len(rows), len(FIELD)), np.int64)
        permitted = np.empty((len(rows), self.permitted.shape[1]), np.int32)
        history = np.zeros((len(rows), longest), np.int32)
        entries = np.zeros((len(rows), most_entries, 2), np.int32)
        for index, row in enumerate(rows):
            packed = packs[id(row.params)]
            header[index], permitted[index] = packed.header, packed.permitted
            history[index, : len(row.history)] = row.history
            entries[index, : len(packed.entries)] = packed.entries
        fields = header.view(HEADER)[:, 0]
        fields["length"] = [len(row.history) for row in rows]
        fields["step"] = [row.step for row in rows]
        fields["seed"] = np.array([row.seed for row in rows], np.uint64)
        fields["stream"] = [row.stream for row in rows]

        span = slice(first, first + len(rows))
        if replacing:
            self._keep_failures(self.status[span])
            self.histories.forget(span.start, span.stop)
        _upload(self.header, span, header)
        _upload(self.permitted, span, permitted)
        _upload(self.history, np.s_[span, :longest], history)
        _upload(self.entries, np.s_[span, :most_entries], entries)
        _upload(self.status, span, np.array([row.status for row in rows], np.int32))
        self.params[span] = [row.params for row in rows]
        self.written[span] = fields
        self.revision += 1
        self._bound.include(longest)

    def read(self) -> list[RowValues]:
        headers, history, status = self.headers(), self.history.cpu().numpy(), self.status.tolist()
        return [
            RowValues(
                params,
                int(headers["seed"][index]),
                int(headers["stream"][index]),
                history[index, : headers["length"][index]].copy(),
                int(headers["step"][index]),
                status[index],
            )
            for index, params in enumerate(self.params)
        ]

    def headers(self) -> NDArray[np.void]:
        """The headers on the host, by field name: a view on a CPU, else a copy."""
        return self.header[: self.rows].cpu().numpy().view(HEADER)[:, 0]

    def make_room(self, tokens: int = 1) -> None:
        """Call before each launch that may add so many tokens to a row."""
        if self._is_cuda:
            self._pin_if_capturing()
        if self.max_history is None:
            longest = self._bound.advance(self.header, tokens)
            if longest + self._spare > self.history_capacity:
                self._grow_history(longest)

    def lend_room(self, tokens: int) -> None:
        """Call before a launch that needs room for so many tokens past a row's end, unrecorded."""
        self._pin_if_capturing()
        longest = self._bound.longest + tokens
        if self.max_history is None and longest > self.history_capacity:
            self._grow_history(longest)

    def _pin_if_capturing(self) -> None:
        """A graph holds the tables' addresses, so from then on their sizes are the limits."""
        may_move = self.max_history is None or self.max_entries is None
        if may_move and self._is_cuda and torch.cuda.is_current_stream_capturing():
            self.max_history = self.history_capacity
            self.max_entries = self.entries.shape[1] - 1

    def accept(self, tokens: torch.Tensor, slots: torch.Tensor) -> None:
        """Appends tokens without reading anything back. Bad ones become row failures."""
        self.make_room()
        if self.header.is_cpu and self._accept_on_host(tokens.tolist(), slots.tolist()):
            return
        named = (slots >= 0) & (slots < self.rows)
        rows = torch.where(named, slots, self.rows)
        uses = torch.zeros_like(self.status).index_add_(0, rows, named.int())
        lengths = self.header[rows, FIELD["length"]]

        failure = (lengths >= self.history_capacity) * int(Status.HISTORY_FULL)
        failure.masked_fill_((tokens < 0) | (tokens >= self.vocab_size), Status.BAD_TOKEN)
        failure.masked_fill_(uses[rows] > 1, Status.REPEATED_SLOT)
        failure.masked_fill_(~named, Status.BAD_SLOT).masked_fill_(slots == -1, Status.OK)
        self.status.scatter_reduce_(0, rows, failure.int(), "amax")

        recorded = named & (failure == 0)
        self.history[torch.where(recorded, rows, self.rows), lengths] = tokens.int()
        self.header[:, _LENGTH_AND_STEP].index_add_(0, rows, recorded.long()[:, None].expand(-1, 2))

    def _accept_on_host(self, tokens: list[int], slots: list[int]) -> bool:
        """The usual case, without torch's cost per call. If a row would fail, does nothing."""
        given = {slot: token for slot, token in zip(slots, tokens, strict=True) if slot != -1}
        in_range = all(
            0 <= slot < self.rows and 0 <= token < self.vocab_size for slot, token in given.items()
        )
        if not in_range or len(given) + slots.count(-1) != len(slots):
            return False
        header, rows = self.header.numpy(), np.array(list(given), np.int64)
        lengths = header[rows, FIELD["length"]]
        if lengths.max(initial=0) >= self.history_capacity:
            return False
        self.history.numpy()[rows, lengths] = list(given.values())
        header[rows, _LENGTH_AND_STEP] += 1
        return True

    def extend(self, row: int, tokens: torch.Tensor) -> None:
        """The row is as `write` left it."""
        start = int(self.written["length"][row])
        self.fit(end := start + len(tokens), 0)
        self.history[row, start:end].copy_(tokens, non_blocking=True)
        self.header[row, _LENGTH_AND_STEP] += len(tokens)
        self._bound.include(end)

    def rollback(self, counts: Sequence[int]) -> None:
        header = self.header.numpy(force=True)
        steps = header[: self.rows, FIELD["step"]].tolist()
        for row, (count, step) in enumerate(zip(counts, steps, strict=True)):
            if count > step:
                raise ValueError(
                    f"counts takes {count} from row {row}, which has {step} tokens since its reset"
                )
        if self.header.is_cpu:
            header[: self.rows, _LENGTH_AND_STEP] -= np.array(counts, np.int64)[:, None]
            self.histories.cut(header)
        else:
            undone = torch.tensor(counts, dtype=torch.int64, device=self.device)
            self.header[: self.rows, _LENGTH_AND_STEP] -= undone[:, None]

    def reorder(self, sources: Sequence[int]) -> None:
        moved = [row for row, source in enumerate(sources) if source != row]
        if not moved:
            return
        dropped = sorted(set(moved) - set(sources))
        order = np.array(sources, np.int64)
        if self.header.is_cpu:
            self._move_on_host(order, moved, dropped)
        else:
            targets, origins = self._indices(moved), self._indices([sources[row] for row in moved])
            if dropped:
                self._keep_failures(self.status[self._indices(dropped)])
            for table in (self.header, self.status, self.permitted, self.history, self.entries):
                table[targets] = table[origins]
        self.params = [self.params[source] for source in sources]
        self.written = self.written.take(order)
        self.revision += 1

    def _move_on_host(self, order: NDArray[np.int64], moved: list[int], dropped: list[int]) -> None:
        header, status = self.header.numpy(), self.status.numpy()
        self.histories.reorder(order, header, self.history.numpy())
        status[self.rows] = status[[*dropped, self.rows]].max()
        targets = np.array(moved)
        origins = order[targets]
        for table in (header, status, self.permitted.numpy(), self.entries.numpy()):
            table[targets] = table[origins]

    def rekey(self, row: int, params: SamplingParams, seed: int) -> None:
        key = np.array([seed, 0], np.uint64).view(np.int64)
        _upload(self.header, np.s_[row, FIELD["seed"] : FIELD["stream"] + 1], key)
        self.params[row], self.written["stream"][row] = params, 0

    def fit(self, history: int, entries: int) -> None:
        """Widens the tables for a row of this size, or raises if reserved room forbids it."""
        if history > (limit := self.history_limit):
            raise ValueError(f"history has {history} tokens, but max_history is {limit}")
        if self.max_entries is not None and entries > self.max_entries:
            raise ValueError(
                f"params need {entries} entries for the ids that they list, "
                f"but max_entries is {self.max_entries}"
            )
        if self.max_history is None and history + self._spare > self.history_capacity:
            self._grow_history(history)
        entries = max(entries, _SPARE_ENTRIES[self.device.type])
        if self.max_entries is None and entries >= self.entries.shape[1]:
            self.entries = self._widened(self.entries, entries + 1)

    def _pack(self, params: SamplingParams, rows: Sequence[RowValues]) -> PackedParams:
        try:
            return pack(params, self.vocab_size)
        except ValueError as error:
            index = [row.params for row in rows].index(params)
            raise ValueError(f"{error} (row {index})" if len(rows) > 1 else str(error)) from None

    def _keep_failures(self, codes: torch.Tensor) -> None:
        """A row that is about to be replaced may have failed with nobody looking."""
        self.status[self.rows :] = torch.cat([codes, self.status[self.rows :]]).amax(0, True)

    def _indices(self, rows: Sequence[int]) -> torch.Tensor:
        return torch.tensor(rows, dtype=torch.int64, device="cpu").to(
            self.device, non_blocking=True
        )

    def _grow_history(self, longest: int) -> None:
        capacity = min(2 * (longest + self._spare), MAX_HISTORY)
        if capacity > self.history_capacity:
            self.history = self._widened(self.history, capacity + 1)

    def _widened(self, table: torch.Tensor, columns: int) -> torch.Tensor:
        self.revision += 1
        wider = self._table(columns, *table.shape[2:])
        wider[:, : table.shape[1]] = table
        if table.is_cuda:  # Else the stream that made it could reuse it while this one still reads.
            table.record_stream(torch.cuda.current_stream(self.device))
        return wider

    def _table(self, *shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        if torch.is_inference_mode_enabled():
            # A tensor made in inference mode could not be written outside it.
            with torch.inference_mode(False):
                return self._table(*shape, dtype=dtype)
        return torch.zeros((self.rows + 1, *shape), dtype=dtype, device=self.device)


class _HistoryBound:
    """An upper bound on the longest history, known to the host without waiting for the device.

    Counting steps alone would grow the table for ever in a server whose rows rest and restart. So
    now and then the true lengths are copied back, and used at a later step if they have arrived.
    """

    def __init__(self) -> None:
        self._bound = 0
        self._steps_since_look = 0
        self._written_since_look = 0
        self._lengths: torch.Tensor | None = None
        self._arrival: torch.cuda.Event | None = None

    @property
    def longest(self) -> int:
        return self._bound

    def include(self, length: int) -> None:
        self._bound = max(self._bound, length)
        self._written_since_look = max(self._written_since_look, length)

    def advance(self, header: torch.Tensor, tokens: int) -> int:
        """Returns the bound once so many tokens are added."""
        if self._steps_since_look >= _STEPS_BETWEEN_LOOKS:
            self._look(header)
        self._steps_since_look += tokens
        self._bound += tokens
        return self._bound

    def _look(self, header: torch.Tensor) -> None:
        if self._arrival is not None and not self._arrival.query():  # type: ignore[no-untyped-call]
            return
        if self._lengths is not None:
            longest = max(int(self._lengths.max()), self._written_since_look)
            self._bound = min(self._bound, longest + self._steps_since_look)
        self._lengths = header[:, FIELD["length"]].to("cpu", non_blocking=True, copy=True)
        if header.is_cuda:
            self._arrival = torch.cuda.current_stream(header.device).record_event()
        self._steps_since_look = self._written_since_look = 0


def _upload(
    table: torch.Tensor, where: slice | tuple[int | slice, slice], values: NDArray[np.integer]
) -> None:
    if table.is_cpu:
        table.numpy()[where] = values  # Several times quicker, and `sample` does it at each call.
    else:
        table[where].copy_(torch.from_numpy(values), non_blocking=True)
