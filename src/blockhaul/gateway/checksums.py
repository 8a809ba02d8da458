"""The checksums of an upload. Each one that the client states is checked, and no other is computed.

So no MD5 is made for the ETag: it would cost more than all the rest of a put.
"""

import base64
import functools
import hashlib
import re
from collections.abc import Callable, Mapping
from typing import Protocol

import anycrc  # type: ignore[import-untyped]
from fastcrc import crc32

from blockhaul.gateway.refusals import S3Error
from blockhaul.gateway.signatures import PAYLOAD_HASH

_PREFIX = "x-amz-checksum-"
_MD5 = "content-md5"
_HEX_DIGEST = re.compile("[0-9a-fA-F]{64}")


class _Sum(Protocol):
    def update(self, data: memoryview, /) -> None: ...

    def digest(self) -> bytes: ...


class _Crc:
    def __init__(self, extend: Callable[[memoryview, int], int], width: int) -> None:
        self._extend = extend
        self._width = width
        self._value = 0

    def update(self, data: memoryview) -> None:
        if data:
            self._value = self._extend(data, self._value)

    def digest(self) -> bytes:
        return self._value.to_bytes(self._width)


_md5 = functools.partial(hashlib.md5, usedforsecurity=False)
_ALGORITHMS: dict[str, Callable[[], _Sum]] = {
    _PREFIX + "crc32": functools.partial(_Crc, crc32.iso_hdlc, 4),
    _PREFIX + "crc32c": functools.partial(_Crc, crc32.iscsi, 4),
    _PREFIX + "crc64nvme": functools.partial(_Crc, anycrc.Model("CRC64-NVME").calc, 8),
    _PREFIX + "md5": _md5,
    _PREFIX + "sha1": functools.partial(hashlib.sha1, usedforsecurity=False),
    _PREFIX + "sha256": hashlib.sha256,
    _PREFIX + "sha512": hashlib.sha512,
    _MD5: _md5,
}
HEADERS = frozenset(_ALGORITHMS)


class Checksums:
    def __init__(self, headers: Mapping[str, str], *, of_body: bool = True) -> None:
        """Without `of_body`, the content comes by RDMA, and the payload's hash is not of it."""
        self._sums = {name: make() for name, make in _ALGORITHMS.items() if name in headers}
        self._stated = {name: self._decode(name, headers[name]) for name in self._sums}
        self._trailing = headers.get("x-amz-trailer", "").strip().lower()
        if self._trailing:
            if self._trailing not in HEADERS - self._sums.keys():
                raise S3Error("InvalidRequest", "x-amz-trailer must name one more known checksum")
            self._sums[self._trailing] = _ALGORITHMS[self._trailing]()
        if of_body and _HEX_DIGEST.fullmatch(headers.get(PAYLOAD_HASH, "")):
            self._sums[PAYLOAD_HASH] = hashlib.sha256()
            self._stated[PAYLOAD_HASH] = bytes.fromhex(headers[PAYLOAD_HASH])

    def update(self, data: memoryview) -> None:
        for each in self._sums.values():
            each.update(data)

    def verify(self, trailer: Mapping[str, str]) -> dict[str, str]:
        """Returns the headers by which a reply confirms them."""
        if list(trailer) != [self._trailing] * bool(self._trailing):
            raise S3Error("MalformedTrailerError", "the trailer is not what x-amz-trailer says")
        stated = self._stated | {name: self._decode(name, text) for name, text in trailer.items()}
        for name, digest in stated.items():
            if digest != self._sums[name].digest():
                code = "XAmzContentSHA256Mismatch" if name == PAYLOAD_HASH else "BadDigest"
                raise S3Error(code, f"the content does not match {name}; nothing was stored")
        echoed = (name for name in stated if name.startswith(_PREFIX))
        return {name: base64.b64encode(stated[name]).decode() for name in echoed}

    def _decode(self, name: str, text: str) -> bytes:
        try:
            digest = base64.b64decode(text, validate=True)
        except ValueError:
            digest = b""
        if len(digest) != len(self._sums[name].digest()):
            raise S3Error("InvalidDigest", f"{name} is not such a checksum in base64")
        return digest


def check_payload_hash(text: str) -> None:
    if text != "UNSIGNED-PAYLOAD" and not _HEX_DIGEST.fullmatch(text):
        raise S3Error("InvalidArgument", f"{PAYLOAD_HASH} is not of a form that the gateway takes")
