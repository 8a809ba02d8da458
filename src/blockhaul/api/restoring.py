"""Getting data back."""

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from blockhaul.api.jobs import Jobs, Snapshots, spelled, spelled_all
from blockhaul.engine.catalog import Snapshot, find_member, find_snapshot
from blockhaul.engine.copy import Copied, CopyOptions, CopyResult, copy
from blockhaul.engine.files.browse import File, list_files
from blockhaul.engine.files.selection import tree_path
from blockhaul.engine.reading import ExplainedVolume, minding_prunes
from blockhaul.engine.restore import RestoreResult, restore
from blockhaul.engine.restore_member import RestoreRun
from blockhaul.engine.thaw import Thawing
from blockhaul.repository.checks import recording_damage
from blockhaul.repository.listing_reader import ListingReader
from blockhaul.repository.map_reader import NodeReader
from blockhaul.repository.snapshots import VOLUME, Member
from blockhaul.runtime.budget import Budget
from blockhaul.runtime.errors import UsageError
from blockhaul.runtime.job import Observer
from blockhaul.volumes.backend import TargetRules
from blockhaul.volumes.base import Volume
from blockhaul.volumes.destination import Destination

if TYPE_CHECKING:
    from blockhaul.api.repository import Repository


class Restoring(Jobs):
    def restore(
        self,
        snapshot: str | Snapshot,
        target: Destination,
        *,
        member: str | None = None,
        paths: str | bytes | Iterable[str | bytes] = (),
        overwrite: bool = False,
        delete: bool = False,
        force_in_use: bool = False,
        dry_run: bool = False,
        salvage: bool = False,
        thawing: Thawing | None = None,
        budget: Budget | None = None,
        observer: Observer | None = None,
    ) -> RestoreResult:
        """Write a snapshot to a file, a device, a directory, a binary stream or a volume.

        A target that exists needs `overwrite`, and is changed only where it differs. With
        `salvage`, damage raises nothing: look at the result's `lost` and `lost_paths`. A tree
        becomes a directory's contents, or tar on a stream; with `paths`, only those of it, or
        of the filesystems in a disk. `delete` removes from that directory what the tree lacks,
        also what was excluded, but nothing if the backup could not read all its files.
        """
        rules, thawing = TargetRules(overwrite, force_in_use, dry_run), thawing or Thawing()
        wanted, chosen = spelled(snapshot), [paths] if isinstance(paths, str | bytes) else [*paths]
        with self._job(budget, observer) as repo, recording_damage(repo):
            return restore(
                repo,
                wanted,
                target,
                member,
                rules,
                salvage=salvage,
                thawing=thawing,
                from_disk=_from_disk,
                paths=chosen,
                delete=delete,
            )

    def copy(
        self,
        to: "Repository",
        snapshots: Snapshots | None = None,
        *,
        dry_run: bool = False,
        thawing: Thawing | None = None,
        on_outcome: Callable[[Copied], None] = lambda outcome: None,
        budget: Budget | None = None,
        observer: Observer | None = None,
    ) -> CopyResult:
        """Copy snapshots to another open `Repository`: by default, all that it has never had.

        A damaged snapshot stops no other, so look at the result's `ok`.
        """
        if not isinstance(to, Jobs):
            raise UsageError("copy takes a Repository to copy to; open it with Repository.open")
        wanted = None if snapshots is None else spelled_all(snapshots)
        observer = observer or self._observer or Observer()
        options = CopyOptions(wanted, dry_run, thawing or Thawing(), on_outcome, observer)
        with self._job(budget, observer) as repo, to._job() as other:
            repo.job.absorb(other.job.counts)
            return copy(repo, other.for_job(repo.job), options)

    def files(
        self,
        snapshot: str | Snapshot,
        path: str | bytes = "",
        *,
        member: str | None = None,
        recursive: bool = False,
    ) -> Iterator[File]:
        """What a tree's directory holds, in order, or else the path itself. No data is read.

        In a disk, filesystems are at `/p1` and `/VG/LV`, and their metadata is read.
        """
        with self._job() as repo:
            found = find_snapshot(repo, spelled(snapshot))
            if (chosen := find_member(found, member)).kind == VOLUME:
                from blockhaul.filesystems.operations import list_in_disk  # seldom needed

                yield from list_in_disk(repo, found, chosen, tree_path(path), recursive=recursive)
                return
            with minding_prunes(repo, found):
                listing = ListingReader(NodeReader(repo), chosen)
                yield from list_files(listing, tree_path(path), recursive=recursive)

    def attachments(self, snapshot: str | Snapshot) -> dict[str, bytes]:
        """The small files that a source stored with a snapshot, by name."""
        with self._job() as repo:
            return dict(find_snapshot(repo, spelled(snapshot)).record.attachments)

    def volume(self, snapshot: str | Snapshot, *, member: str | None = None) -> Volume:
        """A member of a snapshot, to read at any offset without restoring it. It thaws nothing."""
        with self._job() as repo:
            found = find_snapshot(repo, spelled(snapshot))
            return ExplainedVolume(repo, found, find_member(found, member))


def _from_disk(run: RestoreRun, member: Member, destination: Destination) -> None:
    from blockhaul.filesystems.operations import restore_from_disk  # seldom needed

    restore_from_disk(run, member, destination)
