"""The headers and tokens of both forms, with no I/O. A malformed one raises ValueError."""

import base64
import re
import struct
from collections.abc import Mapping
from typing import Literal, NamedTuple, Self
from urllib.parse import quote, unquote_to_bytes

from blockhaul.rdma.checksum import crc64_nvme
from blockhaul.runtime.buffers import Bytes

Headers = Mapping[str, str]
"""Names are looked up in lower case."""

TOKEN = "x-amz-rdma-token"
REPLY = "x-amz-rdma-reply"
TRANSFERRED = "x-amz-rdma-bytes-transferred"

RC_PROTOCOL = "hipobj-rc-v2"
PREPARE_PATH = "/.hipobj-rc/prepare"
READY_PATH = "/.hipobj-rc/ready"
CANCEL_PATH = "/.hipobj-rc/cancel"
LARGEST_RC_TRANSFER = 2**31 - 1

_FABRIC_TOKEN = re.compile(
    r"([0-9a-f]{1,16}):([0-9a-f]{1,16}):ofi1:([\w;.-]{1,64}):((?:[0-9a-f]{2}){1,192})"
    r":([0-9a-f]{1,16})",
    re.ASCII | re.IGNORECASE,
)
_RC_TOKEN = struct.Struct("<BI16sIQQBH")
_RELIABLE_CONNECTION = 1


class FabricToken(NamedTuple):
    """A window of memory that a libfabric endpoint lends."""

    base: int
    size: int
    provider: str
    endpoint: bytes
    key: int

    @staticmethod
    def is_one(text: str) -> bool:
        """Other vendors' tokens come in the same header."""
        return text.split(":")[2:3] == ["ofi1"]

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (match := _FABRIC_TOKEN.fullmatch(text)):
            raise ValueError(f"{TOKEN} is not base:size:ofi1:provider:endpoint:key")
        base, size, provider, endpoint, key = match.groups()
        if int(base, 16) + int(size, 16) > 2**64:
            raise ValueError(f"{TOKEN} names a window past the end of memory")
        return cls(int(base, 16), int(size, 16), provider, bytes.fromhex(endpoint), int(key, 16))

    def __str__(self) -> str:
        endpoint = self.endpoint.hex()
        return f"{self.base:x}:{self.size:x}:ofi1:{self.provider}:{endpoint}:{self.key:x}"


class RcToken(NamedTuple):
    """Where a queue pair is. The token's fields for memory stay zero in version 2."""

    number: int
    gid: bytes
    port: int
    lid: int = 0

    @classmethod
    def parse(cls, text: str) -> Self:
        if not re.fullmatch(f"[0-9a-fA-F]{{{2 * _RC_TOKEN.size}}}", text):
            raise ValueError(f"the token is not {2 * _RC_TOKEN.size} hex digits")
        kind, number, gid, _, _, _, port, lid = _RC_TOKEN.unpack(bytes.fromhex(text))
        if kind != _RELIABLE_CONNECTION:
            raise ValueError("the token is not for a reliable connection")
        return cls(number, gid, port, lid)

    def __str__(self) -> str:
        fields = (self.number, self.gid, 0, 0, 0, self.port, self.lid)
        return _RC_TOKEN.pack(_RELIABLE_CONNECTION, *fields).hex()


class Prepare(NamedTuple):
    """The first request of hipobj-rc-v2."""

    op: Literal["GET", "PUT"]
    bucket: str
    key: str
    size: int
    offset: int
    token: RcToken
    psn: int
    cookie: int

    @classmethod
    def parse(cls, headers: Headers) -> Self:
        op, target = rc_field(headers, "op"), rc_field(headers, "target")
        if op not in ("GET", "PUT"):
            raise ValueError("x-amz-rdma-op is neither GET nor PUT")
        if not (match := re.fullmatch(r"/([^/?]+)/([^?]+)", target)):
            raise ValueError("x-amz-rdma-target is not /bucket/key; parts are not taken")
        bucket, key = (unquote_to_bytes(part).decode() for part in match.groups())
        size = rc_decimal(headers, "size")
        offset = rc_decimal(headers, "offset") if "x-amz-rdma-offset" in headers else 0
        if not 0 < size <= LARGEST_RC_TRANSFER or (op == "PUT" and offset):
            raise ValueError("x-amz-rdma-size or x-amz-rdma-offset is out of range")
        psn, cookie = rc_hex(headers, "psn", 6), rc_hex(headers, "cookie", 8)
        if not (psn and cookie):
            raise ValueError("x-amz-rdma-psn or x-amz-rdma-cookie is zero")
        token = RcToken.parse(rc_field(headers, "token"))
        return cls("GET" if op == "GET" else "PUT", bucket, key, size, offset, token, psn, cookie)

    def headers(self) -> dict[str, str]:
        return rc_headers(
            token=str(self.token),
            psn=f"{self.psn:06x}",
            cookie=f"{self.cookie:08x}",
            op=self.op,
            target=quote(f"/{self.bucket}/{self.key}"),
            size=str(self.size),
            offset=str(self.offset),
        )


def rc_headers(**fields: str) -> dict[str, str]:
    """`mr_addr` stands for x-amz-rdma-mr-addr."""
    fields = {"protocol": RC_PROTOCOL, **fields}
    return {f"x-amz-rdma-{name.replace('_', '-')}": value for name, value in fields.items()}


def rc_field(headers: Headers, name: str) -> str:
    if not (value := headers.get(f"x-amz-rdma-{name}", "").strip()):
        raise ValueError(f"x-amz-rdma-{name} is missing")
    return value


def rc_hex(headers: Headers, name: str, most_digits: int) -> int:
    if not re.fullmatch(f"[0-9a-fA-F]{{1,{most_digits}}}", value := rc_field(headers, name)):
        raise ValueError(f"x-amz-rdma-{name} is not a hex number of up to {most_digits} digits")
    return int(value, 16)


def rc_decimal(headers: Headers, name: str) -> int:
    if not re.fullmatch("[0-9]{1,18}", value := rc_field(headers, name)):
        raise ValueError(f"x-amz-rdma-{name} is not a number of up to 18 digits")
    return int(value)


def rc_checksum(data: Bytes) -> str:
    """The value of x-amz-rdma-checksum."""
    return f"CRC64NVME {base64.b64encode(crc64_nvme(data).to_bytes(8)).decode()}"
