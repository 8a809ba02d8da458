"""Reading and changing blocks."""

import errno
import random
import struct
import threading

import pytest

from blockhaul.export.file_disk import file_disk
from blockhaul.export.nvme import Namespace, Subsystem
from blockhaul.runtime.buffers import KIB, MIB
from blockhaul.runtime.errors import DamageError, VolumeError
from blockhaul.volumes.file import volume_error
from tests.export.nvme.rig import NQN, MemoryDisk, eventually
from tests.support import nvme
from tests.support.nvme import COMPARE, DATASET, FLUSH, FUA, READ, WRITE, WRITE_ZEROES, blocks

BLOCK = b"\x07" * 512


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


@pytest.mark.parametrize("digests", range(4))
@pytest.mark.parametrize("is_instant", [False, True])
def test_what_is_written_in_a_capsule_or_on_request_reads_back(serve, connect, digests, is_instant):
    disk = MemoryDisk(is_instant=is_instant)
    queue = connect(serve(disk), digests=digests).io_queue()
    queue.piece = 100_000
    for size in (512, 16 * KIB, 16 * KIB + 512, MIB):
        data = noise(size, size)
        call = queue.wait(queue.start_write(3, data)).checked()
        assert call.is_asked == (size > 16 * KIB)
        assert disk.content[1536 : 1536 + size] == data
        assert queue.read(3, size // 512) == data


@pytest.mark.parametrize("alignment", [3, 31])
def test_data_is_aligned_as_the_host_asks(serve, connect, alignment):
    queue = connect(serve(MemoryDisk(BLOCK)), digests=3, alignment=alignment).io_queue()
    assert queue.read(0) == BLOCK


def test_a_capsule_may_have_padding_and_an_offset(queue, disk):
    call, _ = queue.prepare(WRITE)
    command = nvme.entry(WRITE, call.cid, 1, blocks(0, 1), length=512, sgl=1, address=16)
    queue.socket.sendall(nvme.pdu(4, command, bytes(16) + BLOCK, padding=56))
    assert (queue.wait(call).status, disk.content[:512]) == (0, BLOCK)


@pytest.mark.parametrize("is_instant", [False, True])
def test_full_queues_of_mixed_commands_all_complete(serve, connect, is_instant):
    old, rng = noise(4 * MIB), random.Random(1)
    disk = MemoryDisk(old + bytes(4 * MIB), is_instant=is_instant)
    host, reads, expected = connect(serve(disk), digests=3), [], bytearray(disk.content)
    queues = [host.io_queue(), host.io_queue()]
    for slot in range(254):
        queue = queues[slot % 2]
        if slot % 4 == 3:
            data, offset = noise(rng.choice([512, 64 * KIB]), slot), 4 * MIB + slot // 4 * 64 * KIB
            queue.start_write(offset // 512, data)
            expected[offset : offset + len(data)] = data
        else:
            buffer = bytearray(rng.choice([512, 4 * KIB, 4 * KIB, 20 * KIB, 512 * KIB]))
            reads.append((slot * 512, buffer))
            queue.start_read(slot, memoryview(buffer))
    assert {queue.reap().status for queue in queues for _ in range(127)} == {0}
    assert all(buffer == old[offset : offset + len(buffer)] for offset, buffer in reads)
    assert disk.content == expected


def test_commands_of_one_queue_are_at_the_disk_together(queue, disk):
    disk.gate.clear()
    for block in range(8):
        queue.start_write(block, BLOCK)
    eventually(lambda: len(disk.calls) == 8)
    disk.gate.set()
    assert [queue.reap().status for _ in range(8)] == [0] * 8


def test_a_flush_of_a_disk_in_memory_holds_no_other_command_up(serve, connect):
    disk = MemoryDisk(is_instant=True)
    queue, flushed = connect(serve(disk)).io_queue(), threading.Event()
    disk.flush = lambda: flushed.wait(30)
    slow = [queue.start_write(0, BLOCK, FUA), queue.start(FLUSH)]
    queue.write(1, BLOCK)
    assert [call.status for call in slow] == [None, None]
    flushed.set()
    assert [queue.wait(call).status for call in slow] == [0, 0]


def test_the_head_of_the_queue_follows_the_commands_and_wraps(queue):
    assert [queue.run(FLUSH).head for _ in range(130)] == [n % 128 for n in range(2, 132)]


def test_blocks_past_2_tib_and_of_4096_bytes_are_addressed_rightly(serve, connect, stack, tmp_path):
    namespaces = []
    for nsid, block_size in ((1, 512), (5, 4096)):
        with open(tmp_path / str(nsid), "wb") as file:
            file.truncate(3 << 40)
        disk = stack.enter_context(file_disk(file.name, writable=True))
        namespaces.append(Namespace(disk, nsid=nsid, block_size=block_size))
    host = connect(serve(Subsystem(NQN, namespaces)))
    for nsid in (1, 5):
        queue, data = host.io_queue(nsid), noise(4096, nsid)
        queue.write((queue.size - 4096) // queue.block_size, data)
        with open(tmp_path / str(nsid), "rb") as file:
            file.seek(-4096, 2)
            assert (queue.size, file.read()) == (3 << 40, data)


def test_zeroing_and_deallocating_clear_their_ranges_alone(serve, connect):
    disk = MemoryDisk(BLOCK * 8192)
    queue = connect(serve(disk)).io_queue()
    queue.run(WRITE_ZEROES, blocks(4096, 4095))  # more than a transfer may have
    queue.deallocate((1, 2), (5, 0), (7, 1))
    queue.run(DATASET, (0, 3), out=struct.pack("<IIQ", 0, 1, 0))  # only a hint
    queue.run(DATASET, (0, 4), out=struct.pack("<IIQ", 0, 1, 9).ljust(4096, b"\1"))  # as Linux
    cleared = {n for n in range(8192) if disk.content[n * 512 : n * 512 + 512] != BLOCK}
    assert cleared == {1, 2, 7, 9, *range(4096, 8191)}
    assert queue.read(1, 2) == bytes(1024)


@pytest.mark.parametrize("size", [512, 256 * KIB])
def test_compare_tells_whether_the_last_byte_differs(queue, size):
    data = noise(size)
    queue.write(1, data)
    assert queue.wait(queue.start_compare(1, data)).status == 0
    assert queue.wait(queue.start_compare(1, data[:-1] + bytes([data[-1] ^ 1]))).status == 0x285


def test_flush_forced_access_and_a_disabled_cache_reach_the_disk_first(host, queue, disk):
    queue.write(0, BLOCK)
    queue.flush()
    queue.run(FLUSH, nsid=0xFFFF_FFFF)
    queue.write(0, BLOCK, FUA)
    queue.run(WRITE_ZEROES, blocks(0, 1, FUA))
    assert disk.calls == ["write", "flush", "flush", "write", "flush", "zero", "flush"]
    disk.calls.clear()
    host.admin.run(nvme.SET_FEATURES, (6, 0))
    queue.write(0, BLOCK)
    queue.deallocate((0, 1))
    queue.read(0)
    assert disk.calls == ["write", "flush", "zero", "flush", "read"]


def test_a_read_only_disk_is_never_asked_to_change(serve, connect):
    disk = MemoryDisk(BLOCK, read_only=True)
    host = connect(serve(disk))
    queue = host.io_queue()
    assert host.admin.identify(0, 1)[99] == 1
    assert queue.status(WRITE, blocks(0, 1), out=BLOCK) == 0x20
    assert queue.status(WRITE_ZEROES, blocks(0, 1)) == 0x20
    assert queue.status(DATASET, (0, 4), out=struct.pack("<IIQ", 0, 1, 0)) == 0x20
    assert queue.compare_and_write(0, BLOCK, bytes(512)) == (0, 0x20)
    queue.flush()
    assert disk.calls == ["read"]


def test_a_last_partial_block_is_padded_or_if_writable_left_out(serve, connect, warnings):
    queue = connect(serve(MemoryDisk(BLOCK + b"end", read_only=True))).io_queue()
    assert (queue.read(0, 2), warnings) == (BLOCK + b"end".ljust(512, b"\0"), [])
    assert connect(serve(MemoryDisk(BLOCK + b"end"))).io_queue().size == 512
    assert "the last 3 bytes" in warnings[0]


def test_a_bad_command_gets_its_status_and_touches_nothing(queue, disk):
    room = {"into": memoryview(bytearray(512))}
    two_ranges = struct.pack("<IIQIIQ", 0, 1, 0, 0, 2, 8191)
    for status, opcode, words, options in [
        (0x01, 0x19, (), {}),
        (0x0B, READ, blocks(0, 1), {**room, "nsid": 2}),
        (0x0B, FLUSH, (), {"nsid": 0}),
        (0x80, READ, blocks(8192, 1), room),
        (0x80, WRITE, blocks(2**64 - 1, 1), {"out": BLOCK}),
        (0x80, WRITE_ZEROES, blocks(8191, 2), {}),
        (0x80, DATASET, (1, 4), {"out": two_ranges}),
        (0x0F, DATASET, (2, 4), {"out": two_ranges}),
        (0x0F, DATASET, (0, 4), {"length": 2**32 - 1}),
        (0x02, READ, blocks(0, 2049), {"length": 2049 * 512}),
        (0x0F, READ, blocks(0, 2), room),
        (0x11, READ, blocks(0, 1), {**room, "sgl": 1}),
        (0x11, WRITE, blocks(0, 1), {"out": BLOCK, "sgl": 0x40}),
        (0x0F, WRITE, blocks(0, 2), {"out": BLOCK, "length": 1024}),
        (0x0F, WRITE, blocks(0, 1), {"length": 2**32 - 1}),
        (0x16, COMPARE, blocks(0, 1), {"out": BLOCK, "address": 2**63}),
        (0x0C, nvme.FABRICS, (), {"nsid": 1}),
    ]:
        call = queue.wait(queue.start(opcode, words, **options))
        assert (call.status, call.may_retry) == (status, False), (opcode, words)
    assert disk.calls == []


@pytest.mark.parametrize("is_instant", [False, True])
@pytest.mark.parametrize("size", [512, MIB])
def test_a_failed_read_sends_no_data_and_ends_only_itself(
    serve, connect, warnings, is_instant, size
):
    disk = MemoryDisk(is_instant=is_instant)
    queue = connect(serve(disk)).io_queue()
    disk.failures["read"] = DamageError("a pack is damaged")
    for _ in range(10):  # more than there is room for, were it not given back
        call = queue.wait(queue.start_read(0, memoryview(bytearray(size))))
        assert (call.status, call.received) == (0x281, 0)
    assert warnings[0] == (
        f"namespace 1 of {NQN}: a read of {size} bytes at offset 0 failed: a pack is damaged"
    )
    disk.failures.clear()
    assert queue.read(0) == bytes(512)


def test_a_failed_write_or_flush_is_never_acknowledged(queue, disk):
    full = OSError(errno.ENOSPC, "No space left on device")
    explained = volume_error("write", full)
    explained.__cause__ = full
    for error, status in ((VolumeError("gone"), 0x280), (explained, 0x81), (KeyError(), 0x06)):
        disk.failures = {"write": error}
        assert queue.status(WRITE, blocks(0, 1), out=BLOCK) == status
    disk.failures = {"flush": OSError(errno.EIO, "Input/output error")}
    assert queue.status(FLUSH) == 0x280
    assert queue.status(WRITE, blocks(0, 1, FUA), out=BLOCK) == 0x280


@pytest.mark.parametrize("is_in_capsule", [False, True])
def test_data_with_a_wrong_digest_is_not_written(connect, address, disk, is_in_capsule):
    queue = connect(address, digests=3).io_queue()
    data = BLOCK * 2
    call, wire = queue.prepare(WRITE, blocks(0, 2), out=data, withhold=not is_in_capsule)
    rest = b""
    if not is_in_capsule:
        queue.socket.sendall(wire)
        queue.wait_until_asked(call)
        wire = nvme.data_pdu(call.cid, call.tag, 0, BLOCK, last=False, digests=3)
        rest = nvme.data_pdu(call.cid, call.tag, 512, BLOCK, digests=3)
    queue.socket.sendall(wire[:-5] + b"\0" + wire[-4:] + rest)
    assert (queue.wait(call).status, call.may_retry, disk.calls) == (0x22, True, [])
    queue.write(0, data)
