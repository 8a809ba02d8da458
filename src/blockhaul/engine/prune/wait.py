"""Step 2: the backups that began before the plan must end, or be fenced, before the verdict."""

from dataclasses import dataclass
from datetime import UTC, datetime

from blockhaul.engine.prune.options import cutoff
from blockhaul.repository.leases import LeaseObject, LeaseRecord, list_leases, read_lease
from blockhaul.repository.prunes import Look
from blockhaul.repository.repo import Repo
from blockhaul.repository.reserve import with_room
from blockhaul.repository.snapshots import Fence, SnapshotKey, snapshot_keys
from blockhaul.runtime.errors import DamageError, ObjectMissingError
from blockhaul.runtime.pool import side_by_side


@dataclass(frozen=True)
class RunningBackup:
    name: str
    host: str
    last_seen: datetime
    """By the store's clock."""

    def __str__(self) -> str:
        seen = f"{self.last_seen.astimezone():%Y-%m-%d %H:%M:%S}"
        return f"the backup of {self.name} on {self.host}, last alive at {seen}"


def end_leases(
    repo: Repo, planned: Look, now: float, silence: float, committed: set[str]
) -> tuple[list[RunningBackup], DamageError | None]:
    """Fence the dead backups that the open plan waits for. Returns the others.

    With the error, a lease is unreadable, so its backup could not be fenced. `committed` is
    filled with the leases that have ended, so that a prune that waits reads each only once.
    """
    number = planned.number
    # Where prune records were lost, backups have run under whatever number was left.
    leases = list_leases(repo, number - 1 if planned.verdict else None)
    listed = sorted((each for each in leases if each.number < number), key=lambda each: each.time)
    last_seen = {each.id: each.time for each in listed}
    # A fence in the place of a snapshot that was committed and is lost would hide the loss.
    keys = list(snapshot_keys(repo))
    ended = planned.named().union(key.id for key in keys)
    ended -= _impersonated(repo, listed, keys, committed)
    running, damage = [], None
    for lease in (each for each in listed if not each.is_beat and each.id not in ended):
        try:
            record = read_lease(repo, lease)
        except ObjectMissingError:  # swept, so the verdict is there
            continue
        except DamageError as error:
            record, damage = None, error
        if last_seen[lease.id] > cutoff(now, silence):
            name, host = (record.name, record.host) if record else ("?", "?")
            running.append(
                RunningBackup(name, host, datetime.fromtimestamp(last_seen[lease.id], UTC))
            )
        elif record:
            fence(repo, record)
    return running, damage


def _impersonated(
    repo: Repo, leases: list[LeaseObject], keys: list[SnapshotKey], committed: set[str]
) -> set[str]:
    """The backups that still run, although someone has put another object with their id."""
    ids, names = {key.id for key in keys}, {key.object_name for key in keys}

    def is_running(lease: LeaseObject) -> bool:
        try:
            if read_lease(repo, lease).snapshot not in names:
                return True
            committed.add(lease.name)
        except (ObjectMissingError, DamageError):
            pass
        return False

    unsure = (each for each in leases if not each.is_beat and each.name not in committed)
    seem_ended = [each for each in unsure if each.id in ids]
    answers = side_by_side(repo.job, "leases", is_running, seem_ended)
    return {lease.id for lease, answer in zip(seem_ended, answers, strict=True) if answer}


def fence(repo: Repo, lease: LeaseRecord) -> None:
    if with_room(repo, lambda: repo.claim(lease.snapshot, Fence())):
        repo.job.count(fenced=1)
