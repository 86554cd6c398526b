"""What the package needs to know of a Hugging Face model."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

# transformers has had several names for the argument that takes a cache.
CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")

_CONTEXT_NAMES = ("max_position_embeddings", "max_seq_len", "seq_length", "max_target_positions")
_LOOKING_AHEAD = ("cpmant", "doge", "xlm", "xlnet")  # No field of their configuration says so.
_COMMON_TOKENS = 8191  # Tokenizers number their tokens roughly by frequency.
_SMALL_LOGIT = 2.0**-6  # A soft cap leaves it as it is.


def is_causal(model: Any) -> bool:
    return hasattr(model, "prepare_inputs_for_generation") and not model.config.is_encoder_decoder


def stated_length(model: Any) -> int | None:
    """The length that the model's configuration names, which is most often its training length."""
    lengths = (getattr(text_config(model), name, None) for name in _CONTEXT_NAMES)
    return next((length for length in lengths if isinstance(length, int) and length > 0), None)


def context_length(model: Any) -> int | None:
    """The most tokens that the model can read at once, if it has a hard limit.

    One that looks positions up in a table has. One that computes them, or needs none, has not.
    """
    length = stated_length(model)
    if length is None or not hasattr(model, "get_input_embeddings"):
        return length
    config = text_config(model)
    if not hasattr(config, "max_position_embeddings") and not hasattr(config, "rope_parameters"):
        return length  # Such as MPT, which makes its table anew in each pass.
    tokens = model.get_input_embeddings()
    for module in model.modules():
        tables = [each for each in module.buffers(recurse=False) if each.ndim > 1]
        if isinstance(module, torch.nn.Embedding) and module is not tokens:
            tables.append(module.weight)
        # OPT and BART keep two spare rows.
        if any(0 <= table.shape[-2] - length <= 2 for table in tables):
            # RoBERTa counts positions from just after its padding id.
            padding = module.padding_idx if isinstance(module, torch.nn.Embedding) else None
            return length if padding is None else min(length, tables[-1].shape[-2] - padding - 1)
    return None


def text_config(model: Any) -> Any:
    config: Any = getattr(model, "config", None)
    return config.get_text_config() if hasattr(config, "get_text_config") else config


def unwrapped(model: Any) -> Any:
    """The model within wrappers such as torch.compile's and PEFT's."""
    model = getattr(model, "_orig_mod", model)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def forward_arguments(model: Any) -> set[str]:
    """By name. A wrapper hides those of the model within."""
    return set(inspect.signature(type(unwrapped(model)).forward).parameters)


def is_recurrent(model: Any) -> bool:
    """As far as the model says so. Later releases of transformers leave that to its cache."""
    return bool(getattr(unwrapped(model), "_is_stateful", False)) or mixes_rows(model)


def mixes_rows(model: Any) -> bool:
    """In a cached step, RWKV broadcasts the state of each row over all the rows."""
    return getattr(text_config(model), "model_type", None) == "rwkv"


def adds_virtual_tokens(model: Any) -> bool:
    """PEFT's prompt and prefix tuning put learned positions before the input of every pass."""
    return bool(getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False))


def virtual_tokens(model: Any) -> int:
    return int(model.active_peft_config.num_virtual_tokens) if adds_virtual_tokens(model) else 0


def keeps_state_in_modules(model: Any) -> bool:
    """Where no change to its cache reaches it."""
    return getattr(text_config(model), "model_type", None) == "recurrent_gemma"


def forgets_by_cache(model: Any) -> bool:
    """Some, such as Moshi, have a sliding window only because their cache forgets."""
    from atom_fast._adapters import caches  # It needs transformers, which is optional.

    sources = {inspect.getmodule(kind) for kind in set(map(type, model.modules()))}
    names = ("create_sliding_window_causal_mask", "create_chunked_causal_mask")
    masks = any(hasattr(source, name) for source in sources for name in names)
    return not masks and caches.has_window(model.config)


def takes_dynamic_cache(model: Any) -> bool:
    supports = getattr(unwrapped(model), "_supports_default_dynamic_cache", None)
    return supports is not None and bool(supports())


def ignores_left_padding(model: Any) -> bool:
    """Some read no mask, RecurrentGemma convolves padding, and BART's decoder counts it."""
    arguments, config = forward_arguments(model), text_config(model)
    if (
        "attention_mask" not in arguments
        or keeps_state_in_modules(model)
        or adds_virtual_tokens(model)
    ):
        return False
    names = ("max_position_embeddings", "max_target_positions")
    has_table = any(hasattr(config, name) for name in names) and context_length(model) is not None
    return "position_ids" in arguments or not has_table


def looks_ahead(model: Any) -> bool:
    """Whether a token changes the logits before it, as far as the configuration tells."""
    config = text_config(model)
    return (
        getattr(config, "model_type", None) in _LOOKING_AHEAD
        or getattr(config, "is_causal", True) is False
        or getattr(config, "use_bidirectional_attention", None) in (True, "all")
        or (
            hasattr(getattr(unwrapped(model), "base_model", None), "encoder")
            and not getattr(config, "is_decoder", True)
        )
    )


def why_passes_differ(model: Any) -> str | None:
    """What makes a pass over many tokens give other logits than single steps, if anything."""
    if looks_ahead(model):
        return "in a pass over several tokens, the later ones change the logits of the earlier"
    if rope := _shifting_rope(model):
        return f"its {rope['rope_type']} rope scaling depends on the last position of a pass"
    return None


def _shifting_rope(model: Any) -> dict[str, Any] | None:
    rope = getattr(text_config(model), "rope_parameters", None) or {}
    for each in (rope, *rope.values()):  # There may be one for each kind of layer.
        kind = each.get("rope_type", "") if isinstance(each, dict) else ""
        if "dynamic" in kind or kind == "longrope":
            return dict(each)
    return None


def steady_positions(model: Any) -> int | None:
    """Where a rope scaling that depends on the last position of a pass sets in, if there is one."""
    if (rope := _shifting_rope(model)) is None:
        return None
    if rope["rope_type"] == "longrope":
        return int(rope["original_max_position_embeddings"])
    # Once it has grown, it shrinks back only for a pass that ends before this.
    return int(text_config(model).max_position_embeddings) - 1


def caps_logits(model: Any) -> bool:
    return getattr(text_config(model), "final_logit_softcapping", None) is not None


def ordinary_ids(model: Any, count: int) -> torch.Tensor:
    """`[1, count]`, for a trial pass."""
    count = min(count, context_length(model) or count)
    known = min(len(model.get_input_embeddings().weight), _COMMON_TOKENS)
    return torch.arange(1, count + 1, device=model.device)[None] * 2749 % known


def whole_pass_options(model: Any, mask: torch.Tensor) -> dict[str, Any]:
    """For one pass with no cache, as far as the model takes them."""
    offered = {"attention_mask": mask, "use_cache": False}
    return {name: offered[name] for name in offered.keys() & forward_arguments(model)}


class Measurements(NamedTuple):
    token_tables: dict[str, torch.nn.Embedding]  # Those that look up the input ids, by name.
    logit_scale: float  # How far a logit moves for each unit of the head's bias.


def measured(model: Any, ids: list[int]) -> Measurements:
    """Runs the model once on some valid ids, since no configuration tells these reliably."""
    ids = [*ids, *reversed(ids)]  # Unlike any run of positions.
    head, lookups = model.get_output_embeddings(), _Lookups(ids)
    planted = head.weight.new_zeros(len(head.weight))
    planted[1] = _SMALL_LOGIT
    head_ran = False

    def silenced(_: Any, args: Any) -> Any:
        nonlocal head_ran
        head_ran = True
        return (torch.zeros_like(args[0]), *args[1:]) if args else None

    with contextlib.ExitStack() as undo:
        undo.callback(setattr, head, "bias", head.bias)
        head.bias = torch.nn.Parameter(planted)
        undo.enter_context(head.register_forward_pre_hook(silenced))
        with lookups:
            logits = last_logits(model, ids)
    tables = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Embedding) and module.weight in lookups.weights
    }
    return Measurements(tables, float(logits[1] - logits[0]) / _SMALL_LOGIT if head_ran else 0.0)


def last_logits(model: Any, ids: list[int]) -> torch.Tensor:
    """Without an intervention's masks and biases."""
    forward = getattr(model.forward, "without_edits", model.forward)
    given = torch.tensor([ids], device=model.device)
    options = whole_pass_options(model, torch.ones_like(given))
    with evaluating(model):
        logits: torch.Tensor = forward(input_ids=given, **options)[0][0, -1]
    return logits


class _Lookups(torch.overrides.TorchFunctionMode):
    """Notes the tables in which these ids are looked up. A hook would not do: BART's table of
    positions is handed the ids too.
    """

    def __init__(self, ids: list[int]) -> None:
        self._ids = ids
        self.weights: set[torch.Tensor] = set()

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.nn.functional.embedding and args[0].flatten().tolist() == self._ids:
            self.weights.add(args[1])
        return function(*args, **kwargs or {})


@contextlib.contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """No gradients, and no dropout, which would be random and move the caller's generator."""
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    training = [module for module in modules if module.training]
    try:
        for module in training:
            module.training = False
        with torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True
