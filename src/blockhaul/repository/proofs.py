"""When each snapshot was last verified, how deeply, and with what result."""

import time
from collections.abc import Callable, Collection, Container
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from blockhaul.repository.checks import read_damage
from blockhaul.repository.proof_log import Proof, Proofs, Round, append, read_head
from blockhaul.repository.repo import Repo
from blockhaul.repository.snapshots import StoredSnapshot

MAX_PARTS = 1000  # beyond that, the parts of `N/M` are not added up
_MOST_ROUNDS = 4  # of one snapshot, each with another M


@dataclass(frozen=True)
class Verified:
    time: datetime
    """When the last verify that covered the snapshot began."""
    data_time: datetime | None
    """All its data has been read back since then, in one run or in the M parts of `N/M`."""
    damaged: bool
    """Whether the last verify found it damaged."""
    suspect: bool
    """Whether damage, which may or may not touch it, was found in the repository after that."""

    @property
    def depth(self) -> Literal["structure", "data"]:
        """The deepest check that it has passed. For its data, `data_time` says when."""
        return "structure" if self.data_time is None else "data"


def last_verified(repo: Repo) -> Callable[[StoredSnapshot], Verified | None]:
    """Make it once for a listing. It gives None for a snapshot that was never verified."""
    proofs = read_head(repo).proofs
    found = read_damage(repo).time if proofs else 0

    def verified(snapshot: StoredSnapshot) -> Verified | None:
        if (proof := proofs.get(snapshot.key.id)) is None:
            return None
        data_time = _moment(proof.data_time) if proof.data_time else None
        suspect = found > proof.time and not proof.damaged
        return Verified(_moment(proof.time), data_time, proof.damaged, suspect)

    return verified


def record_proofs(
    repo: Repo,
    began: int,
    snapshots: Collection[str],
    damaged: Container[str],
    read: tuple[int, int] | None,
) -> None:
    """`read` is the N and M of the data that the verify read back."""

    def changes(old: Proofs) -> Proofs:
        return {
            each: _advance(old.get(each, Proof()), began, each in damaged, read)
            for each in snapshots
        }

    if snapshots:
        append(repo, changes)


def _advance(old: Proof, began: int, damaged: bool, read: tuple[int, int] | None) -> Proof:
    now = time.time_ns()  # what a clock that was ahead wrote must not stand for ever
    data_time, rounds = old.data_time, dict(old.rounds)
    if read and not damaged and read[1] <= MAX_PARTS:
        part, parts = read
        current = rounds.pop(parts, Round(began, b""))
        first, done = min(current.began, began), int.from_bytes(current.done) | 1 << part - 1
        if done.bit_count() < parts:
            rounds[parts] = Round(first, done.to_bytes(-(-parts // 8)))
        elif not first < data_time <= now:
            data_time = first
    if began < old.time <= now:  # a long verify does not overrule one that began later
        began, damaged = old.time, damaged or old.damaged
    return Proof(began, data_time, damaged, dict([*rounds.items()][-_MOST_ROUNDS:]))


def _moment(nanoseconds: int) -> datetime:
    return datetime.fromtimestamp(nanoseconds / 1e9, UTC)
