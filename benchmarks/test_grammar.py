"""Grammar masks beside xgrammar and llguidance, on the same walks of 200 tokens and one thread.

A step fills a reused mask and accepts a token. A first walk compiles the grammar too, with no cache
of compiled grammars. A later walk is a document not seen before, on a grammar that has walked the
earlier ones. No engine's preparation of the vocabulary is timed.

xgrammar    Reads the same GBNF for commands. For JSON it has its own tuned, built-in grammar, since
            ours takes it seconds a walk. It works out masks either as it compiles or when they are
            first needed ("dynamic"). Both are timed, and the targets are against both.
llguidance  Reads Lark, its own dialect, with whole strings, numbers and commands as lexemes. Its
            default slices of the vocabulary fit the strings, and it is given one more for names. It
            writes masks through a raw pointer. Later walks reset one matcher, which keeps its
            lexer's tables.
"""

import functools
import json
import random

import llguidance
import pytest
import torch
import xgrammar
from transformers import AutoTokenizer

from atom_fast import Grammar, Vocabulary
from atom_fast.grammar import _network
from benchmarks.grammars import LANGUAGES
from benchmarks.harness import at_least, at_most, measure

MODELS = {"50k": "openai-community/gpt2", "250k": "FacebookAI/xlm-roberta-base"}
STEPS = 200
DOCUMENTS = 50


@functools.cache
def tokenizer_of(size):
    return AutoTokenizer.from_pretrained(MODELS[size])


@functools.cache
def vocabulary_of(size):
    return Vocabulary.from_tokenizer(tokenizer_of(size))


@functools.cache
def walks_of(language, size):
    rng = random.Random(0)
    documents = [LANGUAGES[language].document(rng) for _ in range(DOCUMENTS)]
    encoded = tokenizer_of(size)(documents, add_special_tokens=False, verbose=False)
    assert min(map(len, encoded.input_ids)) >= STEPS
    return [ids[:STEPS] for ids in encoded.input_ids]


def new_mask(size):
    return torch.zeros(1, -(-len(vocabulary_of(size)) // 32), dtype=torch.int32)


class Ours:
    def __init__(self, size):
        self.vocabulary, self.mask = vocabulary_of(size), new_mask(size)[0]

    def compile(self, language):
        _network._sequences_of.cache_clear()
        return Grammar(language.gbnf, self.vocabulary)

    def walk(self, grammar, tokens):
        matcher, mask = grammar.matcher(), self.mask
        for token in tokens:
            matcher.bitmask(mask)
            matcher.accept(token)


class XGrammar:
    def __init__(self, size, *, dynamic):
        vocabulary = vocabulary_of(size)
        info = xgrammar.TokenizerInfo(
            [text or b"" for text in vocabulary.tokens], stop_token_ids=list(vocabulary.eos_ids)
        )
        self.compiler = xgrammar.GrammarCompiler(
            info, max_threads=1, cache_enabled=False, enable_dynamic_compilation=dynamic
        )
        space = xgrammar.Grammar.from_ebnf('root ::= " "?')
        self.json = xgrammar.Grammar.concat(space, xgrammar.Grammar.builtin_json_grammar())
        self.mask = new_mask(size)

    def compile(self, language):
        is_json = language is LANGUAGES["JSON"]
        return self.compiler.compile_grammar(self.json if is_json else language.gbnf)

    def walk(self, grammar, tokens):
        matcher, mask = xgrammar.GrammarMatcher(grammar), self.mask
        for token in tokens:
            matcher.fill_next_token_bitmask(mask)
            if not matcher.accept_token(token):
                raise ValueError(f"xgrammar refused token {token}")


class LLGuidance:
    def __init__(self, size):
        tokenizer = tokenizer_of(size)
        description = json.loads(tokenizer.backend_tokenizer.to_str())
        if description["decoder"]["type"] == "Metaspace":  # Refused, unless spelled as Llama's is.
            spaces = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
            steps = [spaces, {"type": "ByteFallback"}, {"type": "Fuse"}]
            description["decoder"] = {"type": "Sequence", "decoders": steps}
        slices = [*llguidance.LLTokenizer.general_slices(), "[a-z][a-z0-9_]*"]
        self.tokenizer = llguidance.LLTokenizer(
            json.dumps(description), eos_token=tokenizer.eos_token_id, slices=slices
        )
        self.mask = new_mask(size)

    def compile(self, language):
        return llguidance.LLMatcher(self.tokenizer, language.lark)

    def walk(self, matcher, tokens):
        address, length = self.mask.data_ptr(), self.mask.nbytes
        matcher.reset()
        for token in tokens:
            matcher.unsafe_compute_mask_ptr(address, length)
            if not matcher.consume_token(token):
                raise ValueError(matcher.get_error())


OURS = "atom_fast"
ENGINES = {
    OURS: Ours,
    "xgrammar": functools.partial(XGrammar, dynamic=False),
    "xgrammar dynamic": functools.partial(XGrammar, dynamic=True),
    "llguidance": LLGuidance,
}
BEAT_XGRAMMAR = [at_least(1, "xgrammar"), at_least(1, "xgrammar dynamic")]


@functools.cache
def engine_of(label, size):
    return ENGINES[label](size)


def every_case(test):
    for name, values in [("label", ENGINES), ("language", LANGUAGES), ("size", MODELS)]:
        test = pytest.mark.parametrize(name, list(values))(test)
    return test


def measure_walks(benchmark, function, walks, *, table, case, label, targets):
    measure(
        benchmark,
        function,
        walks,
        table=table,
        case=f"{table}: {case}",
        role="ours" if label == OURS else "peer",
        label=label,
        work=1,
        unit="walks",
        target=targets if label == OURS else None,
    )


# A fixed number of rounds gives every engine the same documents, and none of them twice.
@pytest.mark.benchmark(max_time=0, min_rounds=7)
@every_case
def test_first_walk(benchmark, size, language, label):
    engine = engine_of(label, size)
    measure_walks(
        benchmark,
        lambda tokens: engine.walk(engine.compile(LANGUAGES[language]), tokens),
        walks_of(language, size),
        table="grammar, compile and first walk",
        case=f"{language}, {size} tokens",
        label=label,
        targets=[*BEAT_XGRAMMAR, at_most(1.5, "llguidance")],
    )


@pytest.mark.benchmark(max_time=0, min_rounds=DOCUMENTS - 10)
@every_case
def test_later_walks(benchmark, size, language, label):
    engine, (first, *later) = engine_of(label, size), walks_of(language, size)
    grammar = engine.compile(LANGUAGES[language])
    engine.walk(grammar, first)
    assert engine.mask.flatten()[first[-1] // 32].item() >> first[-1] % 32 & 1
    measure_walks(
        benchmark,
        functools.partial(engine.walk, grammar),
        later,
        table="grammar, later walks",
        case=f"{language}, {size} tokens",
        label=label,
        targets=[*BEAT_XGRAMMAR, at_least(1, "llguidance")],
    )
