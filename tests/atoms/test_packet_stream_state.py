"""Saved streams: what they hold, what they refuse, and what it costs to load one."""

import copy
import hashlib
import json
import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch

from atom_fast import Atomizer, PacketStream, _migrations
from atom_fast.atoms import _stream, _stream_files
from tests.atoms.support import TEXT, flip_a_byte
from tests.atoms.test_packet_stream import first, written

RECORDED = Path(__file__).parents[1] / "data" / "packet-stream-v1-state.json"
CONTENTS = [TEXT.encode(), b"", TEXT.upper().encode() * 700]


@pytest.fixture
def folder(tmp_path):
    written(tmp_path / "text", CONTENTS)
    return tmp_path / "text"


def under_way(folder, count=15, **options):
    stream = PacketStream(folder, Atomizer(), **options)
    first(stream.pairs(), count)
    return stream


def resumed(folder, state, **options):
    stream = PacketStream(folder, Atomizer(), **options)
    stream.load_state_dict(state)
    return stream


@pytest.fixture
def reads(monkeypatch):
    """The size of each read from a file."""
    sizes, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda *call: sizes.append(call[1]) or pread(*call))
    return sizes


def test_a_state_is_small_and_plain(folder, tmp_path):
    stream = under_way(folder)
    state = stream.state_dict()
    torch.save(state, tmp_path / "state.pt")
    assert torch.load(tmp_path / "state.pt", weights_only=True) == state
    assert json.loads(json.dumps(state)) == state
    assert len(json.dumps(state)) < 1200
    assert str(tmp_path) not in json.dumps(state)
    state["files"].clear()
    assert len(stream.state_dict()["files"]) == 3


def test_the_way_to_a_position_does_not_change_the_state(folder):
    skipped, batched = PacketStream(folder, Atomizer()), PacketStream(folder, Atomizer())
    skipped.skip(6000)
    first(batched.batches(2000), 3)
    assert skipped.state_dict() == batched.state_dict() == under_way(folder, 6000).state_dict()


@pytest.mark.parametrize("version", ["packet-stream-v1", "packet-stream-v2"])
def test_a_recorded_state_goes_on_as_it_did(folder, version):
    recorded = json.loads(RECORDED.with_name(f"{version}-state.json").read_text(encoding="utf-8"))
    assert recorded["state"]["version"] == version
    packets = first(resumed(folder, recorded["state"], loop=True), 500)
    assert [[p.start, p.payload.hex()] for p in packets[:3]] == recorded["next"]
    assert packets == first(under_way(folder, recorded["state"]["packet_count"], loop=True), 500)


def test_loading_moves_iterators_that_are_under_way(folder):
    stream = under_way(folder)
    state, pairs, batches = stream.state_dict(), stream.pairs(), stream.batches(4)
    before = first(pairs, 3), list(next(batches))
    stream.load_state_dict(state)
    assert (first(pairs, 3), list(next(batches))) == before


def test_a_finished_stream_stays_finished_unless_it_now_loops(folder):
    stream = PacketStream(folder, Atomizer())
    count = stream.skip(10**9)
    assert list(resumed(folder, stream.state_dict())) == []
    looping = under_way(folder, count, loop=True)
    assert first(resumed(folder, stream.state_dict(), loop=True), 9) == first(looping, 9)
    with pytest.raises(ValueError, match="loop=True"):
        resumed(folder, looping.state_dict())


def test_loading_reads_one_chunk_wherever_the_stream_stood(tmp_path, reads):
    files = written(tmp_path, [TEXT.encode() * 20_000])
    stream = PacketStream(files, Atomizer(), loop=True)
    for count in (1, 100_000, 1_000_000):
        stream.skip(count)
        state = stream.state_dict()
        reads.clear()
        loaded = resumed(files, state, loop=True)
        assert loaded.state_dict() == stream.state_dict() == state
        assert sum(reads) <= _stream._CHUNK
        assert next(loaded) == next(stream)


def test_a_copy_resumes_however_it_is_named(folder, tmp_path):
    stream = under_way(folder)
    state, expected = stream.state_dict(), first(stream, 20)
    other = shutil.copytree(folder, tmp_path / "else[where]", copy_function=shutil.copy)
    moved = folder.rename(tmp_path / "moved")
    for sources in (other, sorted(other.iterdir()), moved, f"{moved}/*.txt"):
        assert first(resumed(sources, state), 20) == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda folder: flip_a_byte(folder / "00.txt", 3), r"\(changed: \S*00\.txt\)"),
        (lambda folder: flip_a_byte(folder / "02.txt", 90_000), r"\(changed: \S*02\.txt\)"),
        (lambda folder: (folder / "01.txt").write_text("x"), r"\(changed: \S*01\.txt\)"),
        (lambda folder: (folder / "01.txt").unlink(), r"\(missing: 01\.txt\)"),
        (lambda folder: (folder / "a \x1b.txt").touch(), r"\(added: a \\x1b\.txt\)"),
        (lambda folder: (folder / "00.txt").rename(folder / "0"), r"missing: 00\.txt; added: 0\)"),
        (lambda folder: [(folder / name).touch() for name in "abcdefg"], "d, e and 2 more"),
    ],
)
def test_other_files_are_refused_by_name(folder, change, message):
    state = under_way(folder).state_dict()
    change(folder)
    with pytest.raises(ValueError, match=message):
        resumed(folder, state)


def test_another_order_is_refused(folder):
    with pytest.raises(ValueError, match=r"reordered: 02\.txt, 00\.txt"):
        resumed(sorted(folder.iterdir(), reverse=True), under_way(folder).state_dict())


def test_a_stream_notices_a_change_since_its_own_state(folder):
    stream = under_way(folder)
    state = stream.state_dict()
    flip_a_byte(folder / "00.txt", 3)
    with pytest.raises(ValueError, match=r"00\.txt"):
        stream.load_state_dict(state)


def test_a_large_file_is_read_again_once_it_was_touched(tmp_path):
    [path] = written(tmp_path, [TEXT.encode() * 20_000])
    state = under_way(path).state_dict()
    os.utime(path, (1, 1))
    assert next(resumed(path, state)) == next(under_way(path))
    flip_a_byte(path, 3_000_000)
    with pytest.raises(ValueError, match=r"changed: \S*00\.txt"):
        resumed(path, state)


@pytest.mark.slow
def test_every_byte_of_a_file_over_a_gibibyte_counts(tmp_path):
    with (tmp_path / "huge").open("wb", buffering=0) as file:
        file.truncate((1 << 30) + (1 << 20))  # Sparse.
        state = PacketStream(tmp_path, Atomizer()).state_dict()
        os.pwrite(file.fileno(), b"x", 70_000)
    with pytest.raises(ValueError, match="changed"):
        resumed(tmp_path, state)


def test_a_recorded_state_keeps_the_files_that_it_had(folder):
    state = json.loads(RECORDED.read_text(encoding="utf-8"))["state"]
    expected = first(under_way(folder, state["packet_count"], loop=True), 9000)
    for name in ("authors", "LICENSE"):
        (folder / name).write_text("That version passed over these names.")
    stream = resumed(folder, state, loop=True)
    again = resumed(folder, pickle.loads(pickle.dumps(stream)).state_dict(), loop=True)
    assert first(stream, 9000) == first(again, 9000) == expected
    flip_a_byte(folder / "02.txt", 90_000)
    with pytest.raises(ValueError, match=r"changed: \S*02\.txt"):
        resumed(folder, state, loop=True)
    (folder / "apples").touch()
    with pytest.raises(ValueError, match=r"\(added: apples\)"):
        resumed(folder, state, loop=True)


def test_the_sampled_digests_of_the_first_version_are_checked(tmp_path, monkeypatch):
    monkeypatch.setattr(_migrations, "_SAMPLED_BYTES", 2 << 16)
    blocks = [bytes([letter]) * 65536 for letter in b"abcdef"]
    [path] = written(tmp_path, [b"".join(blocks)])
    sampled = hashlib.sha256(blocks[0] + blocks[3] + blocks[5]).hexdigest()[:16]
    stream = under_way(path)
    state = stream.state_dict() | {"version": "packet-stream-v1"}
    state["files"] = [f"{6 << 16} {sampled} 1-2-3 00.txt"]
    assert resumed(path, state).state_dict()["files"] == stream.state_dict()["files"]
    flip_a_byte(path, 3 << 16)
    with pytest.raises(ValueError, match="changed"):
        resumed(path, state)


def test_a_stream_that_was_saved_over_several_splits_resumes(tmp_path):
    files = [tmp_path / name for name in ("train.txt", "val.txt")]
    for path in files:
        path.write_text(TEXT)
    stream = under_way(files, 3)
    assert list(resumed(tmp_path, stream.state_dict())) == list(stream)


@pytest.mark.parametrize(
    "setting", [{"max_span_bytes": 31}, {"phase_period": 255.0}, {"pack_mode": "eager"}]
)
def test_other_settings_are_refused(folder, setting):
    [(name, value)] = setting.items()
    with pytest.raises(ValueError, match=f"has {name}=.*, but the atomizer has {value!r}"):
        PacketStream(folder, Atomizer(**setting)).load_state_dict(under_way(folder).state_dict())


def test_a_damaged_state_leaves_the_stream_where_it_is(folder):
    stream, good = under_way(folder, 3), under_way(folder).state_dict()
    damaged = [None, Atomizer().state_dict(), {**good, "version": "packet-stream-v9"}]
    damaged += [{key: good[key] for key in good if key != name} for name in good]
    damaged += [{**good, "packet_count": count} for count in (10**6, 10**15)]
    flags = ("loop", "began_as_v1")
    for value in (None, -1, "x", [1], 2**70):
        damaged += [{**good, name: value} for name in good if name not in flags]
        damaged += [{**good, "mark": {**good["mark"], name: value}} for name in good["mark"]]
    damaged += [{**good, "mark": {**good["mark"], name: 10**7}} for name in ("file", "offset")]
    for state in damaged:
        with pytest.raises((TypeError, ValueError)):
            stream.load_state_dict(state)
    assert first(stream, 9) == first(under_way(folder, 3), 9)


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_clone_goes_on_by_itself(folder, monkeypatch, clone):
    monkeypatch.chdir(folder.parent)
    stream = under_way("text", loop=True)
    stream.note = "mine"
    monkeypatch.chdir(folder)
    other = clone(stream)
    assert first(other, 300) == first(stream, 300)
    assert (other.note, repr(other)) == ("mine", repr(stream))


def test_a_pickle_names_nothing_private_and_checks_the_files(folder):
    stored = pickle.dumps(under_way(folder))
    assert b"atom_fast.atoms" not in stored
    flip_a_byte(folder / "00.txt", 3)
    with pytest.raises(ValueError, match=r"00\.txt"):
        pickle.loads(stored)


def test_a_pending_soft_cut_is_kept(tmp_path):
    files, atomizer = written(tmp_path, [b"1" * 60]), Atomizer()
    atomizer.encode_bytes(b"abc1", flush=False)
    stream = PacketStream(files, atomizer)
    loaded = resumed(files, stream.state_dict())
    assert [each.length for each in stream] == [each.length for each in loaded] == [4, 32, 28]


def test_an_edit_that_restores_the_time_is_found_in_files_known_by_stamps(folder, monkeypatch):
    monkeypatch.setattr(_stream_files, "_QUICKLY_HASHED", 0)
    state, path = under_way(folder).state_dict(), folder / "02.txt"
    flip_a_byte(path, 90_000)
    with pytest.raises(ValueError, match=r"changed: \S*02\.txt"):
        resumed(folder, state)


def test_a_folder_with_links_resumes_from_a_copy_without(folder, tmp_path):
    os.link(folder / "00.txt", folder / "hard.txt")
    (folder / "soft.txt").symlink_to("00.txt")
    stream = under_way(folder)
    assert list(resumed(shutil.copytree(folder, tmp_path / "copy"), stream.state_dict())) == list(
        stream
    )
