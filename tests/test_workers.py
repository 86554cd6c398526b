"""Public values cross to other processes and back, whichever way those are started."""

import copy
import dataclasses
import io
import multiprocessing
import pickle
import resource
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from atom_fast import Atomizer, AtomPacket
from tests.release.specimens import DATA, SPECIMENS, TEXT, observed

PATIENCE = 120


def _made():
    """Readers with a position refuse to run in a worker, which their own tests show."""
    readers = ("CorpusLanes", "PacketStream")
    return {name: make() for name, (make, _) in SPECIMENS.items() if name not in readers}


def _observed(specimens):
    return {name: observed(name, each) for name, each in specimens.items()}


class Echo(Dataset):
    """Its one item is what it holds, with what a copy of that does in the worker."""

    def __init__(self, specimens, states):
        self.specimens, self.states = specimens, states

    def __len__(self):
        return 1

    def __getitem__(self, _):
        return self.specimens, self.states, _observed(copy.deepcopy(self.specimens))


def _as_it_is(item):
    return item


@pytest.fixture(scope="module")
def specimens():
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(DATA)
        made = _made()
        yield made, _observed(copy.deepcopy(made))


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_every_class_goes_to_a_worker_and_back(method, specimens):
    made, expected = specimens
    states = {name: made[name].state_dict() for name in ("Atomizer", "Sampler")}
    loader = DataLoader(
        Echo(made, states),
        batch_size=None,
        collate_fn=_as_it_is,
        num_workers=1,
        multiprocessing_context=method,
        timeout=PATIENCE,
    )
    [(returned, returned_states, in_worker)] = loader
    assert in_worker == expected
    assert _observed(returned) == expected
    for name, state in returned_states.items():
        returned[name].load_state_dict(state)
        assert observed(name, returned[name]) == expected[name]
    assert _observed(copy.deepcopy(made)) == expected


class Many(Dataset):
    def __init__(self, name):
        self.name = name

    def __len__(self):
        return 300

    def __getitem__(self, _):
        return SPECIMENS[self.name][0]()


@pytest.fixture
def few_files():
    """A worker inherits the limit, which is well below a file for each of `Many`'s items."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def _loaded(dataset, **options):
    return list(
        DataLoader(dataset, num_workers=1, multiprocessing_context="fork", timeout=20, **options)
    )


@pytest.mark.usefixtures("few_files")
def test_more_packets_than_open_files_arrive_as_one_item():
    packets = Atomizer(1).encode("ferry" * 300)
    assert _loaded([packets], batch_size=None) == [packets]


@pytest.mark.usefixtures("few_files")
@pytest.mark.parametrize(
    ("name", "batch_size"),
    [
        *((name, size) for name in ("AtomPacket", "AtomBatch", "Spans") for size in (None, 250)),
        ("Atomizer", None),
        ("SamplingError", None),
    ],
)
def test_more_items_than_open_files_arrive(name, batch_size):
    arrived = _loaded(Many(name), batch_size=batch_size)
    if batch_size:
        assert list(map(len, arrived)) == [250, 50]
        arrived = arrived[0] + arrived[1]
    assert len(arrived) == 300
    assert observed(name, arrived[-1]) == observed(name, SPECIMENS[name][0]())


def _sent(value):
    return pickle.loads(ForkingPickler.dumps(value))


def _send_and_leave(connection):
    connection.send([SPECIMENS[name][0]() for name in ("AtomPacket", "Spans", "SamplingError")])


def test_a_result_outlives_its_sender():
    here, there = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=_send_and_leave, args=(there,))
    child.start()
    child.join(PATIENCE)
    assert child.exitcode == 0
    for each in here.recv():
        name = type(each).__name__
        assert observed(name, each) == observed(name, SPECIMENS[name][0]())


def test_a_reused_buffer_is_neither_shared_nor_sent_whole():
    out = torch.zeros(1000, 320)
    batch = Atomizer().atomize(TEXT, out=out)
    assert len(ForkingPickler.dumps(batch)) < 2 * batch.features.nbytes
    arrived = _sent(batch)
    Atomizer().atomize("Something else", out=out)
    assert not out.is_shared()
    assert list(arrived) == Atomizer().encode(TEXT)


def test_only_a_large_tensor_goes_through_shared_memory():
    batch = Atomizer(1).atomize("ferry" * 1400)
    arrived = _sent(batch)
    assert (arrived.features.is_shared(), arrived.starts.is_shared()) == (True, False)
    assert torch.equal(arrived.features, Atomizer(1).atomize("ferry" * 1400).features)


def _saved_and_loaded(value, **options):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    with torch.serialization.safe_globals([type(value)]):
        return torch.load(file, weights_only=True, **options)


def _packet_with(features):
    return dataclasses.replace(Atomizer().encode(TEXT)[0], features=features)


@pytest.mark.parametrize("carry", [_sent, copy.deepcopy, _saved_and_loaded])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_features_keep_their_kind(carry, dtype, requires_grad):
    packet = _packet_with(torch.linspace(0, 1, 640, dtype=dtype)[::2].requires_grad_(requires_grad))
    arrived = carry(packet)
    assert arrived == packet
    assert (arrived.features.dtype, arrived.features.requires_grad) == (dtype, requires_grad)
    arrived.features.detach().zero_()
    assert packet.features.any()


def test_torch_still_decides_on_devices_sharing_and_graphs():
    packet = Atomizer().encode(TEXT)[0]
    assert _sent(packet.to("meta")).features.is_meta
    assert _saved_and_loaded(packet, map_location="meta").features.is_meta
    packet.features.share_memory_()
    _sent(packet).features.zero_()
    assert not packet.features.any()
    with pytest.raises(RuntimeError, match="non-leaf"):
        _sent(_packet_with(torch.ones(320, requires_grad=True) * 2))


@dataclasses.dataclass(frozen=True, eq=False)
class Labelled(AtomPacket):
    label: str = ""


def test_a_subclass_is_sent_as_a_copy_too():
    packet = Labelled(**dataclasses.asdict(Atomizer().encode(TEXT)[0]), label="article")
    arrived = _sent(packet)
    assert (type(arrived), arrived.label, arrived) == (Labelled, "article", packet)
    assert not packet.features.is_shared()
