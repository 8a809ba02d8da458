"""Listing snapshots, and finding the one that a user means.

A damaged snapshot is never passed over in favour of an older one. Marks are read before the look
that says what counts, or a snapshot whose marks a prune has just swept would seem to be back.
"""

import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from itertools import chain, groupby, islice
from typing import NamedTuple

from blockhaul.engine.names import LATEST, MAX_NAME_LENGTH, check_label
from blockhaul.repository import snapshots as stored
from blockhaul.repository.marks import Mark, list_marks, read_marks
from blockhaul.repository.proofs import Verified
from blockhaul.repository.repo import Repo
from blockhaul.repository.snapshots import SnapshotKey, StoredSnapshot, read_counting, snapshot_keys
from blockhaul.runtime.errors import DamageError, NoSnapshotError, UsageError
from blockhaul.runtime.pool import side_by_side
from blockhaul.runtime.text import path_text
from blockhaul.volumes.locator import names_for

_EPOCH = datetime.fromtimestamp(0, UTC)
_MICROSECOND = timedelta(microseconds=1)
_ID_LENGTH = 32
_ID_PREFIX = re.compile(r"[0-9a-f]{4,32}")
_LARGEST_BATCH = 1024
_FEW = 16  # snapshots, whose marks are listed one by one
_MARKS_FOR_A_REQUEST = 16  # how many marks of others are worth listing to save one request


@dataclass(frozen=True)
class Member:
    name: str
    kind: str
    size: int
    block_size: int
    root: str
    """Within a repository, equal for equal content at the same block size."""
    entries: int = 0
    """In a tree."""
    problems: int = 0
    """Paths of a tree that were left out, or that changed while they were read."""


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
    original: str | None = None
    """If it is a copy, the id of the snapshot that a backup made."""
    # The rest may change. `snapshots` and `find` fill it in, and equality leaves it out.
    pinned: bool = field(default=False, compare=False)
    forgotten: datetime | None = field(default=None, compare=False)
    """When, by the store's clock."""
    verified: Verified | None = field(default=None, compare=False)
    protected_until: datetime | None = field(default=None, compare=False)
    """Until when Object Lock holds all that it needs. The date may have passed."""

    @property
    def size(self) -> int:
        return sum(member.size for member in self.members)


class Entry(NamedTuple):
    """A snapshot that counts, with its mark."""

    key: SnapshotKey
    content: StoredSnapshot | DamageError
    mark: Mark

    @property
    def stored(self) -> StoredSnapshot | None:
        return None if isinstance(self.content, DamageError) else self.content

    def readable(self) -> StoredSnapshot:
        if isinstance(self.content, DamageError):
            raise DamageError(f"snapshot {self.key.id} is unreadable: {self.content}")
        return self.content


def time_of(key: SnapshotKey) -> datetime:
    return _EPOCH + key.time // 1000 * _MICROSECOND


def describe(snapshot: StoredSnapshot) -> Snapshot:
    record = snapshot.record
    measures = ["frozen"] * record.frozen + ["hooked"] * record.hooked
    return Snapshot(
        id=snapshot.key.id,
        name=record.name,
        time=time_of(snapshot.key),
        host=record.host,
        source=record.source,
        tags=tuple(record.tags),
        parent=record.parent,
        members=tuple(
            Member(m.name, m.kind, m.size, m.block_size, m.root.hex(), m.entries, m.problems)
            for m in record.members
        ),
        attachments=tuple(record.attachments),
        consistency="+".join(measures) or "crash",
        original=record.original,
    )


def list_snapshots(
    repo: Repo, name: str | None, on_damage: stored.OnDamagedSnapshot
) -> list[StoredSnapshot]:
    """Those that are not forgotten, oldest first."""
    entries = list_entries(repo, name)
    for key, content, _ in entries:
        if isinstance(content, DamageError):
            on_damage(key, content)
    return [entry.stored for entry in entries if entry.stored]


def list_entries(repo: Repo, name: str | None, *, forgotten: bool = False) -> list[Entry]:
    if name is not None:
        return _entries(repo, list(_keys_of_name(repo, name)), forgotten)
    keys = list(snapshot_keys(repo))
    return _read(repo, keys, read_marks(repo, list_marks(repo)), forgotten)


def find_snapshot(repo: Repo, wanted: str, *, even_forgotten: bool = False) -> StoredSnapshot:
    """`wanted` is an id or its prefix, a name, NAME@TIME, or `latest`."""
    return usable(find_entry(repo, wanted), even_forgotten=even_forgotten)


def usable(entry: Entry, *, even_forgotten: bool = False) -> StoredSnapshot:
    if entry.mark.state == "forgotten" and not even_forgotten:
        raise NoSnapshotError(
            f"snapshot {entry.key.id} is forgotten; until it is pruned, "
            f"`blockhaul forget --undo {entry.key.id}` brings it back"
        )
    return entry.readable()


def find_entry(repo: Repo, wanted: str) -> Entry:
    """It may be unreadable. Only an id finds one that is forgotten."""
    check_label("a snapshot's id or name", path_text(wanted), 2 * MAX_NAME_LENGTH)
    is_id = _ID_PREFIX.fullmatch(wanted.lower())
    found = _by_ids(repo, [wanted])[0] if is_whole_id(wanted) else None  # no name can shadow it
    if found is None:
        found = _latest(repo) if wanted == LATEST else _newest(repo, _keys_of_name(repo, wanted))
    if found is None and is_id and not is_whole_id(wanted):
        found = _by_ids(repo, [wanted])[0]
    name, at, moment = wanted.rpartition("@")
    if found is None and at and (keys := list(_keys_of_name(repo, name))):
        limit = end_of(moment)
        found = _newest(repo, (key for key in keys if key.time <= limit))
        if found is None:
            raise NoSnapshotError(
                f"no snapshot fits '{wanted}', since none that is kept of {name} is that old; "
                "`blockhaul snapshots` lists them"
            )
    if found is None:
        raise NoSnapshotError(f"no snapshot fits '{wanted}'; `blockhaul snapshots` lists them")
    return found


def find_ids(repo: Repo, ids: Sequence[str]) -> list[Entry]:
    """By ids or their prefixes alone, with one listing. They may be forgotten or unreadable."""
    for each in ids:
        if not _ID_PREFIX.fullmatch(each.lower()):
            raise UsageError(
                f"'{path_text(each):.80}' is not a snapshot's id, nor 4 or more of its first "
                "digits, and a name is not taken here; `blockhaul snapshots` shows the ids"
            )
    found = _by_ids(repo, ids)
    if missing := [each for each, entry in zip(ids, found, strict=True) if entry is None]:
        others = f" (nor {len(missing) - 1} more of those given)" * (len(missing) > 1)
        raise NoSnapshotError(
            f"no snapshot has the id {missing[0]}{others}, so it is mistyped or already pruned; "
            "`blockhaul snapshots` lists them, and with --forgotten those that wait for a prune"
        )
    return [entry for entry in found if entry]


def is_whole_id(text: str) -> bool:
    return len(text) == _ID_LENGTH and bool(_ID_PREFIX.fullmatch(text.lower()))


def find_member(snapshot: StoredSnapshot, name: str | None) -> stored.Member:
    members = snapshot.record.members
    fitting = [member for member in members if name in (None, member.name)]
    if len(fitting) != 1:
        problem = "several members" if fitting else f"no member '{name}'"
        names = ", ".join(member.name for member in members)
        raise UsageError(f"the snapshot has {problem}; give --member with one of: {names}")
    return fitting[0]


def match_member(
    snapshot: StoredSnapshot, name: str, origin: str, *, alone: bool, kind: str = stored.VOLUME
) -> stored.Member | None:
    """The member that holds an earlier state of a volume. `alone` if no other is backed up."""
    members = [member for member in snapshot.record.members if member.kind == kind]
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


def _entries(repo: Repo, keys: list[SnapshotKey], forgotten: bool | None) -> list[Entry]:
    return _read(repo, keys, _marks_of(repo, {key.id for key in keys}), forgotten)


def _marks_of(repo: Repo, ids: set[str]) -> dict[str, Mark]:
    """At a cost that follows `ids`, however many marks other snapshots have."""
    if len(ids) > _FEW:
        most = _MARKS_FOR_A_REQUEST * len(ids)
        if len(listed := list(islice(list_marks(repo), most))) < most:
            return read_marks(repo, (each for each in listed if each.snapshot in ids))
    listed = list(
        chain.from_iterable(
            side_by_side(repo.job, "marks", lambda id: list(list_marks(repo, id)), ids)
        )
    )
    return read_marks(repo, listed)


def _read(
    repo: Repo, keys: list[SnapshotKey], marks: dict[str, Mark], forgotten: bool | None
) -> list[Entry]:
    """Oldest first: those that are forgotten, those that are not, or with None all."""
    marked = {key: marks.get(key.id, Mark()) for key in keys}
    keys = [key for key in keys if forgotten in (None, marked[key].state == "forgotten")]
    contents: dict[SnapshotKey, StoredSnapshot | DamageError] = {}
    if keys:
        contents |= {each.key: each for each in read_counting(repo, keys, contents.__setitem__)}
    entries = (Entry(key, content, marked[key]) for key, content in contents.items())
    return sorted(entries, key=lambda entry: (entry.key.time, entry.key.id))


def _newest(repo: Repo, keys: Iterable[SnapshotKey]) -> Entry | None:
    """In growing batches, since many checkpoints, fences or forgotten ones may come first."""
    keys, size = iter(keys), 1
    while batch := list(islice(keys, size)):
        if found := _entries(repo, batch, forgotten=False):
            return found[-1]
        size = min(4 * size, _LARGEST_BATCH)
    return None


def _latest(repo: Repo) -> Entry | None:
    by_name = groupby(snapshot_keys(repo), lambda key: key.tag)
    newest = list(islice(filter(None, (_newest(repo, keys) for _, keys in by_name)), 2))
    if len(newest) > 1:
        names = ", ".join(entry.readable().record.name for entry in newest)
        raise NoSnapshotError(
            f"'{LATEST}' is unclear, since there are several names ({names}, ...); "
            "give a name or an id"
        )
    return newest[0] if newest else None


def _by_ids(repo: Repo, ids: Sequence[str]) -> list[Entry | None]:
    """A prefix must be unique among the forgotten too: the user may mean one of those."""
    fitting: dict[str, list[Entry]] = {each.lower(): [] for each in ids}
    lengths = {len(prefix) for prefix in fitting}

    def prefixes(key: SnapshotKey) -> list[str]:
        return [key.id[:length] for length in lengths if key.id[:length] in fitting]

    for entry in _entries(repo, list(filter(prefixes, snapshot_keys(repo))), forgotten=None):
        for prefix in prefixes(entry.key):
            fitting[prefix].append(entry)
    for prefix, found in fitting.items():
        if twins := stored.twins_among(entry.key for entry in found):
            raise DamageError(stored.describe_twins(next(iter(twins.values()))))
        if len(found) > 1:
            raise NoSnapshotError(
                f"{len(found)} snapshots start with {prefix}; give more of the id"
            )
    return [next(iter(fitting[each.lower()]), None) for each in ids]


def end_of(moment: str) -> int:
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
