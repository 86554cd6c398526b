"""`kept_logprobs`: log-probabilities from those rows of a head that the draws kept."""

import math
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from atom_fast._base.arguments import real
from atom_fast._base.tensors import check_tensor
from atom_fast.scoring._kept_sets import checked_sets
from atom_fast.scoring._logit_rows import FLOAT_TYPES, check_tensors
from atom_fast.scoring._token_logprobs import TokenLogprobs, token_logprobs

_BLOCK_WEIGHTS = 1 << 20  # So many are widened at a time.

# torch warns only once. A filter around each call would make Python repeat everyone's warnings.
with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
    torch.zeros(1, 1, device="cpu").to_sparse_csr()


def kept_logprobs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    kept: Tensor,
    *,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    scale: float = 1.0,
    softcap: float | None = None,
) -> TokenLogprobs:
    """`token_logprobs(logits, targets, kept=kept)` for the logits
    `softcap * tanh(scale * (hidden @ weight.T + bias) / softcap)`, of which it computes only the
    kept ones. The entropy is that of the kept set.

    Args:
        hidden: `[..., width]`, the head's input.
        weight: `[vocab_size, width]`. It may have another float type, and so may `bias`.
        targets: integer `[...]`, already shifted. A target of -100 gives 0 for both results.
        kept: integer `[..., k]`, each position's ids, padded with -1.

    `hidden`, `weight` and `bias` get gradients.
    """
    check_tensors(hidden, targets, "hidden", "the head's width")
    vocab_size, width = check_tensor("weight", weight, FLOAT_TYPES, 2)
    if hidden.shape[-1] != width:
        raise ValueError(f"hidden has {hidden.shape[-1]} columns, but weight has {width}")
    if not width:
        raise ValueError("hidden and weight must have at least one column")
    if bias is not None and check_tensor("bias", bias, FLOAT_TYPES, 1)[0] != vocab_size:
        raise ValueError(f"bias has {len(bias)} values, but weight has {vocab_size} rows")
    for name, each in (("weight", weight), ("bias", bias)):
        if each is not None and each.device != hidden.device:
            raise ValueError(f"{name} is on {each.device}, but hidden is on {hidden.device}")
    for name, value in (("scale", scale), ("softcap", 1 if softcap is None else softcap)):
        if isinstance(value, Tensor) and value.requires_grad:
            raise ValueError(f"{name} gets no gradient: to learn it, pass its logits instead")
        if real(name, value) <= 0:
            raise ValueError(f"{name} must be above 0, not {value}")
    sets = checked_sets(kept, targets, vocab_size)
    positions = sets.cells // kept.shape[-1]

    logits = _Products.apply(hidden.reshape(-1, width), weight, positions, sets.ids)  # type: ignore[no-untyped-call]
    logits = (logits if bias is None else logits + bias.double()[sets.ids]) * float(scale)
    if softcap is not None:
        logits = (logits / float(softcap)).tanh() * float(softcap)
    # Beside each set's best, the logits lose nothing that counts in float32.
    bests = logits.new_full((targets.numel(),), -math.inf)
    logits = logits - bests.scatter_reduce_(0, positions, logits.detach(), "amax")[positions]
    dtype = torch.promote_types(hidden.dtype, torch.float32)
    padded = logits.new_full((kept.numel(),), -math.inf, dtype=dtype)
    padded = padded.scatter_(0, sets.cells, logits.to(dtype)).view(kept.shape)
    return token_logprobs(padded, sets.places, temperature=temperature)


class _Block(NamedTuple):
    """Some of the distinct ids, and their pairs."""

    ids: Tensor
    bounds: Tensor  # Of each id's pairs within the block, with one more for the end.
    pairs: slice


def _blocks(ids: Tensor, width: int) -> Iterator[_Block]:
    distinct, counts = ids.unique_consecutive(return_counts=True)  # type: ignore[no-untyped-call]
    bounds = torch.cat([counts.new_zeros(1), counts.cumsum(0)])
    size = max(_BLOCK_WEIGHTS // width, 1)
    edges = [*bounds[:-1:size].tolist(), len(ids)]
    for number, first in enumerate(range(0, len(distinct), size)):
        some = bounds[first : first + size + 1] - edges[number]
        yield _Block(distinct[first : first + size], some, slice(*edges[number : number + 2]))


class _Products(torch.autograd.Function):
    """`hidden[position] @ weight[id]` for each pair, in float64. Each row is read once."""

    @staticmethod
    def forward(hidden: Tensor, weight: Tensor, positions: Tensor, ids: Tensor) -> Tensor:
        states = hidden.double()
        products = states.new_zeros(len(ids))
        for block in _blocks(ids, weight.shape[1]):
            parts = block.bounds, positions[block.pairs], products[block.pairs]
            wanted = torch.sparse_csr_tensor(
                *parts, (len(block.ids), len(states)), device=ids.device, check_invariants=False
            )
            rows = weight.index_select(0, block.ids).double()
            products[block.pairs] = torch.sparse.sampled_addmm(wanted, rows, states.T).values()
        return products

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, by_product: Tensor) -> tuple[Tensor | None, ...]:
        gradients = _Gradients.apply(*ctx.saved_tensors, by_product, ctx.needs_input_grad)  # type: ignore[no-untyped-call]
        return *gradients, None, None


class _Gradients(torch.autograd.Function):
    """`once_differentiable` would let a penalty on the gradient pass for a constant."""

    @staticmethod
    def forward(
        hidden: Tensor,
        weight: Tensor,
        positions: Tensor,
        ids: Tensor,
        by_product: Tensor,
        needed: tuple[bool, ...],
    ) -> tuple[Tensor | None, Tensor | None]:
        dtype = torch.promote_types(torch.promote_types(hidden.dtype, weight.dtype), torch.float32)
        states, by_product = hidden.to(dtype), by_product.to(dtype)
        of_hidden = torch.zeros_like(states) if needed[0] else None
        of_weight = torch.zeros_like(weight) if needed[1] else None
        for block in _blocks(ids, weight.shape[1]):
            places, factors = positions[block.pairs], by_product[block.pairs]
            if of_weight is not None:
                sums = _weighted_sums(states, places, block.bounds[:-1], factors)
                of_weight.index_copy_(0, block.ids, sums.to(weight.dtype))
            if of_hidden is not None:
                places, order = places.sort(stable=True)
                distinct, counts = places.unique_consecutive(return_counts=True)  # type: ignore[no-untyped-call]
                numbers = torch.searchsorted(block.bounds, order, right=True) - 1
                rows = weight.index_select(0, block.ids).to(dtype)
                sums = _weighted_sums(rows, numbers, counts.cumsum(0) - counts, factors[order])
                of_hidden.index_add_(0, distinct, sums)
        return of_hidden, of_weight

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise RuntimeError(
            "kept_logprobs cannot be differentiated twice: "
            "use torch's log_softmax where a second derivative is needed"
        )


def _weighted_sums(table: Tensor, rows: Tensor, starts: Tensor, factors: Tensor) -> Tensor:
    """For each run of `rows`, the sum of those rows of the table times their factors."""
    return embedding_bag(rows, table, starts, mode="sum", per_sample_weights=factors)
