"""A restore that can be tried again. What it makes anew appears only when it is whole.

The engine sees to that for a volume. A new directory is filled under a hidden name here.
"""

import contextlib
import errno
import hashlib
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

from blockhaul import api
from blockhaul.api import Budget, Member, Repository, RestoreResult, Snapshot
from blockhaul.fleet.protocol import Restore
from blockhaul.runtime.diskio import sync_directory
from blockhaul.runtime.newfile import TEMPORARY_PREFIX


def restore(repository: Repository, task: Restore, job: str, budget: Budget) -> RestoreResult:
    snapshot = repository.find(task.snapshot)
    is_staged = _makes_a_directory(task, snapshot)
    with _staged(task, job) if is_staged else contextlib.nullcontext(task.target) as target:
        return repository.restore(
            snapshot,
            target,
            member=task.member,
            paths=task.paths,
            overwrite=task.overwrite,
            budget=budget,
        )


def restored_already(repository: Repository, task: Restore, budget: Budget) -> Snapshot | None:
    """Only of a new volume: a directory that looks whole may not be on the disk yet."""
    if task.overwrite or task.paths:
        return None
    snapshot = repository.find(task.snapshot)
    if [each.kind for each in _chosen(task, snapshot)] == ["volume"]:
        with contextlib.suppress(api.VolumeError, api.UsageError):
            same = repository.verify(
                snapshot, against=task.target, member=task.member, budget=budget
            )
            return snapshot if same.ok else None
    return None


def remove_leftover(task: Restore, job: str) -> None:
    """What an attempt of this job has filled, and not given its name."""
    if not os.path.isabs(task.target) or not os.path.lexists(path := _hidden_path(task, job)):
        return
    # These take any depth, and follow no link. A restored directory may shut its owner out.
    commands = [["chmod", "-R", "u+rwx"]] * (not path.is_symlink()) + [["rm", "-rf"]]
    for command in commands:
        subprocess.run([*command, path], stdin=subprocess.DEVNULL, capture_output=True)
    if os.path.lexists(path):
        raise api.VolumeError(f"cannot remove {path}, left by an unfinished restore; remove it")


def _chosen(task: Restore, snapshot: Snapshot) -> list[Member]:
    return [each for each in snapshot.members if (task.member or each.name) == each.name]


def _makes_a_directory(task: Restore, snapshot: Snapshot) -> bool:
    if not os.path.isabs(task.target) or os.path.lexists(task.target.rstrip("/") or "/"):
        return False
    kinds = [each.kind for each in _chosen(task, snapshot)]
    return bool(task.paths) or task.target.endswith("/") or len(kinds) > 1 or "tree" in kinds


def _hidden_path(task: Restore, job: str) -> Path:
    digest = hashlib.sha256(repr((job, task.target)).encode()).hexdigest()
    return Path(task.target).parent / (TEMPORARY_PREFIX + digest[:16])


@contextlib.contextmanager
def _staged(task: Restore, job: str) -> Iterator[str]:
    hidden, target = _hidden_path(task, job), Path(task.target)
    try:
        try:
            yield f"{hidden}/"
        except api.BlockhaulError as error:
            error.args = (str(error).replace(str(hidden), str(target)),)
            raise
        _publish(hidden, target)
    except Exception:
        with contextlib.suppress(api.VolumeError, OSError):  # it must not hide the cause
            remove_leftover(task, job)
        raise


def _publish(hidden: Path, target: Path) -> None:
    try:
        hidden.rename(target)  # it replaces nothing but an empty directory
        sync_directory(target.parent)
    except OSError as error:
        if error.errno in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
            problem = f"{target} was made during the restore; choose another target"
            raise api.TargetExistsError(problem) from None
        raise api.VolumeError(f"cannot finish {target}: {error.strerror}; try again") from None
