"""The structures that Identify and Get Log Page return. Names in comments are the standard's."""

import struct
from collections.abc import Iterable, Sequence
from enum import IntEnum
from ipaddress import IPv4Address, IPv6Address
from uuid import UUID

from blockhaul.runtime.buffers import KIB
from blockhaul.wire.nvme import commands
from blockhaul.wire.nvme.commands import Admin, Io

IDENTIFY_SIZE = 4096
VERSION = 0x0001_0300
KEEP_ALIVE_GRAIN_MS = 1000
# MQES, CQR, a timeout of 30 s to get ready, and the NVM command set
CAPABILITIES = (commands.QUEUE_DEPTH - 1) | 1 << 16 | 60 << 24 | 1 << 37
WARNING_KELVIN = 343

_MODEL, _REVISION = "blockhaul", "1"
_CHANGES_DATA = (Io.WRITE, Io.WRITE_ZEROES, Io.DATASET_MANAGEMENT)


class Identify(IntEnum):
    NAMESPACE = 0
    CONTROLLER = 1
    ACTIVE_NAMESPACES = 2
    DESCRIPTORS = 3
    COMMAND_SET_CONTROLLER = 6


class Log(IntEnum):
    ERRORS = 0x01
    HEALTH = 0x02
    FIRMWARE = 0x03
    CHANGED_NAMESPACES = 0x04
    EFFECTS = 0x05
    DISCOVERY = 0x70


def _page(size: int, *fields: tuple[int, str, int | bytes]) -> bytes:
    page = bytearray(size)
    for offset, layout, value in fields:
        struct.pack_into(f"<{layout}", page, offset, value)
    return bytes(page)


def _text(offset: int, size: int, text: str) -> tuple[int, str, bytes]:
    return offset, f"{size}s", text.encode().ljust(size)


def controller(nqn: str, cntlid: int, serial: str, last_nsid: int) -> bytes:
    is_discovery = nqn == commands.DISCOVERY_NQN
    for_io = [
        (76, "B", 0b11),  # CMIC: several ports and controllers
        (92, "I", 1 << 8),  # OAES: ESXi enables notices of changed namespaces
        (260, "B", 0b11),  # FRMW: one slot, read-only
        (266, "H", WARNING_KELVIN),  # WCTEMP
        (268, "H", WARNING_KELVIN + 10),  # CCTEMP
        (516, "I", last_nsid),  # NN
        (520, "H", 0b1101),  # ONCS: Compare, Dataset Management, Write Zeroes
        (522, "H", 1),  # FUSES. ACWU stays at one block, which never spans two RBD objects
        (525, "B", 1),  # VWC
    ]
    return _page(
        IDENTIFY_SIZE,
        _text(4, 20, serial),
        _text(24, 40, _MODEL),
        _text(64, 8, _REVISION),
        (77, "B", (commands.MAX_TRANSFER // (4 * KIB)).bit_length() - 1),  # MDTS
        (78, "H", cntlid),
        (80, "I", VERSION),
        (96, "I", 1),  # CTRATT: host ids of 128 bits
        (111, "B", 2 if is_discovery else 1),  # CNTRLTYPE
        (258, "B", 3),  # ACL
        (259, "B", commands.MAX_EVENT_REQUESTS - 1),  # AERL
        (261, "B", 0b100 if is_discovery else 0b110),  # LPA: offsets, and the log of effects
        (320, "H", KEEP_ALIVE_GRAIN_MS // 100),  # KAS
        (512, "B", 0x66),  # SQES
        (513, "B", 0x44),  # CQES
        (514, "H", commands.QUEUE_DEPTH),  # MAXCMD
        (536, "I", 1 << 20 | 1),  # SGLS: with offsets
        (768, "256s", nqn.encode()),
        (1792, "I", (64 + commands.MAX_IN_CAPSULE) // 16),  # IOCCSZ
        (1796, "I", 1),  # IORCSZ
        (1803, "B", 1),  # MSDBD
        *(() if is_discovery else for_io),
    )


def namespace(blocks: int, block_size: int, uuid: UUID, read_only: bool) -> bytes:
    return _page(
        IDENTIFY_SIZE,
        *((offset, "Q", blocks) for offset in (0, 8, 16)),  # NSZE, NCAP, NUSE
        (30, "B", 1),  # NMIC: shared
        (33, "B", 0b1001),  # DLFEAT: freed blocks read as zeros, and Write Zeroes frees
        (99, "B", read_only),  # NSATTR
        (104, "16s", uuid.bytes),  # NGUID
        (130, "B", block_size.bit_length() - 1),  # LBADS
    )


def descriptors(uuid: UUID) -> bytes:
    """The NGUID and the UUID, which are the same."""
    both = (struct.pack("<BB2x16s", kind, 16, uuid.bytes) for kind in (2, 3))
    return b"".join(both).ljust(IDENTIFY_SIZE, b"\0")


def namespace_list(nsids: Iterable[int]) -> bytes:
    return b"".join(struct.pack("<I", nsid) for nsid in sorted(nsids)).ljust(IDENTIFY_SIZE, b"\0")


def health() -> bytes:
    """Room temperature and all spare capacity, so that no host raises an alarm."""
    return _page(512, (1, "H", 293), (3, "B", 100), (4, "B", 10))


def firmware() -> bytes:
    return _page(512, (0, "B", 1), _text(8, 8, _REVISION))


def effects() -> bytes:
    admin = ((4 * opcode, "I", 1) for opcode in Admin)
    io = ((1024 + 4 * opcode, "I", 0b11 if opcode in _CHANGES_DATA else 1) for opcode in Io)
    return _page(4096, *admin, *io)


def discovery(
    generation: int, nqns: Sequence[str], address: IPv4Address | IPv6Address, port: int
) -> bytes:
    entries = (
        _page(
            1024,
            (0, "B", 3),  # TRTYPE: TCP
            (1, "B", 1 if address.version == 4 else 2),  # ADRFAM
            (2, "B", 2),  # SUBTYPE: one with namespaces
            (4, "H", 1),  # PORTID
            (6, "H", commands.ANY_CONTROLLER),
            (8, "H", commands.QUEUE_DEPTH),  # ASQSZ
            _text(32, 32, str(port)),
            (256, "256s", nqn.encode()),
            _text(512, 256, str(address)),
        )
        for nqn in nqns
    )
    return _page(1024, (0, "Q", generation), (8, "Q", len(nqns))) + b"".join(entries)
