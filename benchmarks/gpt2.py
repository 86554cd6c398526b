"""GPT-2's tokenizer in tiktoken, the peer of the id stream and the corpus builder."""

import functools
import json
from pathlib import Path

import numpy as np
import tiktoken
from huggingface_hub import hf_hub_download
from tiktoken_ext.openai_public import ENDOFTEXT, r50k_pat_str

from benchmarks.texts import text


@functools.cache
def gpt2_encoding() -> tiktoken.Encoding:
    """Built from the hub's vocabulary, since tiktoken's own download needs another host."""
    path = Path(hf_hub_download("openai-community/gpt2", "vocab.json"))
    vocabulary = json.loads(path.read_bytes())
    special = {ENDOFTEXT: vocabulary.pop(ENDOFTEXT)}
    # The file spells a visible byte as its Latin-1 character, and the others from U+0100 on.
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    hidden = [byte for byte in range(256) if byte not in visible]
    byte_of = {chr(byte): byte for byte in visible}
    byte_of |= {chr(256 + index): byte for index, byte in enumerate(hidden)}
    ranks = {bytes(map(byte_of.__getitem__, token)): rank for token, rank in vocabulary.items()}
    return tiktoken.Encoding(
        "gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens=special
    )


GPT2_VOCAB = 50_257


@functools.cache
def _english() -> np.ndarray:
    return np.array(gpt2_encoding().encode(text("english", 800_000).decode(errors="ignore")))


def english_ids(length: int, vocab_size: int) -> np.ndarray:
    """GPT-2's ids, spread over the vocabulary as its logits are."""
    assert len(_english()) >= length
    return _english()[:length] * vocab_size // GPT2_VOCAB
