"""Which snapshots there are, which of them stay, and what they cost."""

from collections.abc import Callable, Iterable

from blockhaul.api.jobs import Jobs, spelled
from blockhaul.engine.catalog import Snapshot, describe, find_snapshot, list_snapshots
from blockhaul.engine.diff import Diff, diff
from blockhaul.engine.forget import Marked, forget, pin, undo_forget, unpin
from blockhaul.engine.stats import Stats, stats
from blockhaul.runtime.errors import DamageError

Snapshots = str | Snapshot | Iterable[str | Snapshot]


class Retention(Jobs):
    def snapshots(
        self, name: str | None = None, *, on_damage: Callable[[DamageError], None] | None = None
    ) -> list[Snapshot]:
        """Oldest first. An unreadable one raises DamageError, unless `on_damage` takes that."""

        def damaged(_: object, error: DamageError) -> None:
            if on_damage is None:
                raise error
            on_damage(error)

        with self._job() as repo:
            return [describe(each) for each in list_snapshots(repo, name, damaged)]

    def find(self, snapshot: str) -> Snapshot:
        with self._job() as repo:
            return describe(find_snapshot(repo, snapshot))

    def diff(self, old: str | Snapshot, new: str | Snapshot, *, member: str | None = None) -> Diff:
        with self._job() as repo:
            return diff(repo, spelled(old), spelled(new), member)

    def forget(self, snapshots: Snapshots, *, dry_run: bool = False) -> list[Marked]:
        """By id or its prefix, never by name. If one is unknown or pinned, none is forgotten."""
        with self._job() as repo:
            return forget(repo, _spelled_all(snapshots), dry_run=dry_run)

    def undo_forget(self, snapshots: Snapshots, *, dry_run: bool = False) -> list[Marked]:
        """By id or its prefix. If a prune is about to drop one, this waits for its verdict."""
        with self._job() as repo:
            return undo_forget(repo, _spelled_all(snapshots), dry_run=dry_run)

    def pin(self, snapshots: Snapshots) -> list[Marked]:
        """Keep them from being forgotten. One that is forgotten comes back, as by an undo."""
        with self._job() as repo:
            return pin(repo, _spelled_all(snapshots))

    def unpin(self, snapshots: Snapshots) -> list[Marked]:
        with self._job() as repo:
            return unpin(repo, _spelled_all(snapshots))

    def stats(self) -> Stats:
        with self._job() as repo:
            return stats(repo)


def _spelled_all(snapshots: Snapshots) -> list[str]:
    several = [snapshots] if isinstance(snapshots, str | Snapshot) else snapshots
    return [spelled(each) for each in several]
