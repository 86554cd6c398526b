"""Loads a language model from a folder or the Hugging Face hub, or says promptly why it cannot."""

import importlib
import os
import sys
import threading
from typing import Any

from atom_fast._base.extras import import_extra

MODEL = "distilbert/distilgpt2"
_PATIENCE_SECONDS = 10.0


class HubUnreachable(Exception):
    pass


class DamagedCache(Exception):
    pass


class NotCausal(ValueError):
    pass


def load_model(name: str = MODEL, dtype: str = "auto") -> tuple[Any, Any]:
    """Returns the model and its tokenizer. A cached copy needs no network."""
    transformers = import_extra("transformers", "transformers", name)

    def load(*, cached: bool) -> tuple[Any, Any]:
        _require_causal(
            name, transformers.AutoConfig.from_pretrained(name, local_files_only=cached)
        )
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, local_files_only=cached, output_loading_info=True
        )
        _require_head(name, model, report["missing_keys"])
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, local_files_only=cached)
        # With its files missing from the cache, a tokenizer loads all the same, but empty.
        if not tokenizer.encode("A word", add_special_tokens=False) or len(tokenizer) < 16:
            raise OSError("the tokenizer's files are missing")
        return model, tokenizer

    try:
        return load(cached=True)
    except NotCausal:
        raise
    except Exception as error:  # Each file format's reader has errors of its own.
        if os.path.exists(name):
            raise DamagedCache(f"the model {name} cannot be read: {_first_line(error)}") from error
        if not isinstance(error, OSError):
            raise DamagedCache(f"the cached {name} cannot be read: {_first_line(error)}") from error
    _require_hub(name)
    try:
        return load(cached=False)
    except NotCausal:
        raise
    except Exception as error:  # A broken download raises whatever the HTTP client does.
        raise HubUnreachable(_first_line(error)) from error


def model_for_command(name: str, device: str, dtype: str) -> tuple[Any, Any]:
    """As `load_model`, with every failure as a ValueError of one line."""
    from atom_fast._base.tensors import resolve_device

    target = resolve_device(device)
    if not sys.stderr.isatty():
        hide_loading_bar(name)
    try:
        model, tokenizer = load_model(name, dtype)
    except HubUnreachable as error:
        raise ValueError(
            f"the model {name!r} is not a folder, and the hub said: {error}"
        ) from error
    except DamagedCache as error:
        raise ValueError(str(error)) from error
    return model.to(target), tokenizer


def hide_loading_bar(name: str = MODEL) -> None:
    """Hides transformers' own bars from now on. A download still shows its bar on a terminal."""
    transformers = import_extra("transformers", "transformers", name)
    hub = importlib.import_module("huggingface_hub.utils")
    shows_downloads = sys.stderr.isatty() and not hub.are_progress_bars_disabled()
    transformers.logging.disable_progress_bar()  # The hub's too.
    if shows_downloads:
        hub.enable_progress_bars()


def _require_causal(name: str, config: Any) -> None:
    """transformers would give an encoder a random head, or load half of a translator."""
    kind = (config.architectures or [config.model_type])[0]
    if config.is_encoder_decoder or kind.endswith(("MaskedLM", "Classification", "Answering")):
        raise NotCausal(f"{name} is not a causal language model, but a {kind}")


def _require_head(name: str, model: Any, missing: set[str]) -> None:
    head = model.get_output_embeddings()
    if any(each is head and f"{path}.weight" in missing for path, each in model.named_modules()):
        raise NotCausal(f"{name} is not a causal language model: its files hold no output head")


def _require_hub(name: str) -> None:
    """One request with a deadline. Left to itself, the hub's client retries for minutes."""
    hub = importlib.import_module("huggingface_hub")
    problem = [f"no answer in {_PATIENCE_SECONDS:g} seconds"]

    def ask() -> None:
        try:
            hub.get_hf_file_metadata(hub.hf_hub_url(name, "config.json"))
            problem.clear()
        except Exception as error:
            problem[0] = _first_line(error)

    # A thread, because no timeout of the client's covers a name lookup.
    request = threading.Thread(target=ask, daemon=True)
    request.start()
    request.join(_PATIENCE_SECONDS)
    for reason in problem:
        raise HubUnreachable(reason)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
