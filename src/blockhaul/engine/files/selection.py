"""The part of a tree that is asked for, and what of it turns out to be lost."""

import posixpath
import stat
import threading
from collections.abc import Iterable, Iterator, Sequence

from blockhaul.engine.files.chunks import ChunkReader
from blockhaul.engine.restore_member import RestoreRun
from blockhaul.repository.blobs import Ref
from blockhaul.repository.keyring import DATA, META
from blockhaul.repository.listing_reader import ListingReader
from blockhaul.repository.listings import Child, Chunk, Entry
from blockhaul.repository.map_reader import NodeReader
from blockhaul.repository.snapshots import TREE, Member
from blockhaul.runtime.errors import DamageError, UsageError
from blockhaul.trees.base import is_tree_path, is_within, shown, sort_key

Path = str | bytes


def tree_path(path: Path) -> bytes:
    """As a user types it, with or without a leading or trailing slash."""
    typed = path if isinstance(path, bytes) else path.encode(errors="surrogateescape")
    normal = posixpath.normpath(typed.lstrip(b"/")) if b".." not in typed.split(b"/") else b".."
    if not is_tree_path(normal := b"" if normal == b"." else normal):
        raise UsageError(f"'{shown(typed)}' is no path in a tree; count from its root, without ..")
    return normal


def find(listing: ListingReader, path: bytes) -> Entry:
    if (entry := listing.find(path)) is None:
        raise UsageError(
            f"{listing.member.name} has no {shown(path)}; paths count from the directory that "
            "was backed up, and `blockhaul ls` shows them"
        )
    return entry


class Selection:
    def __init__(self, run: RestoreRun, member: Member) -> None:
        self.member = member
        self._run = run
        self._lock = threading.Lock()
        self._links = Links()
        self._later_names: list[tuple[bytes, bytes]] = []  # each after its first; for a salvage
        self.listing = ListingReader(NodeReader(run.repo), member, self._lose_node)
        self.reader = ChunkReader(run.repo, self._lose_blob)
        self.paths = outermost(map(tree_path, run.paths)) or [b""]
        for path in filter(None, self.paths):
            find(self.listing, path)

    def entries(self) -> Iterator[Entry]:
        for path in self.paths:
            below = None  # the start of paths that would lead through the last file or link
            for entry in self.listing.entries(path):
                if (below and entry.path.startswith(below)) or not self._is_possible(entry):
                    raise DamageError(f"the snapshot holds the wrong entry {shown(entry.path)!r}")
                below = None if stat.S_ISDIR(entry.mode) else entry.path + b"/"
                if not entry.is_whole:
                    if not self._run.salvage:
                        raise DamageError(f"the chunks of {shown(entry.path)} do not add up")
                    # Where the lists that are left belong is not known.
                    self.lose(entry.path)
                    entry.lists, entry.chunks = (), (Chunk(max(1, entry.size), None),)
                if self._run.salvage and (first := self._links.first_name(entry)):
                    self._later_names.append((first, entry.path))
                yield entry

    def _is_possible(self, entry: Entry) -> bool:
        if not entry.path and stat.S_ISDIR(entry.mode) != (self.member.kind == TREE):
            return False
        has_nul = 0 in entry.target or (entry.xattrs and 0 in b"".join(entry.xattrs))
        return not has_nul and (stat.S_ISREG(entry.mode) or not entry.size)

    def rehearse(self) -> None:
        """Count what would be written, and find the packs that it is in."""
        run, links = self._run, Links()
        for entry in self.entries():
            for chunk in () if links.first_name(entry) else self.listing.chunks(entry):
                if chunk.ref:
                    run.repo.job.count(written=chunk.size)
                    if run.needed is not None:
                        run.needed.add(chunk.ref.pack)

    def lose(self, path: bytes, suffix: str = "") -> None:
        with self._lock:
            self._run.lost_paths.setdefault(self.member.name, {})[shown(path) + suffix] = None

    def lose_later_names(self) -> None:
        """At the end. Only a file's first name is written, and the others are links to it."""
        lost = self._run.lost_paths.get(self.member.name, {})
        for first, path in self._later_names:
            if shown(first) in lost:
                self.lose(path)

    def _lose_node(self, child: Child, error: DamageError) -> None:
        if not self._run.salvage:
            raise error
        self._run.salvage.note(META, child.ref)
        self.lose(child.path, "" if child.size else " and what follows it")

    def _lose_blob(self, ref: Ref, error: DamageError) -> None:
        if not self._run.salvage:
            raise error
        self._run.salvage.note(DATA, ref)


def outermost(paths: Iterable[bytes]) -> Sequence[bytes]:
    kept: list[bytes] = []
    for path in sorted(paths, key=sort_key):
        if not (kept and is_within(path, kept[-1])):
            kept.append(path)
    return kept


class Links:
    """Which restored file an entry is another name of."""

    def __init__(self) -> None:
        self._firsts: dict[int, bytes] = {}

    def first_name(self, entry: Entry) -> bytes | None:
        """None if it is the first, or if the file changed between the reading of its names."""
        if entry.link is None:
            return None
        ids = tuple((part.size, part.ref and part.ref.id) for part in entry.lists or entry.chunks)
        key = hash((entry.link, entry.mode, entry.uid, entry.gid, entry.mtime, entry.target, ids))
        first = self._firsts.setdefault(key, entry.path)
        return None if first == entry.path else first
