"""The choice among the three backends, and the C++ one."""

import dataclasses

import torch

from atom_fast import _native
from atom_fast._base.bitmask import WORD
from atom_fast._base.errors import Status
from atom_fast._base.tensors import LOGIT_TYPES
from atom_fast._contract.layout import HEADER
from atom_fast._contract.request import Backend, Request
from atom_fast.sampling._reference_backend import ReferenceBackend
from atom_fast.sampling._row_state import RowState


def new_backend(
    name: str, state: RowState, fill_token: int, device: torch.device, alarm: torch.Tensor | None
) -> Backend:
    """`name` is `choose_backend`'s answer, and `device` is where the requests' tensors will be."""
    backend: Backend
    if name == "triton":
        from atom_fast.kernels.sampler import TritonBackend

        backend = TritonBackend(state, fill_token, alarm)
    else:
        backend = (CpuBackend if name == "cpu" else ReferenceBackend)(state, fill_token)
    return backend if device == state.device else ThroughCopies(backend, state.device)


def check_native_layout() -> None:
    found = _native.sampler_row_layout()
    expected = {
        "header": [(name, HEADER[name]) for name in HEADER.names or ()],
        "word": WORD,
        "statuses": {status.name: status.value for status in Status},
    }
    for part, value in expected.items():
        if found.get(part) != value:
            raise ImportError(
                f"the compiled extension's {part} is {found.get(part)}, but Python's is {value}: "
                "bring csrc/sampling/rows.h in line, and build again"
            )


check_native_layout()


class CpuBackend:
    def __init__(self, state: RowState, fill_token: int) -> None:
        self._state = state
        self._fill_token = fill_token
        self._bound = self._bind()
        self.unscreened_calls = 0  # How many more are to go without an output head's table.

    def run(self, request: Request) -> bool:
        state = self._state
        history, entries, tables = self._bound
        if history is not state.history or entries is not state.entries:
            _, _, tables = self._bound = self._bind()
        threads = torch.get_num_threads() if state.rows > 1 else 1
        # The status is never bound: callers get views of it, and `share_memory_` on one moves it.
        return tables.run(request, LOGIT_TYPES[request.logits.dtype], state.status, threads)

    def tables(self) -> _native.SamplerTables:
        """`run` has this inline, where a call would show."""
        history, entries, _ = self._bound
        if history is not self._state.history or entries is not self._state.entries:
            self._bound = self._bind()
        return self._bound[2]

    def _bind(self) -> tuple[torch.Tensor, torch.Tensor, _native.SamplerTables]:
        """The two tables that can be replaced, and the C++ view that keeps all of them alive."""
        state = self._state
        history, entries = state.history, state.entries
        tables = _native.SamplerTables(
            state.vocab_size,
            self._fill_token,
            state.header.numpy(),
            state.permitted.numpy(),
            history.numpy(),
            entries.numpy(),
            state.histories,
        )
        return history, entries, tables


class ThroughCopies:
    """Serves tensors of another device, or with other strides, by way of contiguous ones."""

    # The slots are on the backend's device already, where they were checked.
    _INPUTS = ("logits", "bitmask", "drafts")
    _OUTPUTS = ("tokens", "logprobs", "counts", "probabilities", "kept")

    def __init__(self, backend: Backend, device: torch.device) -> None:
        self._backend, self._device = backend, device

    def run(self, request: Request) -> bool:
        twin, pairs = dataclasses.replace(request), []

        def stand_in(output: torch.Tensor) -> torch.Tensor:
            pairs.append((output, blank := output.new_empty(output.shape, device=self._device)))
            return blank

        for name in (*self._INPUTS, *self._OUTPUTS):
            if (given := getattr(request, name)) is not None:
                is_input = name in self._INPUTS
                setattr(
                    twin, name, given.detach().to(self._device) if is_input else stand_in(given)
                )
        if report := request.report:
            twin.report = dataclasses.replace(report, figures=tuple(map(stand_in, report.figures)))
        failed = self._backend.run(twin)
        with torch.inference_mode():  # Only here may any tensor be written to, as a backend does.
            for output, written in pairs:
                output.copy_(written)
        return failed
