"""Discovery, connecting, what a controller says of itself, and how it ends."""

import contextlib
import os
import struct
import threading
import uuid

import pytest

from blockhaul.export.file_disk import file_disk
from blockhaul.export.listening import Listening
from blockhaul.export.nvme import Namespace, NvmeTarget, Subsystem, controllers, default_nqn
from blockhaul.runtime.errors import UsageError, VolumeError
from tests.export.nvme.rig import NQN, OTHER_NQN, MemoryDisk, ending_of, eventually
from tests.support import nvme
from tests.support.nvme import CC, CSTS, ENABLED, HOST_NQN, Host, Queue, StatusError

IN_DATA = 1 << 16


def number(page, offset, size):
    return int.from_bytes(page[offset : offset + size], "little")


def refusal(address, *names, **options):
    with Queue(address) as queue, pytest.raises(StatusError) as caught:
        queue.connect(*names, **options)
    return caught.value.status, caught.value.result


def test_a_controller_announces_what_esxi_needs(host):
    controller, namespace = host.controller, host.admin.identify(0, 1)
    assert (number(controller, 522, 2), number(controller, 532, 2)) == (1, 0)  # fused, one block
    assert number(controller, 520, 2) == 0b1101  # Compare, deallocate, Write Zeroes; no Copy
    assert (controller[76], namespace[30]) == (3, 1)  # shared, without ANA
    assert (namespace[26], namespace[130]) == (0, 9)  # blocks of 512 bytes
    assert any(namespace[104:120])  # NGUID
    assert number(controller, 78, 2) == host.id
    host.admin.run(nvme.SET_FEATURES, (0x0B, 0x100))
    assert host.admin.run(nvme.GET_FEATURES, (0x0B,)).result == 0x100


def test_identifiers_outlast_a_restart_and_differ_between_disks(tmp_path):
    def identifiers(name):
        with file_disk(tmp_path / name) as disk:
            subsystem = Subsystem(default_nqn(disk), [Namespace(disk)])
            target = NvmeTarget([subsystem], Listening("127.0.0.1:0"))
            with contextlib.closing(target), Host(target.address, subsystem.nqn) as host:
                nguid, listed = host.admin.identify(0, 1)[104:120], host.admin.identify(3, 1)
        assert listed.startswith(b"\2\x10\0\0" + nguid + b"\3\x10\0\0" + nguid + bytes(4))
        return {subsystem.nqn, host.controller[4:24], nguid}

    for name in "ab":
        (tmp_path / name).write_bytes(bytes(512))
    assert identifiers("a") == identifiers("a")
    assert not identifiers("a") & identifiers("b")


def test_subsystems_and_namespaces_keep_apart(serve, connect):
    disks, given = [MemoryDisk(bytes([n]) * 4096) for n in range(3)], uuid.uuid4()
    address = serve(
        Subsystem(
            NQN,
            [Namespace(disks[0], nsid=7, block_size=4096, uuid=given), Namespace(disks[1], nsid=2)],
        ),
        Subsystem(OTHER_NQN, [Namespace(disks[2], nsid=2)]),
    )
    host, other = connect(address), connect(address, OTHER_NQN)
    assert struct.unpack_from("<3I", host.admin.identify(2)) == (2, 7, 0)
    assert struct.unpack_from("<2I", host.admin.identify(2, 2)) == (7, 0)
    assert host.admin.identify(0, 7)[104:120] == given.bytes
    assert host.admin.identify(0, 3) == bytes(4096)
    reads = [host.io_queue(7).read(0), host.io_queue(2).read(0), other.io_queue(2).read(0)]
    assert reads == [b"\0" * 4096, b"\1" * 512, b"\2" * 512]


def test_a_host_sees_and_reaches_only_the_subsystems_that_admit_it(serve, connect, warnings):
    address = serve(MemoryDisk(), Subsystem(OTHER_NQN, [Namespace(MemoryDisk())], hosts=[HOST_NQN]))
    place, stranger = ("127.0.0.1", int(address.split(":")[1])), "nqn.2026-01.com.example:stranger"
    assert nvme.discover(address) == [(NQN, *place), (OTHER_NQN, *place)]
    assert nvme.discover(address, name=stranger) == [(NQN, *place)]
    assert refusal(address, OTHER_NQN, stranger, bytes(16)) == (0x184, 0)
    assert stranger in warnings[0]
    guarded, own = connect(address, OTHER_NQN), connect(address, name=stranger)
    assert refusal(address, *own.names, qid=1, cntlid=guarded.id) == (0x182, IN_DATA | 16)


def test_a_bad_connect_is_refused_with_the_field_at_fault(address, host, queue, connect):
    names, cntlid, discovery = host.names, host.id, connect(address, nvme.DISCOVERY)
    for where, arguments, options in [
        (IN_DATA | 256, (OTHER_NQN, *names[1:]), {}),
        (IN_DATA | 512, (NQN, "nqn.\x1b[2J", names[2]), {}),
        (IN_DATA | 512, (NQN, "nqn." + "x" * 252, names[2]), {}),
        (IN_DATA | 16, names, {"cntlid": 5}),
        (44, names, {"depth": 1}),
        (44, names, {"depth": 129}),
        (IN_DATA | 512, (NQN, HOST_NQN, bytes(16)), {"qid": 2, "cntlid": cntlid}),
        (42, names, {"qid": 9, "cntlid": cntlid}),
        (42, discovery.names, {"qid": 1, "cntlid": discovery.id}),
    ]:
        assert refusal(address, *arguments, **options) == (0x182, where)
    assert queue.read(0) == bytes(512)


def test_a_repeated_or_late_io_connect_is_refused_cleanly(address, host, queue):
    assert refusal(address, *host.names, qid=1, cntlid=host.id) == (0x182, 42)
    assert queue.read(0) == bytes(512)
    host.admin.close()
    ending_of(queue)
    assert refusal(address, *host.names, qid=2, cntlid=host.id)[0] == 0x182


def test_commands_wait_for_connect_and_enabling(address):
    with Queue(address) as queue:
        assert queue.status(nvme.KEEP_ALIVE) == 0x0C
        assert queue.status(nvme.FABRICS, (0, 31), nsid=1, out=bytes(8)) == 0x0F
        assert queue.status(nvme.FABRICS, (1, 31), nsid=1, out=bytes(1024)) == 0x180
        queue.in_capsule = 0
        cntlid = queue.connect(NQN, HOST_NQN, bytes(16))
        assert (queue.get_property(CSTS), queue.status(nvme.KEEP_ALIVE)) == (0, 0x0C)
        assert refusal(address, NQN, HOST_NQN, bytes(16), qid=1, cntlid=cntlid) == (0x182, 42)


def test_admin_commands_answer_or_say_why_not(host, queue):
    admin, room = host.admin, {"into": memoryview(bytearray(4096))}
    assert admin.run(nvme.GET_FEATURES, (7,)).result == 0x7_0007
    assert admin.fetch(16, nvme.GET_FEATURES, (0x81, 1)) == host.names[2]
    assert admin.run(nvme.ABORT, (1,)).result == 1
    assert admin.log(0x05, 8, 1024 + 4 * nvme.WRITE) == struct.pack("<II", 3, 1)
    assert admin.log(0x02, 1024)[3:] == bytes([100, 10]) + bytes(1019)
    for status, opcode, words, options in [
        (0x001, 0x80, (), {}),
        (0x002, nvme.KEEP_ALIVE, (), {"fuse": 1}),
        (0x002, nvme.IDENTIFY, (0x55,), room),
        (0x00B, nvme.IDENTIFY, (0,), {**room, "nsid": 2}),
        (0x00F, nvme.IDENTIFY, (1,), {"length": 16}),
        (0x109, nvme.GET_LOG, (0x70,), room),
        (0x002, nvme.GET_LOG, (0x02, 0, 516), room),
        (0x002, nvme.GET_LOG, (0xFFFF_0002, 0xFFFF), {"length": 2**32 - 1}),
        (0x002, nvme.GET_FEATURES, (0x55,), {}),
        (0x00F, nvme.SET_FEATURES, (0x81,), {"length": 2**32 - 1}),
        (0x10D, nvme.SET_FEATURES, (1 << 31 | 6,), {}),
        (0x00C, nvme.SET_FEATURES, (7, 0), {}),
        (0x002, nvme.FABRICS, (0, nvme.CAP), {"nsid": 4}),
        (0x002, nvme.FABRICS, (0, CSTS, 1), {"nsid": 0}),
    ]:
        assert admin.status(opcode, words, **options) == status, (opcode, words)
    held = [admin.start(nvme.EVENT_REQUEST) for _ in range(4)]
    assert admin.status(nvme.EVENT_REQUEST) == 0x105
    assert [call.status for call in held] == [None] * 4


def test_keep_alive_is_answered_while_the_disk_hangs(host, queue, disk):
    disk.gate.clear()
    calls = [queue.start_write(block, bytes(512)) for block in range(100)]
    host.admin.set_property(CC, ENABLED | 1 << 14)
    eventually(lambda: "flush" in disk.calls)
    assert host.admin.status(nvme.KEEP_ALIVE) == 0
    assert host.admin.get_property(CSTS) == 0b0101
    disk.gate.set()
    assert {queue.wait(call).status for call in calls} == {0}
    eventually(lambda: host.admin.get_property(CSTS) == 0b1001)


def test_a_shutdown_whose_flush_fails_is_never_complete(host, disk, warnings):
    disk.failures["flush"] = VolumeError("the disk is gone")
    host.admin.set_property(CC, ENABLED | 1 << 14)
    eventually(lambda: host.admin.get_property(CSTS) == 0b0011)
    assert warnings == [f"{NQN}: a flush failed: the disk is gone"]


def test_a_silent_host_loses_its_controller_and_no_other(address, connect, queue, warnings, clock):
    silent = connect(address)
    silent_queue = silent.io_queue()
    silent.admin.run(nvme.SET_FEATURES, (0x0F, 1))
    with clock.running():
        ending_of(silent_queue)
    eventually(lambda: any("no keep-alive" in warning for warning in warnings))
    assert queue.read(0) == bytes(512)


def test_a_reset_is_complete_once_the_disk_is_left(host, queue, disk):
    disk.gate.clear()
    queue.start_write(0, bytes(512))
    eventually(lambda: disk.calls)
    host.admin.set_property(CC, 0)
    ending_of(queue)
    assert host.admin.get_property(CSTS) == 1
    disk.gate.set()
    eventually(lambda: host.admin.get_property(CSTS) == 0)
    host.admin.set_property(CC, ENABLED)
    assert host.io_queue().read(0) == bytes(512)


def test_a_host_that_reconnects_is_not_overtaken_by_its_old_write(
    address, connect, host, queue, disk, monkeypatch
):
    disk.gate.clear()
    queue.start_write(0, b"o" * 512)
    eventually(lambda: disk.calls)
    host.admin.close()
    ending_of(queue)
    again = connect(address, host_id=host.names[2])
    with monkeypatch.context() as patch:
        patch.setattr(controllers, "_LONGEST_DRAIN", 0)
        assert refusal(address, *again.names, qid=1, cntlid=again.id) == (0x181, 0)
        connect(address).io_queue()  # another host has nothing to wait for
    disk.gate.set()
    assert again.io_queue().read(0) == b"o" * 512


def test_closing_waits_for_the_disk_and_leaves_no_thread(disk):
    before = set(threading.enumerate())
    target = NvmeTarget([Subsystem(NQN, [Namespace(disk)])], Listening("127.0.0.1:0"))
    with contextlib.closing(target), Host(target.address, NQN) as host:
        queue = host.io_queue()
        disk.gate.clear()
        queue.start_write(0, b"w" * 512)
        eventually(lambda: disk.calls)
        threading.Timer(0.05, disk.gate.set).start()
        target.close()
        assert disk.content[:512] == b"w" * 512
    eventually(lambda: set(threading.enumerate()) <= before)


def test_workers_run_on_the_cores_given(serve, connect, disk):
    core, seen = max(os.sched_getaffinity(0)), []
    disk.flush = lambda: seen.append(os.sched_getaffinity(0))
    connect(serve(disk, cores={core})).io_queue().flush()
    assert seen == [{core}]


def test_beyond_loopback_every_subsystem_must_name_its_hosts(serve, disk):
    guarded = Subsystem(OTHER_NQN, [Namespace(MemoryDisk())], hosts=[HOST_NQN])
    with pytest.raises(UsageError, match="is not loopback"):
        serve(guarded, disk, address="192.0.2.1:4420")


@pytest.mark.parametrize(
    ("namespaces", "message"),
    [
        (lambda disk: [Namespace(disk), Namespace(disk, nsid=2)], "the same identifier"),
        (lambda disk: [Namespace(disk, uuid=uuid.UUID(int=0))], "uuid of zeros"),
        (lambda disk: [Namespace(MemoryDisk(b"short"))], "smaller than a block"),
    ],
)
def test_what_a_host_would_drop_is_refused(serve, disk, namespaces, message):
    with pytest.raises(UsageError, match=message):
        serve(Subsystem(NQN, namespaces(disk)))


def test_a_unix_socket_is_refused(serve, disk):
    with pytest.raises(UsageError, match="needs HOST:PORT"):
        serve(disk, address="./socket")
