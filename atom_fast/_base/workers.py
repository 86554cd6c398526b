"""What may go to a worker process, and how.

Values go with copies of their small tensors. torch's way is to move each tensor to shared memory.
That holds a file open at both ends, needs the sender alive until the tensor is received, and lets
either side change the other's values.
"""

import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any, SupportsIndex

import torch
from numpy.typing import NDArray
from torch.utils.data import get_worker_info

# Past about this size, shared memory is quicker than a pipe.
_MOST_BYTES = 8 << 20
_NUMPY_TYPES = (torch.uint8, torch.int32, torch.int64, torch.float16, torch.float32, torch.float64)


def in_a_worker() -> bool:
    return get_worker_info() is not None


def refuse_in_a_worker(name: str) -> None:
    """For a reader with a position, which was not made in this worker."""
    if in_a_worker():
        raise RuntimeError(
            f"{name} cannot be copied into DataLoader workers, where each copy would give "
            "the same data and state_dict would not follow them: use num_workers=0"
        )


class SentAsCopy:
    """Changes only what `multiprocessing` sends, and not `pickle`, `copy` or `torch.save`."""

    __slots__: tuple[str, ...] = ()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        ForkingPickler.register(cls, _reduce)  # It goes by the exact class.


def _reduce(value: object) -> Any:
    match usual := value.__reduce_ex__(pickle.DEFAULT_PROTOCOL):
        case (make, arguments, dict(state), *rest):
            sent = {name: _Copy(each) if _is_plain(each) else each for name, each in state.items()}
            return make, arguments, sent, *rest
    return usual


def _is_plain(value: Any) -> bool:
    """The rest is torch's to send or refuse, such as a tensor that a user shared on purpose."""
    return (
        type(value) is torch.Tensor
        and value.is_cpu
        and value.layout is torch.strided
        and (value.dtype in _NUMPY_TYPES or value.dtype is torch.bfloat16)
        and value.nbytes <= _MOST_BYTES
        and value.is_leaf
        and not value.is_shared()  # type: ignore[no-untyped-call]
    )


class _Copy:
    """Arrives as a tensor. Of a view, only the part that it shows is sent."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        tensor = self._tensor
        values = tensor if tensor.dtype in _NUMPY_TYPES else tensor.float()
        return _tensor, (values.numpy(force=True), tensor.dtype, tensor.requires_grad)


def _tensor(values: NDArray[Any], dtype: torch.dtype, requires_grad: bool) -> torch.Tensor:
    return torch.from_numpy(values).to(dtype).requires_grad_(requires_grad)
