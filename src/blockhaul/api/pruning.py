"""Freeing space."""

from blockhaul.api.jobs import Jobs
from blockhaul.engine.abandon import abandon
from blockhaul.engine.prune import PruneOptions, PruneResult, prune
from blockhaul.engine.prune.options import DEFAULT_DEAD_AFTER, DEFAULT_GRACE, DEFAULT_MAX_UNUSED
from blockhaul.runtime.budget import Budget
from blockhaul.runtime.job import Observer

__all__ = ["DEFAULT_GRACE", "DEFAULT_MAX_UNUSED", "Pruning"]


class Pruning(Jobs):
    def prune(
        self,
        *,
        max_unused: float = DEFAULT_MAX_UNUSED,
        grace: float = DEFAULT_GRACE,
        dead_after: float = DEFAULT_DEAD_AFTER,
        wait: bool = False,
        exclusive: bool = False,
        dry_run: bool = False,
        budget: Budget | None = None,
        observer: Observer | None = None,
    ) -> PruneResult:
        """Delete what was forgotten `grace` seconds ago or more, beside running jobs.

        Packs are rewritten until unused data is at most `max_unused` percent of the rest. A backup
        that has been silent for `dead_after` seconds is fenced. Others are waited for only with
        `wait`; look at the result's `waiting_for`. `exclusive` promises that nothing else runs.
        """
        options = PruneOptions(max_unused, grace, dead_after, wait, exclusive, dry_run)
        with self._job(budget, observer) as repo:
            return prune(repo, options)

    def abandon(self, name: str) -> None:
        """Give up a name's unfinished backups, so that a prune does not wait for them.

        One that still runs fails. Their checkpoints are forgotten, and snapshots stay.
        """
        with self._job() as repo:
            abandon(repo, name)
