"""Commands, the numbers in them, and the statuses that answer them."""

import struct
from enum import IntEnum
from typing import NamedTuple

from blockhaul.runtime.buffers import KIB, MIB, Bytes

DISCOVERY_NQN = "nqn.2014-08.org.nvmexpress.discovery"
MAX_NQN = 223
ALL_NAMESPACES = 0xFFFF_FFFF
ANY_CONTROLLER = 0xFFFF
MAX_CONTROLLER = 0xFFEF

# What this target announces, and holds its hosts to.
MAX_TRANSFER = MIB
MAX_IN_CAPSULE = 16 * KIB
QUEUE_DEPTH = 128
MAX_IO_QUEUES = 8
MAX_NAMESPACES = 1024
MAX_EVENT_REQUESTS = 4

SGL_IN_CAPSULE, SGL_TRANSPORT = 0x01, 0x5A
FUSE_FIRST, FUSE_SECOND = 1, 2
FABRICS = 0x7F  # an opcode on every queue

_COMMAND = struct.Struct("<BBHI16xQI3xB6I")
_CONNECT_DATA = struct.Struct("<16sH238x256s256s256x")
CONNECT_DATA_SIZE = _CONNECT_DATA.size
_RANGE = struct.Struct("<4xIQ")
RANGE_SIZE = _RANGE.size


class Fabrics(IntEnum):
    PROPERTY_SET = 0
    CONNECT = 1
    PROPERTY_GET = 4


class Property(IntEnum):
    CAPABILITIES = 0x00
    VERSION = 0x08
    CONFIGURATION = 0x14
    STATUS = 0x1C


class Admin(IntEnum):
    GET_LOG_PAGE = 0x02
    IDENTIFY = 0x06
    ABORT = 0x08
    SET_FEATURES = 0x09
    GET_FEATURES = 0x0A
    EVENT_REQUEST = 0x0C
    KEEP_ALIVE = 0x18


class Io(IntEnum):
    FLUSH = 0x00
    WRITE = 0x01
    READ = 0x02
    COMPARE = 0x05
    WRITE_ZEROES = 0x08
    DATASET_MANAGEMENT = 0x09


class Status(IntEnum):
    """The status code type, then the status code."""

    SUCCESS = 0x000
    INVALID_OPCODE = 0x001
    INVALID_FIELD = 0x002
    INTERNAL_ERROR = 0x006
    FUSED_FAILED = 0x009
    FUSED_MISSING = 0x00A
    INVALID_NAMESPACE = 0x00B
    SEQUENCE_ERROR = 0x00C
    SGL_LENGTH = 0x00F
    SGL_TYPE = 0x011
    ATOMIC_UNIT_EXCEEDED = 0x014
    SGL_OFFSET = 0x016
    WRITE_PROTECTED = 0x020
    TRANSIENT_TRANSPORT = 0x022
    OUT_OF_RANGE = 0x080
    CAPACITY_EXCEEDED = 0x081
    EVENT_LIMIT = 0x105
    INVALID_LOG_PAGE = 0x109
    NOT_SAVEABLE = 0x10D
    CONNECT_FORMAT = 0x180
    CONNECT_BUSY = 0x181
    CONNECT_PARAMETER = 0x182
    CONNECT_HOST = 0x184
    WRITE_FAULT = 0x280
    READ_ERROR = 0x281
    COMPARE_FAILURE = 0x285

    def encode(self) -> int:
        """As in a completion, with Do Not Retry where the same command cannot fare better."""
        return self << 1 | (self not in _WORTH_A_RETRY) << 15


_WORTH_A_RETRY = frozenset(
    {
        Status.SUCCESS,
        Status.INTERNAL_ERROR,
        Status.FUSED_FAILED,
        Status.FUSED_MISSING,
        Status.TRANSIENT_TRANSPORT,
        Status.CONNECT_BUSY,
        Status.WRITE_FAULT,
        Status.READ_ERROR,
    }
)


class CommandError(Exception):
    """Ends one command with a status. The connection goes on."""

    def __init__(self, status: Status, result: int = 0) -> None:
        super().__init__(status.name)
        self.status = status
        self.result = result


class Command(NamedTuple):
    opcode: int
    flags: int
    cid: int
    nsid: int
    sgl_offset: int
    sgl_length: int
    sgl_type: int
    cdw10: int
    cdw11: int
    cdw12: int
    cdw13: int
    cdw14: int
    cdw15: int

    @classmethod
    def decode(cls, data: Bytes, offset: int = 0) -> "Command":
        return cls._make(_COMMAND.unpack_from(data, offset))

    @property
    def fuse(self) -> int:
        return self.flags & 3

    @property
    def fabrics_type(self) -> int | None:
        return self.nsid & 0xFF if self.opcode == FABRICS else None

    @property
    def first_block(self) -> int:
        return self.cdw10 | self.cdw11 << 32

    @property
    def block_count(self) -> int:
        return (self.cdw12 & 0xFFFF) + 1

    @property
    def forces_unit_access(self) -> bool:
        return bool(self.cdw12 & 1 << 30)


class ConnectField(IntEnum):
    """Where a bad parameter is. Bit 16 says that it is in the data."""

    QUEUE = 42
    QUEUE_SIZE = 44
    CONTROLLER = 1 << 16 | 16
    SUBSYSTEM = 1 << 16 | 256
    HOST = 1 << 16 | 512

    def refusal(self) -> CommandError:
        return CommandError(Status.CONNECT_PARAMETER, self)


class Host(NamedTuple):
    nqn: str
    id: bytes


class Connect(NamedTuple):
    queue: int
    queue_size: int
    has_flow_control: bool
    keep_alive_ms: int
    controller: int
    subsystem: str
    host: Host

    @classmethod
    def decode(cls, command: Command, data: Bytes) -> "Connect":
        if command.cdw10 & 0xFFFF:
            raise CommandError(Status.CONNECT_FORMAT)
        queue_size = (command.cdw11 & 0xFFFF) + 1
        if not 2 <= queue_size <= QUEUE_DEPTH:
            raise ConnectField.QUEUE_SIZE.refusal()
        host_id, controller, subsystem, host = _CONNECT_DATA.unpack(data)
        return cls(
            queue=command.cdw10 >> 16,
            queue_size=queue_size,
            has_flow_control=not command.cdw11 & 1 << 18,
            keep_alive_ms=command.cdw12,
            controller=controller,
            subsystem=_nqn(subsystem, ConnectField.SUBSYSTEM),
            host=Host(_nqn(host, ConnectField.HOST), host_id),
        )


def is_nqn(text: str) -> bool:
    """Lenient about the date and the domain, as hosts are."""
    return text.startswith("nqn.") and text.isprintable() and 4 < len(text.encode()) <= MAX_NQN


def _nqn(field: bytes, where: ConnectField) -> str:
    text = field.partition(b"\0")[0].decode(errors="surrogateescape")
    if not is_nqn(text):
        raise where.refusal()
    return text


def decode_ranges(data: Bytes) -> list[tuple[int, int]]:
    """The first block and the count of each range of a Dataset Management command."""
    return [(first, count) for count, first in _RANGE.iter_unpack(data)]
