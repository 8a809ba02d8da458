"""Which snapshots there are, which of them stay, and what they cost."""

import os
from collections.abc import Callable, Iterable
from datetime import tzinfo
from typing import TYPE_CHECKING

from blockhaul.api.jobs import Jobs, Snapshots, spelled, spelled_all
from blockhaul.engine.catalog import Snapshot, find_entry, list_entries, usable
from blockhaul.engine.diff import Diff, diff
from blockhaul.engine.forget import Marked, forget, pin, undo_forget, unpin
from blockhaul.engine.policy import ForgetResult, Selection, forget_by_rules
from blockhaul.engine.rules import Keep
from blockhaul.engine.standing import describe_all
from blockhaul.engine.stats import Stats, stats
from blockhaul.runtime.errors import DamageError

if TYPE_CHECKING:
    from blockhaul.engine.cost import Cost

__all__ = ["Retention", "Selection"]


class Retention(Jobs):
    def snapshots(
        self,
        name: str | None = None,
        *,
        forgotten: bool = False,
        on_damage: Callable[[DamageError], None] | None = None,
    ) -> list[Snapshot]:
        """Oldest first. An unreadable one raises DamageError, unless `on_damage` takes that.

        With `forgotten`, those that wait for a prune are listed instead.
        """
        with self._job() as repo:
            entries = list_entries(repo, name, forgotten=forgotten)
            for entry in entries:
                try:
                    entry.readable()
                except DamageError as error:
                    if on_damage is None:
                        raise
                    on_damage(error)
            return describe_all(repo, entries)

    def find(self, snapshot: str | Snapshot) -> Snapshot:
        """With its state as it is now."""
        with self._job() as repo:
            entry = find_entry(repo, spelled(snapshot))
            usable(entry)
            return describe_all(repo, [entry])[0]

    def diff(self, old: str | Snapshot, new: str | Snapshot, *, member: str | None = None) -> Diff:
        with self._job() as repo:
            return diff(repo, spelled(old), spelled(new), member)

    def forget(self, snapshots: Snapshots, *, dry_run: bool = False) -> list[Marked]:
        """By id or its prefix, never by name. If one is unknown or pinned, none is forgotten."""
        with self._job() as repo:
            return forget(repo, spelled_all(snapshots), dry_run=dry_run)

    def forget_by_rules(
        self,
        keep: Keep,
        *,
        names: str | Iterable[str] = (),
        tags: str | Iterable[str] = (),
        everything: bool = False,
        zone: tzinfo | None = None,
        dry_run: bool = False,
    ) -> ForgetResult:
        """Forget, name by name, the selected snapshots that `keep` does not keep.

        Select by `names`, which may be globs, by `tags`, by both, or `everything`. Hours, days and
        so on are those of `zone`, by default the local one.
        """
        selection = Selection(spelled_all(names), spelled_all(tags), everything)
        with self._job() as repo:
            return forget_by_rules(repo, keep, selection, zone, dry_run=dry_run)

    def undo_forget(self, snapshots: Snapshots, *, dry_run: bool = False) -> list[Marked]:
        """By id or its prefix. If a prune is about to drop one, this waits for its verdict."""
        with self._job() as repo:
            return undo_forget(repo, spelled_all(snapshots), dry_run=dry_run)

    def pin(self, snapshots: Snapshots) -> list[Marked]:
        """Keep them from being forgotten. One that is forgotten comes back, as by an undo."""
        with self._job() as repo:
            return pin(repo, spelled_all(snapshots))

    def unpin(self, snapshots: Snapshots) -> list[Marked]:
        with self._job() as repo:
            return unpin(repo, spelled_all(snapshots))

    def stats(self) -> Stats:
        with self._job() as repo:
            return stats(repo)

    def cost(self, *, prices: str | os.PathLike[str] | None = None) -> "Cost":
        """`prices` is a TOML file that replaces the built-in table of second-hand list prices."""
        from blockhaul.engine.cost import cost  # seldom needed
        from blockhaul.engine.prices import default_prices, read_prices

        table = default_prices() if prices is None else read_prices(prices)
        with self._job() as repo:
            return cost(repo, table)
