"""Which backend serves a device. This imports Triton only if that is the answer."""

from typing import Literal

import torch

_CPU = torch.device("cpu")


def choose_backend(
    name: str, device: torch.device
) -> tuple[Literal["reference", "cpu", "triton"], torch.device]:
    """Returns the backend's name, and the device that it computes on."""
    if name == "auto":
        name = "triton" if device.type == "cuda" else "cpu"
    if name == "cpu":
        return "cpu", _CPU
    if name == "reference":
        return "reference", _CPU
    if name != "triton":
        raise ValueError(f"backend must be 'auto', 'reference', 'cpu' or 'triton', not {name!r}")
    try:
        from atom_fast.kernels.launch import INTERPRETED
    except ModuleNotFoundError as error:
        if error.name != "triton":
            raise
        raise ImportError(
            "the triton backend needs Triton: install the extra atom_fast[triton], "
            "or pass backend='cpu'"
        ) from error
    if INTERPRETED:
        return "triton", _CPU
    if device.type != "cuda":
        raise ValueError(
            f"backend 'triton' takes {device.type} tensors only under Triton's interpreter: "
            "set TRITON_INTERPRET=1 before triton is imported"
        )
    return "triton", device
