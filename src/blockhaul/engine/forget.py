"""Forgetting, pinning and undoing either. Each puts a snapshot's next mark, and deletes nothing.

Undo and pin report success only once no prune can still drop the snapshot for an earlier forget.
"""

import functools
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from blockhaul.engine.catalog import Entry, find_entry, find_ids, is_whole_id, time_of
from blockhaul.engine.prune import await_verdict, lost_snapshots
from blockhaul.repository.marks import Mark, State, put_mark, read_mark
from blockhaul.repository.prunes import Look, look
from blockhaul.repository.repo import Repo
from blockhaul.repository.reserve import with_room
from blockhaul.repository.snapshots import snapshot_keys
from blockhaul.runtime.errors import (
    BlockhaulError,
    DamageError,
    NoSnapshotError,
    StoreError,
    StoreFullError,
)
from blockhaul.runtime.pool import side_by_side

# What each operation makes of a state. It leaves the others as they are.
Change = Mapping[State, State]
FORGET: Change = {"kept": "forgotten"}
_UNDO: Change = {"forgotten": "kept"}
_PIN: Change = {"kept": "pinned", "forgotten": "pinned"}
_UNPIN: Change = {"pinned": "kept"}

_MOST_ATTEMPTS = 100


@dataclass(frozen=True)
class Marked:
    """A snapshot after a forget, a pin, or the undoing of either."""

    id: str
    name: str | None
    """None if the snapshot is unreadable or lost."""
    time: datetime
    """For one that is lost, nothing tells, so it is when it was forgotten."""
    state: State
    changed: bool


def forget(repo: Repo, ids: Sequence[str], *, dry_run: bool) -> list[Marked]:
    lost: dict[str, Mark] = {}
    try:
        entries = find_ids(repo, ids)
    except NoSnapshotError:
        lost, others = _find_lost(repo, ids)
        entries = find_ids(repo, others)
    _refuse_pinned(change_marks(repo, entries, FORGET, dry_run=True), "nothing was forgotten")
    marked = change_marks(repo, entries, FORGET, dry_run=dry_run)
    _refuse_pinned(marked, "it stays, and any others are forgotten")
    return marked + [_give_up(repo, *each, dry_run=dry_run) for each in lost.items()]


def undo_forget(repo: Repo, ids: Sequence[str], *, dry_run: bool) -> list[Marked]:
    entries = find_ids(repo, ids)
    marked = change_marks(repo, entries, _UNDO, dry_run=dry_run)
    if not dry_run:
        _confirm(repo, entries)
    return marked


def pin(repo: Repo, wanted: Sequence[str]) -> list[Marked]:
    entries = _find_all(repo, wanted)
    marked = change_marks(repo, entries, _PIN)
    _confirm(repo, entries)
    return marked


def unpin(repo: Repo, wanted: Sequence[str]) -> list[Marked]:
    return change_marks(repo, _find_all(repo, wanted), _UNPIN)


def change_marks(
    repo: Repo, entries: Sequence[Entry], change: Change, *, dry_run: bool = False
) -> list[Marked]:
    """One result for each distinct snapshot, in their order."""
    making_room = threading.Lock()  # or each thread would give up something for the same room
    written: list[str] = []

    def apply(entry: Entry) -> Marked:
        snapshot, mark = entry.key.id, entry.mark

        def put() -> bool:
            return put_mark(repo, snapshot, mark, change[mark.state], entry.key.number)

        for _ in range(_MOST_ATTEMPTS):
            if dry_run or mark.state not in change:
                return _marked(entry, mark.state, change)
            try:
                won = put()
            except StoreFullError:
                with making_room:
                    won = with_room(repo, put)
            if won:
                written.append(snapshot)
                return _marked(entry, mark.state, change)
            mark = read_mark(repo, snapshot)
        raise StoreError(f"the marks of snapshot {snapshot} keep changing; try again later")

    distinct = {entry.key.id: entry for entry in entries}.values()
    if dry_run or len(distinct) == 1:
        return [apply(entry) for entry in distinct]
    try:
        return side_by_side(repo.job, "marks", apply, distinct)
    except BlockhaulError:
        if written:
            repo.job.warn(
                f"this stopped after {len(written)} of {len(distinct)} snapshots; "
                "the same command does the rest"
            )
        raise


def _find_lost(repo: Repo, ids: Sequence[str]) -> tuple[dict[str, Mark], list[str]]:
    """The lost snapshots among `ids`, and the other ids. A prefix must fit nothing else."""
    lost, listed = lost_snapshots(repo), [key.id for key in snapshot_keys(repo)]
    found, others = {}, []
    for each in ids:
        fitting = [one for one in (*lost, *listed) if one.startswith(each.lower())]
        if not lost.keys() & fitting:
            others.append(each)
        elif len(fitting) > 1:
            raise NoSnapshotError(
                f"{len(fitting)} snapshots start with {each}; give more of the id"
            )
        else:
            found[fitting[0]] = lost[fitting[0]]
    return found, others


def _give_up(repo: Repo, snapshot: str, mark: Mark, *, dry_run: bool) -> Marked:
    """Accept that a snapshot is lost. A pin goes with it, since it has nothing left to keep."""
    while not dry_run and mark.state != "forgotten":
        with_room(repo, functools.partial(put_mark, repo, snapshot, mark, "forgotten"))
        if not (mark := read_mark(repo, snapshot)).number:  # a prune has swept it already
            break
    return Marked(snapshot, None, datetime.now(UTC), "forgotten", changed=True)


def _marked(entry: Entry, before: State, change: Change) -> Marked:
    name = entry.stored.record.name if entry.stored else None
    state = change.get(before, before)
    return Marked(entry.key.id, name, time_of(entry.key), state, state != before)


def _find_all(repo: Repo, wanted: Sequence[str]) -> list[Entry]:
    if all(map(is_whole_id, wanted)):
        return find_ids(repo, wanted)
    return [find_entry(repo, each) for each in wanted]


def _refuse_pinned(marked: Sequence[Marked], outcome: str) -> None:
    if pinned := [each.id for each in marked if each.state == "pinned"]:
        others = f", as are {len(pinned) - 1} more" * (len(pinned) > 1)
        raise BlockhaulError(
            f"snapshot {pinned[0]} is pinned{others}, so {outcome}; `blockhaul unpin` frees it"
        )


def _confirm(repo: Repo, entries: Sequence[Entry]) -> None:
    keys = {entry.key.id: entry.key for entry in entries}
    now = look(repo)
    while _undecided(now).intersection(keys):
        await_verdict(repo)
        now = look(repo, now)
    if now.damage and any(key.number < now.number for key in keys.values()):
        raise DamageError(
            f"{now.damage}, so it is unknown whether a prune has dropped the snapshot; "
            "run `blockhaul repair`, and then this again"
        )
    if lost := [key.id for key in keys.values() if not now.counts(key.id, key.number)]:
        others = "; the others stay" * (len(lost) < len(keys))
        raise NoSnapshotError(f"it is too late for {', '.join(lost)}: a prune was quicker{others}")


def _undecided(now: Look) -> frozenset[str]:
    """What a plan that has no verdict yet would drop."""
    return now.open_plan.drop if now.open_plan and now.verdict_number < now.number else frozenset()
