"""The id stream beside tiktoken's GPT-2, on the same text and one thread."""

import pytest

from atom_fast import reference
from atom_fast.atoms import AtomTokenizer
from benchmarks import texts
from benchmarks.gpt2 import gpt2_encoding
from benchmarks.harness import at_least, measure

pytestmark = pytest.mark.benchmark(max_time=0.5, min_rounds=5)

MB = 1_000_000


def strings(name: str, size: int) -> list[str]:
    samples = texts.samples(name, size, 2 if size >= MB else 200)
    return [sample.decode(errors="ignore") for sample in samples]


@pytest.mark.parametrize("role", ["ours", "peer"])
@pytest.mark.parametrize(
    ("name", "size", "speedup"), [("english", 4 * MB, 80), ("english", 100, None)]
)
def test_encode_array(benchmark, name, size, speedup, role):
    """Both are given a str. tiktoken converts each to UTF-8 once, and ours on every call."""
    inputs, tokenizer = strings(name, size), AtomTokenizer()
    head = inputs[0][:5000]
    assert tokenizer.encode_array(head).tolist() == reference.AtomTokenizer().encode(head)
    assert tokenizer.decode(tokenizer.encode_array(inputs[0])) == inputs[0]
    assert gpt2_encoding().decode(gpt2_encoding().encode_ordinary(head)) == head
    is_ours = role == "ours"
    measure(
        benchmark,
        tokenizer.encode_array if is_ours else gpt2_encoding().encode_ordinary,
        inputs,
        table="encode_array",
        case=f"encode_array: {name}, " + (f"{size // MB} MB" if size >= MB else f"{size:,} B"),
        role=role,
        label="atom_fast" if is_ours else "tiktoken",
        work=size,
        target=at_least(speedup, "tiktoken") if is_ours and speedup else None,
    )
