"""Inputs that broke other samplers, and others of their kinds."""

import numpy as np
import pytest
import torch

from atom_fast import SamplingError, Status, _native
from atom_fast import SamplingParams as Params
from atom_fast.reference import noise
from tests.sampling.helpers import DTYPES, INF, NAN, REFERENCE, scrambled
from tests.sampling.oracle import Case, assert_first_tokens

# Steps at which seed 0 gives a runner 31 leading zero bits, or 26 leading one bits.
# Runners 0 and 1 are word 0 and token 0; runners 2 and 3 are word 1 and token 1.
SHORTEST_WAIT_AT = {2: 614211657, 3: 8121717106}
LONGEST_WAIT_AT = {0: 8966016, 1: 34657749}


def best_and_rival(rival, logit):
    row = [-INF] * 64
    row[0], row[rival] = 0, logit
    return [row]


@pytest.mark.parametrize(("runner", "rival"), [(2, 32), (3, 1)])
def test_all_zero_bits_lift_a_rare_token_but_not_a_hopeless_one(backend, runner, rival):
    step = SHORTEST_WAIT_AT[runner]
    assert noise.waits(runner, 0, 0, step) < 2**-31
    masked = Params(seed=0, mask_ranges=[(rival, rival)])
    # With 24 random bits, nothing 18.5 below the best could win.
    assert backend.sample(best_and_rival(rival, -18.5), Params(seed=0), step=step) == [rival]
    assert backend.sample(best_and_rival(rival, -100), Params(seed=0), step=step) == [0]
    assert backend.sample(best_and_rival(rival, 50), masked, step=step) == [0]


@pytest.mark.parametrize(("runner", "rival"), [(0, 32), (1, 1)])
def test_all_one_bits_do_not_sink_the_best_token(backend, runner, rival):
    step = LONGEST_WAIT_AT[runner]
    assert noise.waits(runner, 0, 0, step) > 16
    assert backend.sample(best_and_rival(rival, -100), Params(seed=0), step=step) == [0]


def test_a_long_thin_tail_gets_its_share(backend):
    backend.skip_if_interpreted()
    # The instruction sets draw alike, so only the widest runs at full size.
    narrow = backend.name == "cpu" and _native.active_isa() != _native.available_isas()[-1]
    tail, depth, rows, steps = (
        (262_144, -20.5, 1000, 100) if backend.fast and not narrow else (1024, -11.0, 100, 20)
    )
    logits = backend.tensor([[0] + [depth] * tail]).expand(rows, -1)
    sampler = backend.sampler(Params(seed=1), tail + 1, rows=rows)
    drawn = sum(int(sampler.step(logits).count_nonzero()) for _ in range(steps))
    expected = rows * steps / (1 + np.exp(-depth) / tail)
    assert abs(drawn - expected) < 3.5 * np.sqrt(expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_only_finite_logit_is_the_last(backend, dtype):
    size = backend.size(fast=50_257, slow=1031)
    params = [Params(), Params(temperature=0), Params(top_k=5), Params(top_p=0.9, min_p=0.1)]
    logits = torch.full((len(params), size), -INF, dtype=dtype, device=backend.device)
    logits[:, -1] = torch.finfo(dtype).min
    assert backend.sample(logits, params) == [size - 1] * len(params)


@pytest.mark.parametrize("params", [Params(seed=7), Params(seed=7, top_k=40, top_p=0.9)], ids=repr)
def test_a_seeded_row_ignores_its_place_and_neighbours(backend, params):
    rows, places = backend.size(
        fast=(256, [0, 7, 255]), slow=(256, [0, 7, 255]), interpreted=(5, [0, 4])
    )
    logits = backend.tensor(scrambled(rows, backend.size(fast=50_257, slow=266)))
    neighbours = [Params(temperature=0), Params(top_k=5), Params(top_p=0.5)]
    batch = [params if row in places else neighbours[row % 3] for row in range(rows)]
    logits[places] = logits[0].clone()
    (alone,) = backend.sample(logits[:1], params, step=3)
    Case(logits[0].cpu().numpy(), params, step=3).assert_token(alone)
    tokens = backend.sample(logits, batch, step=3)
    assert [tokens[place] for place in places] == [alone] * len(places)


@pytest.mark.parametrize("strides", [(2**30, 1), (1, 2**30)], ids=["rows", "columns"])
def test_offsets_past_two_to_the_31(backend, strides):
    try:  # On a CPU, pages that are never touched cost no memory.
        storage = torch.empty(2**32 + 3, dtype=torch.float16, device=backend.device)
    except RuntimeError:
        pytest.skip("no room for 8 GiB of logits")
    # In the upper half, so that an offset which wraps gives a wrong token and not a crash.
    logits = storage.as_strided((3, 3), strides, 2**31)
    logits.copy_(torch.eye(3)[[1, 0, 2]])
    storage[:3] = 0
    assert backend.sample(logits, Params(temperature=0)) == [1, 0, 2]


def padded(values, shape, index):
    """`values` as a view into a buffer whose other elements would win any draw."""
    view = values.new_full(shape, 60_000)[index]
    return view.copy_(values)


LAYOUTS = {
    "padded": lambda x: padded(x, (len(x), x.shape[1] + 74), np.s_[:, : x.shape[1]]),
    "last_position": lambda x: padded(x, (len(x), 3, x.shape[1]), np.s_[:, -1, :]),
    "every_other": lambda x: padded(x, (len(x), 2 * x.shape[1]), np.s_[:, ::2]),
    "unaligned": lambda x: padded(x, (len(x), x.shape[1] + 1), np.s_[:, 1:]),
    "transposed": lambda x: x.T.contiguous().T,
    "expanded_row": lambda x: x[:1].expand(x.shape),
    "expanded_column": lambda x: x[:, :1].expand(x.shape),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides_do_not_matter(backend, layout):
    size = backend.size(fast=100_278, slow=278)
    params = [Params(seed=1), Params(seed=2, top_k=50, top_p=0.9)]
    for dtype in backend.size(fast=DTYPES, slow=DTYPES, interpreted=[torch.float16]):
        logits = LAYOUTS[layout](backend.tensor(scrambled(2, size), dtype))
        before = logits.clone()
        assert_first_tokens(backend.sample(logits, params, step=0), before, params)
        assert torch.equal(logits, before)


def test_a_view_that_torch_negates_lazily(backend):
    logits = (backend.tensor([[1, 2, 3]]) * 1j).conj().imag
    assert logits.is_neg()
    assert backend.sample(logits, Params(temperature=0)) == [0]


@pytest.mark.parametrize("layout", ["padded", "every_other", "transposed", "expanded_row"])
def test_bitmask_strides_do_not_matter(backend, layout):
    bitmask = LAYOUTS[layout](backend.bitmask([[3, 40], [5, 69]], 70))
    rising = backend.tensor([range(70)] * 2)
    expected = [40, 40] if layout == "expanded_row" else [40, 69]
    assert backend.sample(rising, Params(temperature=0), bitmask=bitmask) == expected


def test_tokens_past_a_short_bitmask_never_win(backend):
    size, covered, best = backend.size(fast=(151_936, 151_669, 151_757), slow=(400, 277, 300))
    logits = torch.zeros(3, size, device=backend.device)
    logits[:, best], logits[:, covered - 1] = 200, 100
    # The words beyond the view allow everything, should anyone read them.
    words = backend.bitmask([range(covered)] * 3, covered)
    bitmask = torch.cat([words, torch.full_like(words, -1)], 1)[:, : words.shape[1]]
    params = [Params(temperature=0), Params(), Params(top_k=9, top_p=0.9)]
    assert backend.sample(logits, params, bitmask=bitmask) == [covered - 1] * 3


def test_every_edge_of_k_in_one_batch(backend):
    size = backend.size(fast=5003, slow=70)
    row = backend.tensor(scrambled(1, size))
    ranked = np.argsort(-row[0].cpu().numpy(), kind="stable").tolist()
    kept_by_k = {
        0: size,
        -1: size,
        1: 1,
        size - 1: size - 1,
        size: size,
        size + 1: size,
        2**40: size,
    }
    params = [Params(top_k=k, seed=seed) for seed, k in enumerate(kept_by_k)]
    sampler, logits = backend.sampler(params, size), row.expand(len(params), -1)
    for found, count in zip(sampler.probabilities(logits), kept_by_k.values(), strict=True):
        assert found.nonzero().flatten().tolist() == sorted(ranked[:count])
    assert_first_tokens(sampler.step(logits).tolist(), logits, params)


def test_k_above_the_allowed_count(backend):
    bitmask = backend.bitmask([[4, 50, 99]], 100)
    assert backend.kept([0] * 99 + [-INF], Params(top_k=10), bitmask=bitmask) == [4, 50]


def test_ties_in_different_tiles_go_to_the_lower_id(backend):
    assert backend.kept([3, 2, 2, 2], Params(top_k=2), dtype=torch.bfloat16) == [0, 1]
    size = backend.size(fast=151_936, slow=9000)
    row = np.zeros(size)
    row[[size - 1, 17, size // 2, size - 2]] = [3, 2, 2, 2]
    assert backend.kept(row, Params(top_k=2), dtype=torch.bfloat16) == [17, size - 1]


@pytest.mark.parametrize(("size", "top_p", "count"), [(4, 0.5, 2), (10, 0.3, 3), (1000, 0.7, 700)])
def test_top_p_on_equal_logits(backend, size, top_p, count):
    assert backend.kept([1.5] * size, Params(top_p=top_p)) == list(range(count))


def test_top_p_next_to_its_limits(backend):
    logits = backend.tensor(scrambled(1, backend.size(fast=50_257, slow=266))).expand(2, -1) * 4
    params = [Params(top_p=0.9999999, seed=3), Params(top_p=1e-9, seed=3)]
    tokens = backend.sample(logits, params, step=0)
    assert_first_tokens(tokens, logits, params)
    assert tokens[1] == logits[1].cpu().argmax()


def test_a_grammar_that_allows_only_a_masked_stop_token(backend):
    params = [Params(stop_tokens=[2], min_tokens=5), Params(seed=4)]
    logits = scrambled(2, 40)
    bitmask = backend.bitmask([[2], range(40)], 40)
    with pytest.raises(SamplingError, match="row 0: no allowed token") as caught:
        backend.sampler(params, 40).step(backend.tensor(logits), bitmask)
    assert list(caught.value.causes) == [0]
    assert caught.value.tokens.tolist() == [0, *REFERENCE.sample(logits[1:], params[1], step=0)]


@pytest.mark.parametrize("poison", [NAN, INF])
def test_poison_under_any_mask_is_ignored(backend, poison):
    params = Params(
        mask_ranges=[(0, 0)],
        logit_bias={1: -INF, 0: 1, 6: 1},
        ban_window=1,
        no_repeat_ngram=2,
        bad_words=[[2, 4]],
        stop_tokens=[5],
        min_tokens=1,
        frequency_penalty=1,
    )
    row, history = [poison] * 7 + [0], [2, 3, 2]
    bitmask = backend.bitmask([[0, 1, 2, 3, 4, 5, 7]], 8)
    assert backend.kept(row, params, history=history, bitmask=bitmask) == [7]
    assert backend.sample([row], params, history=[history], bitmask=bitmask) == [7]


@pytest.mark.parametrize(
    ("poison", "dtype"), [(NAN, DTYPES[0]), (-NAN, DTYPES[1]), (INF, DTYPES[2])], ids=str
)
def test_poison_on_an_allowed_token_fails_the_row(backend, poison, dtype):
    size = backend.size(fast=50_257, slow=70)
    params = [Params(), Params(temperature=0), Params(top_k=3), Params(top_p=0.1)]
    logits = backend.tensor(scrambled(4, size), dtype)
    logits[range(4), [0, size - 1, size // 2, 33]] = poison
    sampler = backend.sampler(params, size, strict=False, fill_token=9)
    assert sampler.step(logits).tolist() == [9] * 4
    assert sampler.status.tolist() == [Status.NOT_FINITE] * 4
