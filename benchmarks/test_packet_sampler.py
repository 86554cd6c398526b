"""`PacketSampler.step` against the same draw in torch calls, on one thread.

The torch side draws all of a packet's bytes in one call, from only the rows that it needs. With
top-k it draws among the k values alone. It has no cycles and no UTF-8 to keep.
"""

import pytest
import torch

from atom_fast import PacketSampler, SamplingParams
from atom_fast.reference.packets import times_penalized
from benchmarks.harness import at_least, measure

pytestmark = pytest.mark.benchmark(max_time=0.4, min_rounds=8)

LONGEST, INPUTS, TORCH = 32, 64, "torch calls"
PENALTIES = torch.tensor([float(times_penalized(byte)) for byte in range(256)])
EVERY_OPTION = {"unprintable_penalty": 2.0, "max_cycle": 4, "valid_utf8": True}

# Parameters, options, and the longest length that the logits make likely.
CASES = {
    "temperature 0.8": ({}, {}, LONGEST),
    "temperature 0.8, every option": ({}, EVERY_OPTION, LONGEST),
    "temperature 0.8, packets of 1 to 8 bytes": ({}, {}, 8),
    "top-k 8": ({"top_k": 8}, {}, LONGEST),
    "top-p 0.9": ({"top_p": 0.9}, {}, LONGEST),
}


def torch_draw(scores, params):
    ids = None
    if params.top_k:
        scores, ids = scores.topk(params.top_k)
    elif params.top_p < 1:
        scores, ids = scores.sort(descending=True)
    shares = scores.softmax(-1)
    if params.top_p < 1:
        shares.masked_fill_(shares.cumsum(-1) - shares >= params.top_p, 0)
    drawn = torch.multinomial(shares, 1)
    return drawn if ids is None else ids.gather(-1, drawn)


def torch_step(params, penalty):
    penalties = penalty * PENALTIES

    def step(length_logits, byte_logits):
        length = int(torch_draw(length_logits / params.temperature, params)) + 1
        scores = byte_logits[:length] / params.temperature
        if penalty:
            scores -= penalties
        return bytes(torch_draw(scores, params).view(-1).tolist())

    return step


@pytest.mark.parametrize("label", ["atom_fast", TORCH])
@pytest.mark.parametrize("case", CASES)
def test_step(benchmark, case, label):
    fields, options, likely = CASES[case]
    params = SamplingParams(temperature=0.8, seed=0, **fields)
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randn(INPUTS, LONGEST, generator=generator)
    lengths[:, likely:] -= 20
    rows = 3 * torch.randn(INPUTS, LONGEST, 256, generator=generator)
    inputs = list(zip(lengths, rows, strict=True))
    if label == TORCH:
        step = torch_step(params, options.get("unprintable_penalty", 0))
    else:
        step = PacketSampler(params, LONGEST, **options).step

    def packets(_):
        return [step(length_logits, byte_logits) for length_logits, byte_logits in inputs]

    # Both sides do as much work.
    sizes = [len(packet) for _ in range(20) for packet in packets(None)]
    assert sum(sizes) / len(sizes) == pytest.approx((1 + likely) / 2, rel=0.15)
    measure(
        benchmark,
        packets,
        [None],
        table="packet sampler",
        case=f"k = {LONGEST}; {case}",
        role="peer" if label == TORCH else "ours",
        label=label,
        work=INPUTS,
        unit="packets",
        target=None if label == TORCH else at_least(20, TORCH),
    )
