"""Finds a model's layers and their parts.

Architectures are listed, not guessed from attribute names: Gemma 2 has all of Llama's names, but
normalises a block's output, which would cancel a factor applied where Llama's is.
"""

from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from atom_fast.interventions._json import shown


@dataclass(frozen=True)
class Layout:
    """Module paths. `mixer` and `feed_forward` are those whose output joins the residual stream."""

    layers: str = "layers"
    mixer: str = "self_attn"
    feed_forward: str = "mlp"
    heads: str = "self_attn.o_proj"
    neurons: str = "mlp.down_proj"
    recurrent: bool = False


_LLAMA = Layout()
POST_NORM = replace(
    _LLAMA, mixer="post_attention_layernorm", feed_forward="post_feedforward_layernorm"
)
LLAMA_FAMILY = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "phi3", "gemma"), _LLAMA),
    **dict.fromkeys(("gemma2", "gemma3_text"), POST_NORM),
    **dict.fromkeys(("mixtral", "qwen2_moe", "qwen3_moe"), _LLAMA),
}
LAYOUTS = {
    "gpt2": Layout(layers="h", mixer="attn", heads="attn.c_proj", neurons="mlp.c_proj"),
    **LLAMA_FAMILY,
    **dict.fromkeys(("mamba", "mamba2"), Layout(mixer="mixer", recurrent=True)),
}


def check_index(where: str, what: str, index: int, count: int) -> int:
    if index >= count:
        raise ValueError(f"{where}: {what} {index} is out of range (0 to {count - 1})")
    return index


def check_model(model: Any) -> None:
    # Asked of the class, since wrappers pass attributes through but bypass hooks of their own.
    if not hasattr(type(model), "base_model_prefix"):
        raise TypeError(f"model must be a transformers model itself, not {type(model).__name__}")
    for module in model.modules():
        compiled = hasattr(module.forward, "_torchdynamo_orig_callable")
        if compiled or getattr(module, "_compiled_call_impl", None) is not None:
            raise ValueError("a compiled model can ignore new hooks: use it without torch.compile")


class Anatomy:
    """Each method takes `where`, the item that asks, to name it if the model lacks the part."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.config = model.config

    def layout(self, where: str) -> Layout:
        kind = self.config.model_type
        if kind not in LAYOUTS:
            raise ValueError(
                f"{where}: the architecture {shown(kind)} is not supported;"
                f" these are: {', '.join(LAYOUTS)}"
            )
        return LAYOUTS[kind]

    def trunk(self, where: str) -> nn.Module:
        """The model without its output head."""
        self.layout(where)
        trunk: nn.Module = self.model.base_model
        return trunk

    def layer(self, where: str, layer: int) -> nn.Module:
        layers = getattr(self.trunk(where), self.layout(where).layers)
        count = min(len(layers), self.config.num_hidden_layers)
        found: nn.Module = layers[check_index(where, "layer", layer, count)]
        return found

    def blocks(self, where: str, layer: int) -> dict[str, nn.Module]:
        module, layout = self.layer(where, layer), self.layout(where)
        mixer = module.get_submodule(layout.mixer)
        if layout.recurrent:
            return {"ssm": mixer}
        # Qwen's mixtures may have dense layers among the sparse ones.
        kind = "moe" if hasattr(module.mlp, "experts") else "ffn"
        return {"attention": mixer, kind: module.get_submodule(layout.feed_forward)}

    def block(self, where: str, layer: int, name: str) -> nn.Module:
        blocks = self.blocks(where, layer)
        if name not in blocks:
            present = " and ".join(map(repr, blocks))
            raise ValueError(f"{where}: layer {layer} has no {name!r} block, only {present}")
        return blocks[name]

    def head(self, where: str, layer: int, head: int) -> tuple[nn.Module, slice]:
        """The output projection, and the columns of its input that a query head fills."""
        projection = self._inside(where, layer, "attention", self.layout(where).heads)
        count = self.config.num_attention_heads
        size = input_width(projection) // count
        check_index(where, "head", head, count)
        return projection, slice(head * size, (head + 1) * size)

    def neurons(self, where: str, layer: int, first: int, last: int) -> tuple[nn.Module, slice]:
        projection = self._inside(where, layer, "ffn", self.layout(where).neurons)
        check_index(where, "neuron", last, input_width(projection))
        return projection, slice(first, last + 1)

    def experts(self, where: str, layer: int, expert: int) -> Any:
        """The one module that holds all of a layer's routed experts."""
        experts: Any = self._inside(where, layer, "moe", "mlp.experts")
        check_index(where, "expert", expert, experts.num_experts)
        return experts

    def _inside(self, where: str, layer: int, block: str, path: str) -> nn.Module:
        self.block(where, layer, block)
        return self.layer(where, layer).get_submodule(path)


def input_width(projection: Any) -> int:
    # GPT-2's Conv1D calls it nx. The weight's shape would not do: quantisers pack it.
    return int(getattr(projection, "in_features", None) or projection.nx)
