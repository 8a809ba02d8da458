"""PREPARE, connect, READY. A server that does not know these requests refuses the first."""

import contextlib
import re
import secrets
from collections.abc import Iterator
from typing import Literal

from blockhaul.rdma import checksum
from blockhaul.rdma.addresses import Address
from blockhaul.rdma.client import Channel, Receipt, Reply, Transport
from blockhaul.rdma.errors import DamagedError, DeclinedError, RdmaError
from blockhaul.rdma.verbs.device import find_ports
from blockhaul.rdma.verbs.queue_pair import QueuePair
from blockhaul.rdma.wire import (
    CANCEL_PATH,
    LARGEST_RC_TRANSFER,
    PREPARE_PATH,
    RC_PROTOCOL,
    READY_PATH,
    Headers,
    Prepare,
    RcToken,
    rc_checksum,
    rc_decimal,
    rc_field,
    rc_headers,
    rc_hex,
)
from blockhaul.runtime.buffers import Bytes
from blockhaul.runtime.errors import BlockhaulError

_COMPLETION_SECONDS = 10.0  # after the server has said that the write has ended


class RcTransport(Transport):
    name = RC_PROTOCOL
    carries_headers = False

    def __init__(self, local: Address | None) -> None:
        self._port = find_ports(local)[0]
        checksum.load()

    def put(self, channel: Channel, data: Bytes, headers: Headers | None = None) -> Receipt:
        if headers:
            raise ValueError(f"{self.name} carries no headers")
        _, reply = self._transfer(channel, "PUT", 0, data)
        stated = reply.get("x-amz-rdma-checksum", "")
        if (is_checked := stated.startswith("CRC64NVME ")) and stated != rc_checksum(data):
            raise DamagedError("the server took other bytes than were sent")
        return Receipt(is_checked, reply.get("x-amz-rdma-etag", ""))

    def get(self, channel: Channel, offset: int, buffer: memoryview) -> int:
        return self._transfer(channel, "GET", offset, buffer)[0]

    def close(self) -> None:
        """Nothing is kept between transfers but the device."""

    def _transfer(
        self, channel: Channel, op: Literal["GET", "PUT"], offset: int, buffer: Bytes
    ) -> tuple[int, Headers]:
        if len(buffer) > LARGEST_RC_TRANSFER:
            raise RdmaError(f"{self.name} moves less than 2 GiB at once")
        cookie = 1 + secrets.randbelow(2**32 - 1)
        pair = QueuePair(self._port, buffer, receives=op == "GET")
        with contextlib.closing(pair), _understanding():
            target = channel.bucket, channel.key, len(buffer), offset
            request = Prepare(op, *target, pair.token, pair.psn, cookie)
            offer = _accepted(channel.send("POST", request.headers(), PREPARE_PATH))
            if not re.fullmatch("[0-9a-fA-F]{32}", session := rc_field(offer, "session")):
                raise ValueError("x-amz-rdma-session is not 32 hex digits")
            try:
                _start(pair, request, offer)
            except (RdmaError, ValueError):
                with contextlib.suppress(BlockhaulError):  # it would expire, too
                    channel.send("POST", rc_headers(session=session), CANCEL_PATH)
                raise
            ready = rc_headers(
                session=session,
                cookie=f"{cookie:08x}",
                qpn=f"{pair.token.number:x}",
                mr_addr=f"{pair.address:x}",
                mr_rkey=f"{pair.key:x}",
            )
            reply = _accepted(channel.send("POST", ready, READY_PATH))
            count = pair.wait(cookie, _COMPLETION_SECONDS)
            stated = rc_hex(reply, "cookie", 8), rc_decimal(reply, "bytes-transferred")
            if stated != (cookie, count):
                kind = DamagedError if op == "PUT" else RdmaError
                raise kind("the server's reply does not match the transfer")
            return count, reply


def _start(pair: QueuePair, request: Prepare, offer: Headers) -> None:
    token = RcToken.parse(rc_field(offer, "reply").removeprefix("200:"))
    pair.connect(token._replace(number=rc_hex(offer, "qpn", 8)), rc_hex(offer, "psn", 6))
    if request.op == "PUT":  # the device sends while READY waits for its reply
        pair.start_write(rc_hex(offer, "mr-addr", 16), rc_hex(offer, "mr-rkey", 8), request.cookie)


def _accepted(reply: Reply) -> Headers:
    if reply.status not in (200, 204, 501):
        raise RdmaError(f"the server answered {reply.status}")
    if reply.status == 501 or reply.headers.get("x-amz-rdma-protocol") != RC_PROTOCOL:
        raise DeclinedError("the server does not speak it")
    return reply.headers


@contextlib.contextmanager
def _understanding() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise RdmaError(f"in the server's reply, {error}") from None
