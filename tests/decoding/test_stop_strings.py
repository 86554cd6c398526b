"""`TextStream` with stop strings, and what it does with bad input."""

import itertools
import random

import numpy as np
import pytest
import torch

from atom_fast import AtomTokenizer, TextStream
from atom_fast.decoding._stops import StopSearch
from tests.decoding.test_text import Pieces
from tests.grammar.tokenizing import GPT2, LLAMA, load

BYTES = AtomTokenizer()


def certain_text(text, stops):
    """What may be shown of a text that could go on, and whether a stop string has ended it."""
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            return text[: end - max(lengths)], True
    starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in stops))
    return text[: next(starts, len(text))], False


def streamed(text, stop, prompt=b""):
    stream = TextStream(BYTES, list(prompt), stop)
    return [*map(stream.push, text), stream.finish()], stream.stopped


def test_any_stops_in_any_text_however_it_is_cut():
    rng, outcomes = random.Random(0), []
    for _ in range(600):
        letters = rng.choice(["ab", "abc", "aé日🎹"])
        stops = ["".join(rng.choices(letters, k=rng.randint(1, 6))) for _ in range(3)]
        text = "".join(rng.choices(letters, k=14))
        raw, (expected, is_stopped) = text.encode(), certain_text(text, stops)
        cuts = [0, *sorted(rng.sample(range(1, len(raw)), rng.randrange(len(raw)))), len(raw)]
        stream = TextStream(Pieces([raw[a:b] for a, b in itertools.pairwise(cuts)]), stop=stops)
        shown = ""
        for token, end in enumerate(cuts[1:]):
            shown += stream.push(token)
            whole = raw[:end].decode(errors="ignore")
            certain, has_stopped = certain_text(whole, stops)
            assert stream.stopped == has_stopped, (text, stops, cuts)
            # A token that ends inside a character waits, with all of its text.
            is_waiting = whole.encode() != raw[:end] and not has_stopped
            assert certain.startswith(shown) if is_waiting else shown == certain
        assert shown + stream.finish() == (expected if is_stopped else text)
        outcomes.append(is_stopped)
    assert 100 < sum(outcomes) < 500


@pytest.mark.parametrize("name", [GPT2, LLAMA])
def test_real_tokenizers(name):
    tokenizer, rng = load(name), random.Random(0)
    text = " one 🎹 piano,\n\nUser: 钢琴 or two"
    prompt = tokenizer.encode("Say")
    tokens = tokenizer.encode("Say" + text)[len(prompt) :]
    for _ in range(40):
        stops = [text[at : at + rng.randint(1, 8)] for at in rng.sample(range(len(text)), 2)]
        stream = TextStream(tokenizer, prompt, stops)
        assert ("".join(map(stream.push, tokens)), stream.stopped) == certain_text(text, stops)


@pytest.mark.parametrize(
    ("text", "stop", "pieces", "stopped"),
    [
        (b"aENxEN", "END", ["a", "", "", "ENx", "", "", "EN"], False),
        (b"aaab!", "aab", ["", "", "a", "", "", ""], True),
        (b"abcd", ["abcd", "bc"], ["", "", "a", "", ""], True),
        (b"xabc", {"abc", "bc"}, ["x", "", "", "", ""], True),
        ([*b"E", 259, *b"ND"], np.array(["END"]), [""] * 5, True),
        (b"a\xe6", "a\ufffd", ["", "", ""], True),
        (b"a\xe6", "ab", ["", "", "a\ufffd"], False),
        (b"a", None, ["a", ""], False),
    ],
)
def test_what_each_token_releases(text, stop, pieces, stopped):
    assert streamed(text, stop) == (pieces, stopped)


def test_the_prompt_is_not_searched():
    assert streamed(b"ND", "END", prompt=b"END E") == (["N", "D", ""], False)


def test_a_special_token_is_text_only_in_a_sentence():
    tokenizer = load(GPT2)
    streams = TextStream(tokenizer, stop="end"), TextStream._of_sentence(tokenizer, "end")
    found = [(each.push(tokenizer.eos_token_id), each.stopped) for each in streams]
    assert found == [("", False), ("<|", True)]


@pytest.mark.parametrize(
    ("stop", "text", "expected"),
    [
        ("<|im_start|>", "Yes.\n<|im_start|>user", ("Yes.\n", True)),
        ("<|im_end|>", "Yes.<|im_start|>a<|im_end|>b", ("Yes.a", True)),
        ("\n<|im_start|>user", "a\n<|im_start|>us b\n<|im_start|>user", ("a\nus b", True)),
        ("<|im_start|>user", "a<|im_start|>", ("a", False)),
        ("ab", "a<|im_start|>b", ("", True)),
    ],
)
def test_a_stop_string_may_name_a_special_token(stop, text, expected):
    tokenizer = load("HuggingFaceTB/SmolLM2-135M-Instruct")
    stream = TextStream(tokenizer, stop=stop)
    shown = "".join(map(stream.push, tokenizer.encode(text))) + stream.finish()
    assert (shown, stream.stopped) == expected


def test_a_named_token_ends_a_broken_character_and_its_name_may_be_spelled_out():
    tokenizer = load(LLAMA)
    for tokens, text in [([0xE6 + 3, 1], "\ufffd"), ([byte + 3 for byte in b"a<s>"], "a")]:
        stream = TextStream(tokenizer, stop="<s>")
        assert ("".join(map(stream.push, tokens)), stream.stopped) == (text, True)


def test_near_misses_of_long_stop_strings_take_linear_work():
    class Counted(list):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return super().__getitem__(index)

    search, text = StopSearch(("a" * 500 + "b", "a" * 300 + "c")), ("a" * 999 + "x") * 3
    search._children, state = Counted(search._children), 0
    for character in text:
        state, start = search.read(state, character)
        assert start is None
    assert len(text) <= search._children.reads <= 3 * len(text)


def test_tensors_and_numpy_integers():
    stream = TextStream(BYTES, torch.tensor([0xC3]))
    tokens = [np.uint8(0xA9), torch.tensor(97), torch.tensor([98])]
    assert list(map(stream.push, tokens)) == ["é", "a", "b"]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"stop": ""}, ValueError, "a stop string is empty"),
        ({"stop": ["a", ""]}, ValueError, "a stop string is empty"),
        ({"stop": b"END"}, TypeError, "must be a str, not bytes"),
        ({"stop": 13}, TypeError, "must be a str, not int"),
        ({"stop": ["a", 13]}, TypeError, "must be a str, not int"),
        ({"stop": "a\ud800"}, ValueError, "not valid Unicode at character 1"),
        ({"stop": ["a" * 16_384, "b"]}, ValueError, "16,385 characters in all: the limit is"),
        ({"stop": itertools.repeat("a")}, ValueError, "at most 16,384"),
        ({"prompt": "Say"}, TypeError, "token ids, not text"),
        ({"prompt": [-100]}, ValueError, "each id of prompt must be 0 to"),
        ({"prompt": torch.tensor([[1]])}, TypeError, "each id of prompt must be an integer"),
        ({"tokenizer": "gpt2"}, TypeError, "tokenizer must be .* not str"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        TextStream(**{"tokenizer": BYTES, **arguments})


@pytest.mark.parametrize("token", [-1, 1 << 31, 1.0, "a", True, torch.tensor([1, 2])])
def test_a_bad_token_changes_nothing(token):
    stream = TextStream(BYTES, stop="ab")
    stream.push(97)
    with pytest.raises((TypeError, ValueError), match="token must be"):
        stream.push(token)
    assert stream.push(99) == "ac"


def test_a_finished_stream_takes_no_more():
    stream = TextStream(BYTES, stop="ab")
    assert [stream.push(97), stream.finish(), stream.finish()] == ["", "a", ""]
    with pytest.raises(ValueError, match="the stream is finished"):
        stream.push(98)
