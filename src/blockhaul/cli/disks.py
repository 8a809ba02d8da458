"""Opening what `export` is to serve. The repository is opened only if a snapshot is among it."""

import contextlib
import functools
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass

from blockhaul.api import NoRepositoryError, NoSnapshotError, Repository, UsageError, VolumeError
from blockhaul.api.exporting import Disk, SnapshotDisk, open_disk
from blockhaul.cli.connect import connect
from blockhaul.cli.documents import Document
from blockhaul.cli.progress import Reporter
from blockhaul.cli.reports import SHORT_ID
from blockhaul.cli.resources import budget_of
from blockhaul.cli.stores import named_repository
from blockhaul.cli.thawing import thawing_of
from blockhaul.export.nvme import NamespaceEntry
from blockhaul.export.on_demand import LEAST_CACHE
from blockhaul.export.source_disk import is_source
from blockhaul.runtime.units import size_text

_SNAPSHOT = "snapshot:"


@dataclass(frozen=True)
class Opened:
    entry: NamespaceEntry
    disk: Disk
    backed: SnapshotDisk | None = None

    def document(self) -> Document:
        backed, disk = self.backed, self.disk
        return {
            "source": self.entry.source,
            "size": disk.size,
            "writable": not disk.read_only,
            "uuid": str(self.entry.uuid or disk.identity),
            "snapshot": backed and backed.snapshot.id,
            "member": backed.member if backed else self.entry.member,
            "overlay": str(backed.overlay) if backed and backed.overlay else None,
            "resumed": bool(backed and backed.resumed),
            "restore_to": backed.restore.target if backed and backed.restore else None,
            "restored_earlier": bool(backed and backed.restore and backed.restore.ended_earlier),
        }

    def __str__(self) -> str:
        size, backed = size_text(self.disk.size), self.backed
        if backed is None:
            mode = "read-only" if self.disk.read_only else "and writes change it"
            return f"{self.entry.source} itself ({size}), {mode}"
        snapshot = backed.snapshot
        what = f"{backed.member} ({size}) of snapshot {snapshot.id[:SHORT_ID]} of {snapshot.name}"
        if backed.restore and backed.restore.ended_earlier:
            return f"{backed.restore.target} as it is now, which was once restored from {what}"
        if backed.restore:
            goes = "goes on" if backed.resumed else "runs"
            return f"{what}, while its restore to {backed.restore.target} {goes}"
        if backed.overlay:
            return f"{what}, with {'the' if backed.resumed else 'a new'} overlay {backed.overlay}"
        return f"{what}, read-only"


class Disks:
    """They stay open for as long as `stack`."""

    def __init__(
        self,
        arguments: Namespace,
        entries: Sequence[NamespaceEntry],
        reporter: Reporter,
        stack: contextlib.ExitStack,
    ) -> None:
        self._arguments = arguments
        self._reporter = reporter
        self._stack = stack
        self._thawing = thawing_of(arguments)
        snapshots = sum(map(self._is_snapshot, entries))
        whole = arguments.cache_size
        if whole is None:
            whole = max(budget_of(arguments).total // 4, LEAST_CACHE * snapshots)
        self._cache_size = whole // max(1, snapshots)
        if arguments.overwrite and not any(entry.restore_to for entry in entries):
            raise UsageError("--overwrite is for the target of --restore-to, so give both")

    def open(self, entry: NamespaceEntry) -> Opened:
        if not self._is_snapshot(entry):
            return self._source(entry)
        try:
            return self._snapshot(entry)
        except (NoRepositoryError, NoSnapshotError) as error:
            if "/" in entry.source and not entry.source.startswith(_SNAPSHOT):
                error.args = (f"{entry.source} is no file or device, and {error}",)
            raise

    def _is_snapshot(self, entry: NamespaceEntry) -> bool:
        needs_one = entry.overlay or entry.restore_to or self._arguments.as_of
        return bool(needs_one) or entry.source.startswith(_SNAPSHOT) or not is_source(entry.source)

    @functools.cached_property
    def _repository(self) -> Repository:
        return self._stack.enter_context(connect(self._arguments))

    def _snapshot(self, entry: NamespaceEntry) -> Opened:
        opener = self._repository.disk(
            entry.source.removeprefix(_SNAPSHOT),
            member=entry.member,
            writable=entry.writable,
            overlay=entry.overlay,
            restore_to=entry.restore_to,
            overwrite=self._arguments.overwrite,
            force_in_use=self._arguments.force_in_use,
            cache_size=self._cache_size,
            thawing=self._thawing,
            budget=budget_of(self._arguments),
            observer=self._reporter,
        )
        backed = self._stack.enter_context(opener)
        return Opened(entry, backed.disk, backed)

    def _source(self, entry: NamespaceEntry) -> Opened:
        has_backups = named_repository(self._arguments) is not None
        hint = f"for a backup of it, export {_SNAPSHOT}{entry.source}"
        try:
            opener = open_disk(
                entry.source,
                member=entry.member,
                writable=entry.writable,
                force_in_use=self._arguments.force_in_use,
                observer=self._reporter,
            )
            disk = self._stack.enter_context(opener)
        except VolumeError as error:
            if has_backups:
                error.args = (f"{error}. Or, {hint}",)
            raise
        if has_backups and entry.writable:
            self._reporter.warning(f"writes will change {entry.source} itself; {hint}")
        return Opened(entry, disk)
