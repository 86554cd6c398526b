"""Finds races that the interpreter hides, as it runs one program at a time and one thread each.

It records every access to global memory, and takes a program's threads to share any element.
"""

import contextlib
import random
import sys
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pytest
import torch
from triton.runtime.interpreter import interpreter_builder as builder

from atom_fast.kernels.sampler import TritonBackend

_CELL = 2  # The bytes of the narrowest type that a kernel handles.


class Event(NamedTuple):
    kind: str  # "launch", "program", "barrier", "load", "store" or "atomic"
    site: str = ""  # function:line
    cells: frozenset = frozenset()
    stored: tuple = ()  # (cell, its new bits)


@dataclass
class Record:
    """Of one step. Scratch is what it takes with `new_empty`, and what its backend has kept."""

    events: list = field(default_factory=list)
    scratch: list = field(default_factory=list)

    def barriers(self):
        return {event.site for event in self.events if event.kind == "barrier"}

    def hazards(self, without=None):
        """Each as a sentence. `without` is the site of a barrier to leave out."""
        events = [each for each in self.events if (each.kind, each.site) != ("barrier", without)]
        return {*_between_programs(events), *_within_programs(events), *self._unwritten(events)}

    def _unwritten(self, events):
        touched = set().union(*(event.cells for event in events))
        spans = [(each.data_ptr() // _CELL, each.nbytes // _CELL) for each in self.scratch]
        unwritten = {cell for cell in touched for start, size in spans if 0 <= cell - start < size}
        for kind, site, cells, _ in events:
            if kind == "store":
                unwritten -= cells
            elif not unwritten.isdisjoint(cells):
                yield f"{site} reads scratch that this step has not written"


# The order of two loads, or of two atomic operations, does not matter.
_CONFLICTS = {
    "load": ("store", "atomic"),
    "store": ("load", "store", "atomic"),
    "atomic": ("load", "store"),
}


def _nothing_touched():
    return {kind: set() for kind in _CONFLICTS}


def _between_programs(events):
    others, own = _nothing_touched(), _nothing_touched()
    for kind, site, cells, _ in events:
        if kind == "launch":
            others, own = _nothing_touched(), _nothing_touched()
        elif kind == "program":
            for each in own:
                others[each] |= own[each]
            own = _nothing_touched()
        elif kind in own:
            own[kind] |= cells
            for other in _CONFLICTS[kind]:
                if not others[other].isdisjoint(cells):
                    yield f"the {kind} at {site} races with another program's {other}"


def _within_programs(events):
    """Threads may store to one place in any order if they all store the same."""
    since_barrier, values = _nothing_touched(), {}
    for kind, site, cells, stored in events:
        if kind not in _CONFLICTS:
            since_barrier, values = _nothing_touched(), {}
            continue
        for other in set(_CONFLICTS[kind]) - {kind}:
            if not since_barrier[other].isdisjoint(cells):
                yield f"the {kind} at {site} follows its own program's {other} with no barrier"
        if any(values.setdefault(cell, bits) != bits for cell, bits in stored):
            yield f"the store at {site} gives one place a second value with no barrier"
        since_barrier[kind] |= cells


@contextlib.contextmanager
def recorded():
    """Runs each launch's programs in a shuffled order. On a GPU it records nothing."""
    record, order, rng = Record(), [], random.Random(0)

    def before(name, note):
        usual = getattr(builder, name)

        def noting(*arguments):
            note(*arguments)
            return usual(*arguments)

        patch.setattr(builder, name, noting)

    def access(kind, pointers, mask=None, values=None):
        live = ... if mask is None else mask.data.astype(bool)
        width = pointers.get_element_ty().primitive_bitwidth // 8 // _CELL
        starts = pointers.data[live].astype(np.int64) // _CELL
        cells = np.add.outer(starts, np.arange(width)).ravel().tolist()
        stored = ()
        if values is not None:
            stored = tuple(zip(cells, values.data[live].view(np.uint16).tolist(), strict=True))
        record.events.append(Event(kind, _site(), frozenset(cells), stored))

    def launch(programs, *_):
        record.events.append(Event("launch"))
        order[:] = rng.sample(range(programs), programs)

    def program(x, y, z, set_index=builder.set_grid_idx):
        record.events.append(Event("program"))
        set_index(order[x], y, z)

    def new_empty(*arguments, usual=torch.Tensor.new_empty, **options):
        made = usual(*arguments, **options)
        if made.numel():
            record.scratch.append(made)
        return made

    def run(backend, *arguments, usual=TritonBackend.run):
        if backend._scratch is not None:
            record.scratch.append(backend._scratch)
        return usual(backend, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        before("set_grid_dim", launch)
        before("create_barrier", lambda: record.events.append(Event("barrier", _site())))
        before("create_masked_load", lambda pointers, mask, *_: access("load", pointers, mask))
        before("create_masked_store", lambda at, new, mask, *_: access("store", at, mask, new))
        before("create_atomic_rmw", lambda _, at, __, mask, *___: access("atomic", at, mask))
        before("create_atomic_cas", lambda pointers, *_: access("atomic", pointers))
        patch.setattr(builder, "set_grid_idx", program)
        patch.setattr(torch.Tensor, "new_empty", new_empty)
        patch.setattr(TritonBackend, "run", run)
        yield record


def _site():
    frame = sys._getframe()
    while (name := frame.f_globals["__name__"]) == __name__ or name.startswith("triton."):
        frame = frame.f_back
    return f"{frame.f_code.co_name}:{frame.f_lineno}"
