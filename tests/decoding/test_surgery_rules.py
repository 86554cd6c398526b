"""Surgery's `grammar`, `mask_ranges`, `prompt_limit` and `valid_text`."""

import math
import re
from collections import Counter

import pytest
import torch

from atom_fast import (
    BOS,
    EOS,
    PAD,
    AtomTokenizer,
    Grammar,
    GrammarError,
    SamplingError,
    Vocabulary,
    generate_with_surgery,
)
from tests.decoding.engines import Numbers, Recorder, ascii_engine
from tests.decoding.test_surgery import GREEDY, falling, run
from tests.grammar.tokenizing import GPT2, load

TOKENIZER = AtomTokenizer()
ANY_TEXT = Grammar("root ::= .*", Vocabulary.atom_stream())


def on_the_stream(engine, seed=0, **options):
    return generate_with_surgery(engine, TOKENIZER, "Once", seed=seed, **options)


def is_utf8(ids):
    return TOKENIZER.decode(ids).encode() == TOKENIZER.payload_bytes(ids)


def test_as_in_fractus_the_escapes_break_the_text():
    runs = [on_the_stream(ascii_engine(), seed, valid_text=False)[1] for seed in range(10)]
    assert not any(map(is_utf8, runs))


@pytest.mark.parametrize("ranges", [[], [(128, 191)], [(0, 127), (144, 191)]], ids=str)
def test_by_default_any_engine_writes_valid_text_and_eos_does_not_end_it(ranges):
    logits = torch.zeros(272)
    logits[PAD:] = 4
    drawn = set()
    for seed in range(12):
        options = {"mask_ranges": ranges, "max_new": 20 + seed}
        text, ids = on_the_stream(Recorder(logits, []), seed, **options)
        assert len(ids) == 20 + seed
        assert text.encode() == TOKENIZER.payload_bytes(ids)
        assert all(is_utf8(ids[:place]) for place, token in enumerate(ids) if token >= PAD)
        drawn.update(ids)
    assert drawn - set(range(PAD)) == set(range(EOS, 265))
    assert not any(first <= token <= last for token in drawn for first, last in ranges)


def test_an_engine_of_ascii_alone_gives_the_tokens_that_it_always_gave():
    engine = Recorder(torch.zeros(128), [])
    assert on_the_stream(engine) == on_the_stream(engine, valid_text=False)


@pytest.mark.parametrize("others", [-1.0, -30.0, -math.inf])
@pytest.mark.parametrize(
    "rules",
    [{}, {"grammar": ANY_TEXT}, {"grammar": "root ::= .*"}, {"mask_ranges": [(128, BOS)]}],
    ids=["default", "grammar", "text", "ranges"],
)
def test_an_ascii_engine_gives_valid_utf8_and_no_pad_or_bos(rules, others):
    for seed in range(25):
        # Some of these lengths end on an escape, or just after one.
        _, ids = on_the_stream(ascii_engine(others), seed, max_new=45 + seed % 4, **rules)
        assert is_utf8(ids)
        assert not {PAD, BOS} & set(ids)
        assert len(ids) == 45 + seed % 4 or ids[-1] == EOS


def test_masked_ranges_hold_when_bans_are_lifted_and_escapes_stay_uniform():
    ranges = iter([(0, 30), (33, 60), (50, 69)])
    counts = Counter(run(Recorder(falling(71), []), mask_ranges=ranges, max_new=90))
    assert set(counts) == {31, 32, 70}
    ids = run(Recorder(falling(9), []), mask_ranges=[(1, 6)], escape_every=1, max_new=300)
    assert set(ids) == {0, 7, 8}
    assert min(Counter(ids).values()) > 70


def test_a_range_may_cover_padding():
    ids = run(Recorder(torch.arange(40)), tokenizer=Numbers(n_vocab=6), mask_ranges=[(3, 39)])
    assert set(ids) == {0, 1, 2}


def test_a_step_with_no_escape_allowed_is_sampled():
    engine = Recorder(torch.arange(266), [])
    options = GREEDY | {"escape_every": 1, "max_new": 3}
    assert on_the_stream(engine, mask_ranges=[(0, 255)], **options) == ("", [264] * 3)


@pytest.mark.parametrize("escape_every", [0, 1, 2, 4])
@pytest.mark.parametrize("max_cycle", [0, 2])
def test_the_output_is_a_sentence_and_eos_ends_the_run(escape_every, max_cycle):
    options = {"escape_every": escape_every, "max_cycle": max_cycle}
    for seed in range(8):
        engine = Recorder(torch.zeros(272), [])
        text, ids = on_the_stream(engine, seed, grammar='root ::= [a-cé钢]{6} "!"', **options)
        assert re.fullmatch("[a-cé钢]{6}!", text)
        assert ids.index(EOS) == len(ids) - 1


def test_escapes_take_only_what_both_rules_allow():
    options = {"grammar": "root ::= [a-f]*", "mask_ranges": [(99, 100)], "escape_every": 1}
    text, ids = on_the_stream(ascii_engine(), **options)
    assert (set(text), len(ids)) == (set("abef"), 48)


def test_rules_that_forbid_nothing_in_use_change_no_token():
    vocabulary = Vocabulary([*(bytes([65 + each]) for each in range(39)), None], eos_ids=39)
    logits = [*[0] * 39, -math.inf]
    free = run(Recorder(logits), eos_id=39)
    assert run(Recorder(logits), grammar=Grammar("root ::= .*", vocabulary)) == free
    assert run(Recorder(logits), mask_ranges=[(39, 39)]) == free


@pytest.mark.parametrize(("max_new", "text"), [(2, ""), (4, "🎹"), (7, "🎹"), (8, "🎹🎹")])
def test_a_run_ends_early_and_not_inside_a_character(max_new, text):
    options = {"grammar": 'root ::= "🎹"{9}', "mask_ranges": [(259, 265)], "max_new": max_new}
    assert on_the_stream(ascii_engine(), **options) == (text, list(text.encode()))


def test_a_whole_sentence_ends_the_run_even_if_eos_is_masked():
    options = {"grammar": 'root ::= "ab"', "mask_ranges": [(256, 265)]}
    assert on_the_stream(ascii_engine(), **options) == ("ab", [97, 98])


def test_gbnf_text_with_a_hugging_face_tokenizer():
    tokenizer, engine = load(GPT2), Recorder(torch.zeros(50304), [])
    for seed in range(4):
        options = {"grammar": "root ::= [一-鿿]+", "max_new": 9 + seed, "seed": seed}
        text, _ = generate_with_surgery(engine, tokenizer, "Once", **options)
        assert re.fullmatch("[一-鿿]+", text)
    text, ids = generate_with_surgery(engine, tokenizer, "", grammar='root ::= "a"', eos_id=0)
    assert (text, ids) == ("a", [64, 0])


def test_50256_is_avoided_only_as_the_unnamed_end_of_50257_tokens():
    def escapes(width, tokenizer):
        options = {"mask_ranges": [(0, 50254)], "escape_every": 1, "ban_window": 0}
        return set(run(Recorder(torch.zeros(width), []), tokenizer=tokenizer, **options)[1:])

    assert escapes(50257, Numbers()) == {50255}
    assert escapes(50257, Numbers(eos_id=0)) == {50255, 50256}
    assert escapes(50258, Numbers()) == {50255, 50256, 50257}


@pytest.mark.parametrize(
    ("options", "read"),
    [({}, 99), *(({"prompt_limit": n}, n) for n in (0, 3, 64))],
)
def test_prompt_limit(options, read):
    engine = Recorder(falling(9))
    run(engine, Numbers().decode(range(1, 100)), max_new=1, **options)
    assert engine.calls[2:] == [*range(1, read + 1), read]


def test_rules_that_cannot_be_met_are_named():
    with pytest.raises(ValueError, match="mask_ranges forbids every token"):
        run(Recorder(falling(9)), mask_ranges=[(0, 8)])
    with pytest.raises(ValueError, match="mask_ranges holds the id 9, but there are 9 tokens"):
        run(Recorder(falling(9)), mask_ranges=[(3, 9)])
    with pytest.raises(ValueError, match="mask_ranges leaves no valid text"):
        on_the_stream(ascii_engine(), mask_ranges=[(0, 191), (EOS, 265)])
    with pytest.raises(GrammarError, match="is in mask_ranges"):
        on_the_stream(ascii_engine(), grammar='root ::= "b"', mask_ranges=[(98, 98)])
    with pytest.raises(SamplingError, match="no allowed token"):
        on_the_stream(ascii_engine(-math.inf), mask_ranges=[(0, 127)])
    with pytest.raises(SamplingError, match="NaN"):
        on_the_stream(ascii_engine(math.nan), grammar=ANY_TEXT)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("grammar", b"root ::= .", TypeError),
        ("grammar", "root ::= .", TypeError),  # This tokenizer does not tell its tokens' bytes.
        ("mask_ranges", (1, 2), TypeError),
        ("mask_ranges", [(2, 1)], ValueError),
        ("prompt_limit", -1, ValueError),
        ("prompt_limit", 2.0, TypeError),
        ("valid_text", "no", TypeError),
    ],
)
def test_a_bad_rule_is_named_before_the_engine_is_touched(name, value, error):
    engine = Recorder(falling(9))
    with pytest.raises(error, match=name):
        run(engine, **{name: value})
    assert not engine.calls


@pytest.mark.parametrize("ranges", [[(0, 31), (127, 159)], [(128, 191)]], ids=str)
def test_an_escape_starts_no_character_that_the_ranges_cannot_finish(ranges):
    logits = torch.full((266,), -math.inf)
    logits[97:123] = 0
    tokenizer, options = AtomTokenizer(), {"grammar": "root ::= .*", "mask_ranges": ranges}
    for seed in range(10):
        text, ids = generate_with_surgery(
            Recorder(logits), tokenizer, "a", seed=seed, escape_every=1, **options
        )
        assert bytes(ids) == text.encode()
