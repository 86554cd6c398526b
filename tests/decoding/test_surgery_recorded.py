"""Seeds keep the tokens that release 15c5930 gave them. Never record the file again."""

import json
from pathlib import Path

import pytest
import torch

from atom_fast import AtomTokenizer, generate_with_surgery
from tests.decoding.engines import Numbers, Recorder

RECORDED = Path(__file__).parents[1] / "data" / "surgery-tokens.json"
GPT2_EOS = 50256
ESCAPES = {"escape_every": 1, "max_new": 24}
UNLUCKY = {**ESCAPES, "seed": 1758}  # In that release, an escape of this seed gave 50256.

# name -> the width of the logits, the tokenizer and the options
CASES = {
    "defaults": (300, Numbers(eos_id=9), {"seed": 1}),
    "id stream": (272, AtomTokenizer(), {"seed": 2, "valid_text": False}),
    "lifted bans": (5, Numbers(eos_id=1), {"seed": 3}),
    "cycles": (9, Numbers(), {"seed": 4, "ban_window": 0, "max_cycle": 3, "temperature": 0}),
    "50,257 and no EOS": (50257, Numbers(), {**ESCAPES, "seed": 5}),
    "50,257 and its EOS": (50257, Numbers(eos_id=GPT2_EOS), UNLUCKY),
    "50,257, unlucky": (50257, Numbers(), UNLUCKY),
    "50,257 padded, unlucky": (50304, Numbers(n_vocab=50257), UNLUCKY),
}


def tokens(name):
    width, tokenizer, options = CASES[name]
    engine = Recorder(torch.arange(width) * 37 % 101 / 16)
    return generate_with_surgery(engine, tokenizer, "5 6 7", **options)[1]


def recorded(name):
    return json.loads(RECORDED.read_text())[name]


@pytest.mark.parametrize("name", [name for name in CASES if "unlucky" not in name])
def test_a_seed_keeps_its_tokens(name):
    assert tokens(name) == recorded(name)


@pytest.mark.parametrize("name", [name for name in CASES if "unlucky" in name])
def test_a_run_that_escaped_to_50256_changes_only_from_there(name):
    before, now = recorded(name), tokens(name)
    place = before.index(GPT2_EOS)
    assert place > 1
    assert now[:place] == before[:place]
    assert GPT2_EOS not in now
    assert len(now) == len(before)
