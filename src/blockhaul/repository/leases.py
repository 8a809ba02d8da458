"""A backup's side of the pruning protocol: from its lease to its commit. Nothing is locked."""

import contextlib
import os
from collections.abc import Iterator

import msgspec

from blockhaul.repository.prunes import Look, look
from blockhaul.repository.repo import Repo
from blockhaul.repository.snapshots import (
    Fence,
    SnapshotKey,
    SnapshotRecord,
    StoredSnapshot,
    read_snapshot,
    snapshot_keys,
)
from blockhaul.runtime.errors import BlockhaulError, DamageError
from blockhaul.runtime.job import Job
from blockhaul.runtime.text import host_name
from blockhaul.stores.retrying import ONE_ATTEMPT

_MOST_STARTS = 10
_TICK = 1000  # nanoseconds; users see times to the microsecond


class LeaseRecord(msgspec.Struct, frozen=True):
    snapshot: str  # the name of the object that ends the lease
    host: str


class Lease:
    """While it lasts, no prune deletes the parent's blobs or those that `look` allows."""

    def __init__(self, repo: Repo, key: SnapshotKey, first_look: Look) -> None:
        self._repo = repo
        self._ending = False
        self.key = key
        self.look = first_look
        self.parent: StoredSnapshot | None = None

    def start(self, parent: StoredSnapshot | None) -> bool:
        """False if a prune came in between, and the backup must start over."""
        record = LeaseRecord(self.key.object_name, host_name())
        self._repo.write_record(f"leases/{self.key.number}/{self.key.id}", record)
        self.parent = parent and read_snapshot(self._repo, parent.key)
        self.look = look(self._repo, self.look)
        if self.look.number != self.key.number:
            return False
        return parent is None or (self.parent is not None and _allowed(self.look, parent.key))

    def second_parent(self, tag: str) -> StoredSnapshot | None:
        """The newest snapshot of another name, if this lease can protect it too."""
        found = newest_parent(self._repo, tag, self.look)
        if found is None:
            return None
        now = look(self._repo, self.look)
        return found if now.number == self.key.number and _allowed(now, found.key) else None

    def commit(self, record: SnapshotRecord) -> StoredSnapshot:
        """Everything that `record` refers to must be durable."""
        self._ending = True
        own = self._repo.claim(self.key.object_name, record)
        if not (own and look(self._repo, self.look).counts(self.key.id, self.key.number)):
            raise BlockhaulError(
                "a prune took this backup for dead, so it made no snapshot; run it again"
            )
        return StoredSnapshot(self.key, record)

    def fence(self) -> None:
        """Spare prunes the wait. If this fails, one of them will do it."""
        if not self._ending:
            with contextlib.suppress(BlockhaulError):
                self._repo.for_job(Job(), ONE_ATTEMPT).claim(self.key.object_name, Fence())


@contextlib.contextmanager
def take_lease(repo: Repo, name: str, time: int, chosen: StoredSnapshot | None) -> Iterator[Lease]:
    """The parent is `chosen`, or else the name's newest snapshot. The time follows both."""
    tag = repo.name_tag(name)
    for _ in range(_MOST_STARTS):
        first_look = look(repo)
        # The time is part of the name that the lease announces, and it depends on the parent. So
        # the parent is chosen before the lease, and read again after it.
        newest = newest_parent(repo, tag, first_look)
        parent = chosen or newest
        if parent and not _allowed(first_look, parent.key):
            repo.job.warn(
                f"snapshot {parent.key.id} is being pruned, so this backup does not build on it"
            )
            parent = None
        stamp = max([time, *(each.key.time + _TICK for each in (parent, newest) if each)])
        key = SnapshotKey(tag, stamp, first_look.number, os.urandom(16).hex())
        lease = Lease(repo, key, first_look)
        try:
            if lease.start(parent):
                yield lease
                return
        finally:
            lease.fence()
    raise BlockhaulError(f"prunes got in the way {_MOST_STARTS} times in a row; try again later")


def newest_parent(repo: Repo, tag: str, current: Look) -> StoredSnapshot | None:
    for key in snapshot_keys(repo, tag):
        try:
            if _allowed(current, key) and (found := read_snapshot(repo, key)):
                return found
        except DamageError as error:
            repo.job.warn(f"{error}, so this backup does not build on it; run `blockhaul verify`")
    return None


def _allowed(current: Look, key: SnapshotKey) -> bool:
    return current.allows_parent(key.id, key.number)
