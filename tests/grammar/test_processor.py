"""The logits processor, by hand and inside `model.generate`."""

import random
import re

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from atom_fast import AtomTokenizer, Grammar, GrammarError, GrammarSampler, Vocabulary
from tests.grammar.tokenizing import GPT2, LLAMA, allowed, load, new_llama, text_of

A, B, C, EOS, OTHER = range(5)
VOCABULARY = Vocabulary([b"a", b"b", b"c", None, None], EOS)
ATOM_PAD, ATOM_EOS = 256, 258


def processor_for(text='root ::= "aab" | "bc" "c"?'):
    return GrammarSampler(text, "root", VOCABULARY).logits_processor()


def step(processor, ids, width=5):
    scores = processor(ids, torch.zeros(len(ids), width))
    return [row.isfinite().nonzero().flatten().tolist() for row in scores]


def test_a_loop_written_for_torch_grammar():
    tokenizer, generator = load(GPT2), torch.Generator().manual_seed(0)
    sampler = GrammarSampler('line ::= "t(" [a-zé]{2,9} ")"', "line", tokenizer)
    for prompt in ([], [5, 6]):
        processor, ids = sampler.logits_processor(), [list(prompt)]
        while ids[0][-1:] != [tokenizer.eos_token_id]:
            scores = processor(ids, torch.randn(1, len(tokenizer), generator=generator))
            ids[0].append(scores.argmax())
        assert re.fullmatch(r"t\([a-zé]{2,9}\)", text_of(tokenizer, ids[0][len(prompt) : -1]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("width", [2, 5, 70])
def test_scores_are_new_and_keep_their_values(dtype, width):
    scores = torch.arange(1, width + 1, dtype=dtype)[None]
    masked = processor_for()(torch.tensor([[OTHER]]), scores)
    assert masked.dtype == dtype
    assert masked.tolist() == [[1, 2] + [-torch.inf] * (width - 2)]
    assert scores.isfinite().all()


def test_scores_stay_on_their_device():
    assert processor_for()([[]], torch.zeros(1, 5, device="meta")).is_meta


def test_scores_that_hold_no_allowed_id():
    with pytest.raises(GrammarError, match="none of the 2 ids"):
        step(processor_for('root ::= "c"'), [[]], width=2)


@pytest.mark.parametrize(
    ("ids", "scores", "error"),
    [
        ([A], torch.zeros(1, 5), TypeError),
        (torch.zeros(1, 1), torch.zeros(1, 5), TypeError),
        ([[A]], torch.zeros(1, 5, dtype=torch.int64), TypeError),
        ([[A]], torch.zeros(5), ValueError),
        ([[A]], torch.zeros(2, 5), ValueError),
    ],
)
def test_bad_arguments(ids, scores, error):
    with pytest.raises(error, match=r"ids|scores"):
        processor_for()(ids, scores)


def test_rows_that_swap_split_and_go_back_follow_their_own_history():
    grammar = Grammar('root ::= ("a" root "b" | "c")*', VOCABULARY)
    processor, rng, rows = grammar.logits_processor(), random.Random(0), [[], []]

    def expected(row):
        matcher = grammar.matcher()
        for token in row:
            matcher.accept(token)
        return allowed(matcher)

    for _ in range(300):
        assert step(processor, [[OTHER, *row] for row in rows]) == list(map(expected, rows))
        kept = max(len(rows[0]) - rng.choice([0, 0, 0, 0, 0, 1, 4]), 0)
        rows = [row[:kept] for row in rng.choices(rows, k=rng.randint(1, 4))]
        rows = [[*row, rng.choice(expected(row))] for row in rows]


def test_prompts_of_different_lengths():
    processor = processor_for()
    step(processor, [[C], [C, A]])
    assert step(processor, [[C, A], [C, A, B]]) == [[A], [C]]
    with pytest.raises(GrammarError, match="do not start with"):
        step(processor, [[C, A, B]])


def test_a_finished_row_allows_only_eos_even_if_it_was_banned():
    processor = processor_for('root ::= "a"*')
    step(processor, [[], []])
    assert step(processor, [[EOS], [A]]) == [[EOS], [A, EOS]]
    banned = torch.full((2, 5), -torch.inf)
    banned[1, A] = 1.0
    scores = processor([[EOS, OTHER], [A, A]], banned)
    assert scores.isfinite().nonzero().tolist() == [[0, EOS], [1, A]]


@pytest.mark.parametrize("pad", [ATOM_PAD, ATOM_EOS])
def test_a_row_is_padded_only_while_another_runs(pad):
    processor = GrammarSampler('root ::= "\\x01"+', "root", AtomTokenizer()).logits_processor()
    step(processor, [[7], [8]], 266)
    with pytest.raises(GrammarError, match="row 0"):
        step(processor, [[7, pad], [8, pad]], 266)
    assert step(processor, [[7, pad], [8, 1]], 266)[0] == [ATOM_EOS]
    assert step(processor, [[7, pad, pad], [8, 1, 1]], 266)[0] == [ATOM_EOS]


def test_a_dead_beam_is_borne_while_its_prompt_has_a_live_one():
    processor = processor_for()
    step(processor, [[A], [A]])
    assert step(processor, [[A, C], [A, B]]) == [[EOS], [C]]
    assert step(processor, [[A, B, C], [A, C, A]]) == [[C, EOS], [EOS]]


def test_a_refused_token_raises_and_changes_nothing():
    processor = processor_for()
    step(processor, [[A], [B]])
    step(processor, [[A, A], [B, B]])
    with pytest.raises(GrammarError, match=r"row 1: token 0 \(b'a'\) is not allowed"):
        step(processor, [[A, A, A], [B, B, A]])
    with pytest.raises(GrammarError, match="more than one new token"):
        step(processor, [[A, A, A, B], [B, B, C, C]])
    assert step(processor, [[A, A, A], [B, B, C]]) == [[B], [C, EOS]]


def test_a_second_generation_needs_the_same_prompt():
    processor = processor_for()
    for ids in ([C], [C, B], [C, B, C]):
        step(processor, [ids])
    for prompt in ([], [A], [C, B, C, EOS, A], [C, A, A]):
        with pytest.raises(GrammarError, match="for each generation"):
            step(processor, [prompt])
    assert step(processor, [[C]]) == [[A, B]]
    assert step(processor, [[C, A]]) == [[A]]


def test_accept_token_counts_once():
    processor = processor_for()
    step(processor, [[C]])
    processor.accept_token(A)
    assert step(processor, [[C]]) == [[A]]
    assert step(processor, [[C, A]]) == [[A]]
    processor.accept_token(torch.tensor(A))
    processor.accept_token(B)
    assert step(processor, [[C, A, A, B]]) == [[EOS]]
    processor.accept_token(EOS)
    with pytest.raises(GrammarError, match="has ended"):
        processor.accept_token(A)
    assert step(processor, [[C]]) == [[A, B]]


@pytest.mark.parametrize("prompt", [[], [A]])
def test_accept_token_before_the_first_call(prompt):
    processor = processor_for()
    processor.accept_token(A)
    assert step(processor, [prompt]) == [[A]]
    assert step(processor, [[*prompt, A]]) == [[B]]


def test_what_accept_token_refuses():
    processor = processor_for()
    step(processor, [[]])
    with pytest.raises(GrammarError, match="not allowed"):
        processor.accept_token(C)
    processor.accept_token(B)
    with pytest.raises(GrammarError, match="differ"):
        step(processor, [[A]])
    assert step(processor, [[B, C]]) == [[C, EOS]]
    step(processor, [[A], [B]])
    with pytest.raises(ValueError, match="single row"):
        processor.accept_token(A)


LIST = 'root ::= ("yes" | "no" | "é🦀") (" " [0-9]{1,2}){2,3} "."'
LIST_PATTERN = r"(yes|no|é🦀)( [0-9]{1,2}){2,3}\."


def random_model(seed):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = LlamaConfig(
        vocab_size=len(load(LLAMA)) + 9, num_hidden_layers=1, initializer_range=0.5, **sizes
    )
    return LlamaForCausalLM(config).eval()


def generated(text, prompts, **options):
    tokenizer = new_llama()
    tokenizer.pad_token, tokenizer.padding_side = "<unk>", "left"
    inputs = tokenizer(prompts, return_tensors="pt", padding=True)
    ids = random_model(0).generate(
        **inputs,
        logits_processor=[GrammarSampler(text, "root", tokenizer).logits_processor()],
        max_new_tokens=30,
        pad_token_id=tokenizer.pad_token_id,
        **options,
    )
    return tokenizer.batch_decode(ids[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "num_return_sequences": 4},
        {"num_beams": 4, "num_return_sequences": 4},
        {"num_beams": 4, "renormalize_logits": True},
        {"num_beams": 4, "do_sample": True, "num_return_sequences": 2},
    ],
    ids=str,
)
def test_generate(options):
    texts = generated(LIST, ["the cat sat on the mat", "no"], **options)
    assert len(texts) == 2 * options.get("num_return_sequences", 1)
    assert all(re.fullmatch(LIST_PATTERN, text) for text in texts), texts


@pytest.mark.parametrize("do_sample", [False, True])
def test_more_beams_than_allowed_tokens(do_sample):
    assert (
        generated('root ::= "🦀🦀"', ["a", "no"], num_beams=8, do_sample=do_sample) == ["🦀🦀"] * 2
    )


@pytest.mark.parametrize("draft", ["assistant_model", "prompt_lookup_num_tokens"])
def test_drafts_do_not_change_the_output(draft):
    text, prompt = 'root ::= ([0-2] " "){10}', ["0 1 2 0 2 1 1 0 0 the 2 2 no 1"]
    option = {draft: random_model(1) if draft == "assistant_model" else 4}
    assert generated(text, prompt, **option) == generated(text, prompt)


def test_each_call_of_generate_starts_afresh():
    processor, model = processor_for('root ::= "aab"'), random_model(0)
    for prompt in ([OTHER], [OTHER, A], [B, B, B]):
        ids = model.generate(
            torch.tensor([prompt]), logits_processor=[processor], max_new_tokens=9, eos_token_id=EOS
        )
        assert ids.tolist() == [[*prompt, A, A, B, EOS]]


def test_a_row_stopped_by_another_rule():
    def stop_the_first_row(ids, scores):
        return torch.tensor([True, False])

    stopped, whole = generated(LIST, ["a", "no"], stopping_criteria=[stop_the_first_row])
    assert not stopped.endswith(".")
    assert re.fullmatch(LIST_PATTERN, whole)


def test_scores_that_leave_the_grammar_no_choice():
    processor = GrammarSampler(
        'root ::= "a"', "root", Vocabulary([b"a", b"b", None], 2)
    ).logits_processor()
    banned, free = [-torch.inf, 0.0, 0.0], [0.0, 0.0, 0.0]
    with pytest.raises(GrammarError, match=r"row 0: .* already has a score of -inf"):
        processor([[0], [1]], torch.tensor([banned, free]))
    beams = processor([[1], [1]], torch.tensor([banned, free]))
    assert beams.isfinite().sum(dim=1).tolist() == [0, 1]
