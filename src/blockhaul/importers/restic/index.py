"""Where blobs are. An entry takes 48 bytes, and every copy of a blob is kept.

`supersedes` is ignored: a stale entry costs a failed request, and may be the only one left.
What the index files lack is looked for in the packs' own headers.
"""

import struct
import threading
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from blockhaul.importers.base import MAX_PIECE_SIZE
from blockhaul.importers.restic.encoding import OVERHEAD, HexId, Uint32, damaged, parse
from blockhaul.importers.restic.files import Files, id_of, list_objects, overlapped
from blockhaul.runtime.buffers import MIB
from blockhaul.runtime.errors import DamageError
from blockhaul.stores.base import ObjectInfo

_ENTRY = struct.Struct("<32sIIII")  # blob, number of the pack, offset, length, expanded
_PLAIN_HEADER = struct.Struct("<xI32s")
_COMPRESSED_HEADER = struct.Struct("<xII32s")
_TRAILER_SIZE = 4
_MAX_HEADER_SIZE = 17 * MIB
_USUAL_HEADER_SIZE = 64 << 10


class Place(NamedTuple):
    pack: str
    offset: int
    length: int
    expanded: int  # 0 if it is not compressed

    @property
    def size(self) -> int:
        return self.expanded or self.length - OVERHEAD


class _Blob(msgspec.Struct, frozen=True, gc=False):
    id: HexId
    offset: Uint32
    length: Uint32
    uncompressed_length: Uint32 = 0


class _Pack(msgspec.Struct, frozen=True):
    id: HexId
    blobs: list[_Blob] | None = None


class _IndexFile(msgspec.Struct, frozen=True):
    packs: list[_Pack] | None = None


class Index:
    """Loaded on first use, which comes after the listing of snapshots and so covers them all."""

    def __init__(self, files: Files) -> None:
        self._files = files
        # By an id's first two bytes. Searching so short a run is quick, and needs no sorting.
        self._buckets: dict[bytes, bytes] = {}
        self._packs: list[str] = []
        self._pack_sizes: dict[str, int] = {}  # as their entries add up
        self._first_damage: DamageError | None = None
        self._loaded = self._scanned = False
        self._lock = threading.Lock()

    def places(self, blob: bytes) -> list[Place]:
        """At least one."""
        if not self._loaded:
            self._load()
        if places := self._find(blob) or self.all_places(blob):
            return places
        if self._first_damage:
            raise DamageError(f"blob {blob.hex()} cannot be found, and {self._first_damage}")
        raise damaged(f"blob {blob.hex()}", "is in no index file and no pack")

    def all_places(self, blob: bytes) -> list[Place]:
        """Also in packs that the index files do not describe. The first call lists every pack."""
        with self._lock:
            if not self._scanned:
                self._scan()
                self._scanned = True
        return self._find(blob)

    def _find(self, blob: bytes) -> list[Place]:
        bucket, places, at = self._buckets.get(blob[:2], b""), [], -1
        while (at := bucket.find(blob, at + 1)) >= 0:
            if at % _ENTRY.size == 0:
                _, pack, offset, length, expanded = _ENTRY.unpack_from(bucket, at)
                place = Place(self._packs[pack], offset, length, expanded)
                if place not in places:
                    places.append(place)
        return places

    def _load(self) -> None:
        with self._lock:
            if self._loaded:
                return
            names = [info.name for info in list_objects(self._files.store, "index/")]
            for name, document in overlapped(self._files.document, names):
                try:
                    for pack in _parse_index(document.result(), name):
                        self._add(pack.id, pack.blobs or ())
                except DamageError as error:
                    self._first_damage = self._first_damage or error
            self._loaded = True

    def _scan(self) -> None:
        unknown = [
            info
            for info in list_objects(self._files.store, "data/")
            if self._pack_sizes.get(id_of(info.name)) != info.size
        ]
        for info, header in overlapped(self._read_header, unknown):
            try:
                self._add(id_of(info.name), header.result())
            except DamageError as error:
                self._first_damage = self._first_damage or error

    def _add(self, pack: str, blobs: Iterable[_Blob]) -> None:
        number, size = len(self._packs), OVERHEAD + _TRAILER_SIZE
        self._packs.append(pack)
        for blob in blobs:
            expanded = blob.uncompressed_length
            if not OVERHEAD <= blob.length <= MAX_PIECE_SIZE or expanded > MAX_PIECE_SIZE:
                self._first_damage = self._first_damage or damaged(
                    f"blob {blob.id}", f"claims a size outside 0 to {MAX_PIECE_SIZE} bytes"
                )
                continue
            size += blob.length + (_COMPRESSED_HEADER if expanded else _PLAIN_HEADER).size
            entry = _ENTRY.pack(bytes.fromhex(blob.id), number, blob.offset, blob.length, expanded)
            self._buckets[entry[:2]] = self._buckets.get(entry[:2], b"") + entry
        self._pack_sizes[pack] = size

    def _read_header(self, info: ObjectInfo) -> list[_Blob]:
        pack, what = id_of(info.name), f"header of {info.name}"
        count = min(info.size, _USUAL_HEADER_SIZE)
        tail = self._files.pack_range(pack, info.size - count, count) if count else memoryview(b"")
        needed = int.from_bytes(tail[-_TRAILER_SIZE:], "little") + _TRAILER_SIZE
        if needed > min(info.size, _MAX_HEADER_SIZE):
            raise damaged(what, "has an impossible length")
        if needed > len(tail):
            tail = self._files.pack_range(pack, info.size - needed, needed)
        return _parse_header(self._files.key.decrypt(tail[-needed:-_TRAILER_SIZE], what), what)


def _parse_index(document: bytes, name: str) -> list[_Pack]:
    if document.startswith(b"["):  # the earliest releases wrote a bare list
        return parse(document, list[_Pack], name)
    return parse(document, _IndexFile, name).packs or []


def _parse_header(header: bytes, what: str) -> list[_Blob]:
    blobs = []
    at = offset = 0
    while at < len(header):
        shape = _COMPRESSED_HEADER if header[at] & 2 else _PLAIN_HEADER
        if header[at] > 3 or at + shape.size > len(header) or offset >= 1 << 32:
            raise damaged(what, "is malformed")
        length, *expanded, blob = shape.unpack_from(header, at)
        blobs.append(_Blob(blob.hex(), offset, length, *expanded))
        at += shape.size
        offset += length
    return blobs
