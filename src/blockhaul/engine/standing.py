"""Describing snapshots with what may change about them: marks, verifies and locks."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime

from blockhaul.engine.catalog import Entry, Snapshot, describe
from blockhaul.engine.protection import protected_until
from blockhaul.repository.proofs import last_verified
from blockhaul.repository.repo import Repo


def describe_all(repo: Repo, entries: Sequence[Entry]) -> list[Snapshot]:
    """Those that are readable."""
    readable = [(entry.stored, entry.mark) for entry in entries if entry.stored]
    if not readable:
        return []
    verified, protected = last_verified(repo), protected_until(repo)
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


def _moment(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)
