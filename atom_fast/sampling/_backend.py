"""What a backend is, and which one serves a device."""

from collections.abc import Callable
from typing import Protocol

import torch

from atom_fast.sampling._cpu_backend import CpuBackend
from atom_fast.sampling._reference_backend import ReferenceBackend
from atom_fast.sampling._row_state import RowState

_CPU = torch.device("cpu")


class Backend(Protocol):
    """Takes checked tensors on the state's device, with at least one row of logits.

    Both methods record failures in the state's status, and return False only if there were none.
    A failed or skipped row gives the fill token; its log-probability is NaN or 0.
    """

    def step(
        self,
        logits: torch.Tensor,
        bitmask: torch.Tensor | None,
        slots: torch.Tensor | None,
        out: torch.Tensor,
        logprobs: torch.Tensor | None,
    ) -> bool: ...

    def probabilities(
        self,
        logits: torch.Tensor,
        bitmask: torch.Tensor | None,
        slots: torch.Tensor | None,
        out: torch.Tensor,
    ) -> bool: ...


def choose_backend(
    name: str, device: torch.device
) -> tuple[Callable[[RowState, int], Backend], torch.device]:
    """Returns the backend's class, which takes the state and the fill token, and its device."""
    if name == "auto":
        name = "triton" if device.type == "cuda" else "cpu"
    if name == "cpu":
        return CpuBackend, _CPU
    if name == "reference":
        return ReferenceBackend, _CPU
    if name != "triton":
        raise ValueError(f"backend must be 'auto', 'reference', 'cpu' or 'triton', not {name!r}")
    try:
        from atom_fast.kernels.launch import INTERPRETED
        from atom_fast.kernels.sampler import TritonBackend
    except ModuleNotFoundError as error:
        if error.name != "triton":
            raise
        raise ImportError(
            "the triton backend needs Triton: install the extra atom_fast[triton], "
            "or pass backend='cpu'"
        ) from error
    if INTERPRETED:
        return TritonBackend, _CPU
    if device.type != "cuda":
        raise ValueError(
            f"backend 'triton' takes {device.type} tensors only under Triton's interpreter: "
            "set TRITON_INTERPRET=1 before triton is imported"
        )
    return TritonBackend, device
