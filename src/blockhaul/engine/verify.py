"""Checking snapshots. What is found bad is recorded, so that no later backup builds on it."""

import time
from collections.abc import Collection
from dataclasses import dataclass

from blockhaul.engine.catalog import find_snapshot, list_snapshots
from blockhaul.engine.protection import protection_problems
from blockhaul.engine.prune import losses
from blockhaul.engine.reading import minding_prunes, refuse_if_pruned
from blockhaul.engine.survey import (
    MAX_PROBLEMS,
    Affected,
    affected,
    damaged_index_files,
    key_problems,
    survey,
)
from blockhaul.engine.thaw import Thawing
from blockhaul.engine.verify_packs import Share
from blockhaul.engine.verify_source import compare_source
from blockhaul.repository.checks import read_damage, record_damage
from blockhaul.repository.keyring import DATA
from blockhaul.repository.proofs import record_proofs
from blockhaul.repository.prunes import look
from blockhaul.repository.repo import Repo
from blockhaul.repository.snapshots import SnapshotKey
from blockhaul.runtime.errors import DamageError, StoreError
from blockhaul.runtime.job import Requests
from blockhaul.runtime.rdma_use import RdmaUse
from blockhaul.volumes.source import Source

__all__ = ["Affected", "VerifyResult", "note_proofs", "verify"]

_MEND = "`blockhaul repair` mends that"


@dataclass(frozen=True)
class VerifyResult:
    snapshots: int
    packs: int
    packs_read: int
    problems: tuple[str, ...]
    """At most 1,000 of them."""
    damaged: tuple[Affected, ...]
    """What lies in damaged blobs or packs, and may not restore."""
    differing: tuple[Affected, ...]
    """What differs from the source that it was compared with."""
    bytes_downloaded: int
    seconds: float
    requests: Requests
    rdma: RdmaUse
    warnings: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return not self.problems


def verify(
    repo: Repo,
    wanted: str | None,
    share: Share | None,
    against: Source | None,
    member: str | None,
    thawing: Thawing,
) -> VerifyResult:
    job, began = repo.job, time.time_ns()
    problems: list[str] = []
    unreadable: list[Affected] = []

    def on_unreadable(key: SnapshotKey, error: DamageError) -> None:
        unreadable.append(Affected(key.id, None, None, ()))
        problems.append(str(error))

    if share:
        repo.keyring.require_reading("read data back")
    if wanted is None and against:
        wanted = against.identity
    if wanted is None:
        snapshots = list_snapshots(repo, None, on_unreadable)
        problems += losses(repo)
        if not (snapshots or problems):
            _warn_if_all_are_lost(repo)
        problems += key_problems(repo)
        for name in damaged_index_files(repo, read=share is not None):
            problems.append(f"{name} is damaged; no snapshot needs it, and {_MEND}")
    else:
        snapshots = [find_snapshot(repo, wanted)]
    known = read_damage(repo, lambda error: problems.append(f"{error}; {_MEND}"))
    found = survey(repo, snapshots, known, share, thawing)
    if wanted is not None and not found.snapshots:
        refuse_if_pruned(repo, snapshots[0])
    try:
        if found.bad and not repo.store.read_only:
            record_damage(repo, found.bad, began)
    except StoreError as error:
        job.warn(f"the damage is not recorded, so new backups may still build on it: {error}")
    damaged = list(affected(repo, found.snapshots, found.bad))
    now = look(repo)
    if now.damage:
        problems.append(f"{now.damage}; {_MEND}")
    staying = {each.key.id for each in found.snapshots if now.counts(each.key.id, each.key.number)}
    damaged = [each for each in damaged if each.snapshot in staying]
    read = (share.part, share.parts) if share and share.percent == 100 else None
    note_proofs(repo, began, staying, damaged, read)
    problems += protection_problems(repo, found.snapshots, found.needs.packs)
    differing = []
    if against:
        with minding_prunes(repo, snapshots[0]):
            differing = list(compare_source(found.nodes, snapshots[0], against, member, problems))
    return VerifyResult(
        snapshots=len(found.snapshots) + len(unreadable),
        packs=found.packs,
        packs_read=len(found.read),
        problems=tuple(sorted([*dict.fromkeys([*problems, *found.problems])][:MAX_PROBLEMS])),
        damaged=(*unreadable, *damaged),
        differing=tuple(differing),
        bytes_downloaded=job.counts["downloaded"],
        seconds=job.seconds,
        requests=job.requests,
        rdma=job.rdma,
        warnings=job.warnings,
    )


def note_proofs(
    repo: Repo,
    began: int,
    snapshots: Collection[str],
    damaged: Collection[Affected],
    read: tuple[int, int] | None,
) -> None:
    try:
        if not repo.store.read_only:
            record_proofs(repo, began, snapshots, {each.snapshot for each in damaged}, read)
    except StoreError as error:
        repo.job.warn(f"this check is not recorded, so `snapshots` will not show it: {error}")


def _warn_if_all_are_lost(repo: Repo) -> None:
    if any(repo.store.list(f"{DATA}/")) and not any(repo.store.list("marks/")):
        repo.job.warn(
            "there is data but no snapshot; unless every backup failed, they were deleted"
        )
