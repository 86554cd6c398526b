"""An attention module's own `forward`, which finds our attention and rotation in place of its."""

import functools
from typing import Any

from torch import Tensor, get_num_threads, is_grad_enabled

from atom_fast import _native
from atom_fast._adapters.forwards import globals_used, with_globals
from atom_fast.invariance._leaves import Forward, agree, probe
from atom_fast.invariance._operations import with_gradient

_REGISTRY, _ROTATION = "ALL_ATTENTION_FUNCTIONS", "apply_rotary_pos_emb"

# Those whose masks say all that a query may see.
IMPLEMENTATIONS = ("sdpa", "eager", "paged|eager")


@functools.cache
def forward_of_attention(forward: Forward) -> Forward | None:
    used = globals_used(forward)
    if _REGISTRY not in used:
        return None
    names: dict[str, Any] = {_REGISTRY: _Registry(used[_REGISTRY])}
    if _ROTATION in used and _rotates_halves(used[_ROTATION]):
        names[_ROTATION] = functools.partial(_rotated, used[_ROTATION])
    return with_globals(forward, names)


def _rotates_halves(theirs: Forward) -> bool:
    queries, keys = probe(2, 4, 3, 8), probe(2, 2, 3, 8, start=1)
    ours = functools.partial(_rotated, theirs)
    return agree(ours, theirs, queries, keys, probe(2, 3, 8, start=2), probe(2, 3, 8, start=3))


def _rotated(
    theirs: Forward,
    queries: Tensor,
    keys: Tensor,
    cos: Tensor,
    sin: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if args or kwargs or cos.ndim != 3:  # Its products and sums are invariant too, only slower.
        return theirs(queries, keys, cos, sin, *args, **kwargs)
    threads = get_num_threads()
    turned = _native.rotate(queries, cos, sin, threads), _native.rotate(keys, cos, sin, threads)
    if is_grad_enabled():
        return tuple(map(with_gradient, turned, theirs(queries, keys, cos, sin)))
    return turned


class _Registry:
    def __init__(self, theirs: Any) -> None:
        self._theirs = theirs

    def get_interface(self, name: str, eager: Forward) -> Forward:
        if name not in IMPLEMENTATIONS:
            raise ValueError(f"invariant needs the attention 'sdpa' or 'eager', not {name!r}")
        theirs = self._theirs.get_interface(name, eager)
        return functools.partial(_attend, theirs, name != "sdpa")


def _attend(
    theirs: Forward,
    is_eager: bool,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> Any:
    given = module, query, key, value, attention_mask
    get = options.get
    # Dropout is random anyway. For a sink or a bias, the trial on entry refuses the model.
    if get("dropout") or get("s_aux") is not None or get("position_bias") is not None:
        return theirs(*given, **options)
    if (is_causal := get("is_causal")) is None:
        is_causal = getattr(module, "is_causal", True)
    if (scale := get("scaling")) is None:
        scale = query.shape[3] ** -0.5
    # As theirs: eager attention goes by its mask alone, and sdpa has no cap.
    is_causal = bool(is_causal) and query.shape[2] > 1 and not is_eager
    cap = (is_eager and get("softcap")) or 0.0
    mixed = _native.attend(*given[1:], is_causal, scale, cap, False, get_num_threads())
    # transformers reads the weights of eager attention with a hook.
    if is_grad_enabled() or (is_eager and module._forward_hooks):
        own, weights = theirs(*given, **options)
        return with_gradient(mixed, own), weights
    return mixed, None
