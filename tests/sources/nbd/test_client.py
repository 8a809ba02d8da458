"""The client against a scripted server."""

import errno
from concurrent.futures import ThreadPoolExecutor

import pytest

from blockhaul import CancelledError, UntrackedError, VolumeError
from blockhaul.runtime.buffers import GIB, KIB, MIB
from blockhaul.volumes.nbd.volume import connect
from blockhaul.wire import nbd
from blockhaul.wire.nbd import ChunkType, Command, Option, Reply
from tests.sources.nbd.servers import data_reply, last_chunk, option_reply, status_reply
from tests.volumes.test_contract import read

WITH_BITMAP = (nbd.ALLOCATION, "qemu:dirty-bitmap:b")


def test_requests_of_many_threads_are_in_flight_at_once_and_may_end_in_any_order(servers):
    waiting = []

    def answer(request):
        waiting.append(data_reply(request, bytes([request.offset])))
        return b"".join(reversed(waiting)) if len(waiting) == 8 else b""

    with connect(servers.scripted(answer=answer), label="x") as volume, ThreadPoolExecutor(8) as t:
        assert b"".join(t.map(lambda offset: read(volume, offset, 1), range(8))) == bytes(range(8))


def test_a_refused_read_names_its_place_and_the_connection_goes_on(servers):
    def answer(request):
        failure = last_chunk(request, ChunkType.ERROR, nbd.Failure(5, "bad sector").encode())
        return failure if request.offset else data_reply(request, b"ok")

    with connect(servers.scripted(answer=answer), label="x") as volume:
        with pytest.raises(VolumeError, match=r"read 2 bytes at offset 7 of x: Input.*bad sector"):
            read(volume, 7, 2)
        assert read(volume, 0, 2) == b"ok"


@pytest.mark.parametrize(
    ("answer", "complaint"),
    [
        (lambda request: data_reply(request, b"a"), "gap"),
        (lambda request: data_reply(request, b"abc"), "outside its range"),
        (lambda request: data_reply(request._replace(cookie=99), b"ab"), "not made"),
        (lambda request: data_reply(request, b"ab")[:-1], "silent for 0.1 s"),
        (lambda request: None, "closed the connection"),
    ],
)
def test_after_a_wrong_or_missing_reply_every_call_fails(servers, answer, complaint):
    timeout = 0.1 if "silent" in complaint else 60
    with connect(servers.scripted(answer=answer), label="x", timeout=timeout) as volume:
        for _ in range(2):
            with pytest.raises(VolumeError, match=f"lost x: .*{complaint}"):
                read(volume, 0, 2)


def test_a_wait_ends_when_the_job_is_stopped(servers):
    asked = []

    def sleep(seconds):
        if asked:
            raise CancelledError("stopped")

    path = servers.scripted(answer=lambda request: asked.append(request) or b"")
    with connect(path, label="x", timeout=9999, sleep=sleep) as v, pytest.raises(CancelledError):
        read(v, 0, 2)


@pytest.mark.parametrize(
    ("script", "complaint"),
    [
        ({"greeting": b"SSH-2.0-OpenSSH_9.2\r\n"}, "does not speak NBD"),
        ({"greeting": b"NBDMAGIC\0\0\x42\x02\x81\x86\x12\x53\0\0"}, "oldstyle"),
        ({"greeting": b""}, "silent"),
        ({"options": {Option.GO: option_reply(Option.GO, Reply.ACK)}}, "did not state"),
        ({"options": {Option.GO: option_reply(1, Reply.ACK)}}, "was not sent"),
        ({"options": {Option.GO: option_reply(Option.GO, 99) * 1024}}, "over 1024 replies"),
        ({"options": {Option.GO: nbd.OptionReply(7, 3, 1 << 31).encode()}}, "malformed"),
        ({"options": {Option.GO: option_reply(7, Reply.POLICY, b"not you")}}, "refused: not you"),
        ({"contexts": [nbd.ALLOCATION] * 2}, "one context two"),
        ({"minimum": 3}, "block sizes"),
        ({"size": 1 << 63}, "the limit is 1 EiB"),
    ],
)
def test_a_wrong_handshake_is_explained(servers, script, complaint):
    timeout = 0.1 if complaint == "silent" else 60
    with (
        pytest.raises(VolumeError, match=complaint),
        connect(servers.scripted(**script), label="x", timeout=timeout),
    ):
        pass


def test_a_server_that_does_not_know_go_is_asked_by_name(servers):
    path = servers.scripted(size=77, options={Option.GO: option_reply(7, Reply.UNSUPPORTED)})
    with connect(path, label="x") as volume:
        assert volume.size == 77


def test_short_block_statuses_are_continued_and_long_ones_are_cut(servers):
    def answer(request):
        step = request.offset // GIB
        return status_reply(request, [(GIB, 3 * (step % 2))], [(GIB, int(step in (1, 2, 4)))])

    path = servers.scripted(answer=answer, size=4 * GIB + 5, contexts=WITH_BITMAP)
    with connect(path, label="x", bitmaps=["b"]) as volume:
        assert list(volume.dirty_extents("b")) == [(GIB, 2 * GIB), (4 * GIB, 5)]
        assert list(volume.extents(0, volume.size)) == [(0, GIB), (2 * GIB, GIB), (4 * GIB, 5)]


def test_a_hole_that_is_not_said_to_be_zeros_counts_as_data(servers):
    runs = [(KIB, state) for state in (nbd.STATE_HOLE, nbd.STATE_ZERO, 3, 0)]
    with connect(servers.scripted(answer=lambda r: status_reply(r, runs)), label="x") as volume:
        assert list(volume.extents(0, 4 * KIB)) == [(0, KIB), (3 * KIB, KIB)]


def test_a_block_status_that_ends_inside_a_block_leads_to_no_unaligned_request(servers):
    offsets = []

    def answer(request):
        offsets.append(request.offset)
        return status_reply(request, [(100, 3)])

    with connect(servers.scripted(answer=answer, minimum=512), label="x") as volume:
        assert list(volume.extents(1, 1023)) == [(100, 412), (612, 412)]
    assert offsets == [0, 512]


def test_no_more_is_zeroed_at_once_than_the_server_takes_in_a_write(servers):
    zeroed = []

    def answer(request):
        is_refused = request.length > nbd.BlockSizes().maximum
        zeroed.append(0 if is_refused else request.length)
        return nbd.SimpleReply(errno.EOVERFLOW * is_refused, request.cookie).encode()

    size, flags = 100 << 20, nbd.ExportFlag.HAS_FLAGS | nbd.ExportFlag.WRITE_ZEROES
    with connect(servers.scripted(answer=answer, size=size, flags=flags), label="x") as volume:
        volume.zero(0, size)
    assert sum(zeroed) == size


def test_many_questions_about_nearby_extents_cost_one_request(servers):
    requests = []

    def answer(request):
        requests.append(request.command)
        return status_reply(request, [(request.length, 0)])

    with connect(servers.scripted(answer=answer, size=GIB), label="x") as volume:
        for offset in range(0, 50 * MIB, MIB):
            assert list(volume.extents(offset, KIB)) == [(offset, KIB)]
    assert requests == [Command.BLOCK_STATUS]


def test_a_bitmap_that_was_not_granted_is_not_taken_for_a_clean_one(servers):
    with (
        connect(servers.scripted(), label="x", bitmaps=["b"]) as volume,
        pytest.raises(UntrackedError, match="does not export the bitmap b"),
    ):
        volume.dirty_extents("b")
