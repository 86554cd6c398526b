"""Tokenizers for the tests, and masks as lists of ids."""

import functools
import json

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, LlamaTokenizer, PreTrainedTokenizerFast

from atom_fast import Vocabulary
from atom_fast.grammar._vocabularies import vocabulary_of

GPT2 = "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
T5 = "google-t5/t5-small"
XLMR = "FacebookAI/xlm-roberta-base"
LLAMA = "llama"

_TRAINING_TEXT = [
    "yes or no, the cat sat on the mat and said hello to the café",
    '{"name": "the cat", "age": 12, "tags": [true, false, null]}',
    "0 1 2 3 4 5 6 7 8 9 10 42 100",
]


def new_llama():
    """Llama's own class and layout, over a few trained merges."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator(_TRAINING_TEXT, trainers.BpeTrainer(show_progress=False))
    model = json.loads(trained.to_str())["model"]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [*model["vocab"], "▁▁"]
    return LlamaTokenizer(
        vocab={piece: token for token, piece in enumerate(pieces)},
        merges=[tuple(pair) for pair in model["merges"]],
    )


@functools.cache
def load(name):
    return new_llama() if name == LLAMA else AutoTokenizer.from_pretrained(name)


def vocabulary_for(name):
    return vocabulary_of(load(name))


def listed(pieces, decoder, eos_token="</s>"):
    """A tokenizer of just these pieces, and then EOS."""
    backend = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, []))
    backend.decoder = decoder
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=eos_token)


def text_of(tokenizer, ids):
    return tokenizer.decode(ids, clean_up_tokenization_spaces=False)


def allowed(matcher):
    bits = np.unpackbits(matcher.bitmask().numpy().view(np.uint8), bitorder="little")
    return np.flatnonzero(bits).tolist()


def random_output(grammar, rng, limit=200):
    """The tokens before EOS."""
    matcher, tokens = grammar.matcher(), []
    for _ in range(limit):
        matcher.accept(token := rng.choice(allowed(matcher)))
        if matcher.is_finished:
            return tokens
        tokens.append(token)
    raise AssertionError(f"no EOS after {tokens}")


def byte_vocabulary(*more):
    """Each byte as its own id, EOS as 256, and then `more`."""
    return Vocabulary([*(bytes([byte]) for byte in range(256)), None, *more], 256)
