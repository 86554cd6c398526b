import itertools
import random

import pytest
from transformers import ByT5Tokenizer

from atom_fast import AtomTokenizer, TextStream
from tests.grammar.tokenizing import LLAMA, load

GPT2 = "distilbert/distilgpt2"


def decoded(tokenizer, ids):
    return tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def streamed(tokenizer, tokens, prompt=()):
    stream = TextStream(tokenizer, prompt)
    return [*map(stream.push, tokens), stream.finish()]


def llama_bytes(raw):
    return [byte + 3 for byte in raw]


@pytest.mark.parametrize("name", [GPT2, "google-t5/t5-small"])
def test_prompt_and_text_are_the_whole_decoding(name):
    tokenizer, rng = load(name), random.Random(0)
    pool = tokenizer.encode(" a 🎹 é , 钢  b . x \ufffd\ufffd 的한국어")
    pool += [*tokenizer.all_special_ids[:2], *range(3, 260, 9)]
    for _ in range(400):
        prompt = tokenizer.encode(rng.choice(["", "a", "é🎹", "a \ufffd", "b "]))
        tokens = rng.choices(pool, k=12)
        whole = decoded(tokenizer, prompt) + "".join(streamed(tokenizer, tokens, prompt))
        assert whole == decoded(tokenizer, prompt + tokens)


@pytest.mark.parametrize("name", [LLAMA, "id stream"])
def test_any_bytes_give_pythons_own_decoding(name):
    tokenizer, ids = (load(name), llama_bytes) if name == LLAMA else (AtomTokenizer(), list)
    rng = random.Random(0)
    parts = [*(each.encode() for each in "aé日🎹\ufffd"), b"\xff", b"\x80", b"\xe6\x97", b"\xf0"]
    for _ in range(400):
        prompt, raw = rng.choice(parts[:5]), b"".join(rng.choices(parts, k=8))
        assert "".join(streamed(tokenizer, ids(raw), ids(prompt))) == raw.decode(errors="replace")


class Pieces:
    """A tokenizer whose tokens are any bytes."""

    def __init__(self, pieces):
        self.pieces = pieces

    def decode(self, ids, **_):
        return b"".join(self.pieces[each] for each in ids).decode(errors="replace")

    def encode(self, text, **_):
        return []

    def convert_ids_to_tokens(self, ids):
        return ["piece"] * len(ids)


def test_tokens_that_end_one_character_and_start_the_next():
    rng = random.Random(0)
    parts = [*(each.encode() for each in "aé日日🎹🎹\ufffd"), b"\xff", b"\x80", b"\xf0\x9f"]
    for _ in range(1500):
        raw = b"".join(rng.choices(parts, k=8))
        cuts = [0, *(at for at in range(1, len(raw)) if rng.random() < 0.7), len(raw)]
        pieces = [raw[start:end] for start, end in itertools.pairwise(cuts)]
        text = "".join(streamed(Pieces(pieces), range(len(pieces))))
        assert text == raw.decode(errors="replace"), pieces


def test_rare_chinese_characters_come_once():
    text = "蜥鑈蕶敎貟穼珎旎晢鞗"
    assert "".join(streamed(load(GPT2), load(GPT2).encode(text))) == text


def test_a_character_that_the_prompt_began_is_in_the_text():
    ids = llama_bytes("a日本".encode())
    assert "".join(streamed(load(LLAMA), ids[3:], ids[:3])) == "日本"


def test_bytes_that_decode_to_nothing_alone_are_kept():
    tokenizer = ByT5Tokenizer()
    ids = [*llama_bytes(b"\xff" * 20), *tokenizer.encode("café 日本🎹")]
    assert "".join(streamed(tokenizer, ids, tokenizer.encode("é"))) == "café 日本🎹"


def test_markers_inside_a_character_do_not_cut_it():
    assert "".join(streamed(AtomTokenizer(), [0xF0, 263, 0x9F, 263, 263, 0x8E, 0xB9])) == "🎹"


def test_a_real_replacement_character_comes_at_once():
    assert streamed(load(GPT2), [20543] * 3) == [" \ufffd"] * 3 + [""]


@pytest.mark.parametrize(
    ("name", "cycle", "text"),
    [
        (GPT2, [20543], " \ufffd"),
        (GPT2, [187], "\ufffd"),  # the byte FF
        (GPT2, [50256], ""),
        (GPT2, [50300], ""),  # in the padding of an output layer
        (LLAMA, llama_bytes("\ufffd".encode()), "\ufffd"),
        (LLAMA, llama_bytes(b"\x80"), "\ufffd"),
    ],
)
def test_no_run_of_tokens_is_held_back_or_decoded_again_and_again(monkeypatch, name, cycle, text):
    tokenizer, lengths = load(name), []
    decode = tokenizer.decode

    def counting(ids, **options):
        lengths.append(len(ids))
        return decode(ids, **options)

    monkeypatch.setattr(tokenizer, "decode", counting)
    *deltas, rest = streamed(tokenizer, cycle * 100)
    assert "".join(deltas) + rest == text * 100
    assert len(rest) <= 3
    assert max(lengths) <= 24
