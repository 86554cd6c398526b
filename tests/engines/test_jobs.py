"""What vLLM's and SGLang's adapters share, without either engine."""

import json

import pytest
import torch

from atom_fast import AtomTokenizer, Sampler, SamplingParams, Status
from atom_fast.engines._jobs import MOST_ENTRIES, MOST_TEXT, Rows, new_job

WIDTH, PROMPT = 266, [*b"abab", 300, *b"<ab"]
NOTHING = torch.tensor([])


def job(extra, width=WIDTH, **ordinary):
    return new_job({"seed": 3, **ordinary}, extra, PROMPT, AtomTokenizer(), width)


def test_a_job_holds_both_kinds_of_name_and_the_prompt():
    extra = {"dry_multiplier": 1, "dry_penalty_last_n": 9, "forced": [[0, 1]], "ban_window": None}
    read = json.loads(job(json.dumps(extra), top_k=5))
    assert SamplingParams(**read["params"]) == SamplingParams(
        **{"dry_multiplier": 1, "dry_window": 9, "dry_breakers": [*b'\n"*:'], "forced": {0: 1}},
        **{"top_k": 5, "seed": 3, "dialect": "vllm"},
    )
    assert read["history"] == [*b"abab<ab"]
    budget = {"thinking_budget": 4, "thinking_start": [60], "thinking_end": [62]}
    assert json.loads(job({**budget, "count_prompt": False}))["history"] == [*b"<ab"]


def test_an_unseeded_job_gets_a_seed_of_its_own_and_leaves_torchs_alone():
    before = torch.get_rng_state()
    assert len({json.loads(job({}, seed=None))["params"]["seed"] for _ in range(3)}) == 3
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ("{", "not JSON"),
        ("[" * 100_000, "recursion"),
        (" " * (MOST_TEXT + 1), "over 1,048,576 characters"),
        (1, "expected a dict"),
        ({"typical_p": 0.5}, "no setting 'typical_p'"),
        ({"min_tokens": 1}, "give min_tokens in the request's own field"),
        ({"count_prompt": "no"}, "count_prompt"),
        ({"dry_multiplier": 1, "dry_window": 2, "dry_penalty_last_n": 3}, "both dry_window and"),
        ({"thinking_token_budget": 1}, "needs thinking_end"),
        ({"logit_bias": dict.fromkeys(range(MOST_ENTRIES + 1), 1)}, "the limit is 16,384"),
    ],
    ids=lambda each: str(each)[:20],
)
def test_a_bad_setting_is_a_value_error(extra, cause):
    with pytest.raises(ValueError, match=f"^atom_fast: .*{cause}"):
        job(extra, 1 << 15)


def test_rows_draw_as_a_sampler_does_and_resume_in_another_slot():
    text = job({"dry_multiplier": 2, "forced": [[7, 9]]}, frequency_penalty=1, top_k=3)
    read = json.loads(text)
    plain, rows = Sampler(SamplingParams(), WIDTH), Rows(3, WIDTH, torch.device("cpu"))
    plain.reset(0, SamplingParams(**read["params"]), read["history"], stream=2)
    logits, drawn = torch.randn(2, WIDTH, generator=torch.Generator().manual_seed(0)), []
    for step in range(300):
        if step in (0, 5, 200):
            rows.start(slot := step % 3, text, 2, torch.tensor(drawn, dtype=torch.int32))
        assert rows.step(left := logits.clone(), {1: slot}).tolist() == [0, 0]
        drawn += plain.step(logits[1:]).tolist()
        assert left[1].isfinite().nonzero().tolist() == [drawn[-1:]]
        assert torch.equal(left[0], logits[0])


def test_a_failed_row_is_reported_alone_and_leaves_the_engine_a_token():
    rows, logits = Rows(2, WIDTH, torch.device("cpu")), torch.zeros(3, WIDTH)
    for slot in range(2):
        rows.start(slot, job({}), 0, NOTHING)
    logits[2] = torch.nan
    assert rows.step(logits, {0: 0, 2: 1}).tolist() == [0, 0, Status.NOT_FINITE]
    assert logits[2].softmax(0).max() == 1
    with pytest.raises(ValueError, match="Python front end"):
        rows.start(0, "{}", 0, NOTHING)
