import errno
import random
import struct

import pytest

from blockhaul import DamageError, Extent, VolumeError
from blockhaul.runtime.buffers import GIB, KIB, MIB
from blockhaul.wire.nbd import Request
from blockhaul.wire.nbd_requests import MAX_RUNS, status_reply
from tests.export.nbd.rig import (
    CACHE,
    DISCONNECT,
    DONT_FRAGMENT,
    FAST_ZERO,
    FLUSH,
    FUA,
    NO_HOLE,
    ONE_EXTENT,
    READ,
    STATUS,
    TRIM,
    WRITE,
    ZERO,
    Gate,
    MemoryDisk,
    request,
    until,
)
from tests.support.volumes import PAGE, noise

both_replies = pytest.mark.parametrize("structured", [True, False])
both_readers = pytest.mark.parametrize("instant", [True, False])
LONG = noise(5 * MIB + 3)  # more than one piece


def failing(wanted, error):
    def before(*call):
        if wanted(*call):
            raise error

    return before


@both_replies
@both_readers
def test_a_disk_behaves_as_an_array_of_bytes(rig, structured, instant):
    rng, model = random.Random(1), bytearray(noise(300_001))
    rig.serve(MemoryDisk(len(model), {0: model}, instant=instant))
    clients = [rig.connect(structured=structured) for _ in range(3)]
    for _ in range(150):
        length = rng.randint(1, rng.choice([10, 5000, 100_000]))
        offset = rng.choice([0, len(model) - length, rng.randint(0, len(model) - length)])
        command, flags = rng.choice(
            [(WRITE, 0), (WRITE, FUA), (TRIM, 0), (ZERO, 0), (ZERO, NO_HOLE)]
        )
        data = rng.randbytes(length) if command == WRITE else b""
        assert not rng.choice(clients).call(command, offset, length, flags, data).error
        model[offset : offset + length] = data or bytes(length)
        start, end = max(0, offset - 9), min(len(model), offset + length + 9)
        assert rng.choice(clients).read(start, end - start) == model[start:end]
    assert clients[0].read(0, len(model)) == model


@both_replies
@both_readers
def test_long_transfers_go_in_pieces_between_other_replies(rig, structured, instant):
    rig.serve(disk := MemoryDisk(1 << 60, instant=instant))
    client, start = rig.connect(structured=structured), (1 << 60) - len(LONG)
    assert not client.call(WRITE, start, data=LONG).error
    ranges = [(0, len(LONG)), (1, 100), (7, 32 * KIB), (9, 32 * KIB + 1), *[(5, 9999)] * 20]
    wanted = {client.ask(READ, start + at, n): LONG[at : at + n] for at, n in ranges}
    assert {a.cookie: a.data for a in (client.answer() for _ in ranges)} == wanted
    assert max(length for _, _, length in disk.calls) == 4 * MIB


@both_readers
def test_requests_may_arrive_in_any_pieces(rig, instant):
    rig.serve(disk := MemoryDisk(MIB, {0: LONG[:MIB]}, instant=instant))
    client, rng, wanted, stream = rig.connect(), random.Random(2), {}, b""
    for offset in range(0, 400_000, 1000):
        if offset % 7:
            cookie, message = client.pack(READ, offset, 900)
        else:
            cookie, message = client.pack(WRITE, offset, data=b"w" * 50)
        wanted[cookie] = LONG[offset : offset + 900] if offset % 7 else b""
        stream += message
    while stream:
        client.send(stream[: (count := rng.choice([1, 5, 27, 29, 3000]))])
        stream = stream[count:]
    assert {a.cookie: a.data for a in (client.answer() for _ in wanted)} == wanted
    assert disk.volume.bytes()[7000:7051] == b"w" * 50 + LONG[7050:7051]


def test_replies_do_not_wait_for_the_rest_of_a_later_request(rig):
    rig.serve(MemoryDisk(KIB, {0: b"now"}, instant=True))
    for unfinished in (request(READ)[:9], request(WRITE, 0, 10)):
        client = rig.connect()
        client.send(client.pack(READ, 0, 3)[1] + unfinished)
        assert client.answer().data == b"now"


def test_a_slow_request_holds_up_no_other(rig):
    rig.serve(disk := MemoryDisk(MIB))
    disk.before = gate = Gate(lambda kind, offset, length: offset == 0)
    client = rig.connect()
    slow = {client.ask(command, 0, 1) for command in (READ, TRIM, STATUS) * 5}
    assert not client.call(WRITE, 5, data=b"quick").error
    assert client.read(5, 5) == b"quick"
    gate.open()
    assert {client.answer().cookie for _ in slow} == slow


@pytest.mark.parametrize(
    ("command", "flags", "length", "calls"),
    [
        (FLUSH, 0, 0, []),
        (WRITE, FUA, 9, ["write"]),
        (WRITE, FUA, len(LONG), ["write", "write"]),
        (TRIM, FUA, 9, ["zero"]),
        (ZERO, FUA, GIB, ["zero"]),
        (ZERO, FUA | NO_HOLE, MIB + 1, ["write", "write"]),
    ],
)
def test_nothing_is_called_durable_before_the_disk_says_so(rig, command, flags, length, calls):
    rig.serve(disk := MemoryDisk(GIB, instant=True))
    disk.before = gate = Gate(lambda kind, *_: kind == "flush")
    client, data = rig.connect(), LONG[:length] if command == WRITE else b""
    cookie = client.ask(command, 0, length, flags, data)
    until(lambda: gate.held)
    assert [kind for kind, *_ in disk.calls] == calls
    client.read(0, 1)  # which is the next reply
    gate.open()
    assert client.answer() == (cookie, 0, b"")
    disk.before = failing(lambda kind, *_: kind == "flush", VolumeError("no"))
    assert client.call(command, 0, length, flags, data).error == errno.EIO


def test_a_plain_write_is_not_flushed(rig):
    rig.serve(disk := MemoryDisk(KIB))
    rig.connect().call(WRITE, 1, data=b"x")
    assert disk.calls == [("write", 1, 1)]


@both_readers
def test_a_goodbye_waits_for_what_was_asked(rig, instant):
    rig.serve(disk := MemoryDisk(KIB, instant=instant))
    disk.before = gate = Gate()
    client = rig.connect()
    cookies = {client.ask(WRITE, offset, data=b"x") for offset in range(40)}
    client.ask(DISCONNECT)
    gate.open()
    assert {client.answer().cookie for _ in cookies} == cookies
    assert (client.rest(), disk.volume.bytes()[:41], rig.warnings) == (b"", b"x" * 40 + b"\0", [])


@both_replies
@pytest.mark.parametrize("read_only", [True, False])
def test_a_refused_request_reaches_no_disk_and_keeps_the_connection(rig, structured, read_only):
    rig.serve(disk := MemoryDisk(KIB, {0: b"kept"}, read_only=read_only))
    client, past = rig.connect(structured=structured), errno.EPERM if read_only else errno.ENOSPC
    refusals = [
        ((READ, KIB, 1), errno.EINVAL),
        ((READ, 2**64 - 1, 2), errno.EINVAL),
        ((READ, 0, 0), errno.EINVAL),
        ((READ, 0, 1, DONT_FRAGMENT), errno.EINVAL),
        ((STATUS, 1, KIB), errno.EINVAL),
        ((CACHE, 0, 1), errno.EINVAL),
        ((0xFFFF, 0, 1), errno.EINVAL),
        ((ZERO, 0, 1, FAST_ZERO), errno.EINVAL),
        ((WRITE, 0, 0, NO_HOLE, b"x"), errno.EINVAL),
        ((WRITE, KIB - 1, 0, 0, b"xx"), past),
        ((WRITE, 0, 0, 0, LONG), past),
        ((ZERO, 0, 2**32 - 1), past),
        ((TRIM, 1, KIB), errno.EPERM if read_only else errno.EINVAL),
    ]
    if read_only:
        refusals += [
            (ask, errno.EPERM) for ask in [(WRITE, 0, 0, 0, b"x"), (TRIM, 0, 1), (ZERO, 0, 1)]
        ]
        refusals += [((FLUSH,), 0)]
    assert [client.call(*ask).error for ask, _ in refusals] == [code for _, code in refusals]
    assert not disk.calls
    assert client.read(0, 4) == b"kept"


@both_replies
@both_readers
@pytest.mark.parametrize("error", [DamageError("pack in s3://private"), KeyError("private")])
def test_a_failure_ends_one_request_and_its_cause_is_only_logged(rig, structured, instant, error):
    rig.serve(disk := MemoryDisk(MIB, {0: b"fine"}, instant=instant))
    disk.before = failing(lambda kind, offset, length: offset == 9, error)
    client = rig.connect(structured=structured)
    asks = [(READ, 9, 1), (READ, 9, 99_999), (WRITE, 9, 0, 0, b"x"), (TRIM, 9, 1)]
    for ask in asks + [(STATUS, 9, 1)] * structured:
        _, code, words = client.call(*ask)
        assert (code, b"private" in words) == (errno.EIO, False)
        assert "at offset 9 failed" in rig.warnings[-1]
        assert "private" in rig.warnings.pop()
        assert client.read(0, 4) == b"fine"


@pytest.mark.parametrize("data", [b"x", LONG], ids=len)
def test_a_full_disk_is_told_apart(rig, data):
    error = VolumeError("full")
    error.__cause__ = OSError(errno.EDQUOT, "quota")
    rig.serve(disk := MemoryDisk(GIB))
    disk.before = failing(lambda kind, offset, _: (kind, offset) == ("write", 0), error)
    client = rig.connect()
    assert client.call(WRITE, 0, flags=FUA, data=data).error == errno.ENOSPC
    assert (disk.calls, client.read(0, 1)) == ([("read", 0, 1)], b"\0")


@both_readers
def test_a_read_that_fails_midway_never_looks_whole(rig, instant):
    rig.serve(disk := MemoryDisk(GIB, instant=instant))
    disk.before = failing(lambda kind, offset, _: offset == 4 * MIB, DamageError("bad"))
    structured, simple = rig.connect(), rig.connect(structured=False)
    assert structured.call(READ, 0, 5 * MIB).error == errno.EIO
    assert structured.read(0, 1) == b"\0"
    simple.ask(READ, 0, 5 * MIB)
    assert len(simple.rest()) == 16 + 4 * MIB
    rig.warned("a simple reply cannot fail")


def test_block_status_tells_data_from_zeros(rig):
    rig.serve(MemoryDisk(8 * GIB, {PAGE: b"x" * 2 * PAGE, 5 * PAGE: b"x"}))
    client = rig.connect()
    assert client.runs(1, 7 * PAGE) == [
        (PAGE - 1, 3),
        (2 * PAGE, 0),
        (2 * PAGE, 3),
        (PAGE, 0),
        (PAGE + 1, 3),
    ]
    assert client.runs(PAGE, 9 * PAGE, ONE_EXTENT) == [(2 * PAGE, 0)]
    assert client.runs(PAGE, 5, ONE_EXTENT) == [(5, 0)]
    assert client.runs(GIB, 2**32 - 1) == [(2**32 - 1, 3)]
    client.call(TRIM, PAGE, PAGE)
    assert client.runs(0, 3 * PAGE) == [(2 * PAGE, 3), (PAGE, 0)]


@pytest.mark.parametrize(("flags", "count"), [(0, MAX_RUNS), (ONE_EXTENT, 1)])
def test_a_status_looks_at_no_more_extents_than_it_tells(flags, count):
    extents = (Extent(offset, 512) for offset in range(0, GIB, KIB))
    reply = status_reply(Request(flags, STATUS, 0, 0, GIB), extents)
    assert list(struct.iter_unpack(">II", reply[24:])) == ([(512, 0), (512, 3)] * count)[:count]
    assert next(extents).offset <= (count + 1) * KIB
