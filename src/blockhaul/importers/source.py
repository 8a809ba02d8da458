"""Another tool's snapshot as the source of a backup: a tree, volumes, or both.

A token is `import:ORIGINAL:PATH`, with the path in hex, and so leads back to the old pieces.
"""

import contextlib
import functools
import os
import re
import stat
from collections.abc import Collection, Iterator, Sequence
from fnmatch import fnmatchcase

from blockhaul.engine.names import MAX_MEMBERS, is_file_name
from blockhaul.importers.base import ForeignSnapshot, Node, UnsupportedError
from blockhaul.importers.catalog import Catalog
from blockhaul.importers.tree import ForeignTree
from blockhaul.importers.volume import ForeignVolume
from blockhaul.importers.walk import Finder, walk
from blockhaul.runtime.errors import DamageError
from blockhaul.runtime.job import Job
from blockhaul.runtime.pool import Pool
from blockhaul.trees.base import shown
from blockhaul.volumes.base import Extent
from blockhaul.volumes.source import (
    Capture,
    CapturedTree,
    CapturedVolume,
    Request,
    Source,
    UntrackedError,
)

_TOKEN = re.compile(r"import:([0-9a-f]{32}):((?:[0-9a-f]{2})*)")
_MOST_FETCHERS = 8  # each holds a few MiB that the budget does not count


def fetch_pool(job: Job) -> Pool:
    return Pool(job, min(job.budget.fetchers, _MOST_FETCHERS), "fetch")


def member_name(snapshot: ForeignSnapshot) -> str:
    """Of the member that is its root."""
    name = snapshot.paths[0].rstrip("/").rpartition("/")[2] if len(snapshot.paths) == 1 else ""
    return name if is_file_name(name) else "root"


class ForeignSource(Source):
    def __init__(
        self, job: Job, catalog: Catalog, snapshot: ForeignSnapshot, as_volume: Sequence[str]
    ) -> None:
        self.identity = catalog.name_of(snapshot)
        self._job = job
        self._catalog = catalog
        self._archive = catalog.archive
        self._snapshot = snapshot
        self._globs = {os.fsencode(glob): glob for glob in as_volume}
        self.fitted: set[str] = set()
        """The patterns that a file has fitted."""

    @contextlib.contextmanager
    def capture(self, request: Request) -> Iterator[Capture]:
        root, name = self._archive.root(self._snapshot), member_name(self._snapshot)
        files = self._volume_files(root)
        with fetch_pool(self._job) as pool:
            volumes, trees, taken = [], [], set()
            if b"" not in files:
                tree = ForeignTree(self._archive, root, pool, self._finder, files)
                # A restic snapshot of one image has its path, and the image should have the name.
                is_image = any(shown(path.rpartition(b"/")[2]) == name for path in files)
                taken.add(own := "files" if is_image else name)
                trees.append(CapturedTree(own, tree, self._token(b"")))
            for path, file in files.items():
                volume = ForeignVolume(self._archive, file, pool, self._job.budget.workers)
                taken.add(own := _unused(path, taken) if path else name)
                changes = functools.partial(self._changes, volume)
                volumes.append(
                    CapturedVolume(own, volume, token=self._token(path), changes_since=changes)
                )
            yield Capture(volumes, held=True, trees=trees)

    def _volume_files(self, root: Node) -> dict[bytes, Node]:
        if stat.S_ISREG(root.mode):
            is_volume = self._snapshot.is_volume or self._fits(
                "".join(self._snapshot.paths).encode()
            )
            return {b"": root} if is_volume else {}
        files = {}
        for path, node in walk(self._archive, root, lambda *_: None) if self._globs else ():
            self._job.check()
            if stat.S_ISREG(node.mode) and self._fits(path):
                files[path] = node
            if len(files) >= MAX_MEMBERS:
                raise UnsupportedError(
                    f"more than {MAX_MEMBERS - 1} files fit --as-volume; give a narrower pattern"
                )
        return files

    def _fits(self, path: bytes) -> bool:
        name = path.rpartition(b"/")[2]
        fitting = [
            typed
            for glob, typed in self._globs.items()
            if fnmatchcase(path.lstrip(b"/") if b"/" in glob else name, glob.lstrip(b"/"))
        ]
        self.fitted.update(fitting)
        return bool(fitting)

    def _token(self, path: bytes) -> str:
        return f"import:{self._catalog.original_of(self._snapshot)}:{path.hex()}"

    def _finder(self, token: str) -> Finder | None:
        parts = _TOKEN.fullmatch(token)
        earlier = self._catalog.by_original.get(parts[1]) if parts else None
        return Finder(self._archive, self._archive.root(earlier)) if earlier else None

    def _changes(self, volume: ForeignVolume, token: str) -> list[Extent]:
        finder = self._finder(token)
        try:
            file = finder.find(bytes.fromhex(token.rpartition(":")[2])) if finder else None
            if file and stat.S_ISREG(file.mode):
                return volume.changes_from(self._archive.pieces(file))
        except (DamageError, UnsupportedError) as error:
            raise UntrackedError(f"the snapshot before it is unreadable ({error})") from error
        raise UntrackedError("the snapshot before it is not in the old repository")


def _unused(path: bytes, taken: Collection[str]) -> str:
    """The file's name, or else as much of its path as tells it apart."""
    parts = shown(path).split("/")
    for count in range(1, len(parts) + 1):
        if (name := "-".join(parts[-count:])) not in taken:
            return name
    return next(new for n in range(2, MAX_MEMBERS + 2) if (new := f"{name}~{n}") not in taken)
