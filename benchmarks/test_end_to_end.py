"""Whole calls of `generate` against `model.generate`, with SmolLM2-135M-Instruct on two threads.

A call takes seconds, so each contender runs each prompt once, in turn.
ATOM_FAST_BENCH_PROMPTS=2 makes a short trial, with that many prompts in each case.
"""

import copy
import dataclasses
import functools
import os
import random
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import pytest
import torch

from atom_fast import Grammar, SamplingParams
from atom_fast._adapters.hub import load_model
from atom_fast.decoding import model_vocabulary
from atom_fast.decoding._generate import new_loop
from benchmarks import prompts
from benchmarks.harness import Target, at_least, at_most, record
from benchmarks.results import figure

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRIAL = int(os.environ.get("ATOM_FAST_BENCH_PROMPTS", 0)) or None
EDIT_TOKENS, RECORD_TOKENS, OPEN_TOKENS = 56, 96, 40
DRAFT_LAYERS = 4

THEIRS, THEIR_LOOKUP, PLAIN = "transformers", "transformers' lookup", "our loop without drafts"
LOOKUP, DRAFT_MODEL = "lookup", f"draft model of {DRAFT_LAYERS} layers"
SAMPLING = {"temperature": 0.7, "top_p": 0.9}
# Our parameters, and the same for transformers.
MODES = {
    "greedy": (SamplingParams(temperature=0), {"do_sample": False}),
    "sampled": (SamplingParams(**SAMPLING, seed=0), {"do_sample": True, "top_k": 0, **SAMPLING}),
}


class Outcome(NamedTuple):
    rows: list[list[int]]  # The new tokens.
    seconds: float
    drafted: int = 0
    accepted: int = 0

    @property
    def tokens(self) -> int:
        return sum(map(len, self.rows))

    @property
    def pace(self) -> float:
        return self.seconds / self.tokens


Outcomes = dict[str, list[Outcome]]  # By contender, then by prompt.


class Contenders:
    def __init__(self, dtype: torch.dtype) -> None:
        self.model, self.tokenizer = load_model(MODEL)
        # Not `to(dtype)`, which would round the rotary frequencies too.
        self.model = type(self.model).from_pretrained(MODEL, dtype=dtype, local_files_only=True)
        warm_up = [self.chat("Say this twice: one, two, three, one, two, three.")]
        for mode in MODES:
            self.ours(warm_up, mode, 6, draft=LOOKUP)
            self.theirs(warm_up, mode, 6, prompt_lookup_num_tokens=10)

    def chat(self, text: str) -> list[int]:
        turn = [{"role": "user", "content": text}]
        return self.tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"]

    def ours(
        self, ids: list[list[int]], mode: str, most: Any, least: int = 0, **options
    ) -> Outcome:
        params = dataclasses.replace(MODES[mode][0], min_tokens=least)
        start = time.perf_counter()
        # What `generate` does, with the loop at hand for its counts of drafts.
        loop = new_loop(self.model, self.tokenizer, ids, params, max_new_tokens=most, **options)
        list(loop.run())
        made = loop.completions()
        seconds = time.perf_counter() - start
        return Outcome([each.tokens for each in made], seconds, loop.drafted, loop.accepted)

    def theirs(self, ids: list[list[int]], mode: str, most: int, **options) -> Outcome:
        batch = self.tokenizer.pad({"input_ids": ids}, padding_side="left", return_tensors="pt")
        torch.manual_seed(0)
        start = time.perf_counter()
        made = self.model.generate(**batch, **MODES[mode][1], max_new_tokens=most, **options)
        seconds = time.perf_counter() - start
        return Outcome(made[:, batch["input_ids"].shape[1] :].tolist(), seconds)

    def by_name(self, mode: str, most: int) -> dict[str, Callable[..., Outcome]]:
        ours, theirs = (
            functools.partial(x, mode=mode, most=most) for x in (self.ours, self.theirs)
        )
        return {
            THEIRS: theirs,
            THEIR_LOOKUP: functools.partial(theirs, prompt_lookup_num_tokens=10),
            PLAIN: ours,
            LOOKUP: functools.partial(ours, draft=LOOKUP),
        }

    def one_by_one(self, texts: Sequence[str]) -> list[dict[str, Any]]:
        return [{"ids": [self.chat(text)]} for text in texts[:TRIAL]]

    def first_layers(self, count: int) -> Any:
        config = copy.deepcopy(self.model.config)
        config.num_hidden_layers = count
        draft = type(self.model)(config).eval()
        assert not draft.load_state_dict(self.model.state_dict(), strict=False).missing_keys
        return draft


@pytest.fixture(scope="module", autouse=True)
def two_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def full():
    return Contenders(torch.float32)


@pytest.fixture(scope="module")
def half():
    return Contenders(torch.bfloat16)


def race(benchmark, contenders: dict[str, Callable], calls: list[dict[str, Any]]) -> Outcomes:
    """The order turns with each call, so that no contender is always the first."""
    outcomes: Outcomes = {name: [] for name in contenders}

    def run() -> None:
        names = list(contenders)
        for call in calls:
            for name in names:
                outcomes[name].append(contenders[name](**call))
            names = names[1:] + names[:1]

    benchmark.extra_info["times"] = []
    benchmark.pedantic(run)
    return outcomes


def add_cell(benchmark, table: str, row: str, column: str, text: str) -> None:
    benchmark.extra_info.setdefault("cells", []).append({"at": [table, row, column], "text": text})


def report_times(benchmark, case: str, outcomes: Outcomes, ours: str, *targets: Target) -> None:
    for name in (ours, THEIRS, THEIR_LOOKUP, PLAIN):
        if name in outcomes:
            record(
                benchmark,
                sum(each.seconds for each in outcomes[name]),
                table="generate",
                case=case,
                role="ours" if name == ours else "peer",
                label=name,
                work=sum(each.tokens for each in outcomes[name]),
                unit="tokens",
                target=list(targets),
            )


def report_drafts(benchmark, work: str, outcomes: Outcomes, ours: str, *targets: Target) -> None:
    case = f"{work}, {ours}"
    report_times(benchmark, case, outcomes, ours, *targets)
    cell = functools.partial(add_cell, benchmark, "generate, range over the prompts", case)
    for name in (THEIRS, THEIR_LOOKUP, PLAIN):
        if name in outcomes:
            gains = [a.pace / b.pace for a, b in zip(outcomes[name], outcomes[ours], strict=True)]
            cell(f"speed-up on {name}", f"{figure(min(gains))}x to {figure(max(gains))}x")
    drafted = sum(each.drafted for each in outcomes[ours])
    accepted = sum(each.accepted for each in outcomes[ours])
    cell("drafts accepted", share(accepted, drafted))
    report_differences(benchmark, case, outcomes, ours, "float32")


def report_differences(benchmark, case: str, outcomes: Outcomes, ours: str, dtype: str) -> None:
    text = share(differing(outcomes[ours], outcomes[PLAIN]), len(outcomes[ours]))
    add_cell(benchmark, "generate, completions that drafts change", case, dtype, text)


def differing(first: list[Outcome], second: list[Outcome]) -> int:
    return sum(a.rows != b.rows for a, b in zip(first, second, strict=True))


def share(part: int, whole: int) -> str:
    return f"{part:,} of {whole:,}" + (f" ({part / whole:.0%})" if whole else "")


@pytest.mark.parametrize("mode", MODES)
def test_editing(benchmark, full, mode):
    outcomes = race(benchmark, full.by_name(mode, EDIT_TOKENS), full.one_by_one(prompts.EDITS))
    if mode == "greedy":
        assert not differing(outcomes[PLAIN], outcomes[THEIRS])
    targets = at_least(2, THEIRS), at_least(1, THEIR_LOOKUP)
    report_drafts(benchmark, f"editing, {mode}", outcomes, LOOKUP, *targets)


def test_json_schema(benchmark, full):
    vocabulary = model_vocabulary(full.model, full.tokenizer)

    def fill(ids, schema, draft=None):
        # A fresh grammar, so that neither contender finds masks that the other has made.
        grammar = Grammar.from_json_schema(schema, vocabulary)
        return full.ours(ids, "greedy", RECORD_TOKENS, grammar=grammar, draft=draft)

    fill([full.chat("Is ice cold?")], {"type": "boolean"}, LOOKUP)
    calls = [{"ids": [full.chat(text)], "schema": each} for text, each in prompts.RECORDS[:TRIAL]]
    contenders = {PLAIN: fill, LOOKUP: functools.partial(fill, draft=LOOKUP)}
    outcomes = race(benchmark, contenders, calls)
    report_drafts(benchmark, "JSON Schema, 8 fields", outcomes, LOOKUP, at_least(1.5, PLAIN))


def test_open_ended(benchmark, full):
    contenders = full.by_name("sampled", OPEN_TOKENS)
    draft = full.first_layers(DRAFT_LAYERS)
    contenders[DRAFT_MODEL] = functools.partial(contenders[PLAIN], draft=draft)
    full.ours([full.chat("Hello.")], "sampled", 6, draft=draft)
    outcomes = race(benchmark, contenders, full.one_by_one(prompts.OPEN_ENDED))
    for ours in (LOOKUP, DRAFT_MODEL):
        report_drafts(benchmark, "open-ended", outcomes, ours, at_most(1.05, PLAIN))


def test_uneven_answers(benchmark, full):
    ids = list(map(full.chat, prompts.QUESTIONS[:TRIAL]))
    lengths = torch.linspace(8, 128, len(ids)).round().int().tolist()
    random.Random(0).shuffle(lengths)

    def theirs():
        # A row that has ended costs transformers as much as one that goes on.
        outcome = full.theirs(ids, "greedy", 128, min_new_tokens=128)
        return outcome._replace(rows=[x[:n] for x, n in zip(outcome.rows, lengths, strict=True)])

    ours = functools.partial(full.ours, ids, "greedy", lengths, least=128)
    outcomes = race(benchmark, {"ours": ours, THEIRS: theirs}, [{}])
    assert list(map(len, outcomes["ours"][0].rows)) == lengths
    case = f"{len(ids)} prompts, answers of 8 to 128 tokens"
    report_times(benchmark, case, outcomes, "ours", at_least(1.6, THEIRS))


def test_shared_prefill(benchmark, full):
    ids = full.chat("Summarise these requests.\n\n" + "\n\n".join(prompts.EDITS))
    ids, n = [ids[:390] + ids[-10:]], min(TRIAL or 8, 8)  # The end opens the answer's turn.
    contenders = {
        "ours": functools.partial(full.ours, least=16, n=n),
        THEIRS: functools.partial(full.theirs, min_new_tokens=16, num_return_sequences=n),
    }
    outcomes = race(benchmark, contenders, [{"ids": ids, "mode": "sampled", "most": 16}])
    assert outcomes["ours"][0].tokens == outcomes[THEIRS][0].tokens == n * 16
    case = f"n={n}, {len(ids[0])}-token prompt, 16 new tokens"
    report_times(benchmark, case, outcomes, "ours", at_least(3, THEIRS))


@pytest.mark.parametrize("mode", MODES)
def test_differences_in_bfloat16(benchmark, half, mode):
    contenders = half.by_name(mode, EDIT_TOKENS)
    contenders = {name: contenders[name] for name in (PLAIN, LOOKUP)}
    outcomes = race(benchmark, contenders, half.one_by_one(prompts.EDITS))
    assert any(each.drafted for each in outcomes[LOOKUP])
    report_differences(benchmark, f"editing, {mode}, {LOOKUP}", outcomes, LOOKUP, "bfloat16")
