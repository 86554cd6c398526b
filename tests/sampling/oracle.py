"""Judges a backend's answer by the reference, within the margins that rounding is allowed."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from atom_fast import SamplingParams, Status
from atom_fast._base.bitmask import WORD
from atom_fast._contract.request import Mode
from atom_fast.reference import noise
from atom_fast.reference import sampler as reference
from atom_fast.reference.report import ranking
from tests.sampling.helpers import assert_distribution

NUCLEUS_MARGIN = 1e-6
RACE_MARGIN = 1e-5


@dataclass(frozen=True)
class Case:
    """Everything that one row's token may depend on."""

    logits: np.ndarray
    params: SamplingParams
    history: tuple = ()
    step: int = 0
    bitmask: np.ndarray | None = None
    stream: int = 0

    def distribution(self, **changes):
        params = dataclasses.replace(self.params, **changes) if changes else self.params
        return reference.probabilities(self.logits, params, self.history, self.step, self.bitmask)

    def kept(self):
        inputs = self.logits, self.params, self.history, self.step, self.bitmask
        return sorted(ranking(Mode.PROCESSED, *inputs).tokens.tolist())

    def failure(self):
        try:
            self.distribution()
        except reference.RowFailure as failure:
            return failure.code
        return Status.OK

    def token(self):
        return reference.draw(self.distribution(), self.params.seed, self.stream, self.step)

    def tokens(self, steps):
        """The draws of steps 0 to `steps` - 1, for a row whose history does not matter."""
        distribution = self.distribution()
        by_word = np.pad(distribution, (0, -len(distribution) % WORD)).reshape(-1, WORD)

        def waits(runners):
            counter = [runners, np.arange(steps)[:, None], 0, self.stream]
            return noise.waits_from_bits(*noise.philox(counter, self.params.seed)[:2])

        words = np.argmax(by_word.sum(axis=1) / waits(2 * np.arange(len(by_word))), axis=1)
        tokens = words[:, None] * WORD + np.arange(WORD)
        return words * WORD + np.argmax(by_word[words] / waits(2 * tokens + 1), axis=1)

    def assert_probabilities(self, found):
        assert_distribution(found, self._nearest_distribution(np.count_nonzero(found)))

    def assert_token(self, token):
        if token == self.token():
            return
        edges = [self._nearest_distribution(count) for count in (0, len(self.logits))]
        assert any(self._nearly_wins(token, each) for each in [self.distribution(), *edges]), (
            f"drew {token}, but the reference draws {self.token()} with no near-tie: {self.params}"
        )

    def _nearest_distribution(self, count):
        """The reference's, with top-p's edge moved toward `count` tokens as far as is allowed."""
        exact = self.distribution()
        top_p = float(np.float32(self.params.top_p))
        is_forced = reference.forced_token(self.params, self.history, self.step) is not None
        # With XTC no edge is allowed to move, as the rest would be reweighted.
        if (
            top_p == 1
            or count == np.count_nonzero(exact)
            or is_forced
            or self.params.xtc_probability
        ):
            return exact
        before = self._before_top_p()
        scores = reference.penalized_scores(self.logits, self.params, self.history, self.step)
        ranked = np.argsort(-np.where(before > 0, scores, -np.inf), kind="stable")
        margins = [top_p - NUCLEUS_MARGIN, top_p + NUCLEUS_MARGIN]
        fewest, most = np.searchsorted(np.cumsum(before[ranked]), margins) + 1
        moved = self.distribution(top_p=1.0)
        moved[ranked[np.clip(count, fewest, most) :]] = 0
        return moved / moved.sum()

    def _before_top_p(self):
        """The distribution of which top-p takes its share."""
        if self.params.dialect == "vllm":
            return self.distribution(top_p=1.0)
        if self.params.dialect == "llama.cpp" and np.float32(self.params.temperature):
            return self.distribution(top_p=1.0, min_p=0.0, temperature=1.0)
        return self.distribution(top_p=1.0, min_p=0.0)

    def _nearly_wins(self, token, distribution):
        key = (self.params.seed, self.stream, self.step)
        by_word = np.pad(distribution, (0, -len(distribution) % WORD)).reshape(-1, WORD)
        word, place = divmod(token, WORD)
        words = by_word.sum(axis=1) / noise.waits(2 * np.arange(len(by_word)), *key)
        tokens = by_word[word] / noise.waits(2 * (word * WORD + np.arange(WORD)) + 1, *key)
        close = 1 - RACE_MARGIN
        return words[word] >= close * words.max() and tokens[place] >= close * tokens.max()


def sampler_for(backend, cases, **options):
    """A sampler whose rows stand where the cases do."""
    sampler = backend.sampler([case.params for case in cases], len(cases[0].logits), **options)
    state = sampler.state_dict()
    for row, case in zip(state["rows"], cases, strict=True):
        row.update(history=list(case.history), step=case.step, stream=case.stream)
    sampler.load_state_dict(state)
    return sampler


def assert_first_tokens(tokens, logits, params, **shared):
    """Checks a batch at step 0. `params` is one a row, or one whose rows are its streams."""
    rows = logits.detach().float().cpu().numpy()
    for index, (token, row) in enumerate(zip(tokens, rows, strict=True)):
        if isinstance(params, SamplingParams):
            Case(row, params, stream=index, **shared).assert_token(token)
        else:
            Case(row, params[index], **shared).assert_token(token)
