"""Whole calls of `generate`, on a model as it loads, against `model.generate`."""

import functools
import random

import pytest
import torch

from atom_fast import Grammar
from atom_fast.decoding import model_vocabulary
from benchmarks import prompts
from benchmarks.contenders import (
    DRAFT_LAYERS,
    DRAFT_MODEL,
    LOOKUP,
    PLAIN,
    THEIR_LOOKUP,
    THEIRS,
    TRIAL,
    Contenders,
    Outcome,
    Outcomes,
    add_cell,
    race,
    share,
)
from benchmarks.harness import Target, at_least, at_most, record
from benchmarks.results import figure

EDIT_TOKENS, RECORD_TOKENS, OPEN_TOKENS = 56, 96, 40

pytestmark = pytest.mark.usefixtures("two_threads")


@pytest.fixture(scope="module")
def full():
    return Contenders("float32")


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


def differing(first: list[Outcome], second: list[Outcome]) -> int:
    return sum(a.rows != b.rows for a, b in zip(first, second, strict=True))


@pytest.mark.parametrize("mode", ["greedy", "sampled"])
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
