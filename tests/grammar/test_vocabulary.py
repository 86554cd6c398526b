"""A vocabulary's bytes are what its tokenizer decodes to."""

import gc
import pickle
import random
import re
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from tokenizers import Regex, Tokenizer, decoders, models
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast, WhisperTokenizer

from atom_fast import AtomTokenizer, Grammar, GrammarError, Vocabulary
from atom_fast.grammar._vocabularies import vocabulary_of
from tests.grammar.tokenizing import (
    GPT2,
    LLAMA,
    SMOL,
    T5,
    XLMR,
    allowed,
    listed,
    load,
    new_llama,
    random_output,
    text_of,
    vocabulary_for,
)

NAMES = [GPT2, SMOL, T5, XLMR, LLAMA]


def spelled(vocabulary, ids):
    return vocabulary._first_tokens[ids[0]] + b"".join(vocabulary.tokens[each] for each in ids[1:])


@pytest.mark.parametrize("eos_ids", [1, [1, 1], {1}, np.int64(1), torch.tensor(1), np.array([1])])
def test_eos_is_never_text(eos_ids):
    vocabulary = Vocabulary(iter([bytearray(b"a"), b"b", None, b""]), eos_ids)
    assert (vocabulary.tokens, vocabulary.eos_ids) == ((b"a", None, None, b""), (1,))
    assert len(vocabulary) == 4
    assert vocabulary._tables[0] is vocabulary._tables[1]


@pytest.mark.parametrize(
    ("tokens", "eos_ids", "error", "message"),
    [
        ([b"a"], [], GrammarError, "eos_ids is empty"),
        ([b"a"], 1, GrammarError, "EOS id 1 is outside"),
        ([b"a"], -1, GrammarError, "EOS id -1 is outside"),
        ([], 0, GrammarError, "EOS id 0 is outside"),
        ([b"a"], None, TypeError, "eos_ids must be"),
        ([b"a"], [0.0], TypeError, "eos_ids must be"),
        ([None, "a"], 0, TypeError, "token 1 must be bytes or None, not str"),
        ([None, 3], 0, TypeError, "token 1 must be bytes or None, not int"),
        ([None, bytes(65_536)], 0, GrammarError, "token 1 has 65,536 bytes"),
        ([None] * (2**20 + 1), 0, GrammarError, "at most 1,048,576 tokens"),
        ([bytes(65_535)] * 4098, 0, GrammarError, "256 MiB"),
    ],
)
def test_bad_arguments(tokens, eos_ids, error, message):
    with pytest.raises(error, match=message):
        Vocabulary(tokens, eos_ids)


@pytest.mark.parametrize("name", ["tokens", "eos_ids"])
def test_is_immutable(name):
    with pytest.raises(AttributeError):
        setattr(Vocabulary([None], 0), name, ())


@pytest.mark.parametrize("make", [Vocabulary.atom_stream, lambda: vocabulary_for(LLAMA)])
def test_a_pickle_keeps_the_meaning(make):
    before = make()
    after = pickle.loads(pickle.dumps(before))
    for name in ("tokens", "eos_ids", "_first_tokens", "_markers", "_pad_id"):
        assert getattr(after, name) == getattr(before, name)


def test_needs_no_torch():
    code = (
        "import sys, atom_fast; atom_fast.Vocabulary.atom_stream(); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


@pytest.mark.parametrize("size", [None, 320])
def test_the_atom_tokenizer(size):
    tokenizer = AtomTokenizer()
    vocabulary = Vocabulary.from_tokenizer(tokenizer, size)
    assert len(vocabulary) == (size or 266)
    assert vocabulary.tokens[:266] == Vocabulary.atom_stream().tokens
    matcher = Grammar('root ::= "Hé, you. 日本"', vocabulary).matcher()
    for token in tokenizer.encode("Hé, you. 日本")[1:]:
        matcher.accept(token)
    assert matcher.is_finished


@pytest.mark.parametrize("name", NAMES)
def test_tokens_are_what_decode_gives(name):
    tokenizer, vocabulary = load(name), vocabulary_for(name)
    ids = [token for token, text in enumerate(vocabulary.tokens) if text is not None]
    assert len(vocabulary) == len(tokenizer)
    special = {token for token, each in tokenizer.added_tokens_decoder.items() if each.special}
    assert set(range(len(vocabulary))) - set(ids) == special | set(tokenizer.all_special_ids)
    if name == LLAMA:  # Its decoder replaces all of a run of bytes that is not UTF-8.
        ids = [token for token in ids if not 3 + 0x80 <= token < 3 + 0x100]
    assert text_of(tokenizer, ids) == spelled(vocabulary, ids).decode(errors="replace")
    for token in ids[:: len(ids) // 2000 + 1]:
        pair = [token, token]
        assert text_of(tokenizer, pair) == spelled(vocabulary, pair).decode(errors="replace")


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        ('root ::= ("yes" | "no") (" " [0-9]{1,3}){2} " café"', r"(yes|no)( [0-9]{1,3}){2} café"),
        ('root ::= " " [a-z]{1,4} "  " [a-z]', r" [a-z]{1,4}  [a-z]"),
        ('root ::= [^ ]{3} "."', r"[^ ]{3}\."),
    ],
)
def test_decoded_outputs_are_in_the_language(name, text, pattern):
    grammar, rng = Grammar(text, vocabulary_for(name)), random.Random(0)
    for _ in range(10):
        assert re.fullmatch(pattern, text_of(load(name), random_output(grammar, rng)))


@pytest.mark.parametrize("name", [GPT2, LLAMA])
def test_characters_are_spelled_from_bytes(name):
    grammar = Grammar('root ::= "🦀ꙮ"', vocabulary_for(name))
    assert text_of(load(name), random_output(grammar, random.Random(0))) == "🦀ꙮ"


@pytest.mark.parametrize("name", [T5, LLAMA])
def test_only_the_first_token_loses_its_space(name):
    space, the = load(name).convert_tokens_to_ids(["▁", "▁the"])
    matcher = Grammar('root ::= "the the" | " the!"', vocabulary_for(name)).matcher()
    matcher.accept(the)
    matcher.accept(the)
    assert matcher.can_stop
    matcher.rollback(2)
    matcher.accept(space)
    matcher.accept(the)
    assert {vocabulary_for(name).tokens[token] for token in allowed(matcher)} == {b"!"}


def test_text_that_the_tokenizer_lacks():
    grammar = Grammar('root ::= "a{"', vocabulary_for(T5))
    with pytest.raises(GrammarError, match=r"cannot spell.*after 'a'.*\{"):
        random_output(grammar, random.Random(0))


_SPACES = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
_STRIP = decoders.Strip(" ", 1, 0)


@pytest.mark.parametrize(
    ("decoder", "first"),
    [
        (decoders.Metaspace(), [b"a", b"bc", b"<0x20>"]),
        (decoders.Metaspace(prepend_scheme="first"), [b"a", b"bc", b"<0x20>"]),
        (decoders.Metaspace(prepend_scheme="never"), [b" a", b"  b c", b"<0x20>"]),
        (decoders.Sequence(_SPACES), [b" a", b"  b c", b" "]),
        (decoders.Sequence([decoders.Sequence(_SPACES), _STRIP]), [b"a", b" b c", b""]),
    ],
)
def test_each_decoder_strips_in_its_own_way(decoder, first):
    vocabulary = Vocabulary.from_tokenizer(listed(["▁a", "▁▁b▁c", "<0x20>"], decoder))
    assert vocabulary._first_tokens == (*first, None)
    assert vocabulary.tokens[:2] == (b" a", b"  b c")


@pytest.mark.parametrize(
    ("decoder", "cause"),
    [
        (None, "no decoder"),
        (decoders.WordPiece(), "WordPiece"),
        (decoders.BPEDecoder(), "BPEDecoder"),
        (decoders.CTC(), "CTC"),
        (decoders.Replace(Regex("a+"), "b"), "regular expression"),
        (decoders.Sequence([decoders.Fuse(), decoders.Replace("ab", "c")]), "Replace"),
        (decoders.Sequence([*_SPACES, decoders.Strip(" ", 0, 1)]), "strips more"),
        (decoders.Sequence([*_SPACES, decoders.Strip(" ", 2, 0)]), "strips more"),
    ],
)
def test_decoders_that_cannot_be_mapped(decoder, cause):
    with pytest.raises(GrammarError, match=cause):
        Vocabulary.from_tokenizer(listed(["a", "b"], decoder))


def test_tokenizers_that_cannot_be_mapped(monkeypatch):
    for tokenizer in (ByT5Tokenizer(), "gpt2", None):
        with pytest.raises(GrammarError, match="backend_tokenizer"):
            vocabulary_of(tokenizer)
    tokenizer = listed(["a", "b"], decoders.Fuse())
    monkeypatch.setattr(type(tokenizer), "_decode", lambda self, token_ids, **options: "A")
    with pytest.raises(GrammarError, match="decode to 'A', not 'a'"):
        Vocabulary.from_tokenizer(tokenizer)
    tokenizer.backend_tokenizer.decoder = decoders.Decoder.custom(object())
    with pytest.raises(GrammarError, match="written in Python"):
        Vocabulary.from_tokenizer(tokenizer)


def test_added_tokens_are_text_unless_special():
    tokenizer = listed(["Ġa"], decoders.ByteLevel())
    tokenizer.add_tokens(["<think>", "Ġ b", "日本"])
    tokenizer.add_tokens(["<tool>"], special_tokens=True)
    expected = (b" a", None, b"<think>", "Ġ b".encode(), "日本".encode(), None)
    assert Vocabulary.from_tokenizer(tokenizer).tokens == expected


@pytest.mark.parametrize(
    ("model", "tokens"),
    [
        (models.Unigram([("a", 0.0), ("?", 0.0), ("$", 0.0)], 1), (b"a", None, None)),
        (models.BPE({"a": 0, "?": 1, "$": 2}, [], unk_token="?"), (b"a", None, None)),
        (models.BPE({"$": 0, "a": 4}, []), (None, None, None, None, b"a")),
    ],
)
def test_unknown_and_missing_ids_are_not_text(model, tokens):
    backend = Tokenizer(model)
    backend.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="$")
    assert Vocabulary.from_tokenizer(tokenizer).tokens == tokens


def test_timestamps_have_no_text():
    tokenizer = WhisperTokenizer(vocab={"a": 0, "<|endoftext|>": 1}, merges=[])
    tokenizer.add_tokens(["<|0.00|>", "<|0.02|>", "<b>"])
    vocabulary = Vocabulary.from_tokenizer(tokenizer)
    assert vocabulary.tokens == (b"a", None, None, None, b"<b>")
    assert allowed(Grammar("root ::= <|0.02|> | [a-z]", vocabulary).matcher()) == [0, 3]


def test_size_and_eos_ids():
    tokenizer, whole = load(LLAMA), vocabulary_for(LLAMA)
    wider = Vocabulary.from_tokenizer(tokenizer, len(whole) + 70, eos_ids=[2, len(whole)])
    assert wider.tokens == whole.tokens + (None,) * 70
    assert allowed(Grammar('root ::= "a"?', wider).matcher())[-1] == len(whole)
    assert Vocabulary.from_tokenizer(tokenizer, 100)._first_tokens == whole._first_tokens[:100]
    for size, message in [(2, "EOS id 2 is outside"), (0, "size must"), (10**12, "size must")]:
        with pytest.raises(GrammarError, match=message):
            Vocabulary.from_tokenizer(tokenizer, size)
    endless = listed(["a", "b"], decoders.Fuse(), eos_token=None)
    with pytest.raises(GrammarError, match="no EOS"):
        Vocabulary.from_tokenizer(endless)
    assert Vocabulary.from_tokenizer(endless, eos_ids=0).tokens == (None, b"b")


def test_the_cache_follows_its_tokenizer():
    tokenizer = new_llama()
    assert vocabulary_of(tokenizer) is vocabulary_of(tokenizer)
    assert vocabulary_of(tokenizer, (1, 2)) is vocabulary_of(tokenizer, (1, 2))
    assert vocabulary_of(tokenizer, (1, 2)).eos_ids != vocabulary_of(tokenizer).eos_ids
    tokenizer.add_tokens(["zebra"])
    assert vocabulary_of(tokenizer).tokens[-1].endswith(b"zebra")
    tokenizer.eos_token = "<s>"
    assert vocabulary_of(tokenizer).eos_ids == (1,)
    kept = weakref.ref(vocabulary_of(tokenizer))
    del tokenizer
    gc.collect()
    assert kept() is None
