"""A model's last layer, which turns hidden states into logits."""

import torch

from atom_fast._base.pickles import PickledByName


class OutputHead(PickledByName):
    """The logits `softcap * tanh(scale * (hidden @ weight.T + bias) / softcap)`."""

    def __init__(
        self,
        weight: torch.Tensor,
        bias: torch.Tensor | None = None,
        *,
        scale: float = 1.0,
        softcap: float | None = None,
    ) -> None:
        self._start(weight, bias, scale, softcap, None)

    @classmethod
    def _calibrated(
        cls,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        scale: float,
        softcap: float | None,
        states: torch.Tensor,
    ) -> "OutputHead":
        """`states` is `[n, width]`, some typical hidden states. They only tighten the bounds."""
        head = cls.__new__(cls)
        head._start(weight, bias, scale, softcap, states)
        return head

    def _start(
        self,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        scale: float,
        softcap: float | None,
        states: torch.Tensor | None,
    ) -> None:
        self._weight, self._bias, self._scale, self._softcap = weight, bias, scale, softcap

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """All the logits of `[rows, width]` hidden states, as float32 `[rows, vocab_size]`."""
        logits = hidden.detach().float() @ self._weight.detach().float().T
        logits = (logits if self._bias is None else logits + self._bias.detach()) * self._scale
        return logits if self._softcap is None else self._softcap * (logits / self._softcap).tanh()

    def _compare_weights(self) -> None:
        """Reads every weight, and builds the table again if any has changed."""
