"""The reference keeps the compiled class's promises about bad input and equality."""

from dataclasses import replace

import pytest
import torch

from atom_fast.reference import Atomizer
from tests.atoms.support import state_of


def test_settings_assigned_later_are_as_if_constructed():
    atomizer = Atomizer()
    atomizer.pack_mode = " EAGER"
    assert [packet.text for packet in atomizer.encode("a b c")] == ["a ", "b ", "c"]


@pytest.mark.parametrize(
    "mistake",
    [
        lambda atomizer: setattr(atomizer, "pack_mode", "lazy"),
        lambda atomizer: setattr(atomizer, "max_span_bytes", 0),
        lambda atomizer: atomizer.load_state_dict({"context_group": [0.0] * 3}),
        lambda atomizer: atomizer.load_state_dict({"position": 9, "buffer": [256]}),
        lambda atomizer: atomizer.atomize("a\nb", out=torch.empty(1, 320)),
        lambda atomizer: atomizer.atomize("a", out=torch.empty(1, 320, dtype=torch.float64)),
    ],
)
def test_an_error_changes_nothing(mistake):
    atomizer = Atomizer()
    atomizer.encode_bytes(b"one line\nand a half", flush=False)
    before = state_of(atomizer)
    with pytest.raises(ValueError, match="must"):
        mistake(atomizer)
    assert state_of(atomizer) == before


def test_packets_compare_their_features_and_hash_without_them():
    (packet,), (twin,) = Atomizer().encode("a"), Atomizer().encode("a")
    other = replace(packet, features=packet.features + 1)
    assert packet == twin != other
    assert hash(packet) == hash(other)
