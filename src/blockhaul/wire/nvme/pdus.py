"""The PDUs that a target sends, and the numbers that both directions share."""

import struct
from enum import IntEnum

from fastcrc import crc32

from blockhaul.runtime.buffers import Bytes
from blockhaul.runtime.errors import BlockhaulError
from blockhaul.wire.nvme.commands import MAX_TRANSFER, Status

COMMON = struct.Struct("<BBBBI")  # type, flags, header length, data offset, whole length
HEADER_DIGEST, DATA_DIGEST, LAST = 1, 2, 4
DIGEST_SIZE = 4
GREETING_SIZE = 128
CAPSULE_HEADER_SIZE = 72
SHORT_HEADER_SIZE = 24

_GREETING = struct.Struct("<BBBBIHBBI112x")
_TERMINATION = struct.Struct("<BBBBIHI10x")
_COMPLETION = struct.Struct("<QHHHH")
TRANSFER = struct.Struct("<BBBBIHHII4x")  # adds command, tag, offset and length


class Pdu(IntEnum):
    IC_REQUEST = 0
    IC_RESPONSE = 1
    HOST_TERMINATION = 2
    TARGET_TERMINATION = 3
    COMMAND = 4
    RESPONSE = 5
    HOST_DATA = 6
    TARGET_DATA = 7
    READY_TO_TRANSFER = 9


_TARGET_DATA = int(Pdu.TARGET_DATA)  # looking a member up is slow


class Fault(IntEnum):
    HEADER_FIELD = 1
    SEQUENCE = 2
    HEADER_DIGEST = 3
    OUT_OF_RANGE = 4
    DATA_LIMIT = 5
    UNSUPPORTED = 6


class ProtocolError(BlockhaulError):
    """The host broke the protocol. The message says how."""

    def __init__(self, message: str, fault: Fault, detail: int = 0, header: bytes = b"") -> None:
        super().__init__(f"it {message}")
        self.fault = fault
        self.detail = detail
        self.header = header

    def encode(self) -> bytes:
        """The PDU to send before closing."""
        common = Pdu.TARGET_TERMINATION, 0, SHORT_HEADER_SIZE, 0
        length = SHORT_HEADER_SIZE + len(self.header)
        return _TERMINATION.pack(*common, length, self.fault, self.detail) + self.header


def digest(data: Bytes) -> bytes:
    return crc32.iscsi(data).to_bytes(DIGEST_SIZE, "little")


class Framing:
    """What a connection agreed on at its start, and the PDUs that follow from it."""

    def __init__(self, digests: int = 0, alignment: int = 4) -> None:
        self.header_digest = digests & HEADER_DIGEST
        self.data_digest = digests & DATA_DIGEST
        self._short = SHORT_HEADER_SIZE + DIGEST_SIZE * self.header_digest
        self._padding = bytes(-self._short % alignment)
        self._data_start = self._short + len(self._padding)
        self._data_flags = self.header_digest | self.data_digest | LAST
        self._response_start = COMMON.pack(
            Pdu.RESPONSE, self.header_digest, SHORT_HEADER_SIZE, 0, self._short
        )

    def greeting(self) -> bytes:
        common = Pdu.IC_RESPONSE, 0, GREETING_SIZE, 0, GREETING_SIZE
        return _GREETING.pack(*common, 0, 0, self.header_digest | self.data_digest, MAX_TRANSFER)

    def response(self, cid: int, status: Status, result: int, queue: int, head: int) -> bytes:
        code = status.encode() if status else 0
        header = self._response_start + _COMPLETION.pack(result, head, queue, cid, code)
        return self._sealed(header) if self.header_digest else header

    def ready_to_transfer(self, cid: int, tag: int, length: int) -> bytes:
        common = Pdu.READY_TO_TRANSFER, self.header_digest, SHORT_HEADER_SIZE, 0, self._short
        return self._sealed(TRANSFER.pack(*common, cid, tag, 0, length))

    def data(self, cid: int, data: Bytes) -> list[Bytes]:
        """All of a command's data in one PDU, in pieces so that nothing is copied."""
        size = len(data)
        length = self._data_start + size + (DIGEST_SIZE if self.data_digest else 0)
        header = TRANSFER.pack(
            _TARGET_DATA,
            self._data_flags,
            SHORT_HEADER_SIZE,
            self._data_start,
            length,
            cid,
            0,
            0,
            size,
        )
        header = self._sealed(header) + self._padding
        return [header, data, digest(data)] if self.data_digest else [header, data]

    def _sealed(self, header: bytes) -> bytes:
        return header + digest(header) if self.header_digest else header
