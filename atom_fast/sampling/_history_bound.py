import torch

from atom_fast._rows import FIELD

_STEPS_BETWEEN_LOOKS = 512


class HistoryBound:
    """An upper bound on the longest history, known to the host without waiting for the device.

    Counting steps alone would grow the table for ever in a server whose rows rest and restart. So
    now and then the true lengths are copied back, and used at a later step if they have arrived.
    """

    def __init__(self) -> None:
        self._bound = 0
        self._steps_since_look = 0
        self._written_since_look = 0
        self._lengths: torch.Tensor | None = None
        self._arrival: torch.cuda.Event | None = None

    def include(self, length: int) -> None:
        self._bound = max(self._bound, length)
        self._written_since_look = max(self._written_since_look, length)

    def advance(self, header: torch.Tensor) -> int:
        """Returns the bound once one more token is added."""
        if self._steps_since_look >= _STEPS_BETWEEN_LOOKS:
            self._look(header)
        self._steps_since_look += 1
        self._bound += 1
        return self._bound

    def _look(self, header: torch.Tensor) -> None:
        if self._arrival is not None and not self._arrival.query():  # type: ignore[no-untyped-call]
            return
        if self._lengths is not None:
            longest = max(int(self._lengths.max()), self._written_since_look)
            self._bound = min(self._bound, longest + self._steps_since_look)
        self._lengths = header[:, FIELD["length"]].to("cpu", non_blocking=True, copy=True)
        if header.is_cuda:
            self._arrival = torch.cuda.current_stream(header.device).record_event()
        self._steps_since_look = self._written_since_look = 0
