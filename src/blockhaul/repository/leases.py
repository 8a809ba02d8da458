"""A backup's side of the pruning protocol: from its lease to its commit. Nothing is locked."""

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import msgspec

from blockhaul.repository.prunes import Look, look
from blockhaul.repository.repo import Repo
from blockhaul.repository.snapshots import (
    Fence,
    SnapshotKey,
    SnapshotRecord,
    StoredSnapshot,
    key_named,
    read_snapshot,
    read_stored,
    snapshot_keys,
)
from blockhaul.runtime.errors import BlockhaulError, DamageError
from blockhaul.runtime.job import Job
from blockhaul.runtime.repeating import repeating
from blockhaul.runtime.text import host_name
from blockhaul.stores.retrying import ONE_ATTEMPT

BEAT_INTERVAL = 300.0
_MOST_STARTS = 10
_TICK = 1000  # nanoseconds; users see times to the microsecond
_NAME = re.compile(r"leases/(0|[1-9][0-9]{0,9})/([0-9a-f]{32})(\.[0-9]{1,10})?")

_Choose = Callable[[Look], tuple[StoredSnapshot | None, int]]
"""Gives a parent that the look allows, and the time of the snapshot to be."""


class LeaseRecord(msgspec.Struct, frozen=True):
    snapshot: str  # the name of the object that ends the lease
    host: str
    name: str = ""


class LeaseObject(NamedTuple):
    name: str
    number: int
    id: str
    is_beat: bool
    time: float  # by the store's clock


def list_leases(repo: Repo, number: int | None = None) -> Iterator[LeaseObject]:
    for found in repo.store.list("leases/" if number is None else f"leases/{number}/"):
        if match := _NAME.fullmatch(found.name):
            yield LeaseObject(found.name, int(match[1]), match[2], bool(match[3]), found.time)


def read_lease(repo: Repo, lease: LeaseObject) -> LeaseRecord:
    """A fence is put where it says, by someone who may put more than the lease's writer may."""
    record = repo.read_record(lease.name, LeaseRecord)
    if not (key := key_named(record.snapshot)) or key.id != lease.id:
        raise DamageError(f"{lease.name} names no snapshot of its own")
    return record


class Lease:
    """While it lasts, no prune deletes the parent's blobs or those that `look` allows.

    The parent may be a checkpoint.
    """

    key: SnapshotKey
    parent: StoredSnapshot | None

    def __init__(self, repo: Repo, name: str) -> None:
        self._repo = repo
        self._name = name
        self.look = Look()
        self._held = False
        self._beats = itertools.count(1)

    def begin(self, choose: _Choose) -> None:
        tag = self._repo.name_tag(self._name)
        for _ in range(_MOST_STARTS):
            self.look = look(self._repo, self.look)
            # The time is part of the name that the lease announces, and it depends on the parent.
            # So the parent is chosen before the lease, and read again after it.
            parent, time = choose(self.look)
            self.key = SnapshotKey(tag, time, self.look.number, os.urandom(16).hex())
            if self._start(parent):
                return
            self.fence()
        raise BlockhaulError(
            f"prunes got in the way {_MOST_STARTS} times in a row; try again later"
        )

    def _start(self, parent: StoredSnapshot | None) -> bool:
        """False if a prune came in between, and the backup must start over."""
        self._held = True
        record = LeaseRecord(self.key.object_name, host_name(), self._name)
        self._repo.write_record(self._object_name, record)
        self.parent = parent and read_stored(self._repo, parent.key)
        self.look = look(self._repo, self.look)
        if self.look.number != self.key.number:
            return False
        return parent is None or (self.parent is not None and _allowed(self.look, parent.key))

    @property
    def _object_name(self) -> str:
        return f"leases/{self.key.number}/{self.key.id}"

    def beat(self) -> None:
        """Show prunes that the backup is alive. They put up with a few beats that fail."""
        if self._held:
            with contextlib.suppress(BlockhaulError):
                self._aside().write_record(f"{self._object_name}.{next(self._beats)}", {})

    def second_parent(self, tag: str) -> StoredSnapshot | None:
        """The newest snapshot of another name, if this lease can protect it too."""
        found = newest_parent(self._repo, tag, self.look, or_checkpoint=True)
        if found is None:
            return None
        now = look(self._repo, self.look)
        return found if now.number == self.key.number and _allowed(now, found.key) else None

    def commit(self, record: SnapshotRecord) -> StoredSnapshot:
        """Everything that `record` refers to must be durable."""
        self._held = False
        own = self._repo.claim(self.key.object_name, record)
        if not (own and look(self._repo, self.look).surely_counts(self.key.id, self.key.number)):
            raise BlockhaulError(
                "a prune took this backup for dead, so it made no snapshot; run it again"
            )
        return StoredSnapshot(self.key, record)

    def renew(self, checkpoint: SnapshotRecord) -> None:
        """Commit a checkpoint, and go on as a new backup that has it as its parent."""
        stored = self.commit(checkpoint)

        def choose(current: Look) -> tuple[StoredSnapshot, int]:
            if not _allowed(current, stored.key):
                raise BlockhaulError(
                    "a prune dropped this backup's checkpoint, so it made no snapshot; run it again"
                )
            return stored, stored.key.time + 1

        self.begin(choose)

    def fence(self) -> None:
        """Spare prunes the wait. If this fails, one of them will do it."""
        if self._held:
            self._held = False
            with contextlib.suppress(BlockhaulError):
                self._aside().claim(self.key.object_name, Fence())

    def _aside(self) -> Repo:
        return self._repo.for_job(Job(), ONE_ATTEMPT)


@contextlib.contextmanager
def take_lease(
    repo: Repo, name: str, time: int, chosen: StoredSnapshot | None, *, keep_time: bool = False
) -> Iterator[Lease]:
    """The parent is `chosen`, or else the name's newest snapshot, or a checkpoint on top of that.

    The time follows theirs, unless it is to be kept.
    """

    def choose(current: Look) -> tuple[StoredSnapshot | None, int]:
        newest = newest_parent(repo, repo.name_tag(name), current, or_checkpoint=True)
        goes_on = (
            chosen and newest and newest.record.partial and newest.record.parent == chosen.key.id
        )
        parent = newest if goes_on or chosen is None else chosen
        if parent and not _allowed(current, parent.key):
            repo.job.warn(
                f"snapshot {parent.key.id} is being pruned, so this backup does not build on it"
            )
            parent = None
        if not keep_time:
            return parent, max([time, *(p.key.time + _TICK for p in (parent, newest) if p)])
        start = time - time % _TICK  # leaves nanoseconds to follow a checkpoint or an original
        twins = (p.key.time for p in (parent, newest) if p and 0 <= p.key.time - start < _TICK)
        return parent, max(twins, default=start - 1) + 1

    lease = Lease(repo, name)
    # A beat that is stalled holds nothing up.
    with repeating("beat", lease.beat, lambda: BEAT_INTERVAL, patience=1):
        try:
            lease.begin(choose)
            yield lease
        finally:
            lease.fence()


def newest_parent(
    repo: Repo, tag: str, current: Look, *, or_checkpoint: bool = False
) -> StoredSnapshot | None:
    """It may be forgotten."""
    read = read_stored if or_checkpoint else read_snapshot
    for key in snapshot_keys(repo, tag):
        try:
            if _allowed(current, key) and (found := read(repo, key)):
                return found
        except DamageError as error:
            repo.job.warn(f"{error}, so this backup does not build on it; run `blockhaul verify`")
    return None


def _allowed(current: Look, key: SnapshotKey) -> bool:
    return current.allows_parent(key.id, key.number)
