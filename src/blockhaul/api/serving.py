"""A snapshot as a disk, and its overlay as a snapshot."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from blockhaul.api.jobs import Jobs, spelled, spelled_all
from blockhaul.engine.backup import BackupOptions, BackupResult
from blockhaul.engine.catalog import Snapshot
from blockhaul.engine.thaw import Thawing
from blockhaul.repository.compression import Compression
from blockhaul.runtime.budget import Budget
from blockhaul.runtime.job import Observer
from blockhaul.volumes.backend import TargetRules
from blockhaul.volumes.locator import Locator

if TYPE_CHECKING:
    from blockhaul.export.snapshot_disk import SnapshotDisk

Directory = str | os.PathLike[str]


class Serving(Jobs):
    @contextlib.contextmanager
    def disk(
        self,
        snapshot: str | Snapshot,
        *,
        member: str | None = None,
        writable: bool = False,
        overlay: Directory | None = None,
        restore_to: Locator | None = None,
        overwrite: bool = False,
        force_in_use: bool = False,
        cache_size: int | None = None,
        thawing: Thawing | None = None,
        budget: Budget | None = None,
        observer: Observer | None = None,
    ) -> Iterator["SnapshotDisk"]:
        """A volume of a snapshot, for an `NbdServer` or an `NvmeTarget`.

        It is writable if `writable`, `overlay` or `restore_to` is given. Writes go to the overlay,
        a directory that outlasts the context. With `restore_to` they go to that target, which a
        background copy fills meanwhile. The cache is by default a quarter of the budget's memory.
        """
        from blockhaul.export.live_target import LiveTarget  # other commands do without these
        from blockhaul.export.snapshot_disk import DiskOptions, snapshot_disk

        rules = TargetRules(overwrite, force_in_use)
        options = DiskOptions(
            member=member,
            writable=writable,
            overlay=overlay,
            target=None if restore_to is None else LiveTarget(restore_to, rules),
            cache_size=cache_size,
            thawing=thawing or Thawing(),
            observer=observer or self._observer or Observer(),
        )
        with contextlib.ExitStack() as stack:
            with self._job(budget, observer) as repo:  # a disk keeps no other job from its budget
                opened = stack.enter_context(snapshot_disk(repo, spelled(snapshot), options))
            yield opened

    def commit(
        self,
        overlays: Directory | Iterable[Directory],
        *,
        name: str | None = None,
        tags: str | Iterable[str] = (),
        compression: Compression = "auto",
        thawing: Thawing | None = None,
        budget: Budget | None = None,
        observer: Observer | None = None,
    ) -> BackupResult:
        """Make a snapshot of an overlay that is not in use, or of several on one snapshot.

        It has that snapshot's other members and, by default, its name. The overlays stay.
        """
        from blockhaul.export.commit import commit

        several = [overlays] if isinstance(overlays, str | os.PathLike) else overlays
        options = BackupOptions(name=name, tags=spelled_all(tags), compression=compression)
        observer = observer or self._observer or Observer()
        with self._job(budget, observer) as repo:
            return commit(repo, [*map(Path, several)], options, thawing or Thawing(), observer)
