"""PacketStream gives its twin's packets, however the files are cut into chunks."""

import itertools
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from atom_fast import Atomizer, PacketStream, reference
from atom_fast.atoms import _stream, _stream_files
from atom_fast.reference import packet_stream as twin
from tests.atoms.support import (
    TEXT,
    assert_features_follow_format,
    assert_same_bits,
    awkward_bytes,
    features_of,
    fields_of,
    flip_a_byte,
    spans_of,
    state_of,
)

each_mode = pytest.mark.parametrize("mode", ["linguistic", "eager"])


def written(folder, contents):
    folder.mkdir(exist_ok=True)
    paths = [folder / f"{index:02}.txt" for index in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content)
    return paths


def awkward_files(rng, folder, size=200):
    sizes = [0, 1, rng.randint(2, 40), size, size]
    rng.shuffle(sizes)
    return written(folder, [awkward_bytes(rng, each) for each in sizes])


def first(items, count):
    return list(itertools.islice(items, count))


def assert_same_packets(ours, theirs):
    assert fields_of(ours) == fields_of(theirs)
    assert_features_follow_format(features_of(ours), features_of(theirs))


@each_mode
@pytest.mark.parametrize("span", [1, 2, 3, 4, 7, 32, 100, 3000])
@pytest.mark.parametrize("loop", [False, True])
def test_every_form_agrees_with_the_twin(tmp_path, monkeypatch, span, mode, loop):
    rng = random.Random(f"{span} {mode} {loop}")
    files, settings = awkward_files(rng, tmp_path), (span, 100.5, mode)
    three_rounds = 3 * sum(len(Atomizer(*settings).segment(file.read_bytes())) for file in files)
    expected = first(twin.packets(files, reference.Atomizer(*settings), loop), three_rounds)
    most = len(expected) if loop else None
    for chunk in (1, 2, 5, 64, 200, 1 << 17):
        monkeypatch.setattr(_stream, "_CHUNK", chunk)
        packets, pairs, batches = (
            PacketStream(tmp_path, Atomizer(*settings), loop=loop) for _ in range(3)
        )
        assert_same_packets(first(packets, most), expected)

        wanted = list(twin.pairs(iter(expected)))
        found = first(pairs.pairs(), most and len(wanted))
        assert list(map(fields_of, found)) == list(map(fields_of, wanted))

        size = rng.choice([1, 2, 9, 40])
        overlap = rng.choice([0, size // 2, min(1, size - 1)])
        wanted = list(twin.batches(iter(expected), size, overlap))[: -1 if loop else None]
        found = first(batches.batches(size, overlap=overlap), most and len(wanted))
        assert list(map(spans_of, found)) == list(map(spans_of, wanted))
        for ours, theirs in zip(found, wanted, strict=True):
            assert fields_of(ours) == fields_of(theirs)
            assert_features_follow_format(ours.features, theirs.features)


@each_mode
@pytest.mark.parametrize("span", [1, 4, 32])
def test_any_mix_of_forms_and_resumes_gives_the_same_bits(tmp_path, monkeypatch, span, mode, isa):
    rng = random.Random(f"{span} {mode}")
    files, whole = awkward_files(rng, tmp_path, 1500), Atomizer(span, pack_mode=mode)
    expected = []
    while len(expected) < 6000:
        expected += [p for file in files for p in whole.encode_bytes(file.read_bytes(), False)]

    stream, at = PacketStream(files, Atomizer(span, pack_mode=mode), loop=True), 0
    for _ in range(150):
        monkeypatch.setattr(_stream, "_CHUNK", rng.choice([1, 3, 50, 1000]))
        monkeypatch.setattr(_stream, "_AHEAD", rng.choice([2, 5, 256]))
        count, form = rng.randint(1, 30), rng.randrange(5)
        if form == 0:
            assert first(stream, count) == expected[at : at + count]
        elif form == 1:
            assert first(stream.pairs(), count) == list(twin.pairs(expected[at : at + count + 1]))
        elif form == 2:
            assert stream.skip(count) == count
        else:
            overlap = form - 3
            batch = next(stream.batches(count + overlap, overlap=overlap))
            assert list(batch) == expected[at : at + count + overlap]
            assert_same_bits(batch.features, features_of(expected[at : at + count + overlap]))
        at += count
        state = stream.state_dict()
        assert state["packet_count"] == at
        if rng.random() < 0.5:
            stream = PacketStream(files, Atomizer(span, pack_mode=mode), loop=True)
            stream.load_state_dict(json.loads(json.dumps(state)))


def test_a_resume_keeps_a_span_that_was_full_before_it_began(tmp_path):
    [path] = written(tmp_path, ["a,🚢b\n".encode() * 3])
    expected = Atomizer(4).encode_bytes(path.read_bytes())
    assert [packet.text for packet in Atomizer(4).encode("a,🚢b")] == ["a,", "🚢b"]
    assert [packet.text for packet in Atomizer(4).encode("🚢b")] == ["🚢", "b"]
    for count in range(len(expected) + 1):
        stream, resumed = PacketStream(path, Atomizer(4)), PacketStream(path, Atomizer(4))
        stream.skip(count)
        resumed.load_state_dict(stream.state_dict())
        assert list(resumed) == expected[count:]


@pytest.mark.parametrize("size", [1000, 20_000])
def test_many_chunks_and_large_batches(tmp_path, size, isa):
    data = awkward_bytes(random.Random(0), 50_000) * 12
    [path] = written(tmp_path, [data])
    whole, batches = Atomizer().atomize(data), list(PacketStream(path, Atomizer()).batches(size))
    assert [len(batch) for batch in batches] == [size] * (len(whole) // size) + [len(whole) % size]
    assert [span for batch in batches for span in spans_of(batch)] == spans_of(whole)
    assert_same_bits(torch.cat([batch.features for batch in batches]), whole.features)


def test_it_flushes_each_file_and_never_resets(tmp_path):
    stream = PacketStream(written(tmp_path, [b"one", b"", b"three"]), Atomizer(), loop=True)
    packets = first(stream, 3)
    assert [(p.payload, p.start, p.boundary) for p in packets] == [
        (b"one", 0, "eos"),
        (b"three", 3, "eos"),
        (b"one", 8, "eos"),
    ]
    assert packets[2].features[300] == 5 / 32


@pytest.mark.parametrize(
    "data",
    [b"\xef\xbb\xbfa\r\nb\r", "é\n".encode("utf-16"), b"\x1f\x8b\x00\x1a\xff", b"caf\xe9"],
)
def test_bytes_are_read_as_they_are(tmp_path, data):
    stream = PacketStream(written(tmp_path, [data]), Atomizer())
    assert b"".join(packet.payload for packet in stream) == data


def test_it_goes_on_from_the_atomizer_and_leaves_it_alone(tmp_path):
    files, ours, theirs = written(tmp_path, [TEXT.encode()]), Atomizer(), reference.Atomizer()
    for atomizer in (ours, theirs):
        atomizer.advance("A first line.\nAnd, pen")
    before, stream = state_of(ours), PacketStream(files, ours)
    head = first(stream, 2)
    assert state_of(ours) == before
    ours.max_span_bytes = 3
    ours.encode("Generating in between.")
    assert_same_packets([*head, *stream], list(twin.packets(files, theirs)))


def test_the_ends_of_each_form(tmp_path):
    files = written(tmp_path, [b"abcde"])
    streams = [PacketStream(files, Atomizer(1)) for _ in range(4)]
    assert len(list(streams[0].pairs())) == 4
    assert [packet.payload for packet in streams[0]] == [b"e"]
    assert list(map(len, streams[1].batches(2))) == [2, 2, 1]
    assert list(map(len, streams[2].batches(3, overlap=1))) == [3, 3]
    assert [streams[3].skip(count) for count in (0, 3, 3, 3)] == [0, 3, 2, 0]
    assert list(streams[3]) == list(streams[3].pairs()) == list(streams[3].batches(1)) == []


def test_empty_files(tmp_path):
    files = written(tmp_path, [b"", b""])
    stream = PacketStream(files, Atomizer())
    assert list(stream) == list(stream.pairs()) == list(stream.batches(3)) == []
    with pytest.raises(ValueError, match=r"cannot loop: .*00\.txt is empty"):
        PacketStream(files, Atomizer(), loop=True)


def test_one_packet_pairs_with_itself_in_a_loop(tmp_path):
    stream = PacketStream(written(tmp_path, [b"x"]), Atomizer(), loop=True)
    assert [(a.start, b.start) for a, b in first(stream.pairs(), 2)] == [(0, 1), (1, 2)]


def test_batches_own_their_memory(tmp_path):
    stream = PacketStream(written(tmp_path, [TEXT.encode()]), Atomizer(1))
    one, two = first(stream.batches(10, overlap=1), 2)
    assert one.features.untyped_storage().nbytes() == 10 * 1280
    last = one.features[-1].clone()
    one.features.zero_()
    assert torch.equal(two.features[0], last)


def test_sources_come_in_order_and_tools_files_are_passed_over(tmp_path):
    names = ["a/z.txt", "a.txt", "b10", "b2", "é.md", ".git/x", ".DS_Store", "_SUCCESS"]
    for name in reversed(names):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name, encoding="utf-8")
    (tmp_path / "link").symlink_to(tmp_path / "b2")

    def read(sources):
        return [packet.text for packet in PacketStream(sources, Atomizer())]

    assert read(tmp_path) == [*names[:4], "b2", names[4]]
    assert read(f"{tmp_path}/**/*.txt") == names[:2]
    assert read(tmp_path / name for name in ("b2", "_SUCCESS", "b2")) == ["b2", "_SUCCESS", "b2"]
    assert read({tmp_path / name for name in names[1:5]}) == names[1:5]


def named(folder, names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(name)


@pytest.mark.parametrize(
    "names",
    [
        ["LICENSE", "README", "apples", "authors", "changes"],
        ["night_train.txt", "piano.txt"],
        ["piano.txt", "the_turing_test.txt"],
        ["val_0.txt", "val_1.txt"],
    ],
)
@pytest.mark.parametrize("pattern", ["", "*"])
def test_every_file_is_read_whatever_its_name(tmp_path, names, pattern):
    named(tmp_path, names)
    assert [packet.text for packet in PacketStream(tmp_path / pattern, Atomizer())] == names


@pytest.mark.parametrize(
    "names",
    [
        ["train.txt", "validation.txt"],
        ["wiki.train.raw", "wiki.test.raw"],
        ["train/0.txt", "dev/0.txt"],
        ["corpus.txt", "corpus_val.txt"],
        ["input.txt", "held-out_1.txt"],
    ],
)
def test_held_out_data_beside_other_data_is_read_only_if_named(tmp_path, names):
    named(tmp_path, names)
    for source in (tmp_path, tmp_path / "*"):
        for use in (next, PacketStream.state_dict):
            with pytest.raises(ValueError, match=rf"held-out data \({names[1]}\) .*pass a glob"):
                use(PacketStream(source, Atomizer()))
    stream = PacketStream([tmp_path / name for name in names], Atomizer())
    assert [packet.text for packet in stream] == names


class InAWorker(IterableDataset):
    def __init__(self, read, source):
        self.read, self.source = read, source

    def __iter__(self):
        return self.read(self.source)


def batches_of(stream):
    return stream.batches(2)


def stream_of_its_own(files):
    return PacketStream(files[get_worker_info().id], Atomizer())


@pytest.mark.parametrize("read", [None, PacketStream.pairs, batches_of])
def test_copies_in_data_loader_workers_are_refused(tmp_path, read):
    stream = PacketStream(written(tmp_path, [TEXT.encode()]), Atomizer())
    next(stream)
    dataset = InAWorker(read, stream) if read else stream
    items = iter(DataLoader(dataset, batch_size=None, num_workers=2))
    with pytest.raises(RuntimeError, match="num_workers=0"):
        next(items)
    items._shutdown_workers()  # The traceback would keep them until they are killed.


def test_a_data_loader_with_no_workers_or_with_a_stream_for_each(tmp_path):
    files = written(tmp_path, [b"one", b"two"])
    stream = PacketStream(files, Atomizer())
    for dataset, workers in ((stream, 0), (InAWorker(stream_of_its_own, files), 2)):
        loader = DataLoader(dataset, batch_size=None, num_workers=workers)
        assert [packet.text for packet in loader] == ["one", "two"]
    assert stream.state_dict()["packet_count"] == 2


@pytest.mark.parametrize("quickly_hashed", [0, 1 << 22])
def test_it_goes_on_after_a_touch_and_stops_after_an_edit(tmp_path, monkeypatch, quickly_hashed):
    monkeypatch.setattr(_stream_files, "_QUICKLY_HASHED", quickly_hashed)
    monkeypatch.setattr(_stream, "_CHUNK", 1)
    files = written(tmp_path, [b"abcd", b"efgh"])
    stream = PacketStream(files, Atomizer(1))
    for byte in b"abcd":
        for path in files:
            os.utime(path, (byte, byte))
        assert next(stream).payload[0] == byte
    flip_a_byte(files[1], 3)
    with pytest.raises(ValueError, match=r"01\.txt has changed"):
        next(stream)


def test_bad_arguments(tmp_path):
    files = written(tmp_path / "text", [b"abc"])
    (tmp_path / "empty").mkdir()
    os.mkfifo(tmp_path / "pipe")
    for sources, error, message in [
        (tmp_path / "absent\x1b", FileNotFoundError, r"matches .*absent\\x1b"),
        (tmp_path / "empty", FileNotFoundError, "empty holds no files"),
        (tmp_path / "pipe", ValueError, "pipe is not a regular file"),
        ([], ValueError, "no sources"),
        (5, TypeError, "sources must be a path"),
    ]:
        with pytest.raises(error, match=message):
            PacketStream(sources, Atomizer())
    with pytest.raises(TypeError, match=r"must be an atom_fast\.Atomizer, not .*reference"):
        PacketStream(files, reference.Atomizer())
    with pytest.raises(TypeError, match="loop must be"):
        PacketStream(files, Atomizer(), loop="no")
    stream = PacketStream(files, Atomizer())
    for call, error, message in [
        (lambda: stream.batches(0), ValueError, "size must be"),
        (lambda: stream.batches(2**40), ValueError, "size must be"),
        (lambda: stream.batches(2.0), TypeError, "size must be"),
        (lambda: stream.batches(2, overlap=2), ValueError, "overlap must be"),
        (lambda: stream.skip(-1), ValueError, "count must be"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert next(stream).payload == b"abc"


def test_a_file_that_changes_under_the_stream_is_named_and_nothing_is_lost(tmp_path):
    files = written(tmp_path, [b"ab", b"cd"])
    stream = PacketStream(files, Atomizer(1))
    files[1].write_bytes(b"c")
    with pytest.raises(ValueError, match=r"01\.txt has changed"):
        next(stream.batches(3))
    files[1].write_bytes(b"cd")
    assert b"".join(packet.payload for packet in stream) == b"abcd"


def test_a_packet_without_end_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(_stream, "_MAX_PENDING", 200_000)
    stream = PacketStream(written(tmp_path, [b"ok\n" + b"\x80" * 600_000]), Atomizer())
    assert next(stream).payload == b"ok\n"
    with pytest.raises(ValueError, match=r"00\.txt has a packet of over .* from byte 3 on"):
        next(stream)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_grow_with_the_files(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(1 << 28)  # Sparse.
    script = """
import itertools, sys
from atom_fast import Atomizer, PacketStream
def peak():
    return int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
Atomizer().atomize(bytes(1 << 15)).targets()
before = peak()
stream = PacketStream(sys.argv[1], Atomizer())
stream.skip(3_000_000)
for batch in itertools.islice(stream.batches(1024), 1000):
    batch.targets()
assert sum(1 for _ in itertools.islice(stream.pairs(), 300_000)) == 300_000
print(peak() - before)
"""
    root = Path(__file__).parents[2]
    # Under `make sanitize`, AddressSanitizer would hold on to 256 MB of freed memory.
    env = os.environ | {"ASAN_OPTIONS": os.getenv("ASAN_OPTIONS", "") + ":quarantine_size_mb=0"}
    grown = subprocess.check_output([sys.executable, "-c", script, tmp_path], cwd=root, env=env)
    assert int(grown) < 16_000  # kB, for 138 MB read
