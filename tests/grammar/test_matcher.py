"""A matcher's interface: its tokens of each kind, `out`, copies, threads and the sampler."""

import copy
import gc
import json
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from atom_fast import Grammar, GrammarError, Sampler, SamplingParams, Vocabulary
from tests.grammar.walks import (
    BYTES,
    EOS,
    JSON,
    after,
    allowed,
    both,
    ids_in,
    random_vocabulary,
    with_first_space_stripped,
)


@both
@pytest.mark.parametrize("size", [2, 31, 32, 33, 64, 65])
def test_the_layout_of_a_mask(make, size):
    vocabulary = Vocabulary([None, *[b"a"] * (size - 1)], [0])
    mask = make('root ::= "a"', vocabulary).matcher().bitmask()
    assert (mask.dtype, mask.shape) == (torch.int32, (-(-size // 32),))
    bits = sum((word & 0xFFFFFFFF) << 32 * index for index, word in enumerate(mask.tolist()))
    assert bits == 2**size - 2


@both
def test_only_eos_follows_eos_and_each_is_a_token(make):
    matcher = after(make('root ::= "a"+', Vocabulary([b"a", None, b"", None, None], [1, 3])), [0])
    assert (allowed(matcher), matcher.is_finished) == ([0, 1, 2, 3], False)
    matcher.accept(3)
    matcher.accept(1)
    for _ in range(2):
        assert (allowed(matcher), matcher.can_stop, matcher.is_finished) == ([1, 3], True, True)
        for token in (0, 2, 4):
            with pytest.raises(GrammarError):
                matcher.accept(token)
        matcher.rollback(1)
    assert (allowed(matcher), matcher.is_finished) == ([0, 1, 2, 3], False)


@both
def test_a_refusal_changes_nothing(make):
    vocabulary = Vocabulary([b"a", b"bcx", b"bc", None, None], [3])
    matcher = after(make('root ::= "abcd"', vocabulary), [0])
    for token in (0, 1, 3, 4):
        with pytest.raises(GrammarError, match=f"token {token} .*not allowed"):
            matcher.accept(token)
    for token in (-1, 5, 2**70):
        with pytest.raises(ValueError, match="outside the vocabulary"):
            matcher.accept(token)
    for count in (-1, 2):
        with pytest.raises(ValueError, match="cannot roll back"):
            matcher.rollback(count)
    with pytest.raises(TypeError):
        matcher.accept(2.0)
    matcher.rollback(0)
    assert allowed(matcher) == [2]
    matcher.rollback(1)
    assert allowed(matcher) == [0]


@both
def test_ids_may_be_numpy_or_torch_integers(make):
    assert after(make('root ::= "ab"', BYTES), [np.int16(97), torch.tensor(98)]).can_stop


def test_a_vocabulary_with_no_way_on_names_what_is_needed():
    matcher = after(Grammar('root ::= "az"', Vocabulary([b"a", None], [1])), [0])
    for _ in range(2):  # The second answer comes from the cache.
        with pytest.raises(GrammarError, match=r"cannot spell.*b'z'"):
            matcher.bitmask()


@both
def test_only_the_first_text_token_loses_its_space(make):
    vocabulary = with_first_space_stripped([b" a", b"a", b" ", None], [3])
    matcher = make('root ::= "a"*', vocabulary).matcher()
    for token in (0, 1, 2):
        assert allowed(matcher) == [0, 1, 2, 3]
        matcher.accept(token)
        assert allowed(matcher) == [1, 3]
        matcher.rollback(1)


@both
def test_out_is_overwritten_and_its_neighbours_are_not(make):
    matcher = make("root ::= [a-c]?", BYTES).matcher()
    for expected in ([*b"abc", EOS], [EOS]):
        for shape, index in [((3, 9), 1), ((3, 12), 1), ((9, 3), (slice(None), 1))]:
            batch = torch.full(shape, -1, dtype=torch.int32)
            out = batch[index]
            assert matcher.bitmask(out=out) is out
            assert ids_in(out.contiguous()) == expected
            assert (batch == -1).sum() == batch.numel() - out.numel()
        matcher.accept(EOS)


@pytest.mark.parametrize(
    ("out", "error"),
    [
        (torch.zeros(8, dtype=torch.int32), ValueError),
        (torch.zeros(9, dtype=torch.int64), ValueError),
        (torch.zeros(9, 9, dtype=torch.int32), ValueError),
        (np.zeros(9, np.int32), TypeError),
    ],
)
def test_an_unfit_out(out, error):
    with pytest.raises(error, match="out must be"):
        Grammar("root ::= .", BYTES).matcher().bitmask(out)
    assert not out.any()


def test_a_mask_belongs_to_its_caller():
    matcher = Grammar('root ::= "a"+', BYTES).matcher()
    matcher.bitmask().fill_(-1)
    first = matcher.bitmask()
    matcher.accept(ord("a"))
    assert (allowed(matcher), ids_in(first)) == ([*b"a", EOS], [*b"a"])


@pytest.mark.parametrize("clone", [lambda matcher: matcher.fork(), copy.copy, copy.deepcopy])
def test_a_copy_has_its_own_past_and_outlives_the_grammar(clone):
    matcher = after(Grammar('root ::= "ab" | "cd"', BYTES), b"a")
    twin = clone(matcher)
    matcher.rollback(1)
    matcher.accept(ord("c"))
    assert (allowed(matcher), allowed(twin)) == ([*b"d"], [*b"b"])
    del matcher
    gc.collect()
    twin.rollback(1)
    assert allowed(twin) == [*b"ac"]


def test_a_pickled_grammar_keeps_its_start_rule_and_vocabulary():
    vocabulary = with_first_space_stripped([b" a", b"b", None], [2])
    grammar = Grammar('root ::= "b"\nx ::= "ab"', vocabulary, "x")
    assert allowed(grammar.matcher()) == [0]
    loaded = pickle.loads(pickle.dumps(grammar))
    assert [allowed(after(loaded, [0, 1][:count])) for count in range(3)] == [[0], [1], [2]]


@pytest.mark.parametrize("limit", [2000, 1 << 27])
def test_threads_share_a_grammar(limit):
    vocabulary = random_vocabulary(random.Random(1), [*'{}[]",:1'], long_tokens=500)

    def masks(grammar, seed):
        rng, matcher, seen = random.Random(seed), grammar.matcher(), []
        for _ in range(150):
            seen.append(allowed(matcher))
            if matcher.is_finished or not seen[-1]:
                matcher = grammar.matcher()
            else:
                matcher = matcher.fork()
                matcher.accept(rng.choice(seen[-1]))
        return seen

    alone, shared = Grammar(JSON, vocabulary), Grammar._with_cache_bytes(JSON, vocabulary, limit)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(masks, [shared] * 8, range(8)))
    assert results == [masks(alone, seed) for seed in range(8)]


def test_a_batch_of_masks_makes_the_sampler_write_json():
    rows, grammar = 8, Grammar(JSON, BYTES)
    sampler = Sampler([SamplingParams(seed=row) for row in range(rows)], 257)
    matchers, outputs = [grammar.matcher() for _ in range(rows)], [[] for _ in range(rows)]
    masks, generator = torch.empty(rows, 9, dtype=torch.int32), torch.Generator().manual_seed(0)
    for _ in range(300):
        logits = torch.randn(rows, 257, generator=generator)
        logits[:, [*b'"]}', EOS]] += 3
        for matcher, mask in zip(matchers, masks, strict=True):
            matcher.bitmask(out=mask)
        for row, token in enumerate(sampler.step(logits, masks).tolist()):
            matchers[row].accept(token)
            outputs[row].append(token)
    values = [json.loads(bytes(tokens[: tokens.index(EOS)]).decode()) for tokens in outputs]
    assert len(set(map(repr, values))) > 3
