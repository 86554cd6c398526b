"""Two more launches, for a step with a report. They read the logits once more.

`survey` summarises each tile as `softmax.py` says. `describe` combines the tiles, and lists the top
tokens as `top_k` does, a shortlist at a time.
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
)
from atom_fast.kernels.shortlist import append, rank
from atom_fast.kernels.softmax import LOG2_E, SUMMARY, combine_tiles, half_powers, summarize_tile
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
from atom_fast.kernels.xtc import final_scores, has_xtc, read_mixture

_RAW, _PROCESSED = tl.constexpr(int(Mode.RAW)), tl.constexpr(int(Mode.PROCESSED))


class _View(NamedTuple):
    """The distribution that is reported, in scalars."""

    is_spread: tl.tensor  # False if the row failed, was skipped, or has one certain token.
    is_processed: tl.tensor
    is_mixed: tl.tensor  # Processed by XTC, so its scores are those of `final_scores`.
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
    """One program per [scan_words, 32] tile. Its summary goes to `row.mass`.

    Where the view has other scores than the step, it also replaces `row.best`.
    """
    follow_previous_launch(OVERLAP)
    index, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    row = open_row(batch, index, ALIGNED)
    view = _read_view(row, mode)
    if view.is_spread:
        words = tile * TILES.scan_words + tl.arange(0, TILES.scan_words)
        live = words < row.words
        is_as_scanned = view.is_processed & ~view.is_mixed
        if is_as_scanned:
            live &= best_scores(row, words) >= key_score(view.edge)
        scores = _viewed_scores(row, view, words, live)
        bests = tl.max(tl.where(scores < INF, scores, INF), 1)
        tl.store(row.best + words, bests, mask=(words < row.word_room) & ~is_as_scanned)
        summarize_tile(row.mass + SUMMARY * tile, scores, tl.max(bests), view.scale, True, True)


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
        best, total, mean_gap = combine_tiles(
            row.mass, tiles, view.scale, TILES.short_list, True, True
        )
        log_mass = tl.log(total)
        entropy = log_mass - mean_gap
        tokens = token + tl.zeros((1,), tl.int32)
        if view.is_mixed:
            scores = _viewed_scores(row, view, tokens // WORD, tokens >= 0)
            score = tl.max(tl.where(tl.arange(0, WORD)[None, :] == token % WORD, scores, -INF))
        elif view.is_processed:
            score = tl.sum(token_scores(row, tokens))
        else:
            score = tl.sum(load_logits(row, tokens, tokens >= 0))
        logprob = half_powers(score, best, view.scale) * (2 * LN_2) - log_mass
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
        values = half_powers(key_score(keys), best, view.scale) * (2 * LN_2) - log_mass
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
    scale = tl.where(mode == _RAW, LOG2_E, double_field(row.plan, "scale").to(tl.float32))
    is_mixed = is_drawn & is_processed & has_xtc(row)
    edge = tl.full((), LOWEST, tl.int64)
    if is_drawn & is_processed & ~is_mixed:
        edge = long_field(row.plan, "edge")
    is_spread = is_drawn | ((outcome == FORCED) & ~is_processed)
    return _View(is_spread, is_processed, is_mixed, tl.where(is_mixed, 1.0, scale), edge)


@triton.jit
def _viewed_scores(row: RowScratch, view: _View, words: tl.tensor, live: tl.tensor) -> tl.tensor:
    """[n] words -> their float32 [n, 32] scores in the view, with -inf for idle words."""
    if view.is_mixed:
        scores = final_scores(words, word_scores(row, words, live), read_mixture(row))
    elif view.is_processed:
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
