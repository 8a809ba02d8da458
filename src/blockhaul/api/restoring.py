"""Getting data back."""

from blockhaul.api.jobs import Jobs, spelled
from blockhaul.engine.catalog import Snapshot, find_member, find_snapshot
from blockhaul.engine.reading import ExplainedVolume
from blockhaul.engine.restore import Destination, RestoreResult, restore
from blockhaul.engine.thaw import NotThawedError, Thaw, Thawing
from blockhaul.repository.checks import recording_damage
from blockhaul.runtime.budget import Budget
from blockhaul.runtime.job import Observer
from blockhaul.volumes.backend import TargetRules
from blockhaul.volumes.base import Volume

__all__ = ["NotThawedError", "Restoring", "Thaw", "Thawing"]


class Restoring(Jobs):
    def restore(
        self,
        snapshot: str | Snapshot,
        target: Destination,
        *,
        member: str | None = None,
        overwrite: bool = False,
        force_in_use: bool = False,
        dry_run: bool = False,
        salvage: bool = False,
        thawing: Thawing | None = None,
        budget: Budget | None = None,
        observer: Observer | None = None,
    ) -> RestoreResult:
        """Write a snapshot to a file, a device, a directory, a binary stream or a volume.

        A target that exists needs `overwrite`, and is changed only where it differs. With
        `salvage`, damage raises nothing: look at the result's `lost`.
        """
        rules, thawing = TargetRules(overwrite, force_in_use, dry_run), thawing or Thawing()
        wanted = spelled(snapshot)
        with self._job(budget, observer) as repo, recording_damage(repo):
            return restore(repo, wanted, target, member, rules, salvage=salvage, thawing=thawing)

    def volume(self, snapshot: str | Snapshot, *, member: str | None = None) -> Volume:
        """A member of a snapshot, to read at any offset without restoring it. It thaws nothing."""
        with self._job() as repo:
            found = find_snapshot(repo, spelled(snapshot))
            return ExplainedVolume(repo, found, find_member(found, member))
