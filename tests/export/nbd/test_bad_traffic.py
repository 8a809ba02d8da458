"""Each case ends one connection, while another goes on being served."""

import contextlib
import struct
import threading
import time

import pytest

from blockhaul.export.nbd.workers import MAX_BYTES, MAX_REQUESTS, MAX_THREADS
from blockhaul.export.request_buffers import Buffers
from blockhaul.runtime.buffers import GIB, KIB, MIB
from tests.export.nbd.rig import (
    GO,
    LIST,
    READ,
    WRITE,
    Gate,
    MemoryDisk,
    export,
    option,
    request,
    until,
)

FLAGS = struct.pack(">I", 3)
OPEN = FLAGS + option(GO, export())


@pytest.fixture(params=["tcp", pytest.param("unix", marks=pytest.mark.slow)])
def disk(rig, sockets, request):
    address = ":0" if request.param == "tcp" else next(sockets)
    rig.serve(disk := MemoryDisk(GIB, {0: b"kept"}), address, timeout=1)
    bystander = rig.connect()
    yield disk
    disk.before = lambda *call: None
    assert bystander.read(0, 4) == rig.connect().read(0, 4) == b"kept"


@pytest.fixture
def held(monkeypatch):
    """The bytes of the buffers that are out, after each change."""
    history, lock = [0], threading.Lock()

    def counted(method, change):
        def call(self, argument):
            with lock:
                history.append(history[-1] + change(argument))
            return method(self, argument)

        return call

    monkeypatch.setattr(Buffers, "take", counted(Buffers.take, Buffers.cost))
    monkeypatch.setattr(Buffers, "give", counted(Buffers.give, lambda b: -Buffers.cost(len(b))))
    return history


@pytest.mark.parametrize(
    ("traffic", "words"),
    [
        (b"GET / HTTP/1.1\r\n\r\n", "does not speak NBD"),
        (FLAGS + b"x" * 16, "malformed option"),
        (FLAGS + b"IHAVEOPT" + struct.pack(">II", GO, 64 * KIB + 1), "malformed option"),
        (OPEN + b"x" * 28, "wrong magic"),
        (OPEN + request(WRITE, 0, 2**32 - 1), "the limit is 33554432"),
        (OPEN + request(READ, 0, 32 * MIB + 1), "the limit is 33554432"),
    ],
    ids=["http", "option", "long option", "request", "long write", "long read"],
)
def test_malformed_or_oversized_traffic_is_dropped(rig, disk, traffic, words):
    (client := rig.dial()).send(traffic)
    client.rest()
    rig.warned(words)
    assert not disk.calls


def test_a_client_that_stalls_is_dropped_and_one_that_is_idle_is_not(rig, disk, clock):
    stalls = [b"", FLAGS, OPEN[:-1], OPEN + b"\x25", OPEN + request(WRITE, 0, 4) + b"los"]
    clients = [rig.dial() for _ in stalls]
    for client, traffic in zip(clients, stalls, strict=True):
        client.send(traffic)
    with clock.running():
        for client in clients:
            client.rest()
    until(lambda: len(rig.warnings) >= len(stalls))
    assert ["did not finish" in warning for warning in rig.warnings] == [True] * len(stalls)
    assert not disk.calls


@pytest.mark.parametrize(
    ("start", "drip"),
    [(FLAGS, option(LIST)), (OPEN + request(WRITE, 0, MIB), b"x")],
    ids=["options", "payload"],
)
def test_a_trickle_wins_no_more_time(rig, disk, clock, start, drip):
    (client := rig.dial()).send(start)

    def is_dropped():
        with contextlib.suppress(ConnectionError):
            client.send(drip)
        time.sleep(0.005)
        return rig.warnings

    with clock.running():
        until(is_dropped)
    assert " in 1 s" in rig.warnings[0]


@pytest.mark.parametrize(("structured", "instant"), [(True, True), (True, False), (False, False)])
def test_a_client_that_takes_no_replies_holds_bounded_memory(
    rig, disk, held, clock, structured, instant
):
    disk.instant = instant
    rig.connect(structured=structured).send(request(READ, 0, 32 * MIB) * 500)
    with clock.running():
        rig.warned("did not take a reply")
    assert max(held) <= MAX_BYTES
    assert sum(length for *_, length in disk.calls) < 64 * MIB


def test_a_flood_of_requests_waits_in_its_socket(rig, held):
    rig.serve(disk := MemoryDisk(MIB))
    disk.before = gate = Gate()
    client = rig.connect()
    cookies, messages = zip(*(client.pack(READ, 0, 1) for _ in range(1000)), strict=True)
    client.send(b"".join(messages))
    until(lambda: len(gate.held) >= MAX_THREADS and held[-1] >= MAX_REQUESTS * 4 * KIB)
    assert len(gate.held) == MAX_THREADS
    gate.open()
    assert {client.answer().cookie for _ in cookies} == set(cookies)
    assert max(held) == MAX_REQUESTS * 4 * KIB


def test_the_waiting_writes_of_a_dropped_client_are_not_made(rig):
    rig.serve(disk := MemoryDisk(MIB))
    disk.before = gate = Gate()
    (client := rig.connect()).send((request(WRITE, 0, 1) + b"x") * 50 + b"x" * 28)
    assert client.rest() == b""
    gate.open()
    rig.warned("wrong magic")
    assert len(disk.calls) <= MAX_THREADS
