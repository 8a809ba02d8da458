"""Listing snapshots, and finding the one that a user means.

A damaged snapshot is never passed over in favour of an older one.
"""

import contextlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from itertools import groupby, islice

from blockhaul.engine.names import LATEST, MAX_NAME_LENGTH, check_label
from blockhaul.repository import snapshots as stored
from blockhaul.repository.repo import Repo
from blockhaul.repository.snapshots import SnapshotKey, StoredSnapshot, read_counting, snapshot_keys
from blockhaul.runtime.errors import DamageError, NoSnapshotError, UsageError
from blockhaul.runtime.text import path_text
from blockhaul.volumes.locator import names_for

_EPOCH = datetime.fromtimestamp(0, UTC)
_MICROSECOND = timedelta(microseconds=1)
_ID_LENGTH = 32
_ID_PREFIX = re.compile(r"[0-9a-f]{4,32}")


@dataclass(frozen=True)
class Member:
    name: str
    kind: str
    size: int
    block_size: int
    root: str
    """Within a repository, equal for equal content at the same block size."""


@dataclass(frozen=True)
class Snapshot:
    id: str
    name: str
    time: datetime
    host: str
    source: str
    tags: tuple[str, ...]
    parent: str | None
    members: tuple[Member, ...]
    attachments: tuple[str, ...]
    consistency: str
    """`frozen` filesystems, `hooked` by a pre-command, `frozen+hooked`, or else `crash`."""

    @property
    def size(self) -> int:
        return sum(member.size for member in self.members)


def describe(snapshot: StoredSnapshot) -> Snapshot:
    record = snapshot.record
    measures = ["frozen"] * record.frozen + ["hooked"] * record.hooked
    return Snapshot(
        id=snapshot.key.id,
        name=record.name,
        time=_EPOCH + snapshot.key.time // 1000 * _MICROSECOND,
        host=record.host,
        source=record.source,
        tags=tuple(record.tags),
        parent=record.parent,
        members=tuple(
            Member(m.name, m.kind, m.size, m.block_size, m.root.hex()) for m in record.members
        ),
        attachments=tuple(record.attachments),
        consistency="+".join(measures) or "crash",
    )


def list_snapshots(
    repo: Repo, name: str | None, on_damage: stored.OnDamagedSnapshot
) -> list[StoredSnapshot]:
    keys = snapshot_keys(repo) if name is None else _keys_of_name(repo, name)
    return read_counting(repo, keys, on_damage)


def find_snapshot(repo: Repo, wanted: str) -> StoredSnapshot:
    """`wanted` is an id or its prefix, a name, NAME@TIME, or `latest`."""
    check_label("a snapshot's id or name", path_text(wanted), 2 * MAX_NAME_LENGTH)
    is_id = _ID_PREFIX.fullmatch(wanted.lower())
    is_whole_id = is_id and len(wanted) == _ID_LENGTH
    found = _by_id(repo, wanted.lower()) if is_whole_id else None  # no name can shadow it
    if found is None:
        found = _latest(repo) if wanted == LATEST else _newest(repo, _keys_of_name(repo, wanted))
    if found is None and is_id and not is_whole_id:
        found = _by_id(repo, wanted.lower())
    name, at, moment = wanted.rpartition("@")
    if found is None and at and (keys := list(_keys_of_name(repo, name))):
        limit = _end_of(moment)
        found = _newest(repo, (key for key in keys if key.time <= limit))
    if found is None:
        raise NoSnapshotError(f"no snapshot fits '{wanted}'; `blockhaul snapshots` lists them")
    return found


def find_member(snapshot: StoredSnapshot, name: str | None) -> stored.Member:
    members = snapshot.record.members
    fitting = [member for member in members if name in (None, member.name)]
    if len(fitting) != 1:
        problem = "several members" if fitting else f"no member '{name}'"
        names = ", ".join(member.name for member in members)
        raise UsageError(f"the snapshot has {problem}; give --member with one of: {names}")
    return fitting[0]


def match_member(
    snapshot: StoredSnapshot, name: str, origin: str, *, alone: bool
) -> stored.Member | None:
    """The member that holds an earlier state of a volume. `alone` if no other is backed up."""
    members = [member for member in snapshot.record.members if member.kind == stored.VOLUME]
    if alone and len(members) == 1:
        return members[0]
    by_name = {member.name: member for member in members}
    # Where members shared a name, they were numbered in the order given, and a name proves nothing.
    named = None if f"{name}.2" in by_name else by_name.get(name)
    return next((member for member in members if member.origin == origin), named)


def _keys_of_name(repo: Repo, name: str) -> Iterator[SnapshotKey]:
    """A name that has no snapshots may be a source that was backed up from here."""
    for spelling in names_for(name):
        keys = snapshot_keys(repo, repo.name_tag(spelling))
        if first := next(keys, None):
            yield first
            yield from keys
            return


def _newest(repo: Repo, keys: Iterable[SnapshotKey]) -> StoredSnapshot | None:
    for key in keys:
        if found := read_counting(repo, [key], _refuse):
            return found[0]
    return None


def _latest(repo: Repo) -> StoredSnapshot | None:
    by_name = groupby(snapshot_keys(repo), lambda key: key.tag)
    newest = list(islice(filter(None, (_newest(repo, keys) for _, keys in by_name)), 2))
    if len(newest) > 1:
        raise NoSnapshotError(
            f"'{LATEST}' is unclear, since there are several names ({newest[0].record.name}, "
            f"{newest[1].record.name}, ...); give a name or an id"
        )
    return newest[0] if newest else None


def _by_id(repo: Repo, prefix: str) -> StoredSnapshot | None:
    keys = [key for key in snapshot_keys(repo) if key.id.startswith(prefix)]
    found = read_counting(repo, keys, _refuse)
    if len(found) > 1:
        raise NoSnapshotError(f"{len(found)} snapshots start with {prefix}; give more of the id")
    return found[0] if found else None


def _refuse(key: SnapshotKey, error: DamageError) -> None:
    raise DamageError(f"snapshot {key.id} is unreadable: {error}")


def _end_of(moment: str) -> int:
    """The last nanosecond that would be shown as this day, second or microsecond."""
    try:
        start = datetime.fromisoformat(moment.upper())
        length = _MICROSECOND if start.microsecond else timedelta(seconds=1)
        with contextlib.suppress(ValueError):
            date.fromisoformat(moment)
            length = timedelta(days=1)
        return ((start + length).astimezone() - _EPOCH) // _MICROSECOND * 1000 - 1
    except (ValueError, OverflowError):
        raise UsageError(
            f"'{moment}' is not a time; write it as 2026-03-01 or 2026-03-01T14:30"
        ) from None
