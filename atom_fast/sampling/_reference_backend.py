"""Runs `atom_fast.reference.sampler` on a sampler's rows."""

import math

import numpy as np
import torch
from numpy.typing import NDArray

from atom_fast._rows import Failure
from atom_fast.reference import sampler as reference
from atom_fast.sampling._row_state import RowState


class ReferenceBackend:
    def __init__(self, state: RowState, fill_token: int) -> None:
        self._state = state
        self._fill_token = fill_token

    def step(
        self,
        logits: torch.Tensor,
        bitmask: torch.Tensor | None,
        slots: torch.Tensor | None,
        out: torch.Tensor,
        logprobs: torch.Tensor | None,
    ) -> bool:
        state = self._state
        for index, row in enumerate(_state_rows(logits, slots)):
            token, logprob = self._fill_token, 0.0 if row < 0 else math.nan
            header = state.headers()[row] if row >= 0 else None
            if header is None:
                pass
            elif header["length"] >= state.history_capacity:
                state.status[row] = int(Failure.HISTORY_FULL)
            elif (distribution := self._distribution(logits, bitmask, index, row)) is not None:
                key_and_step = (int(header[name]) for name in ("seed", "stream", "step"))
                token = reference.draw(distribution, *key_and_step)
                logprob = math.log(distribution[token])
                state.history[row, header["length"]] = token
                header["length"] += 1
                header["step"] += 1
            # Through NumPy, which unlike torch may write to a tensor made in inference mode.
            out.numpy()[index] = token
            if logprobs is not None:
                logprobs.detach().numpy()[index] = logprob
        return True

    def probabilities(
        self,
        logits: torch.Tensor,
        bitmask: torch.Tensor | None,
        slots: torch.Tensor | None,
        out: torch.Tensor,
    ) -> bool:
        for index, row in enumerate(_state_rows(logits, slots)):
            distribution = self._distribution(logits, bitmask, index, row) if row >= 0 else None
            filled = np.arange(self._state.vocab_size) == self._fill_token
            out[index] = torch.from_numpy(filled if distribution is None else distribution)
        return True

    def _distribution(
        self, logits: torch.Tensor, bitmask: torch.Tensor | None, index: int, row: int
    ) -> NDArray[np.float64] | None:
        state = self._state
        header = state.headers()[row]
        try:
            return reference.probabilities(
                logits[index].float().numpy(force=True),
                state.params[row],
                state.history[row, : header["length"]].tolist(),
                int(header["step"]),
                None if bitmask is None else bitmask[index].numpy(),
            )
        except reference.RowFailure as failure:
            state.status[row] = int(failure.code)
            return None


def _state_rows(logits: torch.Tensor, slots: torch.Tensor | None) -> list[int]:
    return list(range(len(logits))) if slots is None else slots.tolist()
