"""An instance of each public class that can be pickled, and what it does next as plain data."""

import dataclasses
import json
from pathlib import Path
from unittest import mock

import torch

import atom_fast
from atom_fast import AtomTokenizer, Grammar, SamplingParams, Vocabulary, reference
from tests.sampling.helpers import INF, scrambled

DATA = Path(__file__).parents[1] / "data"
CORPUS = "corpus-v1"  # Relative to DATA, which must be the working directory.

TEXT = "The night ferry left at 23:40, carrying one piano — or two."
GBNF = 'root ::= "a" [b-c]+ | [^a] "é"'
PARAMS = {
    "forced": {1: 7},
    "logit_bias": {2: 1.5, 3: -INF},
    "repetition_penalty": 1.2,
    "frequency_penalty": 0.3,
    "presence_penalty": 0.1,
    "penalty_window": 6,
    "mask_ranges": [(10, 12)],
    "ban_window": 2,
    "no_repeat_ngram": 3,
    "bad_words": [[7, 8], [9]],
    "stop_tokens": [4],
    "min_tokens": 5,
    "temperature": 0.9,
    "top_k": 30,
    "top_p": 0.95,
    "min_p": 0.01,
    "seed": 2**64 - 1,
}
OBJECT = {
    "type": "object",
    "properties": {"n": {"type": "integer", "minimum": 10}, "s": {"type": "string"}},
    "required": ["n"],
    "additionalProperties": False,
}
EDITS = {
    "skip_layers": [1],
    "scale_heads": [[0, 1, 0.5]],
    "embed_edits": [{"token": 3, "scale": 2}],
    "steer": [{"layer": 0, "a": "up", "b": "down", "strength": 1}],
    "patch": [{"layer": 0, "source": "ice", "head": 1}],
    "logit_bias": [[5, -1]],
}


class Letters:
    """Stands in for a Hugging Face tokenizer, whose own pickles change from version to version."""

    eos_token_id, unk_token_id = 0, None

    def encode(self, text, **_):
        return list(text.encode())

    def decode(self, ids, **_):
        return bytes(ids).decode()


def _under_way(atomizer):
    atomizer.encode_bytes(TEXT.encode()[:30], flush=False)
    return atomizer


def _packet(packet):
    place = [packet.start, packet.end, packet.boundary, packet.level, packet.phase]
    return [packet.payload.hex(), *place, round(float(packet.features.double().sum()), 3)]


def _goes_on(atomizer):
    return list(map(_packet, atomizer.encode_bytes(TEXT.encode()[30:], reset=False)))


def _released_fields(result):
    """The fields that came later must be None or empty, or they show."""
    later = {"logprobs", "top_logprobs", "error", "kept", "prompt_tokens"}
    fields = dataclasses.asdict(result).items()
    return {name: value for name, value in fields if name not in later or value not in (None, ())}


def _sampler():
    sampler = atom_fast.Sampler(SamplingParams(**PARAMS), 70, rows=2, fill_token=9, max_history=99)
    sampler.reset(1, history=[5, 6])
    sampler.step(scrambled(2, 70))
    return sampler


def _sampler_v2():
    params = SamplingParams(**PARAMS, allowed_tokens=range(0, 70, 7), dialect="llama.cpp")
    return atom_fast.Sampler(params, 70, rows=2)


def _draws(sampler):
    return [sampler.step(scrambled(2, 70, salt)).tolist() for salt in range(6)]


def _processor(steps):
    processor = atom_fast.SamplerLogitsProcessor(SamplingParams(**PARAMS), count_prompt=True)
    _processed(processor, torch.tensor([[1, 2]]), steps)
    return processor


def _processed(processor, ids, steps):
    for _ in range(steps):
        scores = processor(ids, scrambled(1, 70, ids.shape[1]))
        ids = torch.cat([ids, scores.argmax(1, keepdim=True)], dim=1)
    return ids


def _resumes(processor):
    return _processed(processor, _processed(_processor(0), torch.tensor([[1, 2]]), 3), 4).tolist()


def _masks(grammar, text=b"ab"):
    matcher, masks = grammar.matcher(), []
    for byte in text:
        matcher.accept(byte)
        masks.append(matcher.bitmask().tolist())
    return masks


def _failure():
    try:
        atom_fast.sample(torch.tensor([[0, 1], [0, torch.nan]]), SamplingParams(temperature=0))
    except atom_fast.SamplingError as error:
        return error


def _grammar_error():
    try:
        Grammar('root ::= "a"\nb ::= (', Vocabulary.atom_stream())
    except atom_fast.GrammarError as error:
        return error


def _dataset():
    with mock.patch.object(Path, "absolute", lambda path: path):
        return atom_fast.CorpusDataset(CORPUS, 8, stride=5)


def _lanes():
    with mock.patch.object(Path, "absolute", lambda path: path):
        lanes = atom_fast.CorpusLanes(CORPUS, 2, 6, rank=1, world_size=2)
    next(lanes)
    return lanes


def _packet_stream():
    with mock.patch("os.path.abspath", lambda path: path):
        stream = atom_fast.PacketStream(f"{CORPUS}/source.jsonl", atom_fast.Atomizer(8), loop=True)
    stream.skip(5)
    return stream


def _packet_sampler():
    options = {"unprintable_penalty": 2, "max_cycle": 2, "valid_utf8": True}
    sampler = atom_fast.PacketSampler(SamplingParams(seed=1, top_k=8), 4, **options)
    sampler.reset([b"a", b"\xe2"])
    return sampler


def _payloads(sampler):
    return [sampler.step(scrambled(1, 4)[0], scrambled(4, 256)).hex() for _ in range(6)]


def _merging_tokenizer():
    import transformers

    config = transformers.GPT2Config(vocab_size=256, n_embd=2, n_head=1, n_layer=1)
    with atom_fast.new_tokens(transformers.GPT2LMHeadModel(config), Letters(), ["ferry"]) as made:
        return made[1]


def _shard():
    return atom_fast.Manifest.read(CORPUS).shards[0]


def _allowed(sampler):
    return sampler.logits_processor()([[1]], torch.zeros(1, 266)).isfinite().nonzero().tolist()


def _reference_matcher():
    matcher = reference.Grammar(GBNF, _STREAM()).matcher()
    for byte in b"z\xc3":
        matcher.accept(byte)
    return matcher


def _ends(matcher):
    ahead, back = matcher.fork(), matcher.fork()
    ahead.accept(0xA9)
    back.rollback(1)
    return [each.bitmask().tolist() for each in (matcher, ahead, back)]


_STREAM = Vocabulary.atom_stream

# name -> (make, observe)
SPECIMENS = {
    "Atomizer": (lambda: _under_way(atom_fast.Atomizer(9, 64.0, "eager")), _goes_on),
    "AtomPacket": (lambda: atom_fast.Atomizer().encode(TEXT)[1], _packet),
    "AtomBatch": (lambda: atom_fast.Atomizer().atomize(TEXT), lambda b: list(map(_packet, b))),
    "Spans": (
        lambda: atom_fast.Atomizer().segment(TEXT),
        lambda spans: [each.tolist() for each in (spans.starts, spans.ends, spans.boundaries)],
    ),
    "AtomTokenizer": (lambda: AtomTokenizer(5, "eager"), lambda each: each.encode(TEXT)),
    "SamplingParams": (
        lambda: SamplingParams(**PARAMS),
        lambda params: [repr(params), _draws(atom_fast.Sampler(params, 70, rows=2))],
    ),
    "Sampler": (_sampler, _draws),
    "Sampler-v2": (_sampler_v2, _draws),
    "SamplingError": (_failure, lambda error: [str(error), error.causes, error.tokens.tolist()]),
    "Draws": (
        lambda: _sampler().step_with_logprobs(scrambled(2, 70), top=2),
        lambda draws: [draws.tokens.tolist(), draws.top_tokens.tolist()],
    ),
    "Verified": (
        lambda: _sampler().verify(scrambled(4, 70).view(2, 2, 70), torch.tensor([[3], [-1]])),
        lambda verified: [each.tolist() for each in verified],
    ),
    "OutputHead": (
        lambda: atom_fast.OutputHead(scrambled(9, 20), scrambled(1, 9)[0], scale=0.5, softcap=30),
        lambda head: head.logits(scrambled(2, 20, 1)).tolist(),
    ),
    "Status": (lambda: atom_fast.Status.NOT_FINITE, repr),
    "Vocabulary": (
        lambda: Vocabulary([b"a", b"b", b"cb", None, b"\xc3"], eos_ids=3),
        lambda each: [repr(each.tokens), each.eos_ids, _masks(Grammar(GBNF, each), [0, 2])],
    ),
    "Grammar": (lambda: Grammar(GBNF, _STREAM()), _masks),
    "Grammar-regex": (lambda: Grammar.from_regex("a[b-d]+", _STREAM()), _masks),
    "Grammar-schema": (
        lambda: Grammar.from_json_schema({"enum": ["ab", "ac"]}, _STREAM()),
        lambda grammar: _masks(grammar, b'"a'),
    ),
    "Grammar-object": (
        lambda: Grammar.from_json_schema(OBJECT, _STREAM()),
        lambda grammar: _masks(grammar, b'{ "n": 12,"s":"a"}'),
    ),
    "GrammarSampler": (lambda: atom_fast.GrammarSampler(GBNF, "root", AtomTokenizer()), _allowed),
    "GrammarError": (_grammar_error, lambda error: [str(error), error.line, error.column]),
    "CorpusDataset": (_dataset, lambda each: [len(each), each[0].tolist(), each[-1].tolist()]),
    "CorpusLanes": (_lanes, lambda lanes: [part.tolist() for part in next(lanes)]),
    "PacketStream": (_packet_stream, lambda stream: [_packet(next(stream)) for _ in range(5)]),
    "PacketSampler": (_packet_sampler, _payloads),
    "CorpusError": (lambda: atom_fast.CorpusError("no such file"), str),
    "Manifest": (lambda: atom_fast.Manifest.read(CORPUS), dataclasses.asdict),
    "Shard": (_shard, dataclasses.asdict),
    "Completion": (lambda: atom_fast.Completion("hi", [104, 105], "length"), _released_fields),
    "Delta": (lambda: atom_fast.Delta(1, 104, "h", None), _released_fields),
    "Intervention": (lambda: atom_fast.Intervention(**EDITS), lambda each: each.to_json()),
    "SamplerLogitsProcessor": (lambda: _processor(0), _resumes),
    "SamplerLogitsProcessor-running": (lambda: _processor(3), _resumes),
    "Score": (lambda: atom_fast.Score(9.5, 4, 5, 3), lambda each: [*vars(each).values()]),
    "TokenLogprobs": (
        lambda: atom_fast.TokenLogprobs(torch.tensor([-0.5]), torch.tensor([2.0])),
        lambda each: [each.logprobs.tolist(), each.entropy.tolist()],
    ),
    "MergingTokenizer": (_merging_tokenizer, lambda each: [each.encode(TEXT), each.new_ids]),
    "reference.Atomizer": (lambda: _under_way(reference.Atomizer(9)), _goes_on),
    "reference.AtomPacket": (lambda: reference.Atomizer().encode(TEXT)[1], _packet),
    "reference.AtomTokenizer": (lambda: reference.AtomTokenizer(5), lambda each: each.encode(TEXT)),
    "reference.Matcher": (_reference_matcher, _ends),
    "reference.Grammar": (lambda: reference.Grammar(GBNF, _STREAM()), _masks),
}


def observed(name, instance):
    return json.loads(json.dumps([type(instance).__name__, SPECIMENS[name][1](instance)]))
