"""The `snapshots/` objects: their names, their records, and which of them count."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, cast

import msgspec

from blockhaul.repository.blobs import BlobId, Ref
from blockhaul.repository.config import BlockSize
from blockhaul.repository.prunes import look
from blockhaul.repository.repo import Repo
from blockhaul.runtime.errors import DamageError, ObjectMissingError
from blockhaul.runtime.pool import side_by_side
from blockhaul.volumes.base import MAX_VOLUME_SIZE

VOLUME, TREE, STREAM = "volume", "tree", "stream"
LAST_TIME = (1 << 63) - 1
_NAME = re.compile(
    r"snapshots/([0-9a-f]{32})/([0-7][0-9a-f]{15})-(0|[1-9][0-9]{0,9})-([0-9a-f]{32})"
)


@dataclass(frozen=True)
class SnapshotKey:
    """All that the name of a snapshot's object tells."""

    tag: str
    time: int  # Unix nanoseconds
    number: int  # of the newest prune plan when the backup began
    id: str

    @property
    def object_name(self) -> str:
        # Time runs backwards, so that a name's newest snapshot lists first.
        return f"snapshots/{self.tag}/{LAST_TIME - self.time:016x}-{self.number}-{self.id}"


class Member(msgspec.Struct, frozen=True):
    name: str
    kind: str
    size: Annotated[int, msgspec.Meta(ge=0, le=MAX_VOLUME_SIZE)]
    block_size: BlockSize
    blocks: int  # that are not zero
    root: BlobId
    top: Ref | None
    token: str | None
    origin: str = ""  # which volume of which source it is; its name may have had to change
    level: Annotated[int, msgspec.Meta(ge=0, le=32)] = 0  # of the top of a listing
    entries: int = 0  # in a listing
    problems: int = 0  # paths that were left out of it, or changed while they were read

    @property
    def data_size(self) -> int:
        return min(self.size, self.blocks * self.block_size)


class Resume(msgspec.Struct, frozen=True):
    """How a checkpoint's member may differ from two known states, as runs of blocks.

    With None, nothing is known.
    """

    pending: list[tuple[int, int]] | None  # from the state that the member's token names
    touched: list[tuple[int, int]] | None  # from the parent snapshot
    parent_token: str | None


class SnapshotRecord(msgspec.Struct, frozen=True, tag="snapshot"):
    name: str
    host: str
    source: str
    tags: list[str]
    parent: str | None
    members: list[Member]
    attachments: dict[str, bytes]
    avoided: bytes  # the digest of the damage records that the backup steered clear of
    partial: bool = False
    frozen: bool = False  # the filesystems were, at the instant
    hooked: bool = False  # a pre-command ran before it
    original: str | None = None  # if it is a copy, the id of the snapshot that a backup made
    resume: dict[str, Resume] = {}  # of a checkpoint, by member; the others are as in its parent


class Fence(msgspec.Struct, frozen=True, tag="fence"):
    """Takes the name of a snapshot that must never be committed."""


_Stored = cast(type[SnapshotRecord | Fence], SnapshotRecord | Fence)


@dataclass(frozen=True)
class StoredSnapshot:
    key: SnapshotKey
    record: SnapshotRecord


OnDamagedSnapshot = Callable[[SnapshotKey, DamageError], None]


def original_of(snapshot: StoredSnapshot) -> str:
    """The id that a snapshot shares with all copies of it, and with copies of those."""
    return snapshot.record.original or snapshot.key.id


def snapshot_keys(repo: Repo, tag: str | None = None) -> Iterator[SnapshotKey]:
    """Fences included. The keys of one name come newest first."""
    return (key for key, _ in dated_keys(repo, tag))


def dated_keys(repo: Repo, tag: str | None = None) -> Iterator[tuple[SnapshotKey, float]]:
    """With the time at which each was written, by the store's clock."""
    for found in repo.store.list_sorted(f"snapshots/{tag}/" if tag else "snapshots/"):
        if key := key_named(found.name):
            yield key, found.time


def key_named(name: str) -> SnapshotKey | None:
    if match := _NAME.fullmatch(name):
        return SnapshotKey(match[1], LAST_TIME - int(match[2], 16), int(match[3]), match[4])
    return None


def twins_among(keys: Iterable[SnapshotKey]) -> dict[str, list[SnapshotKey]]:
    """The ids that several objects have. Only a forger does that, and marks cannot part them."""
    first: dict[str, SnapshotKey] = {}
    twins: dict[str, list[SnapshotKey]] = {}
    for key in keys:
        if (other := first.setdefault(key.id, key)) != key:
            twins.setdefault(key.id, [other]).append(key)
    return twins


def describe_twins(keys: list[SnapshotKey]) -> str:
    names = " and ".join(key.object_name for key in keys[:2])
    return (
        f"{len(keys)} objects have the id {keys[0].id}, so all but one are forged ({names}); "
        "delete the false from the store, and undo any forget of that id"
    )


def read_snapshot(repo: Repo, key: SnapshotKey) -> StoredSnapshot | None:
    """None for a fence, a checkpoint, or one that is gone. It may still not count."""
    found = read_stored(repo, key)
    return None if found is None or found.record.partial else found


def read_stored(repo: Repo, key: SnapshotKey) -> StoredSnapshot | None:
    """A snapshot or a checkpoint."""
    try:
        record = repo.read_record(key.object_name, _Stored)
    except ObjectMissingError:
        return None
    return None if isinstance(record, Fence) else StoredSnapshot(key, record)


def read_counting(
    repo: Repo, keys: Iterable[SnapshotKey], on_damage: OnDamagedSnapshot
) -> list[StoredSnapshot]:
    """Those of `keys` that are snapshots and count, oldest first."""
    damaged: list[tuple[SnapshotKey, DamageError]] = []

    def read(key: SnapshotKey) -> StoredSnapshot | None:
        try:
            return read_snapshot(repo, key)
        except DamageError as error:
            damaged.append((key, error))
            return None

    seen = [snapshot for snapshot in side_by_side(repo.job, "snapshots", read, keys) if snapshot]
    after = look(repo)
    for key, error in damaged:
        if after.counts(key.id, key.number):
            on_damage(key, error)
    counting = (found for found in seen if after.counts(found.key.id, found.key.number))
    return sorted(counting, key=lambda found: (found.key.time, found.key.id))
