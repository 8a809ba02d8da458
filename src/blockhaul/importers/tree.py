"""Another tool's snapshot as a tree. What it shares with an earlier one is not read again."""

import hashlib
import stat
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import cast

from blockhaul.importers.base import Archive, Node, Piece, UnsupportedError
from blockhaul.importers.walk import Finder, walk
from blockhaul.runtime.errors import DamageError
from blockhaul.runtime.job import Job
from blockhaul.runtime.pool import Pool
from blockhaul.trees.base import Item, OnProblem, shown
from blockhaul.trees.pieced import PiecedTree
from blockhaul.volumes.base import MAX_VOLUME_SIZE

_LATEST = (1 << 63) - 1


class ForeignTree(PiecedTree[Piece]):
    """`earlier` finds the snapshot that a token names. The paths in `without` are left out."""

    def __init__(
        self,
        archive: Archive,
        root: Node,
        fetchers: Pool,
        earlier: Callable[[str], Finder | None] = lambda token: None,
        without: Collection[bytes] = (),
    ) -> None:
        super().__init__(fetchers)
        self.is_stream = stat.S_ISREG(root.mode)
        self._archive = archive
        self._root = root
        self._earlier = earlier
        self._without = without
        self._base: Finder | None = None

    def walk(self, job: Job, on_problem: OnProblem) -> Iterator[Item]:
        first_names: dict[object, bytes] = {}
        for path, node in walk(self._archive, self._root, on_problem):
            job.check()
            if path in self._without:
                continue
            if node.size > MAX_VOLUME_SIZE:
                raise DamageError(f"the old repository gives {shown(path)} more than 1 EiB")
            # Names of a file that changed between them stay apart, or one content would be lost.
            file = node.inode, node.mode, node.content_id, node.target
            yield Item(
                path=path,
                mode=node.mode,
                uid=node.uid,
                gid=node.gid,
                mtime=min(max(-_LATEST, node.mtime), _LATEST),
                size=node.size,
                target=node.target,
                device=node.device,
                xattrs=dict(sorted(node.xattrs.items())),
                link=first_names.setdefault(file, path) if node.inode else None,
                stamp=self._stamp(node),
                handle=node,
            )

    def pieces(self, item: Item) -> Iterable[Piece]:
        return self._archive.pieces(cast(Node, item.handle))

    def fetch(self, pieces: Sequence[Piece]) -> Sequence[bytes]:
        return self._archive.read(pieces) if pieces else []

    def build_on(self, token: str) -> None:
        self._base = self._earlier(token)

    def earlier_pieces(self, path: bytes, stamp: bytes) -> Iterable[Piece]:
        try:
            node = self._base.find(path) if self._base else None
            return list(self._archive.pieces(node)) if node and self._stamp(node) == stamp else ()
        except (DamageError, UnsupportedError):  # this snapshot may be whole all the same
            return ()

    def _stamp(self, node: Node) -> bytes:
        """The parent may come from another repository, in which an id means other bytes."""
        if not node.content_id:
            return b""
        return hashlib.sha256(self._archive.id.encode() + b"\0" + node.content_id).digest()[:16]
