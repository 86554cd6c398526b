"""Loads a small language model from the Hugging Face hub, or says promptly why it cannot."""

import importlib
import threading
from typing import Any

from atom_fast._extras import import_extra

MODEL = "distilbert/distilgpt2"
_PATIENCE_SECONDS = 10.0


class HubUnreachable(Exception):
    pass


class DamagedCache(Exception):
    pass


def load_model() -> tuple[Any, Any]:
    """Returns the model and its tokenizer. A cached copy needs no network."""
    transformers = import_extra("transformers", "transformers", MODEL)

    def load(*, cached: bool) -> tuple[Any, Any]:
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, local_files_only=cached)
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, local_files_only=cached)
        # With its files missing from the cache, a tokenizer loads all the same, but empty.
        if len(tokenizer) != model.config.vocab_size:
            raise OSError("the tokenizer's files are missing")
        return model, tokenizer

    try:
        return load(cached=True)
    except OSError:
        _require_hub()
    except Exception as error:  # Each file format's reader has errors of its own.
        raise DamagedCache(f"the cached {MODEL} cannot be read: {_first_line(error)}") from error
    try:
        return load(cached=False)
    except Exception as error:  # A broken download raises whatever the HTTP client does.
        raise HubUnreachable(_first_line(error)) from error


def _require_hub() -> None:
    """One request with a deadline. Left to itself, the hub's client retries for minutes."""
    hub = importlib.import_module("huggingface_hub")
    problem = [f"no answer in {_PATIENCE_SECONDS:g} seconds"]

    def ask() -> None:
        try:
            hub.get_hf_file_metadata(hub.hf_hub_url(MODEL, "config.json"))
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
