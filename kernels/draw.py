"""The two races of atom_fast.reference.sampler.draw, among the tokens from the edge up."""

import triton
import triton.language as tl

from atom_fast.kernels.candidates import plain_logits
from atom_fast.kernels.lists import Lists
from atom_fast.kernels.noise import Dice, waits
from atom_fast.kernels.ranking import (
    LOWEST,
    Softmax,
    fixed,
    key_score,
    key_token,
    make_key,
    reaches,
    share,
    weight,
    word_sums,
)
from atom_fast.kernels.selection import best_first
from atom_fast.kernels.summaries import best_scores, word_masses
from atom_fast.kernels.workspace import INF, WORD, Row, count_bits, int_field, token_scores


@triton.jit
def draw_from_short_list(
    keys: tl.tensor,
    count: tl.tensor,
    top_k: tl.tensor,
    nucleus: tl.tensor,
    target: tl.tensor,
    cutoff: tl.tensor,
    softmax: Softmax,
    dice: Dice,
    TILES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Filters and draws without the logits. Returns the winner's key, the edge and the mass."""
    places = tl.arange(0, TILES.short_list)
    ranked = best_first(keys, count, TILES)
    tokens, weights = key_token(ranked), weight(key_score(ranked), softmax)
    word_waits, token_waits = waits(2 * (tokens >> 5), dice), waits(2 * tokens + 1, dice)

    kept = places < tl.where(top_k > 0, top_k, count)
    masses = tl.where(kept, fixed(weights), 0)
    if nucleus < 1:
        if top_k > 0:
            target = share(tl.sum(masses), nucleus)
        kept &= tl.cumsum(masses, 0) - masses < target
    kept &= ranked >= cutoff
    survivors = tl.sum(kept.to(tl.int32))
    edge = tl.load(keys + survivors - 1)

    word_mass = tl.zeros_like(weights)
    for start in range(0, survivors, TILES.rivals):
        rivals = tl.load(keys + start + tl.arange(0, TILES.rivals))
        shares = tl.where(rivals >= edge, weight(key_score(rivals), softmax), 0.0)
        together = (key_token(rivals) >> 5)[:, None] == (tokens >> 5)[None, :]
        word_mass += tl.sum(tl.where(together, shares[:, None], 0.0), 0)
    word = _winner(tl.where(kept, word_mass / word_waits, -INF), tokens >> 5)
    place = _winner(tl.where(kept & (tokens >> 5 == word), weights / token_waits, -INF), places)
    return tl.load(keys + place), edge, tl.sum(tl.where(kept, masses, 0))


@triton.jit(noinline=True)
def race_words(
    row: Row,
    lists: Lists,
    listed: tl.tensor,
    edge: tl.tensor,
    softmax: Softmax,
    dice: Dice,
    TILES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The winning word and the total mass. With no word listed, all run, from their summaries."""
    tl.debug_barrier()  # The keys are done with, and their room takes the masses.
    kept_masses = lists.keys.to(tl.pointer_type(tl.float32))
    for start in range(0, listed, TILES.visit):
        visited = start + tl.arange(0, TILES.visit)
        live = visited < listed
        chosen = tl.load(lists.words + visited, mask=live, other=0)
        kept = _kept_mass(row, chosen, live, edge, softmax)
        tl.store(kept_masses + visited, kept, mask=live)
    tl.debug_barrier()

    BLOCK: tl.constexpr = TILES.edits
    leaders, totals = tl.full((BLOCK,), LOWEST, tl.int64), tl.zeros((BLOCK,), tl.int64)
    for start in range(0, tl.where(listed > 0, listed, row.words), BLOCK):
        words = start + tl.arange(0, BLOCK)
        if listed > 0:
            masses = tl.load(kept_masses + words, mask=words < listed, other=0.0)
            words = tl.load(lists.words + words, mask=words < listed, other=0)
        else:
            masses = word_masses(row, words, softmax)[1]
        leaders = tl.maximum(leaders, make_key(masses / waits(2 * words, dice), words))
        totals += fixed(masses)
    return key_token(tl.max(leaders)), tl.sum(totals)


@triton.jit
def race_tokens(
    row: Row, word: tl.tensor, edge: tl.tensor, softmax: Softmax, dice: Dice
) -> tl.tensor:
    """The key of the word's winner."""
    tokens = word * WORD + tl.arange(0, WORD)
    scores = token_scores(row, tokens)
    keys = make_key(scores, tokens)
    speeds = weight(scores, softmax) / waits(2 * tokens + 1, dice)
    token = _winner(tl.where(keys >= edge, speeds, -INF), tokens)
    return tl.max(tl.where(tokens == token, keys, LOWEST))


@triton.jit(noinline=True)
def best_token(row: Row, top: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    word = row.words
    for start in range(0, row.words, BLOCK):
        words = start + tl.arange(0, BLOCK)
        word = tl.minimum(word, tl.min(tl.where(best_scores(row, words) == top, words, word)))
    tokens = word * WORD + tl.arange(0, WORD)
    return _winner(token_scores(row, tokens), tokens)


@triton.jit
def _winner(speeds: tl.tensor, runners: tl.tensor) -> tl.tensor:
    return key_token(tl.max(make_key(speeds, runners)))


@triton.jit
def _kept_mass(
    row: Row, words: tl.tensor, live: tl.tensor, edge: tl.tensor, softmax: Softmax
) -> tl.tensor:
    scores, tokens = plain_logits(row, words, live)
    mass = word_sums(tl.where(reaches(scores, tokens, edge), weight(scores, softmax), 0.0))
    if int_field(row.plan, "edits") > 0:
        counts = count_bits(tl.load(row.edited + words, mask=live, other=0))
        rank = tl.load(row.rank + words, mask=counts > 0, other=0)
        for turn in range(tl.max(counts)):
            score = tl.load(row.scores + rank + turn, mask=counts > turn, other=-INF)
            token = tl.load(row.tokens + rank + turn, mask=counts > turn, other=0)
            mass += tl.where(reaches(score, token, edge), weight(score, softmax), 0.0)
    return mass
