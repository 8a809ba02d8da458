"""Which snapshots there are, which of them stay, and what they cost."""

from collections.abc import Callable

from blockhaul.api.jobs import Jobs, spelled
from blockhaul.engine.catalog import Snapshot, describe, find_snapshot, list_snapshots
from blockhaul.engine.diff import Diff, diff
from blockhaul.engine.stats import Stats, stats
from blockhaul.runtime.errors import DamageError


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

    def stats(self) -> Stats:
        with self._job() as repo:
            return stats(repo)
