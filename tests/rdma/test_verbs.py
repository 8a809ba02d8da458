"""Both ends of hipobj-rc-v2, on Soft-RoCE."""

import os

import pytest

from blockhaul.rdma.client import Reply
from blockhaul.rdma.errors import DamagedError, RdmaError, RequestError
from blockhaul.rdma.wire import PREPARE_PATH, READY_PATH
from blockhaul.runtime.buffers import KIB, MIB
from tests.rdma.rig import IN_GUEST, Direct, Through

pytestmark = IN_GUEST


@pytest.fixture
def name():
    return "hipobj-rc-v2"


def altering(channel, wanted, request=lambda headers: {}, reply=lambda headers: {}):
    def send(method, headers, path):
        if path != wanted:
            return channel.send(method, headers, path)
        status, answer = channel.send(method, headers | request(headers), path)
        return Reply(status, answer | reply(answer))

    return Through(send)


def test_bytes_go_from_and_into_parts_of_buffers(transport, server):
    data, channel = os.urandom(MIB + 3), Direct(server)
    assert transport.put(channel, memoryview(data)[1:]).is_checked
    assert channel.content == data[1:]
    buffer = bytearray(len(data))
    assert transport.get(channel, 4, memoryview(buffer)[2:]) == len(data) - 5
    assert buffer == bytes(2) + data[5:] + bytes(3)


def test_a_late_write_cannot_land_in_a_reused_buffer(transport, server):
    channel, buffer, delayed = Direct(server, b"x" * KIB), bytearray(KIB), []

    def give_up(method, headers, path):
        if path == PREPARE_PATH:
            return channel.send(method, headers, path)
        delayed.append(headers)
        raise TimeoutError

    def write_late(method, headers, path):  # while the same buffer is lent again
        with server.claim(delayed[0], "owner") as session:
            session._timeout = 1  # Soft-RoCE never gives such a write up
            with pytest.raises(RequestError):
                session.transfer()
        return Reply(500, {})

    with pytest.raises(TimeoutError):
        transport.get(Through(give_up), 0, memoryview(buffer))
    with pytest.raises(RdmaError, match="500"):
        transport.get(Through(write_late), 0, memoryview(buffer))
    assert buffer == bytes(KIB)


def test_a_write_cannot_pass_the_end_of_either_buffer(transport, server):
    def further(headers):
        return {"x-amz-rdma-mr-addr": f"{int(headers['x-amz-rdma-mr-addr'], 16) + 1:x}"}

    memory, channel = bytearray(2 * KIB), Direct(server, b"x" * KIB)
    with pytest.raises(RequestError, match="cannot finish"):
        transport.get(altering(channel, READY_PATH, further), 0, memoryview(memory)[:KIB])
    assert memory == bytes(2 * KIB)
    with pytest.raises(RequestError, match="cannot finish"):
        transport.put(altering(channel, PREPARE_PATH, reply=further), b"y" * KIB)
    assert channel.content == b"x" * KIB


def test_a_wrong_checksum_fails_a_put(transport, server):
    wrong = {"x-amz-rdma-checksum": "CRC64NVME AAAAAAAAAAA="}
    with pytest.raises(DamagedError):
        transport.put(altering(Direct(server), READY_PATH, reply=lambda _: wrong), b"data")


def test_a_session_is_its_owners_and_needs_its_cookie(transport, server):
    channel = Direct(server, b"data")

    def steal(headers):
        with pytest.raises(RequestError, match="has ended"), server.claim(headers, "another"):
            pass
        server.cancel(headers, "another")
        assert not channel.released.is_set()
        return {"x-amz-rdma-cookie": "0"}

    with pytest.raises(RequestError, match="cookie"):
        transport.get(altering(channel, READY_PATH, steal), 0, memoryview(bytearray(4)))
    assert channel.released.is_set()


def test_a_client_that_cannot_go_on_cancels_its_session(transport, server):
    channel, garbled = Direct(server), {"x-amz-rdma-psn": "soon"}
    with pytest.raises(RdmaError, match="x-amz-rdma-psn is not a hex number"):
        transport.put(altering(channel, PREPARE_PATH, reply=lambda _: garbled), b"data")
    assert channel.released.is_set()


def test_a_session_that_is_never_claimed_gives_its_buffer_back(transport, hasty_server):
    channel = Direct(hasty_server)

    def dawdle(headers):
        assert channel.released.wait(60)
        return {}

    with pytest.raises(RequestError, match="has ended"):
        transport.put(altering(channel, READY_PATH, dawdle), b"data")
