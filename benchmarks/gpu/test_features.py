"""What surrounds the sampler, checked against the CPU and timed as whole calls."""

import copy
import functools
import itertools
import string
from pydoc_data.topics import topics

import pytest
import torch
import torch.nn.functional as F

from atom_fast import Grammar, Sampler, SamplingParams, Vocabulary, generate, score, token_nats
from benchmarks import trainers
from benchmarks.gpu.device import DEVICE, sized, wall_time
from benchmarks.logits import make_logits

VOCAB_SIZE, ROWS, NEW_TOKENS = sized((32_768, 8, 16), (320, 2, 2))
WORDS = 'root ::= (" " [a-z]+ [,.]?)+'
PARAMS = SamplingParams(top_k=50, top_p=0.9, min_tokens=NEW_TOKENS, seed=0)
OURS, WHOLE_CALLS = "atom_fast", "GPU whole calls"


@pytest.fixture(scope="module")
def tokenizer():
    """Byte-level, as GPT-2's. Text is encoded byte by byte, and longer tokens are only drawn."""
    transformers, tokenizers = map(pytest.importorskip, ("transformers", "tokenizers"))
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    spellings = (itertools.product(f"Ġ{string.ascii_lowercase}", repeat=n) for n in (2, 3, 4))
    longer = map("".join, itertools.chain(*spellings))
    tokens = itertools.chain(["</s>"], sorted(byte_level.alphabet()), longer)
    ids = dict(zip(tokens, range(VOCAB_SIZE), strict=False))
    core = tokenizers.Tokenizer(tokenizers.models.BPE(ids, []))
    core.pre_tokenizer = byte_level(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    specials = dict.fromkeys(("bos_token", "eos_token", "pad_token"), "</s>")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **specials)


@pytest.fixture(scope="module")
def models():
    """One random float32 Llama, on the device and on the CPU."""
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=VOCAB_SIZE,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        initializer_range=0.3,  # Logits then lie far apart beside the two devices' rounding.
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0),
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config).eval()
    return copy.deepcopy(model).to(DEVICE), model


@pytest.fixture(scope="module")
def grammar(tokenizer):
    return Grammar(WORDS, Vocabulary.from_tokenizer(tokenizer))


def texts(length: int) -> list[str]:
    """Of unequal lengths, so that a batch is padded."""
    return [topics["types"][row * length :][: length - row] for row in range(ROWS)]


@pytest.mark.parametrize("rows", [8, 512])
def test_token_nats(results, rows):
    """Not in a CUDA graph: the check of the targets rules that out."""
    case, (rows, width) = f"{rows} x 262,144 bfloat16", sized((rows, 262_144), (2, 300))
    logits = make_logits("zipf", 8, width).to(DEVICE, torch.bfloat16)[torch.arange(rows) % 8]
    targets = torch.randint(width, (rows,), generator=torch.Generator().manual_seed(0))
    expected, targets = token_nats(logits.cpu(), targets), targets.to(DEVICE)
    ours = functools.partial(token_nats, targets=targets, backend="triton")
    torch.testing.assert_close(ours(logits).cpu(), expected, rtol=1e-5, atol=0)
    copies = [logits.clone() for _ in range(sized(4, 1))]
    for label, role, function in [
        (OURS, "ours", ours),
        ("torch.amax", "limit", torch.amax),
        ("cross_entropy", "peer", lambda x: F.cross_entropy(x.float(), targets, reduction="none")),
    ]:
        calls = [functools.partial(function, each) for each in copies]
        results.time("GPU token_nats", case, label, wall_time(calls), role)


@pytest.mark.parametrize("rows", [8, 512])
def test_token_logprobs(results, rows):
    """Forward and backward, with the entropy."""
    case, (rows, width) = f"{rows} x 151,936 bfloat16", sized((rows, 151_936), (2, 300))
    logits = make_logits("zipf", 8, width).to(DEVICE, torch.bfloat16)[torch.arange(rows) % 8]
    targets = torch.randint(width, (rows,), generator=torch.Generator().manual_seed(0))
    expected = trainers.fused(logits.requires_grad_().cpu(), targets, with_entropy=True)
    ours = functools.partial(trainers.fused, backend="triton")
    batch = logits, targets.to(DEVICE), True
    torch.testing.assert_close(ours(*batch).cpu(), expected, rtol=2**-7, atol=1e-6)
    for label, role, function in [
        (OURS, "ours", ours),
        ("log_softmax", "peer", trainers.by_log_softmax),
    ]:
        calls = [functools.partial(function, *batch)]
        results.time("GPU token_logprobs", case, label, wall_time(calls), role)


def test_grammar_bitmasks(results, grammar):
    logits = make_logits("flat", ROWS, VOCAB_SIZE)
    logits[:, grammar.vocabulary.eos_ids] = -torch.inf

    def decoded(logits: torch.Tensor, backend: str) -> list[list[int]]:
        sampler = Sampler(PARAMS, VOCAB_SIZE, rows=ROWS, device=logits.device, backend=backend)
        matchers, steps = [grammar.matcher() for _ in logits], []
        bitmask = logits.new_empty(ROWS, VOCAB_SIZE // 32, dtype=torch.int32)
        for _ in range(NEW_TOKENS):
            for matcher, row in zip(matchers, bitmask, strict=True):
                matcher.bitmask(out=row)
            steps.append(sampler.step(logits, bitmask).tolist())
            for matcher, token in zip(matchers, steps[-1], strict=True):
                matcher.accept(token)
        return steps

    ours = functools.partial(decoded, logits.to(DEVICE), "triton")
    assert ours() == decoded(logits, "cpu")
    case = f"{NEW_TOKENS} steps with grammar bitmasks; {ROWS} x {VOCAB_SIZE:,}"
    results.time(WHOLE_CALLS, case, OURS, wall_time([ours]), "ours")


def test_grammar_processor(results, grammar):
    scores, ids = make_logits("flat", ROWS, VOCAB_SIZE), torch.ones(ROWS, 1, dtype=torch.int64)
    ours = functools.partial(grammar.logits_processor(), ids.to(DEVICE), scores.to(DEVICE))
    assert torch.equal(ours().cpu(), grammar.logits_processor()(ids, scores))
    case = f"a grammar's logits processor; {ROWS} x {VOCAB_SIZE:,}"
    results.time(WHOLE_CALLS, case, OURS, wall_time([ours]), "ours")


@pytest.mark.parametrize("with_grammar", [False, True], ids=["free", "grammar"])
def test_generate(results, models, tokenizer, grammar, with_grammar):
    options = {"max_new_tokens": NEW_TOKENS, "grammar": grammar if with_grammar else None}
    ours, on_cpu = (
        functools.partial(generate, model, tokenizer, texts(24), PARAMS, **options)
        for model in models
    )
    assert ours() == on_cpu()
    case = f"`generate`, {NEW_TOKENS} tokens{' in a grammar' * with_grammar}; {ROWS} rows"
    results.time(WHOLE_CALLS, case, OURS, wall_time([ours]), "ours")
    if not with_grammar:
        inputs = tokenizer(texts(24), padding=True, padding_side="left", return_tensors="pt")
        ids, mask = inputs.input_ids.to(DEVICE), inputs.attention_mask.to(DEVICE)
        lengths = dict.fromkeys(("min_new_tokens", "max_new_tokens"), NEW_TOKENS)
        settings = {"do_sample": True, "top_k": PARAMS.top_k, "top_p": PARAMS.top_p, **lengths}
        theirs = functools.partial(models[0].generate, ids, attention_mask=mask, **settings)
        results.time(WHOLE_CALLS, case, "transformers", wall_time([theirs]))


def test_score(results, models, tokenizer):
    ours, on_cpu = (
        functools.partial(score, model, tokenizer, texts(sized(600, 40)), window=256, overlap=16)
        for model in models
    )
    found, expected = ours(), on_cpu()
    assert found.tokens == expected.tokens
    assert found.nats == pytest.approx(expected.nats, rel=1e-5)
    case = f"`score`, {found.tokens:,} tokens"
    results.time(WHOLE_CALLS, case, OURS, wall_time([ours]), "ours")
