"""The layout of a pack: its name, its generations and its table of contents."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec

from blockhaul.repository.blobs import MAX_PACK_BLOBS, BlobId, BlobLength, BlobOffset, Ordinal, Ref
from blockhaul.repository.keyring import PackId
from blockhaul.repository.repo import Repo
from blockhaul.repository.sealing import SEAL_OVERHEAD, Sealer
from blockhaul.runtime.buffers import KIB, Bytes
from blockhaul.runtime.errors import DamageError, ObjectExistsError
from blockhaul.stores.base import ObjectInfo, Store

BLOCK, NODE = 0, 1  # kinds of blob

TABLE_ENTRY_SIZE = 52  # at most
TABLE_OVERHEAD = 5 + SEAL_OVERHEAD + 4
_MAX_TABLE_SIZE = MAX_PACK_BLOBS * TABLE_ENTRY_SIZE + TABLE_OVERHEAD
_FIRST_TABLE_READ = 32 * KIB
# In another directory, a pack's name would pass for a second generation of it.
_NAME = re.compile(r"(?:data|meta)/([0-9a-f]{2})/(\1[0-9a-f]{62})\.(0|[1-9][0-9]{0,8})")


class TableEntry(msgspec.Struct, frozen=True, array_like=True, gc=False):
    ordinal: Ordinal
    kind: int
    id: BlobId
    offset: BlobOffset
    length: BlobLength

    def ref(self, pack: PackId) -> Ref:
        return Ref(self.id, pack, self.ordinal, self.offset, self.length)


class Generation(NamedTuple):
    number: int
    name: str
    size: int
    time: float = 0.0  # when it was written, by the store's clock


def pack_name(area: str, pack: PackId, generation: int = 0) -> str:
    return f"{_pack_prefix(area, pack)}{generation}"


def _pack_prefix(area: str, pack: PackId) -> str:
    # Two digits of sharding keep a listing of one pack cheap in a directory.
    return f"{area}/{pack[:1].hex()}/{pack.hex()}."


def newest_generation(store: Store, area: str, pack: PackId) -> Generation | None:
    found = generations_in(store.list(_pack_prefix(area, pack)))
    return max((generation for _, generation in found), default=None)


def list_generations(store: Store, area: str, pack: PackId) -> list[Generation]:
    """Oldest first. One listing can miss both the old generation and the new one of a shrink."""
    for _ in range(2):
        if found := sorted(
            each for _, each in generations_in(store.list(_pack_prefix(area, pack)))
        ):
            return found
    return []


def generations_in(listing: Iterable[ObjectInfo]) -> Iterator[tuple[PackId, Generation]]:
    for found in listing:
        if match := _NAME.fullmatch(found.name):
            yield PackId(bytes.fromhex(match[2])), Generation(int(match[3]), *found)


def put_generation(repo: Repo, name: str, blobs: Iterable[tuple[TableEntry, Bytes]]) -> int | None:
    """Store sealed blobs under their entries' ordinals. Returns the size, or None if it exists."""
    content, entries = bytearray(), []
    for entry, sealed in blobs:
        entries.append(msgspec.structs.replace(entry, offset=len(content), length=len(sealed)))
        content += sealed
    content += encode_table(repo.sealer, name, entries)
    try:
        repo.store.put(name, content, if_absent=True)
    except ObjectExistsError:
        return None
    return len(content)


def most_table_size(ordinals: int) -> int:
    """For the blobs whose bits are set. A small ordinal takes fewer bytes."""
    wide = (ordinals >> 128).bit_count() + (ordinals >> 256).bit_count()
    return TABLE_OVERHEAD + 47 * ordinals.bit_count() + wide


def encode_table(sealer: Sealer, name: str, entries: list[TableEntry]) -> bytes:
    sealed = sealer.seal_record(name, entries)
    return sealed + len(sealed).to_bytes(4)


def read_table(repo: Repo, generation: Generation) -> list[TableEntry]:
    """In the order of the pack. The blobs and the table are checked to cover all its bytes."""
    name, size = generation.name, generation.size
    tail = _read_tail(repo, generation, min(size, _FIRST_TABLE_READ))
    length = int.from_bytes(tail[-4:]) + 4
    if length > min(size, _MAX_TABLE_SIZE):
        raise DamageError(f"{name} was altered or cut short")
    if length > len(tail):
        tail = _read_tail(repo, generation, length)
    entries = repo.sealer.open_record(name, tail[-length:-4], list[TableEntry])
    starts = [entry.offset for entry in entries] + [size - length]
    if starts != [0] + [entry.offset + entry.length for entry in entries]:
        raise DamageError(f"{name} has bytes added or taken out")
    return entries


def _read_tail(repo: Repo, generation: Generation, length: int) -> memoryview:
    tail = memoryview(bytearray(length))
    if length < 4 or repo.store.get_into(generation.name, generation.size - length, tail) < length:
        raise DamageError(f"{generation.name} was cut short")
    return tail
