"""Lets the host hear of a row that failed on a GPU, without waiting for the device."""

import weakref

import torch

# Pinned memory is never given back: a launch may still write to it after its sampler has gone.
# The next owner then takes one needless look at its status.
_SPARE: list[torch.Tensor] = []


class Alarm:
    """Two int32 in the host's memory. A program that sets a row's status also sets the first.

    The second takes the writes that are not to be heard.
    """

    def __init__(self, device: torch.device) -> None:
        self._is_cuda = device.type == "cuda"
        with torch.inference_mode(False):
            self.words = _SPARE.pop() if self._is_cuda and _SPARE else self._new_words()
        self._view = self.words.numpy()
        self.set(False)
        if self._is_cuda:
            weakref.finalize(self, _SPARE.append, self.words)

    def is_heard(self) -> bool:
        """Never during a graph's capture, when the status could not be read."""
        return bool(self._view[0]) and not (
            self._is_cuda and torch.cuda.is_current_stream_capturing()
        )

    def set(self, value: bool) -> None:
        self._view[0] = value

    def follow(self, status: torch.Tensor) -> None:
        """For a status that torch's operations have set, and not our kernels."""
        self.words[:1].copy_(status.amax(0, True), non_blocking=True)

    def _new_words(self) -> torch.Tensor:
        return torch.empty(2, dtype=torch.int32, device="cpu", pin_memory=self._is_cuda)
