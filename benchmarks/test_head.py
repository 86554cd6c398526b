"""`step_from_hidden` against `F.linear` and `step`, on real hidden states and two threads."""

import functools
import statistics
import time

import pytest
import torch
import transformers
from torch.nn.functional import linear

from atom_fast import OutputHead, Sampler, SamplingParams
from benchmarks.contenders import MODEL, race
from benchmarks.harness import at_least, at_most, record
from benchmarks.logits import passages

pytestmark = pytest.mark.usefixtures("two_threads")

OURS, PLAIN, READ, PRODUCT = "atom_fast", "F.linear and step", "a read of the table", "F.linear"
MODELS = {"distilgpt2": "distilbert/distilgpt2", "SmolLM2": MODEL}
TYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
RECIPES = {
    "top-k 50": {"top_k": 50},
    "greedy": {"temperature": 0},
    "min-p 0.05": {"min_p": 0.05},
    "top-p 0.9": {"top_p": 0.9},
}
NOT_SLOWER = at_most(1.1, PLAIN)


@functools.cache
def real_head(name: str, dtype: str) -> tuple[torch.Tensor, OutputHead, torch.Tensor]:
    """The weight, the head with the model's typical states, and 512 hidden states."""
    model = transformers.AutoModelForCausalLM.from_pretrained(MODELS[name], dtype=torch.float32)
    ids = passages(transformers.AutoTokenizer.from_pretrained(MODELS[name]), 8, 96)
    with torch.no_grad():
        states = model.base_model(ids).last_hidden_state[:, 32:].flatten(0, 1)
    states = states[torch.randperm(len(states), generator=torch.Generator().manual_seed(0))]
    model.to(TYPES[dtype])
    head = OutputHead.from_model(model)  # First, as it moves a mapped weight into memory.
    return model.lm_head.weight.detach(), head, states.to(TYPES[dtype])


@functools.cache
def layers() -> torch.Tensor:
    return torch.ones(2**25)


def timed(function, **arguments) -> float:
    layers().sum()  # A model's layers leave little of the head in the caches.
    start = time.perf_counter()
    function(**arguments)
    return time.perf_counter() - start


def compare(benchmark, table, case, contenders, calls, *targets, unit="steps") -> None:
    timers = {name: functools.partial(timed, each) for name, each in contenders.items()}
    for name, seconds in race(benchmark, timers, calls).items():
        # Our time varies with the state, and a median would hide its bad cases.
        kept = sorted(seconds)[: len(seconds) * 9 // 10]
        role = {OURS: "ours", PLAIN: "peer"}.get(name, "limit")
        labels = {"table": table, "case": case, "role": role, "label": name}
        record(benchmark, statistics.mean(kept), **labels, work=1, unit=unit, target=list(targets))


def steps(weight, head, recipe, rows=1):
    params = SamplingParams(**RECIPES[recipe], seed=0)
    ours, plain = (Sampler(params, len(weight), rows=rows) for _ in range(2))
    return {
        OURS: lambda hidden, bitmask=None: ours.step_from_hidden(hidden, head, bitmask),
        PLAIN: lambda hidden, bitmask=None: plain.step(linear(hidden, weight), bitmask),
    }


def calls_of(states, count, rows=1):
    return [{"hidden": states.roll(-rows * call, 0)[:rows]} for call in range(count)]


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("dtype", TYPES)
def test_one_row(benchmark, name, dtype):
    weight, head, states = real_head(name, dtype)
    table = torch.ones(weight.numel() // 4)
    contenders = steps(weight, head, "top-k 50") | {READ: lambda hidden: table.sum()}
    targets = {
        "float32": [at_least(2.8, PLAIN), at_most(1.3, READ)],
        "bfloat16": [at_least(1.6, PLAIN)],
    }.get(dtype, [NOT_SLOWER])
    calls = calls_of(states, 60)
    compare(benchmark, "output head", f"{name}, {dtype}", contenders, calls, *targets)


@pytest.mark.parametrize("name", MODELS)
def test_a_head_that_has_seen_no_states(benchmark, name):
    weight, _, states = real_head(name, "float32")
    contenders, calls = steps(weight, OutputHead(weight), "top-k 50"), calls_of(states, 60)
    case = f"{name}, float32, OutputHead(weight)"
    compare(benchmark, "output head", case, contenders, calls, at_least(2.8, PLAIN))


@pytest.mark.parametrize("name", MODELS)
def test_a_tight_bitmask(benchmark, name):
    weight, head, states = real_head(name, "float32")
    calls, generator = calls_of(states, 60), torch.Generator().manual_seed(0)
    for call in calls:
        allowed = torch.rand(1, -(-len(weight) // 32), 32, generator=generator) < 0.01
        call["bitmask"] = (allowed << torch.arange(32)).sum(2).int()
    contenders, case = steps(weight, head, "top-k 50"), f"{name}, float32, 1% allowed"
    compare(benchmark, "output head", case, contenders, calls, at_least(15, PLAIN))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("rows", [1, 8, 64])
def test_batches(benchmark, dtype, recipe, rows):
    weight, head, states = real_head("distilgpt2", dtype)
    contenders, calls = steps(weight, head, recipe, rows), calls_of(states, 10, rows)
    case = f"{dtype}, {recipe}, {rows} x 50,257"
    compare(benchmark, "output head by batch", case, contenders, calls, NOT_SLOWER)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_building_the_table(benchmark, dtype):
    weight, _, states = real_head("distilgpt2", dtype)
    contenders = {
        OURS: lambda hidden: OutputHead(weight),
        PRODUCT: lambda hidden: linear(hidden, weight),
    }
    calls, target = calls_of(states, 10), at_most(50, PRODUCT)
    case = f"distilgpt2, {dtype}"
    compare(benchmark, "building a head", case, contenders, calls, target, unit="calls")
