"""The samplers that ours is measured against, set up from the same `SamplingParams`.

Each is given a fixed history, and is spared the work of adding to it.
"""

import ctypes
import ctypes.util
import functools
import json
import math
import os
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from atom_fast import SamplingParams
from atom_fast._base.bitmask import WORD
from atom_fast.reference.sampler import allowed_tokens

LLAMA_VARIABLE = "ATOM_FAST_LLAMA_LIBRARY"


class PeerUnavailable(RuntimeError):
    """The peer is not installed, or lacks a stage that the parameters ask for."""


class TransformersChain:
    """transformers' processors and warpers, then `torch.multinomial`, on the history's device.

    transformers has no frequency or presence penalty, ban window or bitmask, so those are the
    fewest torch calls that do the job. Its top-k keeps every tie with the k-th score.

    Args:
        history: int64 `[rows, length]`.
    """

    def __init__(self, params: SamplingParams, vocab_size: int, history: torch.Tensor) -> None:
        _refuse(params, "transformers", "forced", "logit_bias", "bad_words", "min_tokens")
        _refuse(params, "transformers", "allowed_tokens", "thinking_end")
        _refuse(params, "transformers", "dry_multiplier", "top_n_sigma", "xtc_probability")
        _refuse_dialects(params, "transformers", "vllm", "llama.cpp")
        try:
            import transformers
        except ImportError as error:
            raise PeerUnavailable("transformers is not installed") from error
        self.history = history
        self._params = params
        self._shifts = torch.arange(WORD, dtype=torch.int32, device=history.device)
        self._ranges = None
        if params.mask_ranges:
            self._ranges = torch.zeros(vocab_size, dtype=torch.bool, device=history.device)
            for first, last in params.mask_ranges:
                self._ranges[first : last + 1] = True

        self._repetition = None
        if params.repetition_penalty != 1:
            self._repetition = transformers.RepetitionPenaltyLogitsProcessor(
                params.repetition_penalty
            )
        stages = [
            (transformers.NoRepeatNGramLogitsProcessor, params.no_repeat_ngram, 0),
            (transformers.TemperatureLogitsWarper, params.temperature, 1),
            (transformers.TopKLogitsWarper, max(params.top_k, 0), 0),
            (transformers.TopPLogitsWarper, params.top_p, 1),
            (transformers.MinPLogitsWarper, params.min_p, 0),
        ]
        # A plain list: a LogitsProcessorList inspects each processor's signature at every call.
        self._processors = [make(value) for make, value, off in stages if value != off]

    def step(self, logits: torch.Tensor, bitmask: torch.Tensor | None = None) -> torch.Tensor:
        return torch.multinomial(self.probabilities(logits, bitmask), 1)[:, 0]

    def probabilities(
        self, logits: torch.Tensor, bitmask: torch.Tensor | None = None
    ) -> torch.Tensor:
        scores = self._masked(self._penalized(logits.float()), bitmask)
        for processor in self._processors:
            scores = processor(self.history, scores)
        return scores.softmax(-1)

    def _penalized(self, scores: torch.Tensor) -> torch.Tensor:
        params = self._params
        seen = self.history[:, -params.penalty_window :] if params.penalty_window else self.history
        if self._repetition is not None:
            scores = self._repetition(seen, scores)
        if params.frequency_penalty:
            each = torch.full(seen.shape, -params.frequency_penalty, device=scores.device)
            scores = scores.scatter_add(1, seen, each)
        if params.presence_penalty:
            scores = scores.scatter(1, seen, scores.gather(1, seen) - params.presence_penalty)
        return scores

    def _masked(self, scores: torch.Tensor, bitmask: torch.Tensor | None) -> torch.Tensor:
        forbidden = self._ranges
        if bitmask is not None:
            bits = (bitmask[:, :, None] >> self._shifts) & 1
            unset = bits.flatten(1)[:, : scores.shape[1]] == 0
            forbidden = unset if forbidden is None else unset | forbidden
        if forbidden is not None:
            scores = scores.masked_fill(forbidden, -math.inf)
        if window := self._params.ban_window:
            scores = scores.scatter(1, self.history[:, -window:], -math.inf)
        return scores


class LlamaChain:
    """llama.cpp's sampler chain, for one row. The layouts are those of build 9222's llama.h.

    It takes an array of (id, logit, p) that it reorders, so each step starts with a copy of one
    that `candidates` made. Masks are applied there, untimed, as llama.cpp has no stage for them.
    For the llama.cpp dialect the stages are in its default order. Otherwise the temperature comes
    before the filters, which gives the distribution of transformers.
    """

    TOKEN_DATA = np.dtype([("id", "i4"), ("logit", "f4"), ("p", "f4")])

    def __init__(
        self,
        params: SamplingParams,
        vocab_size: int,
        history: Sequence[int],
        vocabulary: int | None = None,
        breakers: Sequence[str] = (),
    ) -> None:
        """Its breakers are texts, which it looks up in a result of `llama_vocabulary`."""
        _refuse(params, "llama.cpp", "forced", "no_repeat_ngram", "thinking_end")
        _refuse_dialects(params, "llama.cpp", "vllm")
        llama = _llama()
        self._params, self._history = params, list(history)
        self._apply = llama.llama_sampler_apply
        self._chain = llama.llama_sampler_chain_init(_ChainParams(no_perf=True))
        weakref.finalize(self, llama.llama_sampler_free, self._chain)

        penalties = (params.repetition_penalty, params.frequency_penalty, params.presence_penalty)
        biases = (_LogitBias * len(params.logit_bias))(*params.logit_bias)
        bias = (
            [llama.llama_sampler_init_logit_bias(vocab_size, len(biases), biases)] if biases else []
        )
        filters = [llama.llama_sampler_init_top_p(params.top_p, 1)]
        if params.min_p:
            filters.append(llama.llama_sampler_init_min_p(params.min_p, 1))
        if params.xtc_probability:
            filters.append(
                llama.llama_sampler_init_xtc(params.xtc_probability, params.xtc_threshold, 1, 0)
            )
        texts, window = (
            (ctypes.c_char_p * len(breakers))(*map(str.encode, breakers)),
            params.dry_window or len(history),
        )
        dry = params.dry_multiplier, params.dry_base, params.dry_allowed_length, window
        if params.temperature != 1:
            place = len(filters) if params.dialect == "llama.cpp" else 0
            filters.insert(place, llama.llama_sampler_init_temp(params.temperature))
        # Each stage returns at once when it is off. Top-k goes early, where it saves most.
        for stage in (
            *bias,
            llama.llama_sampler_init_penalties(params.penalty_window or len(history), *penalties),
            llama.llama_sampler_init_dry(vocabulary, window, *dry, texts, len(texts)),
            llama.llama_sampler_init_top_n_sigma(params.top_n_sigma),
            llama.llama_sampler_init_top_k(params.top_k),
            *filters,
            llama.llama_sampler_init_dist(0),
        ):
            llama.llama_sampler_chain_add(self._chain, stage)
        for token in history:
            llama.llama_sampler_accept(self._chain, token)
        self._data = np.empty(vocab_size, self.TOKEN_DATA)
        self._bytes, self._address = self._data.view(np.uint8), self._data.ctypes.data

    def candidates(self, logits: torch.Tensor, bitmask: torch.Tensor | None = None) -> np.ndarray:
        """The input to `step` for a row of logits, as bytes."""
        words = None if bitmask is None else bitmask.numpy()
        allowed = allowed_tokens(len(logits), self._params, self._history, 0, words)
        data = np.zeros(len(logits), self.TOKEN_DATA)
        data["id"] = np.arange(len(logits))
        data["logit"] = np.where(allowed, logits.float().numpy(), -np.inf)
        return data.view(np.uint8)

    def step(self, candidates: np.ndarray) -> int:
        array = self._run(candidates)
        return array.data[array.selected].id

    def probabilities(self, candidates: np.ndarray) -> torch.Tensor:
        array = self._run(candidates)
        kept = np.frombuffer(ctypes.string_at(array.data, 12 * array.size), self.TOKEN_DATA)
        result = np.zeros(len(self._data), np.float32)
        result[kept["id"]] = kept["p"]
        return torch.from_numpy(result)

    def _run(self, candidates: np.ndarray) -> "_TokenDataArray":
        self._bytes[:] = candidates
        data = ctypes.cast(self._address, ctypes.POINTER(_TokenData))
        array = _TokenDataArray(data, len(self._data), -1, False)
        self._apply(self._chain, array)
        return array


class _TokenData(ctypes.Structure):
    _fields_ = (("id", ctypes.c_int32), ("logit", ctypes.c_float), ("p", ctypes.c_float))


class _TokenDataArray(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.POINTER(_TokenData)),
        ("size", ctypes.c_size_t),
        ("selected", ctypes.c_int64),
        ("sorted", ctypes.c_bool),
    )


class _LogitBias(ctypes.Structure):
    _fields_ = (("token", ctypes.c_int32), ("bias", ctypes.c_float))


class _ChainParams(ctypes.Structure):
    _fields_ = (("no_perf", ctypes.c_bool),)


class _ModelParams(ctypes.Structure):
    _fields_ = (
        ("others", ctypes.c_char * 64),
        ("vocab_only", ctypes.c_bool),
        ("flags", ctypes.c_char * 7),
    )


def llama_vocabulary(tokenizer: Any, path: Path) -> int:
    """GPT-2's tokenizer as llama.cpp holds it, by way of a file with no weights."""
    llama = _llama()
    import gguf

    model, writer = (
        json.loads(tokenizer.backend_tokenizer.to_str())["model"],
        gguf.GGUFWriter(path, "gpt2"),
    )
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(sorted(model["vocab"], key=model["vocab"].get))
    writer.add_token_merges(list(map(" ".join, model["merges"])))
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    load, vocabulary_of = llama.llama_model_load_from_file, llama.llama_model_get_vocab
    load.restype = vocabulary_of.restype = ctypes.c_void_p
    llama.llama_model_default_params.restype = _ModelParams
    options = llama.llama_model_default_params()
    options.vocab_only = True
    loaded = load(bytes(path), options)
    assert loaded, "llama.cpp could not read the vocabulary"
    return vocabulary_of(ctypes.c_void_p(loaded))


@functools.cache
def _llama() -> ctypes.CDLL:
    path = os.environ.get(LLAMA_VARIABLE) or ctypes.util.find_library("llama")
    if not path:
        raise PeerUnavailable(f"llama.cpp was not found: set {LLAMA_VARIABLE} to its library")
    library = ctypes.CDLL(path)
    sampler, integer, real = ctypes.c_void_p, ctypes.c_int32, ctypes.c_float
    for name, result, arguments in (
        ("chain_init", sampler, [_ChainParams]),
        ("chain_add", None, [sampler, sampler]),
        ("init_penalties", sampler, [integer, real, real, real]),
        ("init_top_k", sampler, [integer]),
        ("init_temp", sampler, [real]),
        ("init_top_p", sampler, [real, ctypes.c_size_t]),
        ("init_min_p", sampler, [real, ctypes.c_size_t]),
        ("init_logit_bias", sampler, [integer, integer, ctypes.POINTER(_LogitBias)]),
        ("init_xtc", sampler, [real, real, ctypes.c_size_t, ctypes.c_uint32]),
        ("init_top_n_sigma", sampler, [real]),
        (
            "init_dry",
            sampler,
            [sampler, integer, real, real, integer, integer, sampler, ctypes.c_size_t],
        ),
        ("init_dist", sampler, [ctypes.c_uint32]),
        ("accept", None, [sampler, integer]),
        ("apply", None, [sampler, ctypes.POINTER(_TokenDataArray)]),
        ("free", None, [sampler]),
    ):
        function = getattr(library, f"llama_sampler_{name}")
        function.restype, function.argtypes = result, arguments
    return library


def _refuse_dialects(params: SamplingParams, peer: str, *dialects: str) -> None:
    if params.dialect in dialects:
        raise PeerUnavailable(f"the {peer} chain here has no {params.dialect} dialect")


def _refuse(params: SamplingParams, peer: str, *fields: str) -> None:
    for field in fields:
        if getattr(params, field):
            raise PeerUnavailable(f"the {peer} chain here has no {field}")
