"""A whole Llama-like layer in a dozen compiled calls. It has the bits of its modules run one by
one, and spares the torch calls between them, which on one token cost as much as the arithmetic.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, get_num_threads, is_grad_enabled, nn

from atom_fast import _native
from atom_fast._adapters.forwards import has_foreign_forward, has_global_hooks
from atom_fast.invariance._leaves import Activation, Forward, Norm, linear

_KINDS = {f"{family}DecoderLayer" for family in ("Llama", "Mistral", "Qwen2", "Qwen3")}
_PROJECTIONS = [f"self_attn.{each}_proj" for each in "qkvo"] + [
    f"mlp.{each}_proj" for each in ("gate", "up", "down")
]
_NORMS = ["input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm"]
# Any other argument may ask for something that only the layer's own code does.
_ARGUMENTS = {
    *("attention_mask", "position_embeddings", "position_ids", "cache_position"),
    *("cache", "past_key_values", "use_cache", "return_dict"),
}


def forward_of_layer(layer: nn.Module, ours: Mapping[nn.Module, Forward]) -> Forward | None:
    """`ours` has the modules that are patched."""
    kind = type(layer)
    if kind.__name__ not in _KINDS or not kind.__module__.startswith("transformers."):
        return None
    parts: dict[str, Any] = dict(layer.named_modules())
    found = {name: ours.get(module) for name, module in parts.items()}
    norms = [name for name in _NORMS if name in parts]
    if (
        all(found.get(name) is linear for name in _PROJECTIONS)
        and all(parts[name]._parameters.keys() == {"weight", "bias"} for name in _PROJECTIONS)
        and all(isinstance(found[name], Norm) for name in norms)
        and isinstance(activation := found.get("mlp.act_fn"), Activation)
        and found.get("self_attn")
        and not any(map(has_foreign_forward, parts.values()))
        and all(
            type(parts[name]).forward.__module__ == kind.__module__
            for name in ("", "self_attn", "mlp")
        )
    ):
        return _Layer(parts, [(found[name], parts[name]) for name in norms], activation)
    return None


class _Layer:
    def __init__(self, parts: dict[str, Any], norms: list[Any], activation: Activation) -> None:
        self._attention, self._norms, self._function = (
            parts["self_attn"],
            norms,
            activation.function,
        )
        self._projections = [parts[name] for name in _PROJECTIONS]
        self._inner = [
            (vars(each), vars(each).get("forward")) for name, each in parts.items() if name
        ]

    def __call__(self, layer: Any, *args: Any, **given: Any) -> Any:
        cache = given.get("cache", given.get("past_key_values"))
        if (
            is_grad_enabled()
            or len(args) != 1
            or not given.keys() <= _ARGUMENTS
            or (cache is not None and type(cache).__name__ != "DynamicCache")
            or (self._attention.training and self._attention.attention_dropout)
            or self._is_intercepted()
        ):
            return type(layer).forward(layer, *args, **given)
        cos, sin = given["position_embeddings"]
        return self._run(args[0], cos, sin, given.get("attention_mask"), cache)

    def _is_intercepted(self) -> bool:
        for state, forward in self._inner:
            if (
                state["_forward_hooks"]
                or state["_forward_pre_hooks"]
                or state.get("forward") is not forward
            ):
                return True
        return has_global_hooks()

    def _run(self, hidden: Tensor, cos: Tensor, sin: Tensor, mask: Any, cache: Any) -> Tensor:
        attention, threads = self._attention, get_num_threads()
        (first, first_module), (second, second_module), *of_heads = self._norms
        held: tuple[Any, ...] = ()
        for each in self._projections:
            own = each._parameters  # Far quicker than attributes.
            held += own["weight"], own["bias"]

        normed = first(first_module, hidden)
        queries, keys, values = _native.linear(normed, held[:6], False, attention.head_dim, threads)
        if of_heads:
            queries, keys = (
                norm(module, each)
                for (norm, module), each in zip(of_heads, (queries, keys), strict=True)
            )
        queries = _native.rotate(queries, cos, sin, threads)
        keys = _native.rotate(keys, cos, sin, threads)
        if cache is not None:
            keys, values = cache.update(keys, values, attention.layer_idx)
        is_causal = attention.is_causal and hidden.shape[1] > 1
        mixed = _native.attend(
            queries, keys, values, mask, is_causal, attention.scaling, 0.0, True, threads
        )
        (change,) = _native.linear(mixed, held[6:8], False, 0, threads)
        hidden = _native.combine(hidden, change, False, threads)

        gate, up = _native.linear(second(second_module, hidden), held[8:12], False, 0, threads)
        gated = _native.combine(_native.apply(gate, self._function, threads), up, True, threads)
        (change,) = _native.linear(gated, held[12:], False, 0, threads)
        return _native.combine(hidden, change, False, threads)
