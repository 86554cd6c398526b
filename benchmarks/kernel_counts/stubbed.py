"""The counts that come from the host's CUDA code path, on CPU tensors, with no kernel run."""

import contextlib
import math
import timeit
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

# Imported now, so that the backend sees that it is not interpreted.
import atom_fast.kernels.sampler  # noqa: F401
from atom_fast.kernels import launch
from atom_fast.sampling import _row_state
from benchmarks import kernel_resources
from benchmarks.kernel_counts import cases

ROWS, PROCESSORS = 256, 132
_STEPS_PER_ROUND = 2000

_launched: dict[launch.Kernel, int] = {}  # Each kernel's programs at its last launch.


def resources() -> dict[str, str]:
    """Of the kernels that top-k, top-p and `probabilities` launch for aligned bfloat16 rows."""
    _launched.clear()
    logits = _batch()
    with _as_on_cuda():
        for params in (cases.TOP_K_PATH, cases.TOP_P):
            cases.new_sampler(params, rows=ROWS).step(logits)
        cases.new_sampler(cases.TOP_P, rows=ROWS).probabilities(logits)
    table = {}
    for arch in kernel_resources.ARCHITECTURES:
        for kernel, programs in _launched.items():
            found = kernel_resources.resources(kernel, arch)
            fitting = found["programs_per_processor"]
            label = f"`{found['kernel']}`, sm_{arch}"
            while label in table:  # One function, compiled with other constants.
                label += ", again"
            table[label] = (
                f"{found['threads']} threads, {found['registers']} registers, "
                f"{found['spilled_bytes']} bytes spilled, {fitting} per multiprocessor, "
                f"waves: {math.ceil(programs / (fitting * PROCESSORS))} for {programs:,} programs"
            )
    return table


def scratch() -> dict[str, str]:
    """What a new sampler and its first step take with `new_empty` and `new_zeros`."""
    rooms = {
        "top-k path, default room": (cases.TOP_K_PATH, None),
        "top-p 0.9, default room": (cases.TOP_P, None),
        f"top-k path, max_history {cases.HISTORY_ROOM:,}": (cases.TOP_K_PATH, cases.HISTORY_ROOM),
    }
    logits, out, table = _batch(), torch.empty(ROWS, dtype=torch.int64), {}
    for name, (params, room) in rooms.items():
        with _as_on_cuda(), _allocations() as sizes:
            cases.new_sampler(params, rows=ROWS, max_history=room).step(logits, out=out)
        if not sum(sizes):
            raise RuntimeError("the backend took no scratch with new_empty or new_zeros")
        table[f"scratch, {ROWS} rows: {name}"] = f"{sum(sizes) / 1e6:.1f} MB"
    return table


def host_seconds(inputs: cases.TopKInputs) -> float:
    """One step's time, as the mean of a round."""
    with _as_on_cuda():
        step, (logits, bitmask) = inputs.sampler().step, inputs.steps[0]
        # The release asks a table whether a graph could be capturing it.
        with mock.patch.object(torch.Tensor, "is_cuda", True):
            step(logits, bitmask)
            seconds = timeit.timeit(lambda: step(logits, bitmask), number=_STEPS_PER_ROUND)
    return seconds / _STEPS_PER_ROUND


def _batch() -> torch.Tensor:
    return torch.empty(ROWS, cases.VOCAB_SIZE, dtype=torch.bfloat16)


class _Compiled:
    def __init__(self, kernel: launch.Kernel) -> None:
        self._kernel = kernel

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        def run(*arguments: object, stream: int | None = None) -> None:
            _launched[self._kernel] = grid[0]

        return run


@contextlib.contextmanager
def _as_on_cuda() -> Iterator[None]:
    """A CPU sampler then has a GPU's spare room, and launches as on one."""

    def new_state(state, *arguments, usual=_row_state.RowState.__init__, **options):
        launch.INTERPRETED = False
        usual(state, *arguments, **options)
        state._is_cuda = True

    def new_sampler(*arguments, usual=cases.new_sampler, **options):
        # Only the interpreter is given CPU tensors. That is checked before the state is made.
        with mock.patch.object(launch, "INTERPRETED", True):
            return usual(*arguments, **options)

    driver = SimpleNamespace(
        get_current_stream=lambda index: 0, get_current_target=lambda: GPUTarget("cuda", 90, 32)
    )
    history, entries = _row_state._SPARE_HISTORY, _row_state._SPARE_ENTRIES
    with (
        mock.patch.object(cases, "new_sampler", new_sampler),
        mock.patch.object(_row_state.RowState, "__init__", new_state),
        mock.patch.dict(history, cpu=history["cuda"]),
        mock.patch.dict(entries, cpu=entries["cuda"]),
        mock.patch.object(launch.Kernel, "compile", lambda kernel, target: _Compiled(kernel)),
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.multiple(
            torch.cuda,
            current_device=lambda: None,  # The index of the CPU.
            get_device_properties=lambda _: SimpleNamespace(multi_processor_count=PROCESSORS),
            is_current_stream_capturing=lambda: False,
        ),
    ):
        yield


@contextlib.contextmanager
def _allocations() -> Iterator[list[int]]:
    sizes = []

    def noting(usual: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        def allocate(*arguments: object, **options: object) -> torch.Tensor:
            made = usual(*arguments, **options)
            sizes.append(made.nbytes)
            return made

        return allocate

    methods = {name: noting(getattr(torch.Tensor, name)) for name in ("new_empty", "new_zeros")}
    with mock.patch.multiple(torch.Tensor, **methods):
        yield sizes
