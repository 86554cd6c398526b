"""What code written for ATOM's Atomizer relies on, beyond the values."""

import copy
import dataclasses
import io
import pickle
import subprocess
import sys
import weakref

import pytest
import torch

from atom_fast import Atomizer, AtomPacket, reference
from tests.atoms.support import TEXT, assert_same_bits, features_of, fields_of, state_of

both = pytest.mark.parametrize(
    "kind", [Atomizer, reference.Atomizer], ids=["compiled", "reference"]
)
COPIERS = [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]


class Tagged(Atomizer):
    def __init__(self, tag):
        super().__init__(max_span_bytes=9, phase_period=2.5, pack_mode="eager")
        self.tag = tag


def saved(value) -> io.BytesIO:
    file = io.BytesIO()
    torch.save(value, file)
    return io.BytesIO(file.getvalue())


@both
def test_constants_and_configuration(kind):
    atomizer = kind(16.9, 100, " Eager\n")
    assert atomizer
    assert (kind.VERSION, kind.FEATURE_DIM) == ("atomizer-v1-byte-span", 320)
    assert atomizer.feature_dim == 320
    assert kind._BOUNDARY_CODES == reference.Atomizer._BOUNDARY_CODES
    atomizer.encode_bytes(b"a\nbc", flush=False)
    assert (atomizer._buffer, type(atomizer._buffer)) == (b"bc", bytearray)
    atomizer.reset()
    assert state_of(atomizer) == state_of(kind(16, 100.0, "eager"))
    assert atomizer.max_span_bytes == 16


@both
def test_stream_loses_nothing(kind):
    assert [packet.payload for packet in kind().stream(["a", b"b", "", "é"])] == ["abé".encode()]
    atomizer = kind()
    atomizer.encode_bytes(b"left over", flush=False)
    assert list(atomizer.stream(TEXT)) == kind()(TEXT)


@both
def test_byte_tick_labels(kind):
    atomizer = kind(1)
    active = atomizer.byte_tick_train_labels_active
    assert [active(), active(b"a"), active(b"ab")] == [True, True, False]
    assert atomizer.packet_from_payload(b".").boundary == "max_span"
    atomizer.legacy_gen_labels = True
    assert not active()
    assert atomizer.packet_from_payload(b".").boundary == "punctuation"
    assert not kind(2).byte_tick_train_labels_active()


@both
@pytest.mark.parametrize("duplicate", COPIERS)
@pytest.mark.parametrize(("legacy", "label"), [(True, "punctuation"), (False, "max_span")])
def test_legacy_gen_labels_as_a_keyword(kind, duplicate, legacy, label):
    original = kind(1, legacy_gen_labels=legacy)
    for atomizer in (original, duplicate(original)):
        atomizer.reset()
        atomizer.load_state_dict(kind(1, legacy_gen_labels=not legacy).state_dict())
        assert atomizer.legacy_gen_labels is legacy
        assert atomizer.packet_from_payload(b".").boundary == label


def test_repr_names_legacy_gen_labels_only_when_set():
    settings = "max_span_bytes=1, phase_period=256.0, pack_mode='linguistic'"
    assert repr(Atomizer(1)) == f"Atomizer({settings})"
    legacy = Atomizer(1, legacy_gen_labels=True)
    assert repr(legacy) == f"Atomizer({settings}, legacy_gen_labels=True)"


@both
def test_whole_document_calls_leave_the_stream_alone(kind):
    atomizer = kind()
    atomizer.encode_bytes(b"one\ntw", flush=False)
    before = state_of(atomizer)
    assert atomizer.segment("a\nb").starts.tolist() == [0, 2]
    assert atomizer.atomize_many(["a\nb"])[0].starts.tolist() == [0, 2]
    assert state_of(atomizer) == before


def test_encode_goes_through_a_replaced_encode_bytes():
    atomizer = Atomizer()
    atomizer.encode_bytes = lambda raw, reset=True, flush=True: [raw]
    assert atomizer("é") == ["é".encode()]
    assert list(atomizer.stream(["a"])) == [b"a", b""]


@pytest.mark.parametrize("duplicate", COPIERS)
def test_copies_go_their_own_way(duplicate):
    original = Tagged("mine")
    original.legacy_gen_labels = True
    original.encode_bytes(b"one two thr", flush=False)
    twin = duplicate(original)
    assert (type(twin), twin.tag, twin.legacy_gen_labels) == (Tagged, "mine", True)
    assert twin.encode("ee", reset=False) == original.encode("ee", reset=False)


@pytest.mark.parametrize("pending", [b"", b"half a sp\xc3"])
@pytest.mark.parametrize("kinds", [(Atomizer, reference.Atomizer), (reference.Atomizer, Atomizer)])
def test_states_survive_a_safe_torch_load(pending, kinds):
    source, target = (kind() for kind in kinds)
    source.encode_bytes(b"A line\n" + pending, flush=False)
    target.load_state_dict(torch.load(saved(source.state_dict()), weights_only=True))
    assert state_of(target) == state_of(source)


def test_loading_keeps_the_configuration():
    atomizer = Atomizer(4)
    atomizer.load_state_dict(Atomizer(32, 9.0, "eager").state_dict())
    assert state_of(atomizer) == state_of(Atomizer(4))


def test_context_group_is_live_until_the_next_packet():
    atomizer = Atomizer()
    atomizer.state_dict()["context_group"].fill_(9)
    context = atomizer.context_group
    context[3] = 0.25
    assert atomizer.packet_from_payload(b"a").features[304:].tolist() == context.tolist()
    assert context.tolist() == [0, 0, 0, 0.25] + [0] * 12
    atomizer.context_group = torch.ones(16, dtype=torch.bfloat16)
    atomizer.previous_length, atomizer.packet_count = 16, 7
    features = atomizer.packet_from_payload(b"a").features
    assert (features[300], features[304:].tolist(), atomizer.packet_count) == (0.5, [1] * 16, 8)


def test_packet_is_a_frozen_dataclass():
    packets = Atomizer().encode_bytes(b"caf\xc3\xa9\xff")
    (packet,) = packets
    names = ["payload", "start", "end", "boundary", "level", "phase", "duration", "features"]
    assert (type(packets), type(packet)) == (list, AtomPacket)
    assert list(dataclasses.asdict(packet)) == names
    assert AtomPacket(*dataclasses.astuple(packet)) == packet
    assert (packet.text, packet.length, type(packet.duration)) == ("café\ufffd", 6, float)
    assert (packet.features.shape, packet.features.dtype) == ((320,), torch.float32)
    assert packet.to("meta").features.is_meta
    assert weakref.ref(packet)() is packet
    assert "boundary='eos'" in repr(packet)
    for name in names:
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(packet, name, None)


@pytest.mark.parametrize("duplicate", [*COPIERS, dataclasses.replace])
def test_unread_features_survive_a_copy(duplicate):
    twin = duplicate(Atomizer().encode(TEXT)[2])
    assert_same_bits(twin.features, Atomizer().atomize(TEXT).features[2])


def test_packets_compare_by_value():
    packet, twin = Atomizer()("a")[0], Atomizer()("a")[0]
    assert packet == twin
    assert packet != dataclasses.replace(twin, level=2)
    assert packet != "a"
    twin.features[0] = 5
    assert packet != twin
    assert hash(packet) == hash(twin)


def test_features_are_fixed_when_the_packet_is_emitted():
    atomizer, data = Atomizer(), bytearray(TEXT.encode())
    packets, batch = atomizer.encode_bytes(data), atomizer.atomize(data)
    data[:] = bytes(len(data))
    atomizer.max_span_bytes, atomizer.phase_period = 3, 5.0
    atomizer.encode("something else")
    assert_same_bits(features_of(packets), Atomizer().atomize(TEXT).features)
    assert fields_of(batch) == fields_of(packets)


@pytest.mark.parametrize("method", ["encode", "atomize"])
def test_each_packet_owns_one_row(method):
    packets = getattr(Atomizer(), method)(TEXT * 50)
    packet = packets[1]
    packet.features.fill_(7)
    assert packet.features[0] == 7
    assert packets[0].features.max() == packets[2].features.max() == 1
    assert packet.features.untyped_storage().nbytes() == 320 * 4
    assert len(saved(packet).getvalue()) < 4000
    assert torch.load(saved(packet), weights_only=False) == packet


def test_features_first_read_in_inference_mode_can_be_trained_on():
    (packet,) = Atomizer()("a")
    with torch.inference_mode():
        packet.features.sum()
    torch.nn.Linear(320, 1)(packet.features).backward()


def test_reading_the_features_of_a_damaged_packet_raises():
    with pytest.raises(TypeError, match="only a packet"):
        AtomPacket.features.fget("a")
    assert not hasattr(AtomPacket.__new__(AtomPacket), "features")
    (packet,) = Atomizer()("a")
    with pytest.raises(ValueError, match="not made by an Atomizer"):
        _ = dataclasses.replace(packet, features=b"a").features
    (packet,) = Atomizer()("a")
    object.__setattr__(packet, "payload", "a")
    with pytest.raises(ValueError, match="not made by an Atomizer"):
        _ = packet.features


def test_autograd_notices_that_out_was_reused():
    out = torch.empty(4, 320)
    loss = torch.nn.Linear(320, 1)(Atomizer().atomize("a", out=out).features).sum()
    Atomizer().atomize("b", out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_packages_load_neither_torch_nor_the_extension():
    code = (
        "import sys, atom_fast.atoms, atom_fast.reference\n"
        "assert 'torch' not in sys.modules\n"
        "atom_fast.reference.Atomizer()('a')\n"
        "assert 'atom_fast._native' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_subclass_may_set_attributes_before_it_calls_the_constructor():
    class Early(Atomizer):
        def __init__(self):
            self.max_span_bytes = self.feature_dim
            super().__init__(self.max_span_bytes)

    assert Early().max_span_bytes == Atomizer.feature_dim == 320


def test_pickles_name_no_private_module():
    atomizer = Atomizer()
    stored = pickle.dumps(
        [atomizer, *(f("a") for f in (atomizer, atomizer.atomize, atomizer.segment))]
    )
    assert b"atom_fast.atoms._" not in stored
    assert pickle.loads(stored)[1] == atomizer("a")
