"""A decode loop that keeps a recurrent engine from falling into repeating tokens."""

import contextlib
import dataclasses
from typing import Any

import numpy as np
import torch

from atom_fast._adapters import plain_tokenizers as tokenizers
from atom_fast._adapters.tokenizers import is_id_stream
from atom_fast._base.arguments import MAX_SEED, integer, non_negative, real
from atom_fast._base.bitmask import pack_bits
from atom_fast.decoding._surgery_engine import Patient
from atom_fast.sampling import Sampler, SamplingError, SamplingParams, resolve_seed, sample

_PROMPT_IDS = 64
_TOP_K = 150
_BYTES = 256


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
) -> tuple[str, list[int]]:
    """Generates `max_new` tokens while shaking the engine's state. Returns their text and ids.

    Args:
        engine: has `eval()`, `reset_thought(1)`, `tick(int64 [1]) -> (logits [1, V], _)`,
            `thought_state` and `blocks`. A block may have `moe.temperature`, `kuramoto_phases`,
            `attn_S` and `attn_z`.
        tokenizer: has `encode` and `decode`.
        prompt: only its first 64 ids are read.
        temperature: 0 takes the best token.
        phase_noise: the scale of the Gaussian noise that each step adds to the phases.
        thought_noise: likewise for the thought, which first shrinks to 0.9 of itself.
        ban_window: this many of the last generated tokens cannot come next.
        escape_every: the token of each step above 0 that this divides is uniform; 0 is never.
        freq_penalty: subtracted from a logit for each time its token was generated.
        eos_id: the token that escapes avoid, by default the tokenizer's. It does not end the run.
        seed: fixes the run and leaves torch's generators as they were. None follows them.
        max_cycle: the longest period of a repeating tail to detect and break; 0 is off.
    """
    max_new = integer("max_new", max_new, 0)
    phase_noise = non_negative("phase_noise", phase_noise)
    thought_noise = non_negative("thought_noise", thought_noise)
    escape_every = integer("escape_every", escape_every, 0)
    max_cycle = integer("max_cycle", max_cycle, 0)
    params = SamplingParams(
        frequency_penalty=real("freq_penalty", freq_penalty),
        ban_window=ban_window,
        temperature=temperature,
        top_k=_TOP_K,
        seed=seed,
    )
    eos_id = tokenizers.eos_of(tokenizer) if eos_id is None else integer("eos_id", eos_id, 0)
    context = tokenizers.prompt_ids(tokenizer, prompt)[:_PROMPT_IDS]
    generator = torch.Generator("cpu")
    patient = Patient(engine, generator)
    run_seed = resolve_seed(params)
    generator.manual_seed(run_seed)
    chooser = _Chooser(dataclasses.replace(params, seed=run_seed), tokenizer, eos_id, generator)

    # The engine's seed differs from ours, or its own noise would be a copy of ours.
    with patient.prepared(None if seed is None else MAX_SEED - run_seed):
        for token in context:
            patient.tick(token)
        current = context[-1] if context else 0
        for step in range(max_new):
            if cycle := _repeating_tail(chooser.ids, max_cycle):
                patient.redraw_phases()
                patient.zero_attention()
            patient.shake(phase_noise, thought_noise)
            if step and escape_every and step % escape_every == 0:
                current = chooser.escape(cycle)
                patient.tick(current)
                patient.redraw_phases()
            else:
                current = chooser.draw(patient.tick(current), cycle)
    return tokenizer.decode(chooser.ids), chooser.ids


class _Chooser:
    """Picks tokens and records them. Bans that leave no token are lifted for that step."""

    _sampler: Sampler  # Step 0 is never an escape, and its logits give the width and the device.

    def __init__(
        self, params: SamplingParams, tokenizer: Any, eos_id: int | None, generator: torch.Generator
    ) -> None:
        self.ids: list[int] = []
        self._params = params
        self._tokenizer = tokenizer
        self._eos_id = eos_id
        self._generator = generator

    def draw(self, logits: torch.Tensor, cycle: list[int]) -> int:
        if not self.ids:
            self._start(logits)
        logits = logits[:, : self._size].float()
        token = None
        with contextlib.suppress(SamplingError):  # If the logits are at fault, it comes again.
            token = self._sampler.step(logits, self._without(cycle, logits.device))
        if token is None:
            unbanned = dataclasses.replace(self._params, ban_window=0)
            token = sample(logits, unbanned, history=[self.ids], step=len(self.ids))
            self._sampler.accept(token)
        self.ids.append(int(token))
        return self.ids[-1]

    def escape(self, cycle: list[int]) -> int:
        window = self.ids[max(len(self.ids) - self._params.ban_window, 0) :]
        pool = self._escapes[~np.isin(self._escapes, window + cycle)]
        if not len(pool):
            pool = self._escapes
        if not len(pool):
            raise ValueError("there is no token to escape to: the only one is end-of-text")
        index = torch.randint(len(pool), (), generator=self._generator, device="cpu")
        self.ids.append(int(pool[int(index)]))
        self._sampler.accept(self.ids[-1:])
        return self.ids[-1]

    def _start(self, logits: torch.Tensor) -> None:
        # An output layer is often padded with ids that the tokenizer cannot decode.
        width = logits.shape[1]
        self._size = min(width, tokenizers.size_of(self._tokenizer) or width)
        self._sampler = Sampler(self._params, self._size, device=logits.device, strict=True)
        is_bytes = is_id_stream(self._tokenizer)
        escapes = np.arange(min(self._size, _BYTES) if is_bytes else self._size)
        self._escapes = escapes if self._eos_id is None else escapes[escapes != self._eos_id]

    def _without(self, tokens: list[int], device: torch.device) -> torch.Tensor | None:
        """The bitmask that allows all but `tokens`."""
        if not tokens:
            return None
        allowed = np.ones(self._size, np.bool_)
        allowed[tokens] = False
        return torch.from_numpy(pack_bits(allowed))[None].to(device)


def _repeating_tail(ids: list[int], max_cycle: int) -> list[int]:
    """The shortest block that ends `ids` twice over, or nothing."""
    for period in range(1, min(max_cycle, len(ids) // 2) + 1):
        if ids[-1] == ids[-1 - period] and ids[-period:] == ids[-2 * period : -period]:
            return ids[-period:]
    return []
