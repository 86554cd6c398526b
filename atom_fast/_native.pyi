from array import array
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from typing_extensions import Buffer

from atom_fast._contract.request import Request

def available_isas() -> list[str]: ...
def active_isa() -> str: ...
def set_isa(name: str) -> None: ...
def merge_phrases(ids: object, phrases: object, new_ids: object, /) -> NDArray[np.integer[Any]]: ...
def count_phrases(ids: object, phrases: object, /) -> NDArray[np.int64]: ...
def sampler_row_layout() -> dict[str, Any]: ...

class Histories:
    def __init__(self, rows: int, vocab_size: int, /) -> None: ...
    def cut(self, header: NDArray[np.int64], /) -> None: ...
    def forget(self, first: int, end: int, /) -> None: ...
    def reorder(
        self, sources: NDArray[np.int64], header: NDArray[np.int64], history: NDArray[np.int32], /
    ) -> None: ...

class SamplerTables:
    def __init__(
        self,
        vocab_size: int,
        fill_token: int,
        header: NDArray[np.int64],
        permitted: NDArray[np.int32],
        history: NDArray[np.int32],
        entries: NDArray[np.int32],
        histories: Histories,
        /,
    ) -> None: ...
    def run(self, request: Request, logit_type: int, status: Tensor, threads: int, /) -> bool: ...

class PacketDrawer:
    def __init__(
        self,
        length_header: NDArray[np.int64],
        byte_header: NDArray[np.int64],
        longest: int,
        biases: NDArray[np.float32],
        moves: NDArray[np.uint8],
        tensor_class: type[Tensor],
        logit_types: dict[Any, int],
        /,
    ) -> None: ...
    def draw(
        self, length_logits: object, byte_logits: object, seed: int, step: int, state: int, /
    ) -> bytes | None: ...
    def draw_length(
        self,
        logits: Tensor,
        logit_type: int,
        seed: int,
        step: int,
        stream: int,
        excluded: Sequence[int],
        /,
    ) -> int: ...
    def draw_bytes(
        self,
        logits: Tensor,
        logit_type: int,
        seed: int,
        step: int,
        stream: int,
        state: int,
        length: int,
        start: bytes,
        excluded: bytes,
        /,
    ) -> bytes | tuple[int, int]: ...

_T = TypeVar("_T")

# A DLPack capsule.
_Capsule = Any
_Spans = tuple[_Capsule, _Capsule, _Capsule]
_BatchParts = tuple[_Spans, _Capsule, _Capsule | None, bytes | None, float]

class PacketMaker:
    def __init__(self, packet_class: type, labels: tuple[str, ...], /) -> None: ...

def features_getter(
    packet_class: type,
    in_inference_mode: Callable[[], bool],
    to_tensor: Callable[[_Capsule], object],
    to_tensor_in_inference_mode: Callable[[_Capsule], object],
    /,
) -> Callable[[Any], Any]: ...
def packet_targets(text: bytes, starts: object, ends: object, /) -> tuple[_Capsule, _Capsule]: ...

class PacketQueue:
    def __init__(
        self,
        max_span: int,
        phase_period: float,
        eager: bool,
        context: list[float],
        previous_length: int,
        packet_count: int,
        position: int,
        pending: bytes,
        last_soft_cut: int,
        /,
    ) -> None: ...
    def __len__(self) -> int: ...
    def packet_count(self) -> int: ...
    def push(self, data: bytes, flush: bool, /) -> None: ...
    def peek(self, maker: PacketMaker, count: int, /) -> list[Any]: ...
    def take(self, count: int, kept: int, /) -> _BatchParts: ...
    def end(self) -> int: ...
    def skip_to(self, number: int, /) -> None: ...
    def discard(self, count: int, /) -> None: ...
    def memory(self) -> tuple[list[float], int]: ...
    def pending_size(self) -> int: ...
    def pending(self) -> tuple[int, bytes, int]: ...

class AtomStream:
    max_span: int
    phase_period: float
    eager: bool
    position: int
    previous_length: int
    packet_count: int
    def encode(self, maker: PacketMaker, data: bytes, reset: bool, flush: bool, /) -> list[Any]: ...
    def encode_payload(
        self, maker: PacketMaker, payload: bytes, code: int | None, byte_ticks: bool, /
    ) -> list[Any]: ...
    def atomize(self, data: bytes, reset: bool, flush: bool, out: object, /) -> _BatchParts: ...
    def atomize_many(
        self,
        documents: list[bytes],
        threads: int,
        make_batch: Callable[[_BatchParts, bytes], _T],
        /,
    ) -> list[_T]: ...
    def advance(self, data: bytes | memoryview, /) -> int: ...
    def segment(self, data: bytes | memoryview, /) -> _Spans: ...
    def save(self) -> tuple[int, int, _Capsule, int, bytes, int, int]: ...
    def load(
        self,
        position: int,
        previous_length: int,
        context: list[float],
        packet_count: int,
        pending: bytes,
        pending_start: int,
        last_soft_cut: int,
        /,
    ) -> None: ...
    def reset(self) -> None: ...
    def pending(self) -> bytes: ...
    def context(self) -> _Capsule: ...
    def set_context(self, context: list[float], /) -> None: ...

def encode_ids(data: str | Buffer, max_span: int, eager: bool, /) -> NDArray[np.int16]: ...

# Each range data[starts[i]:ends[i]] is a document. The first continues the open one, if any, and
# without `finish` the last stays open. One thread at a time.
class IdStream:
    def __init__(self, max_span: int, eager: bool) -> None: ...
    def write(
        self,
        data: Buffer | NDArray[np.uint8],
        starts: NDArray[np.int64],
        ends: NDArray[np.int64],
        out: NDArray[np.int16],
        finish: bool,
    ) -> int: ...
    def count(
        self,
        data: Buffer | NDArray[np.uint8],
        starts: NDArray[np.int64],
        ends: NDArray[np.int64],
        finish: bool,
    ) -> NDArray[np.int64]: ...
    def room(self, text_bytes: int, documents: int) -> int: ...
    @property
    def pending(self) -> int: ...
    @property
    def markers(self) -> list[int]: ...

# `logits` is an address. The offsets of its rows and the stride are in elements.
def token_nats(
    logits: int,
    type: int,
    vocab_size: int,
    token_stride: int,
    offsets: NDArray[np.int64],
    targets: NDArray[np.int64],
    out: NDArray[np.float32],
    threads: int,
) -> None: ...
def token_logprobs(
    logits: int,
    type: int,
    vocab_size: int,
    token_stride: int,
    scale: float,
    threads: int,
    offsets: NDArray[np.int64],
    targets: NDArray[np.int64],
    logprobs: NDArray[np.float32],
    entropy: NDArray[np.float32],
    softmaxes: NDArray[np.float32],
) -> None: ...

# `out` is the address of the contiguous gradient.
def token_logprobs_gradient(
    logits: int,
    type: int,
    vocab_size: int,
    token_stride: int,
    scale: float,
    threads: int,
    out: int,
    offsets: NDArray[np.int64],
    targets: NDArray[np.int64],
    softmaxes: NDArray[np.float32],
    by_logprob: NDArray[np.float32],
    by_entropy: NDArray[np.float32],
    /,
) -> None: ...

class Network:
    is_empty: bool
    def __init__(
        self,
        states: int,
        start: int,
        edges: array[int],
        jumps: array[int],
        calls: array[int],
        token_edges: array[int],
        /,
    ) -> None: ...

class TokenTable:
    def __init__(
        self, tokens: Sequence[bytes | None], eos_ids: Sequence[int], named_ids: Sequence[int], /
    ) -> None: ...

class GrammarWalk:
    def __init__(
        self, network: Network, first: TokenTable, later: TokenTable, cache_bytes: int, /
    ) -> None: ...
    def fill(self, address: int, /) -> bool: ...
    def accept(self, token: int, /) -> bool: ...
    def rollback(self, count: int, /) -> None: ...
    def fork(self) -> GrammarWalk: ...
    def is_sentence(self) -> bool: ...
    def next_bytes(self) -> bytes: ...
    def forced_bytes(self, most: int, /) -> bytes: ...
    def next_token_forms(self) -> list[tuple[int, bool]]: ...
    def cache_bytes(self) -> int: ...

_Typed = tuple[Any, int, int]  # A matrix with contiguous rows, its type's number, its address.
_Head = tuple[_Typed, Any, float, float]  # The weight, bias, scale and soft cap.

class HeadTable:
    def __init__(
        self,
        weight: _Typed,
        mean_row: list[float],
        typical_state: list[float],
        column_scales: list[float],
        threads: int,
        /,
    ) -> None: ...
    def bounds(self, head: _Head, hidden: _Typed, out: Any, planes: int, /) -> bool: ...

class Screened:
    bounded: int
    exact: int
    cost: float

def head_logits(head: _Head, hidden: _Typed, out: Any, threads: int, /) -> None: ...
def screen_head(
    tables: SamplerTables,
    request: Any,
    head: _Head,
    table: HeadTable | None,
    hidden: _Typed,
    threads: int,
    /,
) -> Screened: ...

# csrc/bindings/invariance.inl. The last argument is the number of threads.
def connect_tensors(tensor_class: type, /) -> None: ...
def linear(
    hidden: Tensor, layers: tuple[Any, ...], transposed: bool, head_size: int, threads: int, /
) -> list[Tensor]: ...
def head_linear(hidden: Tensor, weight: _Typed, bias: Tensor | None, threads: int, /) -> Tensor: ...
def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float,
    softcap: float,
    joins_heads: bool,
    threads: int,
    /,
) -> Tensor: ...
def normalize(
    hidden: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
    offset: float,
    centres: bool,
    threads: int,
    /,
) -> Tensor: ...
def rotate(heads: Tensor, cos: Tensor, sin: Tensor, threads: int, /) -> Tensor: ...
def apply(values: Tensor, function: int, threads: int, /) -> Tensor: ...
def combine(a: Tensor, b: Tensor, multiplies: bool, threads: int, /) -> Tensor: ...
