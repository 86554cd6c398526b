"""Compares fast paths with the references, and gives `check` inputs that reach every stage."""

import functools
import importlib.util
import math
import os
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from atom_fast import _native, reference
from atom_fast.atoms import Atomizer
from atom_fast.sampling import Draws, Sampler, SamplingParams

Tally = tuple[int, int, str]  # how many match, of how many, of what

_PROSE = "It's 3:45pm, naïve café!\r\n\tЗдравствуй, мир; 你好，世界。🙂 x86_64 counterexamples "
_ROWS = [
    SamplingParams(seed=1),
    SamplingParams(temperature=0, repetition_penalty=1.3, no_repeat_ngram=2, seed=2),
    SamplingParams(ban_window=20, frequency_penalty=1.2, top_k=150, temperature=1.15, seed=3),
    SamplingParams(
        forced={0: 7},
        logit_bias={5: 9.0, 6: -math.inf, 8: 20.0, 9: 20.0},
        presence_penalty=0.5,
        penalty_window=4,
        mask_ranges=[(100, 300)],
        bad_words=[[7, 8]],
        stop_tokens=[9],
        min_tokens=3,
        top_p=0.9,
        min_p=0.001,
        seed=4,
    ),
    SamplingParams(
        thinking_budget=6,
        thinking_end=[3, 4],
        logit_bias={10: 40.0, 12: 20.0},
        dry_multiplier=12,
        dry_base=3,
        dry_allowed_length=1,
        dry_breakers=[12],
        top_k=20,
        seed=7,
    ),
]
_REPORTED_ROWS = [
    SamplingParams(dialect="vllm", allowed_tokens=range(0, 900, 3), top_p=0.7, min_p=0.1, seed=5),
    SamplingParams(dialect="llama.cpp", temperature=2, top_k=40, top_p=0.8, min_p=0.05, seed=6),
    SamplingParams(top_n_sigma=1.5, xtc_probability=0.5, xtc_threshold=0.02, seed=8),
]
_MODES = {torch.float32: "raw", torch.float16: "scaled", torch.bfloat16: "processed"}

# These features go through logarithms, sines or roots, whose last bit varies with the library.
_ROUNDED_COLUMNS = [294, 298, 299, 301]
_ROUNDING = 5e-7


def checks() -> Iterator[tuple[str, Callable[[], Tally]]]:
    """A label and a check for each backend."""
    for name, run in (("atomizer", _check_atomizer), ("sampler", _check_cpu_sampler)):
        for isa in _native.available_isas():
            yield f"{name}, {isa}", functools.partial(_on_isa, isa, run)
    if importlib.util.find_spec("triton") is None:
        return
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"
    if os.environ.get("TRITON_INTERPRET") == "1":
        yield "Triton, interpreted", lambda: _check_sampler("triton", "cpu", 1031, steps=2)
    else:
        yield "Triton, CUDA", lambda: _check_sampler("triton", "cuda", 50_257, steps=8)


def _on_isa(isa: str, run: Callable[[], Tally]) -> Tally:
    before = _native.active_isa()
    _native.set_isa(isa)
    try:
        return run()
    finally:
        _native.set_isa(before)


def _check_atomizer() -> Tally:
    data = _PROSE.encode() * 3 + random.Random(0).randbytes(400)
    tallies = []
    for max_span_bytes, pack_mode in (
        (32, "linguistic"),
        (5, "linguistic"),
        (32, "eager"),
        (1, "eager"),
    ):
        expected = reference.Atomizer(max_span_bytes, pack_mode=pack_mode).encode_bytes(data)
        atomizer = Atomizer(max_span_bytes, pack_mode=pack_mode)
        for found in (atomizer.encode_bytes(data), atomizer.atomize(data)):
            tallies.append(matching_packets(found, expected))
    return *_summed(tallies), "packets"


def _check_cpu_sampler() -> Tally:
    return _check_sampler("cpu", "cpu", 50_257, steps=8)


def _check_sampler(backend: str, device: str, vocab_size: int, steps: int) -> Tally:
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(steps, len(_ROWS), vocab_size, generator=generator) * 3
    bitmask = torch.full((len(_ROWS), vocab_size // 32), -1, dtype=torch.int32)
    bitmask[:, 1::2] = 0x5555_5555
    tallies = []
    for dtype, mode in _MODES.items():
        rounded = logits.to(dtype).unbind()
        sampler = Sampler(_ROWS, vocab_size, device=device, backend=backend, strict=True)
        tokens = [sampler.step(each.to(device), bitmask.to(device)) for each in rounded]
        oracle = Sampler(_ROWS, vocab_size, backend="reference")
        tallies.append(matching_tokens(oracle, rounded, tokens, bitmask))

        first = rounded[0][: len(_REPORTED_ROWS)]
        sampler = Sampler(_REPORTED_ROWS, vocab_size, device=device, backend=backend, strict=True)
        found = sampler.step_with_logprobs(first.to(device), top=5, mode=mode)
        oracle = Sampler(_REPORTED_ROWS, vocab_size, backend="reference")
        expected = oracle.step_with_logprobs(first, top=5, mode=mode)
        tallies.append(_matching_draws(found, expected))
    return *_summed(tallies), "tokens"


def _matching_draws(found: Draws, expected: Draws) -> tuple[int, int]:
    """A token matches only if all that is reported with it does."""
    same = torch.ones(len(expected.tokens), dtype=torch.bool)
    for ours, exact in zip(found, expected, strict=True):
        tolerance = 1e-5 if exact.is_floating_point() else 0
        close = torch.isclose(ours.cpu(), exact, rtol=tolerance, atol=tolerance)
        same &= close.view(len(same), -1).all(dim=1)
    return int(same.sum()), len(same)


def _summed(tallies: list[tuple[int, int]]) -> tuple[int, int]:
    return sum(same for same, _ in tallies), sum(total for _, total in tallies)


def matching_packets(found: Iterable[Any], expected: Sequence[Any]) -> tuple[int, int]:
    """Returns how many packets match, and how many there are in the longer list."""
    packets = list(found)
    same = sum(map(_same_packet, packets, expected))
    return same, max(len(packets), len(expected))


def _same_packet(found: Any, expected: Any) -> bool:
    fields = ("payload", "start", "end", "boundary", "level")
    if any(getattr(found, name) != getattr(expected, name) for name in fields):
        return False
    difference = (found.features - expected.features).abs()
    difference[_ROUNDED_COLUMNS] -= _ROUNDING
    return bool((difference <= 0).all())


def matching_tokens(
    reference: Sampler,
    logits: Sequence[torch.Tensor],
    tokens: Sequence[torch.Tensor],
    bitmask: torch.Tensor | None = None,
) -> tuple[int, int]:
    """Replays the steps on `reference`. It follows `tokens`, so one slip counts only once."""
    same = total = 0
    for step_logits, drawn in zip(logits, tokens, strict=True):
        same += int((reference.step(step_logits.cpu(), bitmask) == drawn.cpu()).sum())
        total += len(drawn)
        reference.rollback(1)
        reference.accept(drawn.cpu())
    return same, total
