"""What the tests of `import` share."""

import hashlib
import stat
from pathlib import Path

from blockhaul.importers.base import Archive, ForeignSnapshot, Node, Piece
from blockhaul.runtime.errors import DamageError
from tests.support.archives import extract

SAMPLES = Path(__file__).parent / "samples"


def unpack(sample, directory="."):
    extract(SAMPLES / f"{sample}.tar.gz", directory)


def digest(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def changes(directory):
    return {
        path: path.stat().st_ctime_ns for path in (Path(directory), *Path(directory).rglob("*"))
    }


def folder(name, *children):
    return Node(name, stat.S_IFDIR | 0o755, handle=children)


class Made(Archive):
    """An archive of any shape. `fetched` holds the bytes of each piece that was asked for."""

    id = "made"

    def __init__(self):
        self.data, self.fetched, self.reads, self._snapshots = {}, [], 0, []

    def file(self, name, *parts, **fields):
        """A part is a piece's bytes, or the length of a hole."""
        pieces, size = [], 0
        for part in parts:
            if isinstance(part, bytes):
                pieces.append(Piece(size, len(part), hashlib.sha256(part).hexdigest()))
                self.data[pieces[-1].key] = part
            size += part if isinstance(part, int) else len(part)
        content_id = hashlib.sha256(repr((pieces, size)).encode()).digest()
        return Node(
            name, stat.S_IFREG | 0o644, size, content_id=content_id, handle=pieces, **fields
        )

    def add(self, root, *, is_volume=False, tags=()):
        number = len(self._snapshots) + 1
        facts = f"id{number}", number * 10**12, "box", ("/data",), tags, None, is_volume, root
        self._snapshots.append(ForeignSnapshot(*facts))

    def lose(self, part):
        del self.data[hashlib.sha256(part).hexdigest()]

    def snapshots(self, on_damage):
        return self._snapshots

    def root(self, snapshot):
        return snapshot.handle

    def children(self, directory):
        if isinstance(directory.handle[:1] and directory.handle[0], Exception):
            raise directory.handle[0]
        return directory.handle

    def pieces(self, file):
        return iter(file.handle)

    def read(self, pieces):
        if lost := [piece.key for piece in pieces if piece.key not in self.data]:
            raise DamageError(f"piece {lost[0]} is missing")
        found = [self.data[piece.key] for piece in pieces]
        self.fetched += found
        self.reads += 1
        return found
