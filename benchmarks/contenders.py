"""Whole calls of `generate` and `model.generate`, with SmolLM2-135M-Instruct on two threads.

A call takes seconds, so each contender runs each prompt once, in turn.
ATOM_FAST_BENCH_PROMPTS=2 makes a short trial, with that many prompts in each case.
"""

import copy
import dataclasses
import functools
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from atom_fast import SamplingParams
from atom_fast._adapters.hub import load_model
from atom_fast.decoding._generate import new_loop

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRIAL = int(os.environ.get("ATOM_FAST_BENCH_PROMPTS", 0)) or None
DRAFT_LAYERS = 4

THEIRS, THEIR_LOOKUP, PLAIN = "transformers", "transformers' lookup", "our loop without drafts"
LOOKUP, DRAFT_MODEL = "lookup", f"draft model of {DRAFT_LAYERS} layers"
SAMPLING = {"temperature": 0.7, "top_p": 0.9}
# Our parameters, and the same for transformers.
MODES = {
    "greedy": (SamplingParams(temperature=0), {"do_sample": False}),
    "sampled": (SamplingParams(**SAMPLING, seed=0), {"do_sample": True, "top_k": 0, **SAMPLING}),
    "top-k": (
        SamplingParams(**SAMPLING, top_k=50, seed=0),
        {"do_sample": True, "top_k": 50, **SAMPLING},
    ),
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
    def __init__(self, dtype: str) -> None:
        self.model, self.tokenizer = load_model(MODEL, dtype)
        warm_up = [self.chat("Say this twice: one, two, three, one, two, three.")]
        for mode in MODES:
            self.ours(warm_up, mode, 6, draft=LOOKUP)
            self.theirs(warm_up, mode, 6, prompt_lookup_num_tokens=10)

    def chat(self, text: str) -> list[int]:
        turn = [{"role": "user", "content": text}]
        return self.tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"]

    def ours(
        self,
        ids: list[list[int]],
        mode: str,
        most: Any,
        least: int = 0,
        each_has_seed=False,
        **options,
    ) -> Outcome:
        params = dataclasses.replace(MODES[mode][0], min_tokens=least)
        if each_has_seed:
            params = [dataclasses.replace(params, seed=seed) for seed in range(len(ids))]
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


def share(part: int, whole: int) -> str:
    return f"{part:,} of {whole:,}" + (f" ({part / whole:.0%})" if whole else "")
