"""Giving up the unfinished backups of a name, so that the next prune need not wait for them.

Fencing is safe at any moment: a backup that is still alive fails, and makes no snapshot.
"""

from blockhaul.engine.catalog import Entry
from blockhaul.engine.forget import FORGET, change_marks
from blockhaul.engine.names import check_name
from blockhaul.engine.prune.wait import fence
from blockhaul.repository.leases import list_leases, read_lease
from blockhaul.repository.marks import read_mark
from blockhaul.repository.prunes import look
from blockhaul.repository.repo import Repo
from blockhaul.repository.snapshots import read_stored, snapshot_keys
from blockhaul.runtime.errors import DamageError, ObjectMissingError


def abandon(repo: Repo, name: str) -> None:
    check_name(name)
    _fence(repo, name)
    checkpoints = []
    for key in snapshot_keys(repo, repo.name_tag(name)):
        try:
            found = read_stored(repo, key)
        except DamageError:  # it may be a snapshot
            continue
        if found and found.record.partial:
            checkpoints.append(Entry(key, found, read_mark(repo, key.id)))
    if checkpoints:
        change_marks(repo, checkpoints, FORGET)


def _fence(repo: Repo, name: str) -> None:
    leases = [each for each in list_leases(repo) if not each.is_beat]
    listed, now = {key.id for key in snapshot_keys(repo)}, look(repo)
    # A fence in the place of a snapshot that was committed and is lost would hide the loss.
    ended = now.named().union(listed)
    for lease in (each for each in leases if each.id not in ended):
        try:
            record = read_lease(repo, lease)
        except (ObjectMissingError, DamageError):  # swept, or a prune will report it
            continue
        if record.name == name:
            fence(repo, record)
