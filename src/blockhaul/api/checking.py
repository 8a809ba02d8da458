"""Finding damage, and healing it."""

from blockhaul.api.jobs import Jobs, spelled
from blockhaul.engine.catalog import Snapshot
from blockhaul.engine.verify import VerifyResult, verify
from blockhaul.engine.verify_packs import Share
from blockhaul.runtime.budget import Budget
from blockhaul.runtime.job import Observer
from blockhaul.volumes.locator import SourceLike, open_source


class Checking(Jobs):
    def verify(
        self,
        snapshot: str | Snapshot | None = None,
        *,
        read_data: bool | str = False,
        against: SourceLike | None = None,
        member: str | None = None,
        budget: Budget | None = None,
        observer: Observer | None = None,
    ) -> VerifyResult:
        """Check one snapshot or all. Look at the result's `ok`: damage is reported there.

        `read_data` is True, or a share such as "10%" or "2/7". `against` is a source to compare
        the snapshot with.
        """
        whole = Share() if read_data else None
        share = Share.parse(read_data) if isinstance(read_data, str) else whole
        wanted = None if snapshot is None else spelled(snapshot)
        with self._job(budget, observer) as repo:
            return verify(
                repo, wanted, share, None if against is None else open_source(against), member
            )
