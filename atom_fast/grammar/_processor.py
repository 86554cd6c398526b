"""Masks the scores of a batch, for `model.generate` and for loops written for torch-grammar."""

import copy
import operator
from collections.abc import Iterable
from typing import SupportsIndex

import numpy as np
import torch

from atom_fast._adapters.generate_call import call_identity
from atom_fast._base.bitmask import unpack_bits
from atom_fast._base.errors import GrammarError
from atom_fast.grammar._matcher import Matcher

_Tokens = tuple[int, ...]
_Batch = torch.Tensor | Iterable[Iterable[SupportsIndex]]

_ONE_GENERATION = "In a loop of your own, call logits_processor() for each generation"


class _Cursor:
    """A matcher that can be moved to any output, so its place is a saving and never a state."""

    def __init__(self, matcher: Matcher) -> None:
        self.matcher = matcher
        self.tokens: _Tokens = ()

    def fork(self) -> "_Cursor":
        twin = copy.copy(self)
        twin.matcher = self.matcher.fork()
        return twin

    def seek(self, output: _Tokens) -> GrammarError | None:
        """Goes as far as the grammar allows, and returns the refusal if there is one."""
        while output[: len(self.tokens)] != self.tokens:
            self.matcher.rollback(1)
            self.tokens = self.tokens[:-1]
        for token in output[len(self.tokens) :]:
            if self.matcher.is_finished:  # What follows EOS is padding.
                break
            try:
                self.matcher.accept(token)
            except GrammarError as refusal:
                return refusal
            self.tokens += (token,)
        return None


class GrammarProcessor:
    """Masks scores, starting afresh in each `model.generate` call.

    It knows a row by its output, the ids after its prompt, and not by its place in the batch.
    """

    def __init__(self, matcher: Matcher) -> None:
        self._vocabulary = matcher._vocabulary
        self._prompts: list[_Tokens] = []
        self._cursors: dict[_Tokens, _Cursor] = {(): _Cursor(matcher)}  # By the latest outputs.
        self._lead: _Tokens = ()  # Given to accept_token before the first call.
        self._ahead = 0  # Tokens given to it since, which the ids have yet to show.
        self._call: object = None  # Stands for the `model.generate` call that it follows.

    def __call__(self, input_ids: _Batch, scores: torch.Tensor) -> torch.Tensor:
        """New scores `[rows, width]`, with -inf for each token that may not come next.

        The first call's ids are the prompts. Later, a row is one of the last call's, or the start
        of one, and at most one token more. A call that raises changes nothing.
        """
        rows = _rows_of(input_ids)
        if not isinstance(scores, torch.Tensor) or not scores.is_floating_point():
            raise TypeError("scores must be a floating-point tensor")
        if scores.ndim != 2 or len(scores) != len(rows) or not rows:
            raise ValueError(f"{len(rows)} rows of ids do not fit scores {list(scores.shape)}")
        if (call := call_identity()) is not self._call:
            self._cursors = {self._lead: next(iter(self._cursors.values()))}
            self._prompts, self._ahead, self._call = [], 0, call
        prompts = self._prompts_of(rows)
        outputs = [self._lead + row[len(each) :] for row, each in zip(rows, prompts, strict=True)]
        outputs, ahead = self._with_accepted(outputs)
        cursors = self._cursors_for(outputs)
        refusals = {output: cursor.seek(output) for output, cursor in cursors.items()}

        alive = {each for each, out in zip(prompts, outputs, strict=True) if not refusals[out]}
        padding = (*self._vocabulary.eos_ids, self._vocabulary._pad_id)
        for index, (prompt, output) in enumerate(zip(prompts, outputs, strict=True)):
            if refusals[output] and len(cursors[output].tokens) == len(output) - 1:
                # generate pads a stopped row while others run, and fills spare beams with anything.
                is_expected = prompt in alive or (alive and output[-1] in padding)
                if not is_expected:
                    raise GrammarError(f"row {index}: {refusals[output]}")

        running = {
            output: cursor
            for output, cursor in cursors.items()
            if not refusals[output] and not cursor.matcher.is_finished
        }
        masked = self._masked(scores, outputs, running)
        if not masked.is_meta:
            _check_some_choice(masked, prompts, [output in running for output in outputs])
        self._prompts, self._cursors, self._ahead = self._prompts or prompts, cursors, ahead
        return masked

    def accept_token(self, token: SupportsIndex) -> None:
        """Moves a single row on. When the ids of a later call show the token, it counts once."""
        if len(self._cursors) > 1:
            raise ValueError("accept_token is for a single row: give a batch's tokens in its ids")
        ((output, cursor),) = self._cursors.items()
        if refusal := cursor.seek(output):
            raise refusal
        cursor.matcher.accept(token)
        cursor.tokens += (operator.index(token),)
        output += cursor.tokens[-1:]
        self._cursors = {output: cursor}
        if self._prompts:
            self._ahead += 1
        else:
            self._lead = output

    def _prompts_of(self, rows: list[_Tokens]) -> list[_Tokens]:
        known = self._prompts or rows
        lengths = [len(prompt) for prompt in known]
        if len(rows) != len(known):  # Rows may come and go, unless that hides where prompts end.
            lengths = lengths[:1] * len(rows) if len(set(lengths)) == 1 else []
        prompts = [row[:length] for row, length in zip(rows, lengths, strict=False)]
        if not prompts or not set(prompts) <= set(known):
            raise GrammarError(f"the ids do not start with the first call's. {_ONE_GENERATION}")
        return prompts

    def _with_accepted(self, outputs: list[_Tokens]) -> tuple[list[_Tokens], int]:
        """Adds what `accept_token` took and the ids lack, and counts it."""
        if not self._ahead:
            return outputs, 0
        (accepted,) = self._cursors
        shown = len(outputs[0])
        if shown < len(accepted) - self._ahead:  # The caller has gone back past those tokens.
            return outputs, 0
        if any(output[: len(accepted)] != accepted[:shown] for output in outputs):
            raise GrammarError("the ids differ from the tokens given to accept_token")
        return [output + accepted[shown:] for output in outputs], max(len(accepted) - shown, 0)

    def _cursors_for(self, outputs: list[_Tokens]) -> dict[_Tokens, _Cursor]:
        cursors: dict[_Tokens, _Cursor] = {}
        taken: set[_Cursor] = set()
        for output in dict.fromkeys(outputs):
            cursor = self._nearest(output)
            cursors[output] = cursor.fork() if cursor in taken else cursor
            taken.add(cursor)
        return cursors

    def _nearest(self, output: _Tokens) -> _Cursor:
        stem = output[:-1]
        if stem in self._cursors:
            return self._cursors[stem]
        for earlier, cursor in self._cursors.items():
            if earlier[: len(stem)] == stem:
                return cursor
        # Most likely a new prompt that quotes the old one, which must not be read as output.
        raise GrammarError(f"a row has more than one new token. {_ONE_GENERATION}")

    def _masked(
        self, scores: torch.Tensor, outputs: list[_Tokens], running: dict[_Tokens, _Cursor]
    ) -> torch.Tensor:
        width = scores.shape[1]
        eos_ids = [token for token in self._vocabulary.eos_ids if token < width]
        masks = {output: cursor.matcher.bitmask().numpy() for output, cursor in running.items()}
        allowed = np.zeros(scores.shape, np.bool_)
        for row, output in zip(allowed, outputs, strict=True):
            if output in masks:
                row[:] = unpack_bits(masks[output], width)
            else:
                row[eos_ids] = True
            if not row.any():
                raise GrammarError(f"the grammar allows none of the {width:,} ids that have scores")
        masked = torch.where(torch.from_numpy(allowed).to(scores.device), scores, -torch.inf)
        if ended := [[index] for index, output in enumerate(outputs) if output not in masks]:
            # An earlier processor may have banned a repeat of EOS, and a row of -inf has no draw.
            kept = masked[ended, eos_ids]
            masked[ended, eos_ids] = kept.masked_fill(kept.isneginf(), 0)
        return masked


def _check_some_choice(
    masked: torch.Tensor, prompts: list[_Tokens], is_running: list[bool]
) -> None:
    """One beam may come to a dead end, but not all those of a prompt."""
    is_stuck = masked.amax(dim=1).isneginf().tolist()
    rows = [row for row in range(len(prompts)) if is_running[row]]
    going_on = {prompts[row] for row in rows if not is_stuck[row]}
    for row in rows:
        if prompts[row] not in going_on:
            raise GrammarError(
                f"row {row}: every token that the grammar allows already has a score of -inf, "
                "perhaps from an option such as min_new_tokens or no_repeat_ngram_size"
            )


def _rows_of(ids: _Batch) -> list[_Tokens]:
    """Copies, because callers go on to change their lists."""
    if isinstance(ids, torch.Tensor) and ids.ndim == 2 and ids.dtype in (torch.int64, torch.int32):
        return [tuple(row) for row in ids.tolist()]
    try:
        return [tuple(map(operator.index, row)) for row in ids]
    except TypeError:
        raise TypeError("ids must be integers [rows, length]: a tensor or nested lists") from None
