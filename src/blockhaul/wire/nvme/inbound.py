"""What a host sends on one connection, as a state machine.

It hands out the buffer that the next bytes belong in, so the data of a write lands in the
caller's own. Whatever arrives, it yields a message or raises ProtocolError, and no length is
believed before it is checked against a limit.
"""

from collections.abc import Generator
from dataclasses import dataclass
from typing import NamedTuple

from blockhaul.wire.nvme import pdus
from blockhaul.wire.nvme.commands import MAX_IN_CAPSULE, MAX_TRANSFER, Command
from blockhaul.wire.nvme.pdus import COMMON, DIGEST_SIZE, Fault, Framing, Pdu, ProtocolError

_HEADER_SIZES = {Pdu.COMMAND: pdus.CAPSULE_HEADER_SIZE, Pdu.HOST_DATA: pdus.SHORT_HEADER_SIZE}
_COMMAND, _PLAIN = int(Pdu.COMMAND), pdus.CAPSULE_HEADER_SIZE
_NO_DATA = memoryview(b"")

# The offsets by which a termination names a field.
_TYPE, _FLAGS, _HEADER_LENGTH, _DATA_OFFSET, _LENGTH = range(5)
_VERSION, _ALIGNMENT, _DIGESTS = 8, 10, 11
_CID, _TAG, _PIECE_LENGTH = 8, 10, 16


class Capsule(NamedTuple):
    command: Command
    data: memoryview
    is_intact: bool


@dataclass(slots=True)
class Transfer:
    """The data that was asked for, of the command `cid`."""

    cid: int
    buffer: memoryview
    filled: int = 0
    is_intact: bool = True


class Inbound:
    """One thread may call `ask_for` while another runs `next_pdu`."""

    def __init__(self) -> None:
        self.framing = Framing()
        self._scratch = memoryview(bytearray(256))  # a header, and padding up to any data offset
        self._header = self._scratch[:0]
        self._transfers: dict[int, Transfer] = {}

    def greeting(self) -> Generator[memoryview, None, bytes]:
        """Fill each buffer that this yields. It returns the answer to send."""
        self._header = self._scratch[: COMMON.size]
        yield self._header
        kind, _, header_length, _, length = COMMON.unpack(self._header)
        if kind != Pdu.IC_REQUEST:
            raise self._error("did not start as NVMe/TCP without TLS does", Fault.SEQUENCE)
        if header_length != pdus.GREETING_SIZE:
            raise self._bad("header length", _HEADER_LENGTH)
        if length != pdus.GREETING_SIZE:
            raise self._bad("length", _LENGTH)
        self._header = header = self._scratch[:length]
        yield header[COMMON.size :]
        if header[_VERSION] or header[_VERSION + 1]:
            raise self._error("asked for a newer NVMe/TCP", Fault.UNSUPPORTED, _VERSION)
        if header[_ALIGNMENT] > 31:
            raise self._bad("alignment", _ALIGNMENT)
        self.framing = Framing(header[_DIGESTS], 4 * (header[_ALIGNMENT] + 1))
        return self.framing.greeting()

    def ask_for(self, cid: int, buffer: memoryview) -> bytes:
        """The PDU to send. `next_pdu` returns the Transfer once `buffer` is full."""
        self._transfers[cid] = Transfer(cid, buffer)  # a command has one, so its id is the tag
        return self.framing.ready_to_transfer(cid, cid, len(buffer))

    def plain_capsule(self, received: memoryview) -> tuple[Capsule, int] | None:
        """The commonest PDU and its length, if all of it is here. It saves `next_pdu`'s steps."""
        if len(received) < _PLAIN or self.framing.header_digest or self.framing.data_digest:
            return None
        kind, flags, header_length, data_offset, length = COMMON.unpack_from(received)
        if kind != _COMMAND or flags or header_length != _PLAIN or length > len(received):
            return None
        if length == _PLAIN:
            data = _NO_DATA
        elif data_offset == _PLAIN < length <= _PLAIN + MAX_IN_CAPSULE:
            data = memoryview(bytearray(received[_PLAIN:length]))
        else:
            return None
        return Capsule(Command.decode(received, COMMON.size), data, True), length

    def next_pdu(self) -> Generator[memoryview, None, Capsule | Transfer | None]:
        """Fill each buffer that this yields. None is for data of which more is to come.

        EOFError says that the host ends the connection.
        """
        scratch, framing = self._scratch, self.framing
        self._header = scratch[: COMMON.size]
        yield self._header
        kind, flags, header_length, data_offset, length = COMMON.unpack(self._header)
        if header_length != _HEADER_SIZES.get(kind):
            raise self._unexpected(kind)
        if flags & pdus.HEADER_DIGEST != framing.header_digest:
            raise self._bad("digest flag", _FLAGS)
        end = header_length + DIGEST_SIZE * framing.header_digest
        if length < end:
            raise self._bad("length", _LENGTH)
        if length > len(scratch) + MAX_TRANSFER + DIGEST_SIZE:
            raise self._error(f"sent a PDU of {length} bytes", Fault.DATA_LIMIT)
        yield scratch[COMMON.size : end]
        self._header = header = scratch[:header_length]
        if framing.header_digest and pdus.digest(header) != (got := scratch[header_length:end]):
            detail = int.from_bytes(got, "little")
            raise self._error("sent a header with a wrong digest", Fault.HEADER_DIGEST, detail)
        if length == end and kind == Pdu.COMMAND:
            return Capsule(Command.decode(header, COMMON.size), _NO_DATA, True)

        size = self._data_size(flags, end, data_offset, length)
        if data_offset > end:
            yield scratch[end:data_offset]
        if kind == Pdu.HOST_DATA:
            return (yield from self._piece(size))
        if size > MAX_IN_CAPSULE:
            raise self._error(f"sent {size} bytes in a capsule", Fault.DATA_LIMIT)
        command, data = Command.decode(header, COMMON.size), memoryview(bytearray(size))
        return Capsule(command, data, (yield from self._data(data)))

    def _data_size(self, flags: int, header_end: int, data_offset: int, length: int) -> int:
        if flags & pdus.DATA_DIGEST != self.framing.data_digest:
            raise self._bad("digest flag", _FLAGS)
        if data_offset < header_end:
            raise self._bad("data offset", _DATA_OFFSET)
        if (size := length - data_offset - DIGEST_SIZE * bool(self.framing.data_digest)) <= 0:
            raise self._bad("length", _LENGTH)
        return size

    def _piece(self, size: int) -> Generator[memoryview, None, Transfer | None]:
        _, flags, _, _, _, cid, tag, offset, length = pdus.TRANSFER.unpack(self._header)
        if (transfer := self._transfers.get(tag)) is None:
            raise self._error("sent data that was not asked for", Fault.HEADER_FIELD, _TAG)
        if cid != transfer.cid:
            raise self._bad("command id", _CID)
        if length != size:
            raise self._bad("data length", _PIECE_LENGTH)
        if offset != transfer.filled or offset + size > len(transfer.buffer):
            raise self._error("sent data out of order or out of range", Fault.OUT_OF_RANGE)
        is_complete = offset + size == len(transfer.buffer)
        if flags & pdus.LAST and not is_complete:
            raise self._error("ended its data early", Fault.HEADER_FIELD, _FLAGS)
        transfer.is_intact &= yield from self._data(transfer.buffer[offset : offset + size])
        transfer.filled += size
        return self._transfers.pop(tag) if is_complete else None

    def _data(self, buffer: memoryview) -> Generator[memoryview, None, bool]:
        yield buffer
        if not self.framing.data_digest:
            return True
        yield (got := self._scratch[-DIGEST_SIZE:])
        return pdus.digest(buffer) == got

    def _unexpected(self, kind: int) -> Exception:
        if kind == Pdu.HOST_TERMINATION:
            return EOFError()
        if kind == Pdu.IC_REQUEST:
            return self._error("started twice", Fault.SEQUENCE)
        if kind in _HEADER_SIZES:
            return self._bad("header length", _HEADER_LENGTH)
        return self._bad("type", _TYPE)

    def _bad(self, field: str, offset: int) -> ProtocolError:
        return self._error(f"sent a PDU with a wrong {field}", Fault.HEADER_FIELD, offset)

    def _error(self, message: str, fault: Fault, detail: int = 0) -> ProtocolError:
        return ProtocolError(message, fault, detail, bytes(self._header))
