"""A decode loop that keeps a recurrent engine from falling into repeating tokens."""

import contextlib
import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from atom_fast._adapters import plain_tokenizers as tokenizers
from atom_fast._adapters.tokenizer_kinds import is_id_stream
from atom_fast._base.arguments import MAX_SEED, integer, non_negative, optional_flag, real
from atom_fast._base.bitmask import pack_bits
from atom_fast.decoding._surgery_engine import Patient
from atom_fast.decoding._surgery_rules import GrammarRules, Rules, Utf8Rules
from atom_fast.grammar import Grammar
from atom_fast.sampling import Sampler, SamplingError, SamplingParams, resolve_seed, sample

_TOP_K = 150
_BYTES = 256
_GPT2_SIZE, _GPT2_EOS = 50257, 50256


def generate_with_surgery(
    engine: Any,
    tokenizer: Any,
    prompt: str,
    max_new: int = 48,
    temperature: float = 1.15,
    phase_noise: float = 0.55,
    thought_noise: float = 0.08,
    ban_window: int = 20,
    escape_every: int = 4,
    freq_penalty: float = 1.2,
    *,
    eos_id: int | None = None,
    seed: int | None = None,
    max_cycle: int = 0,
    grammar: Grammar | str | None = None,
    mask_ranges: Iterable[tuple[int, int]] = (),
    prompt_limit: int | None = None,
    valid_text: bool = True,
) -> tuple[str, list[int]]:
    """Generates `max_new` tokens while shaking the engine's state. Returns their text and ids.

    Args:
        engine: has `eval()`, `reset_thought(1)`, `tick(int64 [1]) -> (logits [1, V], _)`,
            `thought_state` and `blocks`. A block may have `moe.temperature`, `kuramoto_phases`,
            `attn_S` and `attn_z`.
        tokenizer: has `encode` and `decode`.
        temperature: 0 takes the best token.
        phase_noise: the scale of the Gaussian noise that each step adds to the phases.
        thought_noise: likewise for the thought, which first shrinks to 0.9 of itself.
        ban_window: this many of the last generated tokens cannot come next.
        escape_every: the token of each step above 0 that this divides is uniform; 0 is never.
        freq_penalty: subtracted from a logit for each time its token was generated.
        eos_id: the token that escapes avoid, by default the tokenizer's, or else 50256 if there
            are 50,257 tokens. It ends the run only under a grammar.
        seed: fixes the run and leaves torch's generators as they were. None follows them.
        max_cycle: the longest period of a repeating tail to detect and break; 0 is off.
        grammar: a `Grammar` or GBNF text that the output follows, escapes included. Its EOS ends
            the run, and is the last id but no part of the text.
        mask_ranges: inclusive (first, last) id ranges that are neither drawn nor escaped to.
        prompt_limit: reads only so many ids from the start of the prompt. Fractus reads 64.
        valid_text: keeps the id stream valid UTF-8, with no PAD or BOS. Fractus does not.
    """
    max_new = integer("max_new", max_new, 0)
    phase_noise = non_negative("phase_noise", phase_noise)
    thought_noise = non_negative("thought_noise", thought_noise)
    escape_every = integer("escape_every", escape_every, 0)
    max_cycle = integer("max_cycle", max_cycle, 0)
    if prompt_limit is not None:
        prompt_limit = integer("prompt_limit", prompt_limit, 0)
    ranges = SamplingParams(mask_ranges=mask_ranges).mask_ranges
    params = SamplingParams(
        frequency_penalty=real("freq_penalty", freq_penalty),
        ban_window=ban_window,
        temperature=temperature,
        top_k=_TOP_K,
        seed=seed,
    )
    given_eos = None if eos_id is None else integer("eos_id", eos_id, 0)
    eos_id = tokenizers.eos_of(tokenizer) if given_eos is None else given_eos
    context = tokenizers.prompt_ids(tokenizer, prompt)[:prompt_limit]
    is_utf8 = optional_flag("valid_text", valid_text, True) and is_id_stream(tokenizer)
    if grammar is not None:
        rules: Rules = GrammarRules(ranges, grammar, tokenizer, given_eos)
    else:
        rules = Utf8Rules(ranges) if is_utf8 else Rules(ranges)
    generator = torch.Generator("cpu")
    patient = Patient(engine, generator)
    run_seed = resolve_seed(params)
    generator.manual_seed(run_seed)
    params = dataclasses.replace(params, seed=run_seed)
    chooser = _Chooser(params, tokenizer, eos_id, generator, rules, max_new)

    # The engine's seed differs from ours, or its own noise would be a copy of ours.
    with patient.prepared(None if seed is None else MAX_SEED - run_seed):
        for given in context:
            patient.tick(given)
        current = context[-1] if context else 0
        for step in range(max_new):
            if cycle := _repeating_tail(chooser.ids, max_cycle):
                patient.redraw_phases()
                patient.zero_attention()
            patient.shake(phase_noise, thought_noise)
            is_escape = step and escape_every and step % escape_every == 0
            if is_escape and (token := chooser.escape(cycle)) is not None:
                patient.tick(token)
                patient.redraw_phases()
            elif (token := chooser.draw(patient.tick(current), cycle)) is None or rules.is_finished:
                break
            current = token
    return tokenizer.decode(chooser.ids[:-1] if rules.is_finished else chooser.ids), chooser.ids


class _Chooser:
    """Picks tokens and records them. Bans that leave no token are lifted for that step."""

    _sampler: Sampler  # Step 0 is never an escape, and its logits give the width and the device.

    def __init__(
        self,
        params: SamplingParams,
        tokenizer: Any,
        eos_id: int | None,
        generator: torch.Generator,
        rules: Rules,
        max_new: int,
    ) -> None:
        self.ids: list[int] = []
        self._params = params
        self._tokenizer = tokenizer
        self._eos_id = eos_id
        self._generator = generator
        self._rules = rules
        self._max_new = max_new

    def draw(self, logits: torch.Tensor, cycle: list[int]) -> int | None:
        """None if the rules leave the run no way but to end."""
        if not self.ids:
            self._start(logits)
        if not (allowed := self._allowed()).any():
            return None
        logits, device = logits[:, : self._size].float(), logits.device
        token = None
        with contextlib.suppress(SamplingError):  # If the logits are at fault, it comes again.
            token = self._sampler.step(logits, _bitmask(allowed, cycle, device))
        if token is None:
            # An escape can lead where the engine never goes, such as into a character.
            scores = logits.numpy(force=True)[0, allowed]
            if self._rules.may_defy_engine and np.isneginf(scores).all():
                logits = torch.zeros_like(logits)
            unbanned = dataclasses.replace(self._params, ban_window=0)
            bitmask = _bitmask(allowed, [], device)
            token = sample(
                logits, unbanned, history=[self.ids], step=len(self.ids), bitmask=bitmask
            )
            self._sampler.accept(token)
        return self._record(int(token))

    def escape(self, cycle: list[int]) -> int | None:
        """None if the rules allow no escape here."""
        if not len(self._escapes):
            raise ValueError("there is no token to escape to: the only one is end-of-text")
        allowed = self._escapes[self._allowed()[self._escapes]]
        window = self.ids[max(len(self.ids) - self._params.ban_window, 0) :]
        for pool in (allowed[~np.isin(allowed, window + cycle)], allowed):
            token = self._uniform(pool)
            # Drawn again, and not left out of the pool, whose size every seeded escape depends on.
            while token is not None and self._is_unfit(token):
                pool = pool[pool != token]
                token = self._uniform(pool)
            if token is not None:
                self._sampler.accept([token])
                return self._record(token)
        return None

    def _is_unfit(self, escape: int) -> bool:
        return escape == self._unnamed_eos or self._rules.is_dead_end(escape)

    def _uniform(self, pool: NDArray[np.int64]) -> int | None:
        if not len(pool):
            return None
        return int(pool[int(torch.randint(len(pool), (), generator=self._generator, device="cpu"))])

    def _allowed(self) -> NDArray[np.bool_]:
        return self._rules.allowed(self._max_new - len(self.ids) - 1)

    def _record(self, token: int) -> int:
        self._rules.accept(token)
        self.ids.append(token)
        return token

    def _start(self, logits: torch.Tensor) -> None:
        # An output layer is often padded with ids that the tokenizer cannot decode.
        width = logits.shape[1]
        decodable = tokenizers.size_of(self._tokenizer) or width
        self._size = min(width, decodable)
        self._sampler = Sampler(self._params, self._size, device=logits.device, strict=True)
        self._rules.start(self._size, max(width, decodable))
        is_bytes = is_id_stream(self._tokenizer)
        escapes = np.arange(min(self._size, _BYTES) if is_bytes else self._size)
        ends = [each for each in (self._eos_id, *self._rules.eos_ids) if each is not None]
        self._escapes = escapes[~np.isin(escapes, ends)]
        self._unnamed_eos = _GPT2_EOS if not ends and self._size == _GPT2_SIZE else None


def _bitmask(
    allowed: NDArray[np.bool_], banned: list[int], device: torch.device
) -> torch.Tensor | None:
    if not banned and allowed.all():
        return None
    allowed = allowed.copy()
    allowed[banned] = False
    return torch.from_numpy(pack_bits(allowed))[None].to(device)


def _repeating_tail(ids: list[int], max_cycle: int) -> list[int]:
    """The shortest block that ends `ids` twice over, or nothing."""
    for period in range(1, min(max_cycle, len(ids) // 2) + 1):
        if ids[-1] == ids[-1 - period] and ids[-period:] == ids[-2 * period : -period]:
            return ids[-period:]
    return []
