"""`PacketSampler` against its twin, the token sampler, exact distributions and recorded bytes."""

import codecs
import copy
import io
import itertools
import json
import math
import pickle
import re
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from atom_fast import Atomizer, PacketSampler, Sampler, SamplingError, SamplingParams
from atom_fast._base import utf8
from atom_fast._contract.params import DECLARATIONS
from atom_fast.reference import packets as reference
from atom_fast.reference.sampler import RowFailure

DATA = Path(__file__).parents[1] / "data"
EVERY_OPTION = {"unprintable_penalty": 2.0, "max_cycle": 3, "valid_utf8": True}
GREEDY = SamplingParams(temperature=0, seed=0)
FILTERS = [
    {},
    {"temperature": 0},
    {"temperature": 0.3},
    {"top_k": 1},
    {"top_k": 3},
    {"top_k": 40, "top_p": 0.8, "temperature": 1.5},
    {"top_p": 0.7},
    {"min_p": 0.1},
    {"min_p": 0.05, "top_p": 0.9, "dialect": "vllm"},
    {"top_p": 0.6, "temperature": 2, "dialect": "llama.cpp"},
]
BYTE_FIELDS = [
    {},
    {"logit_bias": {0: 5.0, 65: 3.0, 66: -math.inf, 0xE0: 4.0}},
    {"mask_ranges": [(0, 0x60), (0x90, 0xBF)]},
    {"allowed_tokens": [0x41, 0x85, 0xC3, 0xE0, 0xED, 0xF0, 0xF4]},
]


def random_logits(seed, longest, spread=3.0):
    generator = torch.Generator().manual_seed(seed)
    rows = torch.randn(longest, 256, generator=generator)
    return torch.randn(longest, generator=generator), spread * rows


def spelling(packet, longest=4, rest=-math.inf):
    """Logits whose best packet is `packet`."""
    lengths, rows = torch.full((longest,), rest), torch.full((longest, 256), rest)
    lengths[len(packet) - 1] = 0
    rows[range(len(packet)), list(packet)] = 0
    return lengths, rows


def run(sampler, steps, longest=4, first=0):
    return [sampler.step(*random_logits(seed, longest)) for seed in range(first, first + steps)]


def has_cycle(packets, longest):
    return any(
        packets[start : start + size] == packets[start + size : start + 2 * size]
        for size in range(1, longest + 1)
        for start in range(len(packets) - 2 * size + 1)
    )


def assert_as_the_twin(params, longest, options, inputs):
    ours = PacketSampler(params, longest, **options)
    twin = reference.PacketSampler(params, longest, **options)
    for lengths, rows, finish in inputs:
        try:
            expected = twin.step(lengths.float().numpy(), rows.float().numpy(), finish=finish)
        except RowFailure:
            with pytest.raises(SamplingError):
                ours.step(lengths, rows, finish=finish)
        else:
            assert ours.step(lengths, rows, finish=finish) == expected


@settings(max_examples=40)
@given(
    filters=st.sampled_from(FILTERS),
    byte_fields=st.sampled_from(BYTE_FIELDS),
    seed=st.integers(0, 2**64 - 1),
    longest=st.sampled_from([1, 2, 5, 33]),
    penalty=st.sampled_from([0.0, 2.0]),
    max_cycle=st.integers(0, 3),
    valid_utf8=st.booleans(),
    dtype=st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
    spread=st.sampled_from([0.0, 3.0, 30.0]),
)
def test_the_packets_are_the_twins(
    isa, filters, byte_fields, seed, longest, penalty, max_cycle, valid_utf8, dtype, spread
):
    params = SamplingParams(seed=seed, **filters, **byte_fields)
    options = {"unprintable_penalty": penalty, "max_cycle": max_cycle, "valid_utf8": valid_utf8}
    lengths, rows = (each.to(dtype) for each in random_logits(seed % 1000, longest, spread))
    inputs = [(lengths, rows, valid_utf8 and step % 3 == 2) for step in range(6)]
    assert_as_the_twin(params, longest, options, inputs)


@pytest.mark.parametrize("temperature", [0, 0.05, 1])
@pytest.mark.parametrize("valid_utf8", [False, True])
def test_redraws_among_few_packets_are_the_twins(temperature, valid_utf8):
    """With most logits at -inf, the search backs out of repeats and of dead ends."""
    for seed in range(8):
        lengths, rows = random_logits(seed, 3)
        few = torch.full_like(rows, -math.inf)
        for place, row in enumerate(np.random.default_rng(seed).random((3, 4)) < 0.6):
            kept = np.array([0x61, 0x62, 0xC3, 0xA9])[row]
            few[place, kept] = rows[place, kept]
        inputs = [(lengths, few, valid_utf8 and step % 2 == 1) for step in range(10)]
        params = SamplingParams(temperature=temperature, seed=seed)
        assert_as_the_twin(params, 3, {"max_cycle": 4, "valid_utf8": valid_utf8}, inputs)


@pytest.mark.parametrize(
    "filters", [*FILTERS, {"temperature": 1e-44}, {"temperature": 3e38}], ids=str
)
def test_each_draw_is_the_token_samplers(isa, filters):
    """Row i + 1 of a `Sampler` has the noise of byte i. Many draws meet the close races."""
    params, longest = SamplingParams(seed=7, **filters), 255
    ours, tokens = PacketSampler(params, longest + 1), Sampler(params, 256, rows=longest + 2)
    for step, spread in enumerate([0, 0.1, 1, 3, 30, 5e37] * 10):
        lengths, rows = random_logits(step, longest + 1, spread)
        length, *drawn = tokens.step(torch.cat([lengths[None], rows])).tolist()
        assert ours.step(lengths, rows) == bytes(drawn[: length + 1])


def test_packets_come_as_often_as_their_probability():
    """The length and the bytes are independent, and the penalty comes after the temperature."""
    temperature, penalty, draws = 2.0, 0.7, 30_000
    alphabet, times_penalized = [0x00, 0x07, 0x41, 0x42, 0xC2], torch.tensor([2, 1, 0, 0, 0])
    lengths, rows = torch.tensor([0.0, 2.0]), torch.full((2, 256), -math.inf)
    rows[:, alphabet] = torch.tensor([[2.0, 1, 0, 1.5, -1], [1, 2, 1, -1, 0]])
    shares = (rows[:, alphabet].double() / temperature - penalty * times_penalized).softmax(-1)
    short, long = (lengths.double() / temperature).softmax(-1)
    expected = torch.cat([short * shares[0], long * shares[0].outer(shares[1]).flatten()])
    params = SamplingParams(temperature=temperature, seed=1)
    sampler = PacketSampler(params, 2, unprintable_penalty=penalty)
    counts = Counter(sampler.step(lengths, rows) for _ in range(draws))
    packets = [bytes(each) for size in (1, 2) for each in itertools.product(alphabet, repeat=size)]
    assert stats.chisquare([counts[each] for each in packets], draws * expected).pvalue > 1e-3


def recorded_logits(step, longest):
    """From integers alone, so that they are the same under any torch."""
    mixed = (torch.arange(longest * 257) + 7919 * (step // 4)) ** 2 % 1009 * 389 % 1009 / 64
    return mixed[:longest] / 8, mixed[longest:].view(longest, 256)


def test_seeds_keep_their_bytes(isa):
    cases = json.loads((DATA / "packet-sampler-bytes.json").read_text())
    assert len(cases) >= len(FILTERS)
    for case in cases:
        longest = case["max_span_bytes"]
        sampler = PacketSampler(SamplingParams(**case["params"]), longest, **case["options"])
        steps = range(len(case["packets"]))
        assert [sampler.step(*recorded_logits(at, longest)).hex() for at in steps] == case[
            "packets"
        ]


def test_a_recorded_state_resumes():
    saved = json.loads((DATA / "packet-sampler-v1-state.json").read_text())
    sampler = PacketSampler(GREEDY, 4)
    sampler.load_state_dict(saved["state"])
    assert sampler.missing_bytes
    assert [sampler.step(*recorded_logits(at, 4)).hex() for at in range(12)] == saved["packets"]


# The penalty.


@pytest.mark.parametrize(
    ("params", "factor"), [(GREEDY, 1), (SamplingParams(temperature=0.5, top_k=1), 0.5)]
)
def test_what_the_penalty_takes_off_each_byte(params, factor):
    free = {*range(0x20, 0x7F), 9, 10, 13, *range(0x80, 0xC0), *range(0xC2, 0xF5)}
    sampler = PacketSampler(params, 1, unprintable_penalty=2)
    for byte in set(range(256)) - {65}:
        taken = factor * (4 if byte == 0 else 0 if byte in free else 2)
        lengths, rows = spelling(b"A", 1)
        for margin, winner in ((0.01, byte), (-0.01, 65)):
            rows[0, byte] = taken + margin
            assert sampler.step(lengths, rows) == bytes([winner])


def test_a_huge_penalty_is_not_a_mask():
    sampler = PacketSampler(SamplingParams(temperature=1e30), 4, unprintable_penalty=1e30)
    assert sampler.step(*spelling(b"\0\1")) == b"\0\1"


# Cycles.


@pytest.mark.parametrize("fields", [{"temperature": 0}, {"top_k": 1}, {"temperature": 0.01}, {}])
@pytest.mark.parametrize("max_cycle", [1, 2, 5])
def test_a_stuck_model_makes_no_cycle(fields, max_cycle):
    logits = spelling(b"the ", rest=-12.0)
    plain = PacketSampler(SamplingParams(seed=0, **fields), 4)
    assert has_cycle([plain.step(*logits) for _ in range(100)], max_cycle)
    sampler = PacketSampler(SamplingParams(seed=0, **fields), 4, max_cycle=max_cycle)
    assert not has_cycle([sampler.step(*logits) for _ in range(100)], max_cycle)


def test_a_longer_cycle_stands():
    wanted = [b"a", b"b", b"c"] * 3
    sampler = PacketSampler(GREEDY, 4, max_cycle=2)
    assert [sampler.step(*spelling(each, rest=-9.0)) for each in wanted] == wanted


def test_greedy_changes_the_last_byte_then_an_earlier_one_then_the_length():
    sampler = PacketSampler(GREEDY, 4, max_cycle=1)
    lengths, rows = spelling(b"ab")

    def after_ab():
        sampler.reset([b"ab"])
        return sampler.step(lengths, rows)

    assert after_ab() == b"ab"  # Nothing else is possible.
    lengths[0] = -1
    assert after_ab() == b"a"
    rows[0, ord("x")] = -1
    assert after_ab() == b"xb"
    rows[1, ord("y")] = -9
    assert after_ab() == b"ay"


def test_the_only_packet_stands_at_the_limits():
    sampler = PacketSampler(SamplingParams(), 4096, max_cycle=256)
    sampler.reset([b"a" * 300] * 600)
    assert sampler.step(*spelling(b"a" * 300, 4096)) == b"a" * 300
    assert len(sampler.state_dict()["recent"]) == 511


def test_a_prompts_packets_count_towards_a_cycle():
    prompt = Atomizer(max_span_bytes=4).encode_bytes(b"one two one ")
    sampler, logits = PacketSampler(GREEDY, 4, max_cycle=2), spelling(b"two ", rest=-9.0)
    sampler.reset(prompt)
    assert [each.payload for each in prompt] == [b"one ", b"two ", b"one "]
    assert sampler.step(*logits) != b"two "
    sampler.reset("one two one ")
    assert sampler.step(*logits) == b"two "


# UTF-8.


def test_the_automaton_spells_exactly_the_characters():
    allowed, moves = utf8.automaton(np.ones(256, np.bool_))

    def endings(state):
        for byte in np.flatnonzero(allowed[state]).tolist():
            rests = after[moves[state, byte]] if moves[state, byte] else [b""]
            yield from map(bytes([byte]).__add__, rests)

    after = {}
    for state in range(1, len(allowed)):
        after[state] = list(endings(state))
        assert set(map(len, after[state])) == {utf8.MISSING_BYTES[state]}
    points = [*range(0xD800), *range(0xE000, 0x110000)]
    assert b"".join(endings(0)) == "".join(map(chr, points)).encode()


@pytest.mark.parametrize("byte_fields", BYTE_FIELDS, ids=str)
@pytest.mark.parametrize("longest", [1, 2, 3, 32])
def test_the_stream_is_utf8_and_can_end_on_a_character(byte_fields, longest):
    params = SamplingParams(seed=3, **byte_fields)
    sampler = PacketSampler(params, longest, valid_utf8=True, max_cycle=2)
    decoder, left_open = codecs.getincrementaldecoder("utf-8")(), 0
    for step in range(300):
        logits = random_logits(step, longest)
        decoder.decode(sampler.step(*logits))
        assert bool(sampler.missing_bytes) == bool(decoder.getstate()[0])
        if step % 10 == 0 and sampler.missing_bytes:
            left_open += 1
            for _ in range(-(-sampler.missing_bytes // longest)):
                decoder.decode(sampler.step(*logits, finish=True))
            assert decoder.decode(b"", final=True) == ""
    assert left_open


@pytest.mark.parametrize(
    ("prompt", "missing"),
    [
        ("€", 0),
        (b"", 0),
        (b"a\xe2", 2),
        (bytearray(b"\xff\xe2\x82"), 1),
        ([b"\xf0", b"\x9f", b"\x98"], 1),
        (b"\xf0\x9f\x98\x80", 0),
        (b"\xe2\xf4", 3),
        (b"\xed\xa0", 0),
        (b"\xc0", 0),
        (b"\x80\x80\x80", 0),
    ],
)
def test_a_prompt_may_leave_a_character_open(prompt, missing):
    sampler = PacketSampler(GREEDY, 4, valid_utf8=True)
    sampler.reset(prompt)
    assert sampler.missing_bytes == missing
    packet = sampler.step(*spelling(b"abcd", rest=-9.0))
    assert packet == b"\x80" * missing + b"abcd"[missing:]


def test_finish_cuts_back_or_else_goes_on():
    sampler = PacketSampler(GREEDY, 4, valid_utf8=True)
    assert sampler.step(*spelling(b"a\xe2\x82"), finish=True) == b"a"
    lengths, rows = spelling(b"\xe2")[0], spelling(b"\xe2\x82\xacx")[1]
    assert sampler.step(lengths, rows, finish=True) == "€".encode()


# State.


@pytest.mark.parametrize("seed", [None, 5])
def test_a_run_resumes_from_any_step(seed):
    params = SamplingParams(seed=seed, top_k=2, logit_bias={1: -math.inf}, mask_ranges=[(2, 9)])
    sampler, logits = PacketSampler(params, 2, **EVERY_OPTION), random_logits(0, 2)
    for _ in range(20):
        loaded = PacketSampler(GREEDY, 2)
        loaded.load_state_dict(json.loads(json.dumps(sampler.state_dict())))
        copies = [loaded, pickle.loads(pickle.dumps(sampler)), copy.copy(sampler)]
        expected = [sampler.step(*logits) for _ in range(5)]
        assert [[each.step(*logits) for _ in range(5)] for each in copies] == [expected] * 3


def is_interrupted(change, sampler, moment):
    """Raises KeyboardInterrupt before the bytecode of this number, among those of packet code."""
    bytecodes = itertools.count()

    def trace(frame, event, _):
        if not re.match(r"atom_fast\..*packet", frame.f_globals["__name__"]):
            return None
        frame.f_trace_opcodes = True
        if event == "opcode" and next(bytecodes) == moment:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        change(sampler)
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


OTHER_STATE = PacketSampler(SamplingParams(top_k=2, seed=9), 4).state_dict()
CHANGES = {
    "step": lambda sampler: sampler.step(*spelling(b"\x82\xac\xc3")),
    "finishing step": lambda sampler: sampler.step(*spelling(b"\x82\xac\xc3"), finish=True),
    "reset": lambda sampler: sampler.reset([b"x", b"\xf0"]),
    "load_state_dict": lambda sampler: sampler.load_state_dict(OTHER_STATE),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_ctrl_c_at_any_bytecode_leaves_the_sampler_as_it_was(change):
    sampler = PacketSampler(SamplingParams(seed=1), 4, **EVERY_OPTION)
    sampler.reset([b"a", b"b", b"c", b"d"])
    sampler.step(*spelling(b"\xe2"))
    changed = copy.copy(sampler)
    change(changed)
    before, moment = sampler.state_dict(), 0
    while is_interrupted(change, sampler, moment) and sampler.state_dict() == before:
        assert sampler.missing_bytes == 2
        moment += 1
    assert sampler.state_dict() == changed.state_dict() != before
    assert run(sampler, 3) == run(changed, 3)
    # The change came with only returns left, where Python handles no signal.
    sampler.load_state_dict(before)
    assert moment > 20
    assert not is_interrupted(change, sampler, moment + 5)


def test_checkpoints_hold_no_private_name():
    sampler, file = PacketSampler(SamplingParams(), 4, **EVERY_OPTION), io.BytesIO()
    assert b"decoding" not in pickle.dumps(sampler)
    torch.save(sampler.state_dict(), file)
    file.seek(0)
    assert torch.load(file, weights_only=True) == sampler.state_dict()


def test_reset_repeats_a_seed_and_draws_a_missing_one():
    seeded = PacketSampler(SamplingParams(seed=1), 4, **EVERY_OPTION)
    first = run(seeded, 10)
    seeded.reset()
    assert run(seeded, 10) == first
    torch.manual_seed(0)
    unseeded = PacketSampler(SamplingParams(), 4)
    first = run(unseeded, 10)
    unseeded.reset()
    assert run(unseeded, 10) != first
    torch.manual_seed(0)
    unseeded.reset()
    assert run(unseeded, 10) == first


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": "packet-sampler-v2"}, "packet-sampler-v2"),
        ({"max_span_bytes": 8}, "max_span_bytes 8"),
        ({"params": {"ban_window": 2}}, "ban_window"),
        ({"params": {"logit_bias": {256: 1}}}, "logit_bias"),
        ({"params": None}, "params"),
        ({"seed": -1}, "seed"),
        ({"step": 2**63 - 1}, "step"),
        ({"unfinished": "80"}, "unfinished"),
        ({"recent": ["xy"]}, "recent"),
        ({"recent": ["00"] * 99}, "recent"),
        ({"recent": ...}, "no 'recent'"),
    ],
)
def test_a_bad_state_is_refused_whole(change, message):
    sampler = PacketSampler(GREEDY, 4)
    before = sampler.state_dict()
    state = PacketSampler(SamplingParams(), 4, **EVERY_OPTION).state_dict() | change
    with pytest.raises((TypeError, ValueError), match=message):
        sampler.load_state_dict({key: value for key, value in state.items() if value is not ...})
    assert sampler.state_dict() == before


# Inputs.


class Elsewhere(torch.Tensor):
    """Stands for a tensor of another device: only a copy of it may be read."""

    is_cpu = False

    def data_ptr(self):
        raise AssertionError("read in place")

    def cpu(self):
        return self.as_subclass(torch.Tensor).clone()


def unaligned(tensor):
    data = bytearray(b"\0" + tensor.view(torch.uint8).numpy().tobytes())
    return torch.frombuffer(data, dtype=tensor.dtype, offset=1).view(tensor.shape)


LAYOUTS = {
    "negated view": lambda each: torch._neg_view(-each),
    "every other": lambda each: each.repeat_interleave(2, -1)[..., ::2],
    "transposed": lambda each: each.t().contiguous().t(),
    "padded": lambda each: torch.cat([each, each * math.nan], -1)[..., : each.shape[-1]],
    "unaligned": unaligned,
    "requires_grad": lambda each: each.clone().requires_grad_() * 1,
    "parameter": torch.nn.Parameter,
    "another device": lambda each: each.as_subclass(Elsewhere),
    **({"cuda": torch.Tensor.cuda} if torch.cuda.is_available() else {}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_any_layout_draws_as_its_float32_copy(isa, layout, dtype):
    plain, other = (PacketSampler(SamplingParams(seed=2), 37, **EVERY_OPTION) for _ in range(2))
    for seed in range(5):
        logits = [each.to(dtype) for each in random_logits(seed, 37)]
        expected = plain.step(*(each.float().clone() for each in logits))
        assert other.step(*map(LAYOUTS[layout], logits)) == expected


def test_expanded_logits_of_two_types_are_read_and_not_written():
    lengths, rows = torch.zeros(()).half().expand(4), torch.zeros(()).expand(4, 256)
    plain, other = (PacketSampler(SamplingParams(seed=2), 4, **EVERY_OPTION) for _ in range(2))
    assert other.step(lengths, rows) == plain.step(torch.zeros(4), torch.zeros(4, 256))
    assert not rows.any()


@pytest.mark.parametrize("fields", [{}, {"temperature": 0}, {"top_p": 0.5}])
@pytest.mark.parametrize(
    ("which", "place", "value", "message"),
    [
        (0, 0, math.nan, r"length_logits has NaN or \+inf"),
        (0, 3, math.inf, r"length_logits has NaN or \+inf"),
        (0, ..., -math.inf, "length_logits allows no length"),
        (1, (2, 65), math.nan, r"byte_logits\[2\] has NaN or \+inf"),
        (1, (1, 0x80), math.inf, r"byte_logits\[1\] has NaN or \+inf"),
        (1, 2, -math.inf, r"byte_logits\[2\] allows no byte"),
        (1, (1, 0xA9), -math.inf, r"byte_logits\[1\] allows no byte"),
    ],
)
def test_a_failed_step_names_its_row_and_changes_nothing(isa, fields, which, place, value, message):
    sampler = PacketSampler(SamplingParams(**fields), 4, **EVERY_OPTION)
    sampler.step(*spelling(b"a"))
    before, logits = sampler.state_dict(), spelling(b"\xc3\xa9\xc3")
    logits[which][place] = value
    with pytest.raises(SamplingError, match=message):
        sampler.step(*logits)
    assert sampler.state_dict() == before


def test_nan_that_only_a_redraw_meets_changes_nothing():
    sampler = PacketSampler(GREEDY, 4, max_cycle=1)
    lengths, rows = spelling(b"a")
    lengths[1], rows[1] = -1, math.nan
    sampler.step(lengths, rows)
    before = sampler.state_dict()
    with pytest.raises(SamplingError, match=r"byte_logits\[1\] has NaN"):
        sampler.step(lengths, rows)
    assert sampler.state_dict() == before


def test_nan_under_a_mask_or_past_the_length_is_not_read(isa):
    lengths, rows = spelling(b"ab")
    rows[2:] = rows[0, 1] = rows[1, 0xFF] = math.nan
    sampler = PacketSampler(SamplingParams(mask_ranges=[(1, 1)]), 4, valid_utf8=True)
    assert sampler.step(lengths, rows) == b"ab"


REFUSED = {
    "forced": {0: 1},
    "repetition_penalty": 1.1,
    "frequency_penalty": 0.1,
    "presence_penalty": 0.1,
    "penalty_window": 8,
    "ban_window": 1,
    "no_repeat_ngram": 2,
    "bad_words": [[1]],
    "stop_tokens": [1],
    "min_tokens": 1,
    **dict.fromkeys(("dry_multiplier", "dry_base", "dry_allowed_length", "dry_window"), 1),
    **dict.fromkeys(("top_n_sigma", "xtc_probability", "xtc_threshold", "thinking_budget"), 1),
    **dict.fromkeys(("dry_breakers", "thinking_start", "thinking_end"), (1,)),
}


def test_every_parameter_is_used_or_refused_by_name():
    used = {name for fields in FILTERS + BYTE_FIELDS for name in fields}
    assert {*used, *REFUSED, "seed"} == set(DECLARATIONS)
    for name, value in REFUSED.items():
        with pytest.raises(ValueError, match=f"cannot use {name}:"):
            PacketSampler(SamplingParams(**{name: value}), 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"params": {}}, "params must be SamplingParams"),
        ({"max_span_bytes": 0}, "max_span_bytes must be 1 to 4,096"),
        ({"max_span_bytes": 4097}, "max_span_bytes must be 1 to 4,096"),
        ({"unprintable_penalty": -1}, "unprintable_penalty"),
        ({"unprintable_penalty": math.nan}, "unprintable_penalty"),
        ({"max_cycle": 257}, "max_cycle must be 0 to 256"),
        ({"max_cycle": True}, "max_cycle must be an integer"),
        ({"valid_utf8": "yes"}, "valid_utf8"),
        ({"params": SamplingParams(allowed_tokens=[256])}, "allowed_tokens must be 0 to 255"),
        ({"params": SamplingParams(mask_ranges=[(0, 255)])}, "leave no byte"),
        ({"params": SamplingParams(allowed_tokens=[0xC3]), "valid_utf8": True}, "no character"),
    ],
)
def test_bad_settings_are_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        PacketSampler(**{"params": GREEDY, "max_span_bytes": 4, **arguments})


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_bad_calls_are_refused():
    sampler, (lengths, rows) = PacketSampler(GREEDY, 4), spelling(b"a")
    nested = torch.nested.as_nested_tensor(list(rows))
    for arguments, message in [
        ((lengths[None], rows), r"length_logits must have shape \[4\]"),
        ((lengths, rows[:3]), r"byte_logits must have shape \[4, 256\]"),
        ((lengths.numpy(), rows), "length_logits must be a torch tensor"),
        ((lengths, rows.double()), "byte_logits must be torch.float32"),
        ((lengths, rows.to_sparse()), "byte_logits must be a dense tensor"),
        ((lengths, nested), "byte_logits must be a dense tensor"),
        ((lengths, rows.to("meta")), "byte_logits is on the meta device"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            sampler.step(*arguments)
    with pytest.raises(ValueError, match=r"finish needs .* valid_utf8"):
        sampler.step(lengths, rows, finish=True)
    with pytest.raises(TypeError, match="prompt must be a packet or bytes, not int"):
        sampler.reset([97])
    assert sampler.state_dict()["step"] == 0
