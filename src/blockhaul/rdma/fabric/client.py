"""Lends a buffer for the length of one request, and believes only a reply that proves it was used.

A server that ignores the token sees an empty PUT, stores it, and answers 200.
"""

import base64
import contextlib
import re
from collections.abc import Iterator

from fastcrc import crc32

from blockhaul.rdma.addresses import Address
from blockhaul.rdma.client import Channel, Receipt, Reply, Transport
from blockhaul.rdma.errors import DamagedError, DeclinedError, RdmaError
from blockhaul.rdma.fabric.endpoint import Endpoint, Provider
from blockhaul.rdma.fabric.pool import Pool
from blockhaul.rdma.transports import FABRIC_PROVIDERS
from blockhaul.rdma.wire import REPLY, TOKEN, TRANSFERRED, Headers
from blockhaul.runtime.buffers import Bytes

_MOST_AT_ONCE = 8
_CRC_HEADER = "x-amz-checksum-crc32"
_CONTENT_RANGE = re.compile(r"bytes (\d{1,20})-(\d{1,20})/(\d{1,20})", re.ASCII)


class FabricTransport(Transport):
    carries_headers = True

    def __init__(self, name: str, local: Address | None) -> None:
        self.name = name
        self._provider = Provider(FABRIC_PROVIDERS[name], local)
        self._pool = Pool(_MOST_AT_ONCE, _MOST_AT_ONCE)
        with self._pool.borrow(self._new_endpoint):
            pass  # what cannot be opened fails here

    def put(self, channel: Channel, data: Bytes, headers: Headers | None = None) -> Receipt:
        crc = base64.b64encode(crc32.iso_hdlc(data).to_bytes(4)).decode()
        headers = {**(headers or {}), _CRC_HEADER: crc}
        if "x-amz-object-lock-mode" in headers:  # for which S3 wants the algorithm named
            headers["x-amz-sdk-checksum-algorithm"] = "CRC32"
        with self._lent(data, writable=False) as token:
            reply = _used(channel.send("PUT", {**headers, TOKEN: token}))
            count, echoed = reply.headers.get(TRANSFERRED), reply.headers.get(_CRC_HEADER)
            if count not in (None, str(len(data))) or echoed not in (None, crc):
                raise DamagedError("the server took other bytes than it was lent")
        return Receipt(bool(count and echoed), reply.headers.get("etag", ""))

    def get(self, channel: Channel, offset: int, buffer: memoryview) -> int:
        wanted = f"bytes={offset}-{offset + len(buffer) - 1}"
        with self._lent(buffer, writable=True) as token:
            reply = _used(channel.send("GET", {"range": wanted, TOKEN: token}))
            if match := _CONTENT_RANGE.fullmatch(reply.headers.get("content-range", "")):
                first, last, size = map(int, match.groups())
                count = min(len(buffer), size - offset)
                as_asked = (first, last) == (offset, offset + count - 1)
                if as_asked and count > 0 and reply.headers.get(TRANSFERRED) == str(count):
                    return count
            raise RdmaError("the server did not write the range that was asked for")

    def close(self) -> None:
        self._pool.close()

    def _new_endpoint(self) -> Endpoint:
        return Endpoint(self._provider)

    @contextlib.contextmanager
    def _lent(self, buffer: Bytes, *, writable: bool) -> Iterator[str]:
        with (
            self._pool.borrow(self._new_endpoint) as endpoint,
            endpoint.lend(buffer, writable=writable) as token,
        ):
            yield str(token)


def _used(reply: Reply) -> Reply:
    if reply.status != 501 and not 200 <= reply.status < 300:
        raise RdmaError(f"the server answered {reply.status}")
    if reply.status == 501 or reply.headers.get(REPLY) not in ("200", "204", "206"):
        raise DeclinedError("the server does not take its token")
    return reply
