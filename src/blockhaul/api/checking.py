"""Finding damage, and healing it."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from blockhaul.api.jobs import Jobs, spelled
from blockhaul.engine.catalog import Snapshot
from blockhaul.engine.repair import RepairResult, repair
from blockhaul.engine.thaw import Thawing
from blockhaul.engine.verify import VerifyResult, verify
from blockhaul.engine.verify_packs import Share
from blockhaul.runtime.budget import Budget
from blockhaul.runtime.errors import UsageError
from blockhaul.runtime.job import Observer
from blockhaul.volumes.locator import SourceLike, open_source
from blockhaul.volumes.source import Source

if TYPE_CHECKING:
    from blockhaul.api.repository import Repository


class Checking(Jobs):
    def verify(
        self,
        snapshot: str | Snapshot | None = None,
        *,
        read_data: bool | str = False,
        against: SourceLike | None = None,
        member: str | None = None,
        thawing: Thawing | None = None,
        budget: Budget | None = None,
        observer: Observer | None = None,
    ) -> VerifyResult:
        """Check one snapshot or all. Look at the result's `ok`: damage is reported there.

        `read_data` is True, or a share such as "10%" or "2/7". `against` is a source to compare
        the snapshot with. What was proved is recorded, for `snapshots` to show.
        """
        whole = Share() if read_data else None
        share = Share.parse(read_data) if isinstance(read_data, str) else whole
        wanted = None if snapshot is None else spelled(snapshot)
        with self._job(budget, observer) as repo:
            source = None if against is None else open_source(against)
            return verify(repo, wanted, share, source, member, thawing or Thawing())

    def repair(
        self,
        *,
        copy: "Repository | None" = None,
        sources: SourceLike | Sequence[SourceLike] = (),
        dry_run: bool = False,
        thawing: Thawing | None = None,
        budget: Budget | None = None,
        observer: Observer | None = None,
    ) -> RepairResult:
        """Heal known damage, and rebuild the index. Look at the result's `ok`.

        Lost bytes are taken from elsewhere in this repository, from `copy`, which is another
        `Repository`, or from `sources`. Verify with `read_data` first, to know of all damage.
        """
        given = [sources] if isinstance(sources, str | os.PathLike | Source) else sources
        opened = [open_source(each) for each in given]
        if not isinstance(copy, Jobs | None):
            raise UsageError("repair takes a Repository as its copy; open it with Repository.open")
        with self._job(budget, observer) as repo:
            other = copy._repo.for_job(repo.job) if copy else None
            return repair(repo, other, opened, thawing or Thawing(), dry_run=dry_run)
