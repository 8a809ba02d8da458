"""A request that waits holds up no other on its connection, with real disks behind the servers."""

import contextlib
import threading
import uuid

import pytest

from blockhaul.export.grains import GRAIN, Grains, map_size
from blockhaul.export.layers import LayeredDisk, Layers
from blockhaul.export.listening import Listening
from blockhaul.export.nvme import Namespace, NvmeTarget, Subsystem
from blockhaul.export.volume_disk import VolumeDisk
from blockhaul.runtime.buffers import KIB, MIB
from tests.export.nbd import rig as nbd
from tests.export.nbd.rig import Gate, MemoryDisk, until
from tests.export.nvme.rig import NQN
from tests.support.nvme import Host
from tests.support.volumes import SparseVolume


class NbdClient:
    def __init__(self, disk, stack):
        (rig := nbd.Rig(stack)).serve(disk)
        self._client = rig.connect()

    def read(self, offset, length):
        return self._client.ask(nbd.READ, offset, length)

    def write(self, offset, length):
        return self._client.ask(nbd.WRITE, offset, data=b"w" * length)

    def reap(self):
        cookie, error, _ = self._client.answer()
        assert not error
        return cookie


class NvmeClient:
    def __init__(self, disk, stack):
        target = NvmeTarget([Subsystem(NQN, [Namespace(disk)])], Listening("127.0.0.1:0"))
        stack.callback(target.close)
        self._queue = stack.enter_context(Host(target.address, NQN)).io_queue()

    def read(self, offset, length):
        return self._queue.start_read(offset // 512, memoryview(bytearray(length)))

    def write(self, offset, length):
        return self._queue.start_write(offset // 512, b"w" * length)

    def reap(self):
        return self._queue.reap().checked()


@pytest.fixture(params=[NbdClient, NvmeClient])
def connect(request):
    with contextlib.ExitStack() as stack:
        yield lambda disk: request.param(disk, stack)


@pytest.mark.parametrize(("kind", "length"), [("write", 512), ("read", 512), ("read", 64 * KIB)])
def test_a_cached_range_that_another_request_holds_is_waited_for_apart(connect, kind, length):
    volume = MemoryDisk(MIB, instant=True)
    volume.before = gate = Gate(lambda *call: call == ("write", 0, 128 * KIB))
    client = connect(VolumeDisk(volume, uuid.uuid4(), writable=True))
    slow = client.write(0, 128 * KIB)
    if isinstance(client, NvmeClient):
        client._queue.wait_until_asked(slow)
    until(lambda: gate.held)
    behind = getattr(client, kind)(0, length)
    assert client.read(512 * KIB, 512) == client.reap()
    gate.open()
    assert {client.reap(), client.reap()} == {slow, behind}


def test_writes_to_a_remote_target_go_together_although_the_snapshot_is_cached(connect):
    remote = MemoryDisk(MIB)
    remote.before = gate = Gate()
    grains = Grains(MIB, SparseVolume(map_size(MIB)), None)
    layers = Layers(MemoryDisk(MIB, instant=True), remote, grains)
    client = connect(LayeredDisk(layers, uuid.uuid4()))
    writes = {client.write(number * GRAIN, GRAIN) for number in range(4)}
    assert client.read(512 * KIB, 512) == client.reap()
    until(lambda: len(gate.held) == 4)
    gate.open()
    assert {client.reap() for _ in writes} == writes


def test_what_is_cached_and_free_needs_no_worker(connect):
    volume, threads = MemoryDisk(MIB, instant=True), set()
    volume.before = lambda *call: threads.add(threading.current_thread().name)
    client = connect(VolumeDisk(volume, uuid.uuid4(), writable=True))
    for start, length in ((client.write, 512), (client.read, 512), (client.read, MIB)):
        assert start(0, length) == client.reap()
    assert threads == {"blockhaul-client"}
