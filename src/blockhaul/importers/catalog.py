"""The snapshots of another tool's repository, and what each is called here."""

import hashlib
import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from blockhaul.engine.names import MAX_NAME_LENGTH
from blockhaul.importers.base import Archive, ForeignSnapshot
from blockhaul.importers.results import OldListing, OldSnapshot
from blockhaul.repository.snapshots import LAST_TIME
from blockhaul.runtime.errors import DamageError, NoSnapshotError

_EPOCH = datetime.fromtimestamp(0, UTC)
_LATEST = LAST_TIME - 10**9  # a lease may add a little


class Catalog:
    def __init__(self, tool: str, archive: Archive) -> None:
        self.tool = tool
        self.archive = archive
        self.damage: list[str] = []
        self.snapshots = archive.snapshots(lambda error: self.damage.append(str(error)))
        self.by_original = {self.original_of(each): each for each in self.snapshots}

    def original_of(self, snapshot: ForeignSnapshot) -> str:
        """It stands where a copy has its original's id. Receipts bear it, so it must not change.

        It starts as the old id does, so that a list of snapshots shows that.
        """
        words = "\0".join(["import", self.tool, self.archive.id, snapshot.id])
        start = snapshot.id[:8] if re.match(r"[0-9a-f]{8}", snapshot.id) else ""
        return (start + hashlib.sha256(words.encode()).hexdigest())[:32]

    def name_of(self, snapshot: ForeignSnapshot) -> str:
        """As a backup of the same paths on that host would be named."""
        host = "cinder" if self.tool == "cinder" else snapshot.host
        name = ",".join(f"{host}:{path}" for path in sorted(snapshot.paths) or [""])
        if len(name) <= MAX_NAME_LENGTH:
            return name
        return f"{name[:200]}...{hashlib.sha256(name.encode()).hexdigest()[:16]}"

    def describe(self, snapshot: ForeignSnapshot) -> OldSnapshot:
        return OldSnapshot(
            id=snapshot.id,
            name=self.name_of(snapshot),
            time=_EPOCH + timedelta(microseconds=time_of(snapshot) // 1000),
            host=snapshot.host,
            paths=snapshot.paths,
            tags=snapshot.tags,
            size=snapshot.size,
            is_volume=snapshot.is_volume,
        )

    def listing(self, wanted: Sequence[str] | None) -> OldListing:
        found = tuple(map(self.describe, self.choose(wanted)))
        return OldListing(found, tuple(self.damage) if wanted is None else ())

    def choose(self, wanted: Sequence[str] | None) -> Sequence[ForeignSnapshot]:
        """Oldest first. None stands for all."""
        if wanted is None:
            return self.snapshots
        ids = {self.find(each).id for each in wanted}
        return [each for each in self.snapshots if each.id in ids]

    def find(self, prefix: str) -> ForeignSnapshot:
        found = [each for each in self.snapshots if prefix and each.id.startswith(prefix)]
        found = [each for each in found if each.id == prefix] or found
        if len(found) > 1:
            raise NoSnapshotError(f"{len(found)} ids start with {prefix}; give more of the id")
        if found:
            return found[0]
        if self.damage:
            cause = next((each for each in self.damage if prefix in each), self.damage[0])
            raise DamageError(f"no readable snapshot has the id {prefix}, and {cause}")
        raise NoSnapshotError(f"the old repository has no snapshot {prefix}; --list shows the ids")


def time_of(snapshot: ForeignSnapshot) -> int:
    """The nearest that a snapshot's key can hold."""
    return min(max(0, snapshot.time), _LATEST)
