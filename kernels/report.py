"""Two more launches, for `step_with_logprobs` only. They read the logits once more.

With d = (score - b) * scale, `survey` leaves each tile's best score b, its mass m = sum of 2^d,
and its moment = sum of d * 2^d. `describe` shifts those to the row's best B, and then

    log-probability = ln 2 * (score - B) * scale - ln m
    entropy         = ln m - ln 2 * moment / m

It lists the top tokens as `top_k` does, a shortlist at a time.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from atom_fast._contract.request import Mode
from atom_fast.kernels.draw import kept_scores, list_words_from
from atom_fast.kernels.launch import follow_previous_launch
from atom_fast.kernels.ranking import (
    HIGHEST,
    LN_2,
    LOWEST,
    NO_KEY,
    Softmax,
    key_score,
    key_token,
    make_key,
    token_keys,
    word_sums,
)
from atom_fast.kernels.shortlist import append, rank
from atom_fast.kernels.top_k import deal, floor_of_hands, shorten
from atom_fast.kernels.workspace import (
    DRAW,
    FORCED,
    INF,
    WIDE,
    WORD,
    RowScratch,
    best_scores,
    dealt_words,
    double_field,
    int_field,
    load_logits,
    long_field,
    masked_logits,
    open_row,
    token_scores,
    word_scores,
)

_RAW, _PROCESSED = tl.constexpr(int(Mode.RAW)), tl.constexpr(int(Mode.PROCESSED))
_LOG2_E = tl.constexpr(1 / LN_2.value)


class _View(NamedTuple):
    """The distribution that is reported, in scalars."""

    is_spread: tl.tensor  # False if the row failed, was skipped, or has one certain token.
    is_processed: tl.tensor
    scale: tl.tensor
    edge: tl.tensor


@triton.jit
def survey(
    batch: tl.tuple,
    mode: tl.tensor,
    tiles: tl.tensor,
    ALIGNED: tl.constexpr,
    TILES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program per [scan_words, 32] tile. Its three figures go to `row.mass`.

    For the logits as given it also replaces `row.best`.
    """
    follow_previous_launch(OVERLAP)
    index, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    row = open_row(batch, index, ALIGNED)
    view = _read_view(row, mode)
    if view.is_spread:
        words = tile * TILES.scan_words + tl.arange(0, TILES.scan_words)
        live = words < row.words
        if view.is_processed:
            live &= best_scores(row, words) >= key_score(view.edge)
        scores = _viewed_scores(row, view, words, live)
        bests = tl.max(tl.where(scores < INF, scores, INF), 1)
        tl.store(row.best + words, bests, mask=(words < row.word_room) & ~view.is_processed)
        best = tl.max(bests)
        weights, depths = _weigh(scores, best, view.scale)
        tl.store(row.mass + 3 * tile, best)
        tl.store(row.mass + 3 * tile + 1, tl.sum(word_sums(weights)))
        tl.store(row.mass + 3 * tile + 2, tl.sum(word_sums(weights * depths)))


@triton.jit
def describe(
    batch: tl.tuple,
    report: tl.tuple,
    tiles: tl.tensor,
    fill_token: tl.tensor,
    ALIGNED: tl.constexpr,
    TILES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program per row. `report` is a `Report`'s fields, and then its `top`."""
    follow_previous_launch(OVERLAP)
    mode, logprobs, entropies, top_tokens, top_logprobs, top = report
    index = tl.program_id(0).to(tl.int64)
    row = open_row(batch, index, ALIGNED)
    view, outcome = _read_view(row, mode), int_field(row.plan, "outcome")
    token = int_field(row.plan, "token")
    best, log_mass, logprob, entropy = 0.0, 0.0, 0.0, 0.0
    if view.is_spread:
        best, mass, moment = _combine(row, tiles, view.scale, TILES.short_list)
        log_mass = tl.log(mass)
        entropy = log_mass - LN_2 * moment / mass
        tokens = token + tl.zeros((1,), tl.int32)
        if view.is_processed:
            score = tl.sum(token_scores(row, tokens))
        else:
            score = tl.sum(load_logits(row, tokens, tokens >= 0))
        logprob = _half_depths(score, best, view.scale) * (2 * LN_2) - log_mass
    is_void = (outcome > 0) | (best == INF) | (best == -INF)
    tl.store(logprobs + index, tl.where(is_void, INF - INF, logprob))
    tl.store(entropies + index, tl.where(is_void, INF - INF, entropy))

    softmax, floor, ceiling = Softmax(best, view.scale), view.edge, tl.full((), HIGHEST, tl.int64)
    listed = 0
    if view.is_spread & ~is_void & (top > 0):
        floor = tl.maximum(floor, _floor_of_words(row, top, TILES))
        listed = list_words_from(row, floor, TILES)
    for done in tl.range(0, top, TILES.short_top_k, disable_licm=True):
        wanted = tl.minimum(top - done, TILES.short_top_k)
        keys, places = _best_keys(row, view, listed, wanted, floor, ceiling, softmax, TILES)
        found, live = keys >= LOWEST, places < wanted
        values = _half_depths(key_score(keys), best, view.scale) * (2 * LN_2) - log_mass
        values = tl.where(found, values, -INF)
        chosen = tl.where(found, key_token(keys), fill_token)
        is_certain = (outcome == FORCED) & view.is_processed & (done + places == 0)
        values = tl.where(is_void, INF - INF, tl.where(is_certain, 0.0, values))
        at = index * top + done + places
        tl.store(top_tokens + at, tl.where(is_certain, token, chosen), mask=live)
        tl.store(top_logprobs + at, values, mask=live)
        ceiling = tl.min(tl.where(live, keys, HIGHEST))


@triton.jit
def _read_view(row: RowScratch, mode: tl.tensor) -> _View:
    outcome, is_processed = int_field(row.plan, "outcome"), mode == _PROCESSED
    is_drawn = (outcome == DRAW) | (outcome == WIDE)
    scale = tl.where(mode == _RAW, _LOG2_E, double_field(row.plan, "scale").to(tl.float32))
    edge = tl.full((), LOWEST, tl.int64)
    if is_drawn & is_processed:
        edge = long_field(row.plan, "edge")
    return _View(is_drawn | ((outcome == FORCED) & ~is_processed), is_processed, scale, edge)


@triton.jit
def _viewed_scores(row: RowScratch, view: _View, words: tl.tensor, live: tl.tensor) -> tl.tensor:
    """[n] words -> their float32 [n, 32] scores in the view, with -inf for idle words."""
    if view.is_processed:
        scores = kept_scores(words, word_scores(row, words, live), view.edge)
    else:
        is_whole = words < row.vocab_size // WORD
        scores = masked_logits(row, words, live, tl.where(live & is_whole, -1, 0))
        if row.vocab_size % WORD > 0:
            tokens = row.vocab_size // WORD * WORD + tl.arange(0, WORD)[None, :]
            present = tokens < row.vocab_size
            ragged = tl.where(present, load_logits(row, tokens, present), -INF)
            scores = tl.where((live & ~is_whole)[:, None], ragged, scores)
    return scores


@triton.jit
def _half_depths(scores: tl.tensor, best: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Of scores of any shape. The whole gap between two scores may overflow."""
    return (scores * 0.5 - best * 0.5) * scale


@triton.jit
def _weigh(scores: tl.tensor, best: tl.tensor, scale: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Scores of any shape -> their weights, and their depths: finite where the weight is 0."""
    depths = 2 * tl.maximum(_half_depths(scores, tl.where(best > -INF, best, 0.0), scale), -100.0)
    return tl.exp2(depths), depths


@triton.jit
def _combine(
    row: RowScratch, tiles: tl.tensor, scale: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The row's best score, mass and moment, as scalars, from [BLOCK] tiles at a time."""
    best = tl.full((), -INF, tl.float32)
    for start in range(0, tiles, BLOCK):
        places = start + tl.arange(0, BLOCK)
        bests = tl.load(row.mass + 3 * places, mask=places < tiles, other=-INF)
        best = tl.maximum(best, tl.max(bests))
    mass, moment = 0.0, 0.0
    for start in range(0, tiles, BLOCK):
        places = start + tl.arange(0, BLOCK)
        figures, live = row.mass + 3 * places, places < tiles
        weights, depths = _weigh(tl.load(figures, mask=live, other=-INF), best, scale)
        masses = tl.load(figures + 1, mask=live, other=0.0)
        mass += tl.sum(weights * masses)
        moment += tl.sum(weights * (tl.load(figures + 2, mask=live, other=0.0) + depths * masses))
    return best, mass, moment


@triton.jit
def _floor_of_words(row: RowScratch, top: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    """A scalar key that `top` words reach, and not many more. Past the hands, it is bisected."""
    if top <= TILES.short_top_k:
        low = floor_of_hands(deal(row, TILES).keys, top)
    else:
        low, high = tl.full((), LOWEST, tl.int64), tl.full((), HIGHEST, tl.int64)
        while high > low + 2:
            middle = (low >> 1) + (high >> 1) + 1
            count = 0
            for start in tl.range(0, row.words, TILES.words, disable_licm=True):
                words = dealt_words(row, start, TILES)
                keys = make_key(best_scores(row, words), words * WORD + (WORD - 1))
                count += tl.sum((keys >= middle).to(tl.int32))
            low = tl.where(count >= top, middle, low)
            high = tl.where(count > 2 * top, high, middle)
    return low


@triton.jit
def _best_keys(
    row: RowScratch,
    view: _View,
    listed: tl.tensor,
    wanted: tl.tensor,
    floor: tl.tensor,
    ceiling: tl.tensor,
    softmax: Softmax,
    TILES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """[short_list] keys that hold the `wanted` best below `ceiling`, and each one's place from 0.

    If there are fewer, `NO_KEY` takes the other places.
    """
    VISIT: tl.constexpr = TILES.visit // 2
    count = 0
    for start in tl.range(0, listed, VISIT, disable_licm=True):
        numbers = start + tl.arange(0, VISIT)
        words = tl.load(row.listed + numbers, mask=numbers < listed, other=0)
        found = token_keys(words, _viewed_scores(row, view, words, numbers < listed))
        count = append(row.lists, count, tl.where(found < ceiling, found, NO_KEY), floor, softmax)
        tl.debug_barrier()  # The keys are stored before other threads load them.
        while count > TILES.short_list:
            floor, count = shorten(row.lists, count, wanted, softmax, TILES)
    keys, counts, _ = rank(row.lists, count, 1, TILES)
    tl.debug_barrier()  # The list is loaded before the next one is stored.
    places = tl.arange(0, TILES.short_list)
    return keys, tl.where(places < count, counts - 1, places)
