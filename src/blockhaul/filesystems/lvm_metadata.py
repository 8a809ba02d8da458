"""What an LVM physical volume says of itself and of its volume group."""

import re
import struct
import zlib
from collections.abc import Iterator
from itertools import takewhile
from typing import Any, NamedTuple

import msgspec

from blockhaul.filesystems.mapped import peek
from blockhaul.runtime.buffers import MIB
from blockhaul.trees.base import UnreadableError
from blockhaul.volumes.base import Volume

SECTOR = 512
_MOST_TEXT = 16 * MIB
_IGNORED = 1
_TOKENS = re.compile(r'#[^\n]*|("(?:[^"\\]|\\.)*"|[{}\[\]]|[^\s{}\[\]=,"#\0]+)')


class Segment(msgspec.Struct):
    start_extent: int
    extent_count: int
    type: str
    stripe_size: int = 0
    stripes: list[str | int] = []  # each is a physical volume's name, and then its first extent
    cow_store: str = ""
    merging_store: str = ""
    origin: str = ""


class Logical(msgspec.Struct):
    status: list[str]
    segments: list[Segment]


class Place(msgspec.Struct):
    id: str
    pe_start: int


class Group(msgspec.Struct):
    name: str
    id: str
    seqno: int
    extent_size: int
    physical_volumes: dict[str, Place]
    logical_volumes: dict[str, Logical] = {}


class Physical(NamedTuple):
    id: str
    group: Group | None
    """None if it is in none, or keeps no copy of the metadata."""


def lvm_damaged() -> UnreadableError:
    return UnreadableError(
        "its LVM metadata is damaged; use an older snapshot, or restore all of the disk"
    )


def read_physical(volume: Volume) -> Physical:
    sectors = (peek(volume, number * SECTOR, SECTOR) for number in range(4))
    label = next(sector for sector in sectors if sector.startswith(b"LABELONE"))
    checksum, start = struct.unpack_from("<II", label, 16)
    if checksum != _checksum(label[20:]) or start > SECTOR - 40:
        raise lvm_damaged()
    rest = label[start + 40 :]
    areas = (offset for offset, _ in struct.iter_unpack("<QQ", rest[: len(rest) & -16]))
    _data, metadata = list(takewhile(bool, areas)), list(takewhile(bool, areas))
    identifier, failure = label[start : start + 32].decode("latin-1"), None
    for area in metadata:
        try:
            if text := _text(volume, area):
                return Physical(identifier, _group(text))
        except UnreadableError as error:
            failure = error
    if failure:
        raise failure
    return Physical(identifier, None)


def _checksum(data: bytes) -> int:
    return zlib.crc32(data, 0xF597A6CF ^ 0xFFFFFFFF) ^ 0xFFFFFFFF


def _text(volume: Volume, area: int) -> str:
    """The area is a ring, after its header."""
    header = peek(volume, area, SECTOR)
    own, ring, offset, length, checksum, flags = struct.unpack_from("<I28xQQQII", header)
    if own != _checksum(header[4:]) or length > _MOST_TEXT or offset > ring:
        raise lvm_damaged()
    if not offset or flags & _IGNORED:
        return ""
    text = peek(volume, area + offset, min(length, ring - offset))
    text += peek(volume, area + SECTOR, length - len(text))
    if checksum != _checksum(text):
        raise lvm_damaged()
    return text.decode(errors="replace")


def _group(text: str) -> Group:
    try:
        top = _section(filter(None, _TOKENS.findall(text)))
        name, group = next(pair for pair in top.items() if isinstance(pair[1], dict))
        for logical in group.get("logical_volumes", {}).values():
            logical["segments"] = [each for each in logical.values() if isinstance(each, dict)]
        return msgspec.convert(group | {"name": name}, Group)
    except (StopIteration, AttributeError, RecursionError, msgspec.ValidationError) as error:
        raise lvm_damaged() from error


def _section(tokens: Iterator[str]) -> dict[str, Any]:
    return {key: _value(next(tokens), tokens) for key in takewhile("}".__ne__, tokens)}


def _value(token: str, tokens: Iterator[str]) -> Any:
    if token == "{":
        return _section(tokens)
    if token == "[":
        return [_value(each, tokens) for each in takewhile("]".__ne__, tokens)]
    return int(token) if re.fullmatch("[0-9]{1,20}", token) else token.strip('"')
