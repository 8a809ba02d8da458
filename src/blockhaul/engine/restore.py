"""Restoring a snapshot to each kind of target. Success means that the target is durable."""

import contextlib
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, cast

from blockhaul.engine.catalog import Snapshot, describe, find_member, find_snapshot
from blockhaul.engine.image_mixups import refuse_mixup
from blockhaul.engine.names import is_file_name
from blockhaul.engine.own_objects import refuse_to_overwrite_repository
from blockhaul.engine.reading import minding_prunes
from blockhaul.engine.restore_member import MemberRestore, RestoreRun
from blockhaul.engine.salvage import Salvage
from blockhaul.engine.thaw import Thaw, Thawing, check_tier, explaining_frozen, needs_thawing, thaw
from blockhaul.repository.block_reader import SnapshotVolume
from blockhaul.repository.keyring import PackId
from blockhaul.repository.repo import Repo
from blockhaul.repository.snapshots import TREE, VOLUME, Member
from blockhaul.runtime.errors import DamageError, UsageError
from blockhaul.runtime.job import Requests
from blockhaul.runtime.newfile import NewFile
from blockhaul.runtime.rdma_use import RdmaUse
from blockhaul.runtime.text import path_text
from blockhaul.stores.base import ArchivedError
from blockhaul.volumes.backend import TargetRules
from blockhaul.volumes.base import Extent, WritableVolume
from blockhaul.volumes.destination import Destination, open_stream, open_volume, path_of
from blockhaul.volumes.file import explained
from blockhaul.volumes.locator import Locator
from blockhaul.volumes.target import (
    check_directory,
    check_member_path,
    is_stream,
    make_directory,
    open_target,
    unshare,
)

if TYPE_CHECKING:
    from blockhaul.engine.files.restore import TreeRestore

FromDisk = Callable[[RestoreRun, Member, Destination], None]
"""Restores the run's paths out of the filesystems in a volume."""


@dataclass(frozen=True)
class RestoreResult:
    snapshot: Snapshot
    bytes_written: int
    """In a dry run, what would be written."""
    bytes_zeroed: int
    """Ranges of an existing target that held data where the snapshot has zeros."""
    bytes_read: int
    """Of an existing target, to compare it."""
    bytes_downloaded: int
    tail_kept: int
    """The bytes of a larger device past the volume's end, which were left as they were."""
    tracking: Mapping[str, str]
    """For each target that existed, "used" if only its changes were compared, or else why not."""
    created: str | None
    """The locator of a new volume whose name the storage chose."""
    lost: Mapping[str, tuple[Extent, ...]]
    """For each member that a salvage could not read in full, the ranges that hold zeros instead."""
    thaw: Thaw | None
    """If the storage class needs thawing."""
    seconds: float
    requests: Requests
    rdma: RdmaUse
    warnings: tuple[str, ...]
    lost_paths: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """For each tree or stream that a salvage could not read in full, the paths that suffered."""

    @property
    def bytes_lost(self) -> int:
        return sum(extent.length for extents in self.lost.values() for extent in extents)


def restore(
    repo: Repo,
    wanted: str,
    destination: Destination,
    member: str | None,
    rules: TargetRules,
    *,
    salvage: bool,
    thawing: Thawing,
    from_disk: FromDisk,
    paths: Sequence[str | bytes] = (),
    delete: bool = False,
) -> RestoreResult:
    job = repo.job
    if delete and (paths or salvage or not rules.overwrite):
        raise UsageError("delete is for a whole tree; give it overwrite, and no paths or salvage")
    if rules.overwrite:
        refuse_to_overwrite_repository(repo, destination)
    repo.keyring.require_reading("restore")
    check_tier(repo, thawing)
    snapshot = find_snapshot(repo, wanted)
    salvaging = Salvage(repo, snapshot) if salvage else None
    run = RestoreRun(repo, snapshot, rules, salvaging, paths=paths, delete=delete)
    thawed, created, rehearsed = None, None, Counter[str]()
    is_one = member or len(snapshot.record.members) == 1
    if paths and is_one and (chosen := find_member(snapshot, member)).kind == VOLUME:
        from_disk(run, chosen, destination)
    else:
        with _pointing_to_salvage(), minding_prunes(repo, snapshot), explaining_frozen(repo):
            if needs_thawing(repo):
                # A dry run makes every refusal and finds the packs, and holds no target for hours.
                needed: set[PackId] = set()
                dry = replace(rules, dry_run=True)
                _to_destination(replace(run, rules=dry, needed=needed), destination, member)
                thawed = thaw(repo, needed, thawing, dry_run=rules.dry_run)
            if not (thawed and rules.dry_run):
                rehearsed = job.counts.copy()
                run = replace(run, tracking={}, lost={}, lost_paths={})
                created = _to_destination(run, destination, member)
    if run.salvage and not rules.dry_run:
        run.salvage.record()
    done = job.counts - rehearsed
    return RestoreResult(
        snapshot=describe(snapshot),
        bytes_written=done["written"],
        bytes_zeroed=done["zeroed"],
        bytes_read=job.counts["read"],
        bytes_downloaded=job.counts["downloaded"],
        tail_kept=done["tail"],
        tracking=run.tracking,
        created=created,
        lost=run.lost,
        thaw=thawed,
        seconds=job.seconds,
        requests=job.requests,
        rdma=job.rdma,
        warnings=job.warnings,
        lost_paths={name: tuple(lost) for name, lost in run.lost_paths.items()},
    )


@contextlib.contextmanager
def _pointing_to_salvage() -> Iterator[None]:
    try:
        yield
    except DamageError as error:
        if error.pack is not None:
            error.args = (
                f"{error}; `blockhaul repair` may heal it, and `restore --salvage` writes all "
                "that is readable",
            )
        raise


def _to_destination(run: RestoreRun, destination: Destination, member: str | None) -> str | None:
    """Returns `RestoreResult.created`."""
    job, record, rules = run.repo.job, run.snapshot.record, run.rules

    def chosen() -> "MemberRestore | TreeRestore":
        return _restorer(run, find_member(run.snapshot, member))

    several = len(record.members) > 1 and not member
    is_tree = not several and find_member(run.snapshot, member).kind == TREE
    if run.paths and not is_tree:
        raise UsageError(
            "--path is for a tree or a disk; "
            + ("give one with --member" if several else "leave it out")
        )
    if isinstance(destination, WritableVolume | str | os.PathLike) and _is_volume(
        destination, rules, several=several or is_tree
    ):
        if is_tree:
            raise UsageError("a tree is restored to a directory, or as tar to -; give one of those")
        restorer = chosen()
        if rules.overwrite and not isinstance(destination, WritableVolume):
            _refuse_mixup(run, restorer, destination)
        with open_volume(job, destination, restorer.member.size, rules) as target:
            restorer.to_target(target)
        if record.attachments and not member:
            names = ", ".join(record.attachments)
            job.warn(f"{names} can be restored only to a directory (a final /)")
        return target.created
    if not isinstance(destination, str | os.PathLike):
        chosen().to_stream(None if rules.dry_run else cast(BinaryIO, destination))
    elif not is_stream(path := Path(destination), rules):
        _to_directory(run, member, path, is_tree=is_tree)
    elif rules.dry_run:  # opening a pipe would end its reader's input
        chosen().to_stream(None)
    else:
        with open_stream(path) as stream:
            chosen().to_stream(stream)
    return None


def _restorer(run: RestoreRun, member: Member) -> "MemberRestore | TreeRestore":
    if member.kind == VOLUME:
        return MemberRestore(run, member)
    from blockhaul.engine.files.restore import TreeRestore  # a volume does without its imports

    return TreeRestore(run, member)


def _refuse_mixup(
    run: RestoreRun, restorer: "MemberRestore | TreeRestore", target: Locator
) -> None:
    """The check may need the snapshot's first block."""
    if not isinstance(restorer, MemberRestore):
        return
    try:
        refuse_mixup(SnapshotVolume(run.repo, restorer.map), target)
    except ArchivedError:
        if run.needed is None:
            raise
        run.needed.update(ref.pack for ref in restorer.map.refs(0, [0]).values())
    except DamageError:
        if run.salvage is None:
            raise
        run.repo.job.warn(
            "the snapshot's first block is lost, so nothing shows whether it is of a raw disk or "
            "of an image file; check that the target is of the same kind"
        )


def _is_volume(destination: Locator | WritableVolume, rules: TargetRules, *, several: bool) -> bool:
    """Or else it is a directory or a stream."""
    if (text := path_of(destination)) is None:
        return True
    path = Path(text)
    return not (is_stream(path, rules) or text.endswith("/") or path.is_dir() or several)


def _to_directory(run: RestoreRun, member: str | None, directory: Path, *, is_tree: bool) -> None:
    """One tree becomes its contents. Else each member gets its own name in it."""
    record, rules = run.snapshot.record, run.rules
    members = [find_member(run.snapshot, member)] if member else record.members
    attachments = {} if member else record.attachments
    for name in [*(member.name for member in members), *attachments]:
        if not is_file_name(name):
            raise DamageError(f"the snapshot holds {name!r}, which is not a file name")
    restorers = {directory / ("" if is_tree else m.name): _restorer(run, m) for m in members}
    check_directory(directory, rules)
    if not rules.dry_run:
        make_directory(directory, 0o700 if is_tree and not run.paths else 0o777)
    # A member that is in use stops the restore before any other is touched.
    for path, restorer in restorers.items():
        if not is_tree:
            check_member_path(path)
        if restorer.member.kind == TREE:
            if path.exists():
                check_directory(path, rules)
        elif path.exists():
            _refuse_mixup(run, restorer, path)
            with open_target(path, restorer.member.size, replace(rules, dry_run=True)):
                pass
    for path, restorer in restorers.items():
        if not isinstance(restorer, MemberRestore) and restorer.member.kind == TREE:
            restorer.to_directory(path)
            continue
        if rules.overwrite and not rules.dry_run:
            unshare(path)
        with open_target(path, restorer.member.size, rules) as target:
            restorer.to_target(target)
    for name, content in attachments.items():
        run.repo.job.count(written=len(content))
        if not rules.dry_run:
            path = directory / name
            with explained(f"write {path_text(path)}"), NewFile(path, 0o600) as new:
                new.file.write(content, 0)
                new.publish(replace=rules.overwrite)
