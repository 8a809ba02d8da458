"""Both ends of the libfabric form, and what a token's holder can and cannot reach."""

import contextlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest

from blockhaul.rdma.client import Reply
from blockhaul.rdma.errors import (
    DamagedError,
    DeclinedError,
    RdmaError,
    RequestError,
    UnavailableError,
)
from blockhaul.rdma.fabric.endpoint import Endpoint
from blockhaul.rdma.fabric.server import MOST_WAITING
from blockhaul.rdma.server import RdmaServer, transferred
from blockhaul.rdma.wire import TOKEN, FabricToken
from blockhaul.runtime.buffers import KIB, MIB
from tests.rdma.rig import ADDRESS, IN_GUEST, Direct, Link, Through
from tests.support.gateway import wait_until

on_each = pytest.mark.parametrize(
    "name",
    [
        "ofi-tcp",
        pytest.param("ofi-shm", marks=pytest.mark.slow),
        pytest.param("ofi-verbs", marks=IN_GUEST),
    ],
)
on_tcp = pytest.mark.parametrize("name", ["ofi-tcp"])
LATE = b"\xee"


def push_fails(server, token, data):
    try:
        server.window(str(token), ADDRESS).push(data)
    except RequestError as error:
        return error.code == "RDMATransferFailed"
    return ":shm:" in str(token)  # libfabric 2 drops such a write there, and does not say so


@on_each
def test_bytes_go_from_and_into_parts_of_buffers(transport, server):
    data, channel = os.urandom(2 * MIB + 3), Direct(server)
    transport.put(channel, memoryview(data)[1:])
    assert channel.content == data[1:]
    buffer = bytearray(len(data))
    assert transport.get(channel, 4, memoryview(buffer)[2:]) == len(data) - 5
    assert buffer == bytes(2) + data[5:] + bytes(3)


@on_each
def test_a_token_is_dead_once_its_transfer_has_ended(transport, server, hasty_server):
    buffer, channel = bytearray(KIB), Direct(server, b"a" * KIB)
    transport.get(channel, 0, memoryview(buffer))
    stale = channel.token

    def write_late(method, headers):  # while the same endpoint lends the same buffer again
        assert headers[TOKEN].split(":")[:5] == stale.split(":")[:5]
        assert push_fails(hasty_server, stale, LATE * KIB)
        return Reply(500, {})

    with pytest.raises(RdmaError, match="500"):
        transport.get(Through(write_late), 0, memoryview(buffer))
    assert buffer == b"a" * KIB


@on_each
@pytest.mark.parametrize("forgery", ["after", "key", "read-only"])
def test_a_token_opens_only_its_own_buffer(transport, hasty_server, forgery):
    memory = bytearray(3 * KIB)

    def forge(method, headers):
        token = FabricToken.parse(headers[TOKEN])
        changes = {"after": {"base": token.base + 1}, "key": {"key": token.key ^ 1}}
        assert push_fails(hasty_server, token._replace(**changes.get(forgery, {})), LATE * KIB)
        return Reply(500, {})

    window, channel = memoryview(memory)[KIB : 2 * KIB], Through(forge)
    lend, arguments = (transport.put, ()) if forgery == "read-only" else (transport.get, (0,))
    with pytest.raises(RdmaError, match="500"):
        lend(channel, *arguments, window)
    assert memory == bytes(3 * KIB)


@on_tcp
def test_a_write_that_has_begun_cannot_end_in_a_reused_buffer(transport, server):
    buffer, link, writes = bytearray(MIB), Link(100 * KIB, holds=True), []

    def give_up(method, headers):
        token = link.reroute(FabricToken.parse(headers[TOKEN]))
        writes.append(pool.submit(push_fails, server, token, LATE * MIB))
        wait_until(lambda: link.spent.is_set() and buffer[:1] == LATE)
        raise TimeoutError

    def let_the_rest_come(method, headers):
        link.go_on.set()
        assert writes[0].result()
        return Direct(server, b"new").send(method, headers)

    with ThreadPoolExecutor(1) as pool, contextlib.closing(link):
        with pytest.raises(TimeoutError):
            transport.get(Through(give_up), 0, memoryview(buffer))
        buffer[:] = bytes(MIB)
        assert transport.get(Through(let_the_rest_come), 0, memoryview(buffer)) == 3
    assert buffer == b"new".ljust(MIB, b"\0")


@on_tcp
def test_a_read_that_has_stalled_cannot_end_in_the_servers_reused_buffer(transport, hasty_server):
    staging, link = bytearray(MIB), Link(100 * KIB, holds=True)

    def stall(method, headers):
        token = link.reroute(FabricToken.parse(headers[TOKEN]))
        with pytest.raises(RequestError, match="stalled"):
            hasty_server.window(str(token), ADDRESS).pull(memoryview(staging))
        staging[:] = bytes(MIB)
        link.go_on.set()
        with contextlib.suppress(RequestError):  # the server polls again, whatever comes of it
            hasty_server.window(headers[TOKEN], ADDRESS).pull(memoryview(bytearray(MIB)))
        return Reply(500, {})

    with contextlib.closing(link), pytest.raises(RdmaError, match="500"):
        transport.put(Through(stall), LATE * MIB)
    assert staging == bytes(MIB)


@on_tcp
@pytest.mark.parametrize(
    ("reply", "error"),
    [
        (Reply(200, {"etag": '"d41d8cd98f00b204e9800998ecf8427e"'}), DeclinedError),
        (Reply(200, {"x-amz-rdma-reply": "501"}), DeclinedError),
        (Reply(200, transferred(200, 3)), DamagedError),
        (Reply(200, transferred(200, 4) | {"x-amz-checksum-crc32": "AAAAAA=="}), DamagedError),
    ],
)
def test_a_put_needs_the_reply_header_and_the_count(transport, reply, error):
    with pytest.raises(error):
        transport.put(Through(lambda *_: reply), b"data")


@on_tcp
@pytest.mark.parametrize(("stated", "count"), [("0-3/9", 4), ("2-4/9", 3), ("2-5/9", 3), ("", 4)])
def test_a_get_needs_the_range_that_was_asked_for(transport, stated, count):
    reply = Reply(206, transferred(206, count) | {"content-range": f"bytes {stated}"})
    with pytest.raises(RdmaError, match="range"):
        transport.get(Through(lambda *_: reply), 2, memoryview(bytearray(4)))


@on_tcp
def test_a_server_reaches_only_the_client_and_its_peers(transport, server):
    transport.put(channel := Direct(server), b"data")
    with pytest.raises(RequestError, match=r"names 127\.0\.0\.1, and the request came from 127"):
        server.window(channel.token, "127.0.0.2")
    assert server.window(channel.token, "::ffff:127.0.0.1").size == 4
    assert RdmaServer(["ofi-tcp"], peers=["127.0.0.0/8"]).window(channel.token, "127.0.0.2")
    with pytest.raises(RequestError, match="too small"):
        server.window(channel.token, ADDRESS).push(b"data", 1)
    with pytest.raises(RequestError, match="not one of"):
        server.window(str(FabricToken.parse(channel.token)._replace(endpoint=b"\2\0")), ADDRESS)


@pytest.mark.parametrize("name", ["ofi-shm"])
def test_shared_memory_is_for_local_clients_and_libfabrics_own_files(server):
    token = FabricToken(0, 4, "shm", b"fi_shm://1:0:0\0", 1)
    assert server.window(str(token), "127.0.0.1").size == 4
    with pytest.raises(RequestError, match="loopback"):
        server.window(str(token), "192.0.2.1")
    with pytest.raises(RequestError, match="not one of"):
        server.window(str(token._replace(endpoint=b"fi_shm://another-file\0")), "127.0.0.1")


@on_tcp
@pytest.mark.parametrize(
    ("timeout", "count", "status"), [(60, 4 + MOST_WAITING + 1, 503), (0.05, 4 + 1, 500)]
)
def test_a_host_that_stalls_holds_few_threads_for_a_short_time_and_holds_up_no_other(
    transport, server, monkeypatch, timeout, count, status
):
    transport.put(channel := Direct(server), b"data")
    stalled, go_on = FabricToken.parse(channel.token), threading.Event()
    other = stalled._replace(endpoint=stalled.endpoint[:7] + b"\2" + stalled.endpoint[8:])
    monkeypatch.setattr(
        Endpoint, "move", lambda _, token, *rest, pull: token == other or go_on.wait()
    )
    crowded = RdmaServer(["ofi-tcp"], address=ADDRESS, timeout=timeout)
    window = crowded.window(str(stalled), ADDRESS)
    with contextlib.closing(crowded), ThreadPoolExecutor(count) as pool:
        try:
            pushes = [pool.submit(window.push, b"data") for _ in range(count)]
            assert next(as_completed(pushes, 60)).exception().status == status
            crowded.window(str(other), "127.0.0.2").push(b"data")
        finally:
            go_on.set()
    assert sum(push.exception() is not None for push in pushes) == 1


def test_a_server_does_not_start_at_an_address_that_is_not_its_own(offered):
    with pytest.raises(UnavailableError, match=r"cannot serve ofi-tcp: .* at 192\.0\.2\.1"):
        RdmaServer(["ofi-tcp"], address="192.0.2.1")
