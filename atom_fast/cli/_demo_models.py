"""The models that the demo decodes from."""

import importlib
import inspect
from typing import Protocol

import numpy as np
import torch

from atom_fast.cli import _hub as hub
from atom_fast.cli import _report as report
from atom_fast.sampling import SamplingParams


class LanguageModel(Protocol):
    name: str
    vocab_size: int
    params: SamplingParams
    prompt: list[int]
    new_tokens: int

    def read(self, tokens: list[int]) -> torch.Tensor:
        """Adds `tokens` to the context, and returns the `[1, vocab_size]` logits of the next."""

    def text(self, tokens: list[int]) -> bytes: ...


def best_model(text: bytes, device: torch.device) -> LanguageModel:
    try:
        return HubModel(device)
    except (ImportError, hub.DamagedCache) as error:
        report.line("note", str(error))
    except hub.HubUnreachable as error:
        report.line("note", f"the Hugging Face hub cannot be reached: {error}")
    return ByteNgramModel(text, device)


class HubModel:
    name = hub.MODEL
    params = SamplingParams(
        ban_window=20, frequency_penalty=1.2, top_k=150, temperature=1.15, seed=0
    )
    new_tokens = 64

    def __init__(self, device: torch.device) -> None:
        model, self._tokenizer = hub.load_model()
        self._model = model.to(device)
        # transformers renamed this argument during version 5.
        renamed = "cache" in inspect.signature(model.forward).parameters
        cache = importlib.import_module("transformers").DynamicCache()
        self._cache = {"cache" if renamed else "past_key_values": cache}
        self.vocab_size: int = model.config.vocab_size
        self.prompt: list[int] = self._tokenizer.encode("The history of the printing press")

    def read(self, tokens: list[int]) -> torch.Tensor:
        ids = torch.tensor([tokens], device=self._model.device)
        logits: torch.Tensor = self._model(ids, use_cache=True, **self._cache).logits[:, -1]
        return logits

    def text(self, tokens: list[int]) -> bytes:
        return str(self._tokenizer.decode(tokens)).encode()


class ByteNgramModel:
    """Mixes what followed the last 0 to 6 bytes in the text, trusting longer matches more."""

    name = "a byte n-gram model of the text"
    vocab_size = 256
    # No language can be spelled with its last 20 bytes banned.
    params = SamplingParams(frequency_penalty=0.02, top_k=150, temperature=0.8, seed=0)
    new_tokens = 200
    _LONGEST_CONTEXT = 6

    def __init__(self, text: bytes, device: torch.device) -> None:
        text = b" ".join(text.split()) or text  # Indentation would fill the output.
        self._bytes = np.frombuffer(text, np.uint8)
        self._device = device
        self._context: list[int] = []
        self.prompt = list(text[:16])

    def read(self, tokens: list[int]) -> torch.Tensor:
        self._context = (self._context + tokens)[-self._LONGEST_CONTEXT :]
        mixture = np.full(self.vocab_size, 1 / self.vocab_size)
        followers = np.arange(len(self._bytes))
        for length in range(len(self._context) + 1):
            if length:
                followers = followers[followers >= length]
                followers = followers[self._bytes[followers - length] == self._context[-length]]
            counts = np.bincount(self._bytes[followers], minlength=self.vocab_size)
            mixture = (counts + mixture) / (len(followers) + 1)
        return torch.tensor(np.log(mixture)[None], dtype=torch.float32, device=self._device)

    def text(self, tokens: list[int]) -> bytes:
        return bytes(tokens)
