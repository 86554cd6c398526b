"""Graphs, clocks and memory counts, and what a rehearsal does in their place."""

import collections
import functools
import gc
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import triton
from torch.profiler import ProfilerActivity, profile

REHEARSAL: bool = triton.knobs.runtime.interpret
DEVICE = "cpu" if REHEARSAL else "cuda"

Call = Callable[[], Any]
T = TypeVar("T")

_ROUNDS = 15
_HEAD_START_CYCLES = 2_000_000  # About a millisecond.


def sized(real: T, rehearsed: T) -> T:
    return rehearsed if REHEARSAL else real


def synchronize() -> None:
    if not REHEARSAL:
        torch.cuda.synchronize()


def captured(calls: Sequence[Call]) -> list[Call]:
    """A CUDA graph of each call. The first is also run once, which loads its kernels."""
    calls[0]()
    if REHEARSAL:
        return list(calls)
    pool = torch.cuda.graph_pool_handle()

    def capture(call: Call) -> Call:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool):
            result = call()

        def replay(_inputs: Call = call) -> Any:  # A graph holds only their addresses.
            graph.replay()
            return result

        return replay

    return list(map(capture, calls))


def graph_time(calls: Sequence[Call]) -> list[float]:
    """Quartiles of the device's seconds per call. A round replays each call's graph once."""
    if REHEARSAL:
        return wall_time(calls)
    replays = captured(calls)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def one_round() -> float:
        _evict_l2()
        torch.cuda._sleep(_HEAD_START_CYCLES)  # The host queues the whole round meanwhile.
        start.record()
        _run(replays)
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / len(replays)

    return _quartiles(one_round)


def wall_time(calls: Sequence[Call], *, with_device: bool = True) -> list[float]:
    """Quartiles of the seconds per eager call: until the device is done, or the host's alone."""

    def one_round() -> float:
        _evict_l2()
        synchronize()
        start = time.perf_counter()
        _run(calls)
        if with_device:
            synchronize()
        return (time.perf_counter() - start) / len(calls)

    return _quartiles(one_round)


def kernel_times(calls: Sequence[Call]) -> dict[str, float]:
    """Each kernel's mean seconds per replay, from when it started or the one before it ended.

    Launches overlap, so a kernel's own duration would include its wait for the one before.
    """
    replays = captured(calls)
    _run(replays)
    _evict_l2()
    synchronize()
    with profile(activities=[sized(ProfilerActivity.CUDA, ProfilerActivity.CPU)]) as profiler:
        _run(replays)
        synchronize()
    events = [each for each in profiler.events() if each.device_type.name.lower() == DEVICE]
    seconds: dict[str, float] = collections.defaultdict(float)
    previous_end = 0.0
    for event in sorted(events, key=lambda event: event.time_range.end):
        span = event.time_range
        seconds[event.name] += (span.end - max(span.start, previous_end)) / 1e6 / len(replays)
        previous_end = span.end
    return seconds


def peak_bytes(call: Call) -> int:
    """The most device memory that the call adds, whether it keeps it or not."""
    if REHEARSAL:
        call()
        return 0
    gc.collect()  # Or garbage freed during the call would hide some.
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    call()
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


def _run(calls: Sequence[Call]) -> None:
    for call in calls:
        call()


def _quartiles(one_round: Callable[[], float]) -> list[float]:
    if REHEARSAL:
        return [one_round()] * 3
    one_round()
    return statistics.quantiles([one_round() for _ in range(_ROUNDS)])


def _evict_l2() -> None:
    """By reading: writes would leave lines to be written back during the timing."""
    if not REHEARSAL:
        _ballast().amax()


@functools.cache
def _ballast() -> torch.Tensor:
    """Four times the size of the cache."""
    return torch.rand(torch.cuda.get_device_properties(0).L2_cache_size, device=DEVICE)
