"""A restic repository as an Archive. A piece is a blob, and its key the blob's id."""

import stat
from collections.abc import Callable, Iterator, Sequence

import msgspec

from blockhaul.importers.base import Archive, ForeignSnapshot, Node, Piece
from blockhaul.importers.restic import golang
from blockhaul.importers.restic.blobs import Blobs
from blockhaul.importers.restic.encoding import ID_SIZE, HexId, Natural, damaged, parse
from blockhaul.importers.restic.files import Files, id_of, list_objects, overlapped
from blockhaul.importers.restic.index import Index
from blockhaul.importers.restic.trees import parse_tree
from blockhaul.runtime.errors import DamageError
from blockhaul.trees.base import MADE_UP

_ROOT_MODE = stat.S_IFDIR | 0o700  # restic records none, and makes its target so


class _Summary(msgspec.Struct, frozen=True):
    total_bytes_processed: Natural | None = None


class _Snapshot(msgspec.Struct, frozen=True):
    time: str
    tree: HexId
    paths: tuple[str, ...] | None = None
    hostname: str = ""
    tags: tuple[str, ...] | None = None
    summary: _Summary | None = None


class ResticArchive(Archive):
    def __init__(self, files: Files) -> None:
        self.id = files.repository_id
        self._files = files
        self._index = Index(files)
        self._blobs = Blobs(files, self._index)

    def snapshots(self, on_damage: Callable[[DamageError], None]) -> Sequence[ForeignSnapshot]:
        listing = list_objects(self._files.store, self._files.layout.snapshots)
        found = []
        for _, snapshot in overlapped(self._snapshot, (info.name for info in listing)):
            try:
                found.append(snapshot.result())
            except DamageError as error:
                on_damage(error)
        return sorted(found, key=lambda snapshot: (snapshot.time, snapshot.id))

    def root(self, snapshot: ForeignSnapshot) -> Node:
        assert isinstance(snapshot.handle, Node)
        return snapshot.handle

    def children(self, directory: Node) -> Sequence[Node]:
        tree = directory.handle
        if not isinstance(tree, bytes):
            raise damaged(f"directory {directory.name!r}", "names no tree")
        return parse_tree(self._blobs.read_tree(tree), f"tree {tree.hex()}", self._measure)

    def pieces(self, file: Node) -> Iterator[Piece]:
        assert isinstance(file.handle, bytes)
        offset = 0
        for blob, size in self._sizes(file.handle):
            if offset + size > file.size:
                raise damaged(f"file {file.name!r}", "has more content than its size allows")
            if size:
                yield Piece(offset, size, blob.hex())
            offset += size

    def read(self, pieces: Sequence[Piece]) -> list[bytes]:
        blobs = [bytes.fromhex(piece.key) for piece in pieces]
        found = self._blobs.read(blobs)
        for piece, blob in zip(pieces, blobs, strict=True):
            if len(found[blob]) != piece.length:
                raise damaged(f"blob {piece.key}", "is not of the size that the index gives")
        return [found[blob] for blob in blobs]

    def _snapshot(self, name: str) -> ForeignSnapshot:
        record = parse(self._files.document(name), _Snapshot, name)
        try:
            time = golang.nanoseconds(record.time)
        except ValueError as error:
            raise damaged(name, f"is malformed ({error})") from None
        tree = bytes.fromhex(record.tree)
        return ForeignSnapshot(
            id=id_of(name),
            time=time,
            host=record.hostname,
            paths=record.paths or (),
            tags=record.tags or (),
            size=record.summary.total_bytes_processed if record.summary else None,
            is_volume=False,
            handle=Node(b"", _ROOT_MODE, mtime=time, device=MADE_UP, handle=tree),
        )

    def _sizes(self, content: bytes) -> Iterator[tuple[bytes, int]]:
        for at in range(0, len(content), ID_SIZE):
            blob = content[at : at + ID_SIZE]
            yield blob, self._index.places(blob)[0].size

    def _measure(self, content: bytes) -> int | None:
        try:
            return sum(size for _, size in self._sizes(content))
        except DamageError:  # `pieces` raises it, for that file alone
            return None
