"""Describing snapshots with what may change about them: marks, verifies, damage and locks."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import UTC, datetime

from blockhaul.engine.catalog import Entry, Snapshot, describe
from blockhaul.engine.damage import DamageTracer
from blockhaul.engine.protection import protected_until
from blockhaul.repository.checks import read_damage
from blockhaul.repository.proofs import last_verified
from blockhaul.repository.repo import Repo
from blockhaul.repository.snapshots import StoredSnapshot


def describe_all(repo: Repo, entries: Sequence[Entry]) -> list[Snapshot]:
    """Those that are readable."""
    readable = [(entry.stored, entry.mark) for entry in entries if entry.stored]
    if not readable:
        return []
    verified, protected = last_verified(repo), protected_until(repo)
    unverified = [
        s.key.time for s, mark in readable if mark.state != "forgotten" and not verified(s)
    ]
    # Tracing it would read every map, and a backup keeps off what was found before it.
    if unverified and min(unverified) < read_damage(repo).time:
        repo.job.warn(
            "damage was found in the repository; `blockhaul verify` shows what it touches"
        )
    return [
        replace(
            describe(snapshot),
            pinned=mark.state == "pinned",
            forgotten=_moment(mark.time) if mark.state == "forgotten" else None,
            verified=verified(snapshot),
            # Locks are not renewed for what is about to be pruned.
            protected_until=None if mark.state == "forgotten" else _moment(protected(snapshot)),
        )
        for snapshot, mark in readable
    ]


def touched_by_damage(repo: Repo, snapshots: Iterable[StoredSnapshot]) -> set[str]:
    """The ids of those that need what any command recorded as bad. With none, no map is read."""
    if not (damage := read_damage(repo)):
        return set()
    tracer = DamageTracer(repo, damage)
    return {
        snapshot.key.id
        for snapshot in snapshots
        if any(any(tracer.trace(member)) for member in snapshot.record.members)
    }


def _moment(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)
