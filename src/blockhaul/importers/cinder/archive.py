"""Cinder's backups as an Archive. A piece is a part of a chunk, and its key says which.

Keys name the object, and not only its MD5: whoever writes to a volume can make those collide.
"""

import hashlib
import stat
from collections.abc import Callable, Iterator, Mapping, Sequence

from blockhaul.importers.base import Archive, ForeignSnapshot, Node, Piece, UnsupportedError
from blockhaul.importers.cinder.chunks import Chunks
from blockhaul.importers.cinder.metadata import Backup, Chunk, damaged, read_metadata
from blockhaul.importers.cinder.overlay import visible
from blockhaul.runtime.buffers import MIB
from blockhaul.runtime.errors import DamageError
from blockhaul.runtime.lru import Lru
from blockhaul.stores.base import Store

MAX_CHAIN_LENGTH = 10_000
_PIECE_SIZE = 4 * MIB
_CACHED_CHUNK_RECORDS = 250_000


class CinderArchive(Archive):
    id = ""  # backups have UUIDs

    def __init__(self, store: Store, names: Sequence[str]) -> None:
        self._store = store
        self._names = names
        self._chunks = Chunks(store)
        self._layers: Lru[str, list[Chunk]] = Lru(_CACHED_CHUNK_RECORDS, lambda it: len(it) + 1)

    def snapshots(self, on_damage: Callable[[DamageError], None]) -> Sequence[ForeignSnapshot]:
        backups: dict[str, Backup] = {}
        for name in self._names:
            try:
                backup, chunks = read_metadata(self._store, name)
            except DamageError as error:
                on_damage(error)
            except UnsupportedError as error:  # the others can still be read
                on_damage(DamageError(str(error)))
            else:
                self._layers.put(name, chunks)
                # A second copy is likely to lie deeper, as in a filer's `.snapshot`.
                known = backups.setdefault(backup.id, backup)
                if name.count("/") < known.name.count("/"):
                    backups[backup.id] = backup
        found = []
        for backup in sorted(backups.values(), key=lambda backup: (backup.time, backup.id)):
            try:
                size = max(link.end for link in _chain(backup, backups))
            except DamageError as error:
                on_damage(error)
                continue
            content_id = hashlib.sha256(backup.id.encode()).digest()
            root = Node(
                name=backup.volume_id.encode(),
                mode=stat.S_IFREG | 0o600,
                size=size,
                mtime=backup.time,
                content_id=content_id,
                handle=(backup, backups),
            )
            tags = (backup.title,) if backup.title else ()
            found.append(
                ForeignSnapshot(
                    backup.id, backup.time, "", (backup.volume_id,), tags, size, True, root
                )
            )
        return found

    def root(self, snapshot: ForeignSnapshot) -> Node:
        assert isinstance(snapshot.handle, Node)
        return snapshot.handle

    def children(self, directory: Node) -> Sequence[Node]:
        return ()

    def pieces(self, file: Node) -> Iterator[Piece]:
        assert isinstance(file.handle, tuple)
        for start, end, chunk in visible([self._layer(link) for link in _chain(*file.handle)]):
            while start < end:
                # Cut on a fixed grid, so that the backups of a chain have the same keys.
                length = min(end - start, _PIECE_SIZE - start % _PIECE_SIZE)
                yield Piece(start, length, _key(chunk, start - chunk.offset, length))
                start += length

    def read(self, pieces: Sequence[Piece]) -> list[bytes]:
        wanted = [_parse_key(piece.key) for piece in pieces]
        found = {part: self._chunks.read(*part) for part in sorted(set(wanted), key=_by_place)}
        return [found[part] for part in wanted]

    def _layer(self, backup: Backup) -> list[Chunk]:
        chunks = self._layers.get(backup.name)
        if chunks is None:
            again, chunks = read_metadata(self._store, backup.name)
            if again != backup:
                raise damaged(backup.name, "changed while it was being read")
            self._layers.put(backup.name, chunks)
        return chunks


def _chain(backup: Backup, backups: Mapping[str, Backup]) -> list[Backup]:
    """From `backup` back to a full one."""
    chain = [backup]
    while parent := chain[-1].parent_id:
        if parent not in backups:
            raise DamageError(
                f"Cinder's backup {backup.id} builds on {parent}, whose metadata is missing or "
                "unreadable; name a location that holds the whole chain"
            )
        if len(chain) >= min(MAX_CHAIN_LENGTH, len(backups)):
            raise damaged(backup.name, f"has parents in a loop, or over {MAX_CHAIN_LENGTH} of them")
        chain.append(backups[parent])
    return chain


def _key(chunk: Chunk, start: int, length: int) -> str:
    numbers = f"{start}:{length}:{chunk.offset}:{chunk.length}"
    return f"{numbers}:{chunk.md5}:{chunk.compression.replace(':', ' ')}:{chunk.name}"


def _parse_key(key: str) -> tuple[Chunk, int, int]:
    start, length, offset, size, md5, compression, name = key.split(":", 6)
    return Chunk(name, int(offset), int(size), compression, md5), int(start), int(length)


def _by_place(part: tuple[Chunk, int, int]) -> tuple[int, str]:
    """A chunk's pieces together, so that one call never fetches it twice."""
    return part[0].offset, part[0].name
