"""Malformed, oversized and stalled traffic ends its own connection, within bounded memory."""

import contextlib
import random
import socket
import struct
import time

import pytest

from blockhaul.export import sockets
from blockhaul.export.request_buffers import Buffers
from blockhaul.runtime.buffers import KIB, MIB
from tests.export.nvme.rig import MemoryDisk, ending_of, eventually
from tests.export.nvme.traffic import BLOCK, admin_traffic, io_traffic
from tests.support import nvme
from tests.support.nvme import FLUSH, READ, WRITE, blocks, data_pdu, entry, pdu

BAD_FIELD, SEQUENCE, HEADER_DIGEST, OUT_OF_RANGE, DATA_LIMIT, UNSUPPORTED = range(1, 7)


def plain_socket(address):
    host, port = address.split(":")
    return socket.create_connection((host, int(port)), 20)


def rest_of(client):
    received = b""
    with contextlib.suppress(ConnectionError):
        while part := client.recv(MIB):
            received += part
    return received


def common(kind, header_length, data_offset, length, flags=0):
    return struct.pack("<BBBBI", kind, flags, header_length, data_offset, length)


@pytest.mark.parametrize(
    ("sent", "fault"),
    [
        (b"GET / HTTP/1.1\r\n\r\n", SEQUENCE),
        (common(0, 128, 0, 2**32 - 1), BAD_FIELD),
        (common(0, 128, 0, 128) + b"\1" + bytes(119), UNSUPPORTED),
        (nvme.greeting(alignment=32), BAD_FIELD),
    ],
)
def test_a_bad_greeting_is_told_its_fault(address, sent, fault):
    with plain_socket(address) as client:
        client.sendall(sent)
        answer = rest_of(client)
    assert struct.unpack_from("<BxBxIH", answer) == (3, 24, len(answer), fault)
    assert sent.startswith(answer[24:])


@pytest.mark.parametrize(
    ("sent", "ending"),
    [
        (lambda c: nvme.greeting(), (SEQUENCE, 0)),
        (lambda c: common(5, 24, 0, 24), (BAD_FIELD, 0)),
        (lambda c: common(4, 24, 0, 72), (BAD_FIELD, 2)),
        (lambda c: common(4, 72, 0, 76, flags=1), (BAD_FIELD, 1)),
        (lambda c: common(4, 72, 0, 71), (BAD_FIELD, 4)),
        (lambda c: common(4, 72, 8, 600) + bytes(64), (BAD_FIELD, 3)),
        (lambda c: common(4, 72, 200, 100) + bytes(64), (BAD_FIELD, 4)),
        (lambda c: common(4, 72, 72, 2**32 - 1), (DATA_LIMIT, 0)),
        (lambda c: common(4, 72, 72, 73 + 16 * KIB) + bytes(64), (DATA_LIMIT, 0)),
        (lambda c: pdu(4, entry(FLUSH, c.cid, 1)), (SEQUENCE, 0)),
        (lambda c: data_pdu(c.cid, c.tag ^ 1, 0, BLOCK), (BAD_FIELD, 10)),
        (lambda c: data_pdu(c.cid ^ 1, c.tag, 0, BLOCK), (BAD_FIELD, 8)),
        (lambda c: pdu(6, struct.pack("<HHII4x", c.cid, c.tag, 0, 4), BLOCK), (BAD_FIELD, 16)),
        (lambda c: data_pdu(c.cid, c.tag, 0, BLOCK), (BAD_FIELD, 1)),
        (lambda c: data_pdu(c.cid, c.tag, 512, BLOCK), (OUT_OF_RANGE, 0)),
        (lambda c: data_pdu(c.cid, c.tag, 0, BLOCK * 3), (OUT_OF_RANGE, 0)),
    ],
)
def test_a_malformed_pdu_ends_that_connection_alone(host, queue, disk, warnings, sent, ending):
    other = host.io_queue()
    queue.wait_until_asked(call := queue.start_write(0, BLOCK * 2, withhold=True))
    queue.socket.sendall(sent(call))
    error = ending_of(queue)
    assert (error.fault, error.detail) == ending
    assert (other.read(0), disk.calls) == (bytes(512), ["read"])
    eventually(lambda: warnings)
    assert warnings[0].startswith("dropped 127.0.0.1:")


def test_a_header_with_a_wrong_digest_ends_the_connection(connect, address, disk):
    queue = connect(address, digests=1).io_queue()
    capsule = bytearray(queue.prepare(WRITE, blocks(0, 1), out=BLOCK)[1])
    capsule[48] ^= 1
    queue.socket.sendall(capsule)
    assert (ending_of(queue).fault, disk.calls) == (HEADER_DIGEST, [])


def test_a_host_that_reports_a_fault_is_let_go(queue, warnings):
    queue.socket.sendall(pdu(2, bytes(16)))
    assert not isinstance(ending_of(queue), nvme.TerminatedError)
    assert "see that host's log" in warnings[0]


def test_more_commands_than_a_queue_holds_end_the_connection(queue):
    capsules = [queue.prepare(WRITE, blocks(0, 1), out=BLOCK, withhold=True)[1] for _ in range(130)]
    queue.socket.sendall(b"".join(capsules))
    assert ending_of(queue).fault == SEQUENCE


@pytest.mark.parametrize(
    ("stall", "reason"),
    [
        (lambda queue: queue.socket.sendall(common(4, 72, 0, 72)), "finish a message"),
        (lambda queue: queue.start_write(0, BLOCK, withhold=True), "send a command's data"),
        (
            lambda queue: [queue.start(READ, blocks(0, 2048), length=MIB) for _ in range(100)],
            "take its data",
        ),
    ],
)
@pytest.mark.parametrize("is_instant", [False, True])
def test_a_stalled_host_is_dropped_and_an_idle_one_is_not(
    serve, connect, warnings, clock, stall, reason, is_instant
):
    host = connect(serve(MemoryDisk(is_instant=is_instant), timeout=1))
    idle = host.io_queue()
    stall(host.io_queue())
    assert idle.read(0, 2048) == bytes(MIB)
    with clock.running():
        eventually(lambda: warnings)
    assert f"did not {reason} within 1 s" in warnings[0]
    assert idle.read(0) == bytes(512)


def test_a_stall_is_named_though_the_receiver_wakes_first(
    serve, connect, warnings, clock, monkeypatch
):
    def shut_down_and_dawdle(connection, shut_down=sockets.shut_down):
        shut_down(connection)
        time.sleep(0.1)

    queue = connect(serve(MemoryDisk(), timeout=1)).io_queue()
    monkeypatch.setattr(sockets, "shut_down", shut_down_and_dawdle)
    for _ in range(100):
        queue.start(READ, blocks(0, 2048), length=MIB)
    with clock.running():
        eventually(lambda: warnings)
    assert "did not take its data" in warnings[0]


@pytest.mark.parametrize("sent", [b"", nvme.greeting()[:50], nvme.greeting()])
def test_a_connection_that_never_connects_is_dropped(serve, disk, warnings, clock, sent):
    with plain_socket(serve(disk, timeout=0.05)) as client:
        client.sendall(sent)
        with clock.running():
            rest_of(client)
    eventually(lambda: warnings)
    assert "within 0.05 s" in warnings[0]


def test_a_connect_must_not_overtake_a_command_that_waits_for_its_data(address, host):
    with nvme.Queue(address) as queue:
        queue.start_write(0, BLOCK, withhold=True)
        with pytest.raises(nvme.TerminatedError) as caught:
            queue.connect(*host.names, qid=1, cntlid=host.id)
    assert caught.value.fault == SEQUENCE


def test_a_full_queue_of_large_commands_holds_8_mib(host, queue, disk, monkeypatch):
    other, taken, take = host.io_queue(), [], Buffers.take
    monkeypatch.setattr(Buffers, "take", lambda pool, size: taken.append(size) or take(pool, size))
    data = bytes(MIB)
    for _ in range(120):
        queue.start_write(0, data, withhold=True)
    queue.flush()  # small commands do not wait for room
    assert sum(taken) == 8 * MIB
    other.write(0, data)


def mutated(rng, pdus):
    pdus = [bytearray(each) for each in pdus]
    for _ in range(rng.randint(1, 4)):
        victim = rng.choice(pdus)
        at = rng.randrange(min(len(victim), 76) or 1)
        match rng.randrange(8):
            case 0:
                pdus.insert(rng.randrange(len(pdus)), victim.copy())
            case 1:
                rng.shuffle(pdus)
            case 2:
                del victim[at:]
            case 3:
                victim[at : at + 4] = b"\xff" * 4
            case _:
                victim[at : at + 1] = [rng.choice([0, 1, 2, 4, 0x7F, rng.randrange(256)])]
    return b"".join(pdus)


@pytest.mark.parametrize("rounds", [60, pytest.param(600, marks=pytest.mark.slow)])
def test_mutated_sessions_never_upset_the_target(serve, connect, warnings, monkeypatch, rounds):
    monkeypatch.setattr("blockhaul.export.listening._WARNINGS_A_MINUTE", rounds + 1)
    rng, address = random.Random(rounds), serve(MemoryDisk(bytes(64 * KIB)))
    witness = connect(address).io_queue()
    for _ in range(rounds):
        digests = rng.choice([0, 0, 2, 3])
        with contextlib.closing(connect(address, digests=digests)) as host:
            is_io = rng.random() < 0.6
            client = (host.io_queue() if is_io else host.admin).socket
            with contextlib.suppress(OSError):  # it may have closed already
                client.sendall(mutated(rng, (io_traffic if is_io else admin_traffic)(digests)))
                client.shutdown(socket.SHUT_WR)
            rest_of(client)
    witness.write(100, BLOCK)
    assert witness.read(100) == BLOCK
    assert len(warnings) > rounds // 10
    assert [each for each in warnings if ": it " not in each and "host's log" not in each] == []
