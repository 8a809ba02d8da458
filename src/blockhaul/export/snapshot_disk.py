"""A snapshot as a disk: read-only, under an overlay, or while it is restored to a target."""

import contextlib
import functools
import os
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from blockhaul.engine.catalog import Snapshot, describe, find_entry, find_member, usable
from blockhaul.engine.image_mixups import refuse_mixup
from blockhaul.engine.own_objects import refuse_to_overwrite_repository
from blockhaul.engine.thaw import Thawing, check_tier, needs_thawing, thaw
from blockhaul.export import binding
from blockhaul.export.disk import Disk
from blockhaul.export.grains import Grains
from blockhaul.export.layers import LayeredDisk, Layers
from blockhaul.export.live_copy import Attempts
from blockhaul.export.live_restore import LiveRestore
from blockhaul.export.live_target import LiveTarget, Opened
from blockhaul.export.on_demand import OnDemandVolume, check_cache_size, explaining_losses
from blockhaul.export.overlay import Overlay, Record, open_overlay
from blockhaul.export.precedence import Precedence
from blockhaul.export.seal import seal_of
from blockhaul.export.volume_disk import VolumeDisk, identity_of
from blockhaul.repository.map_reader import MapReader, NodeReader
from blockhaul.repository.repo import Repo
from blockhaul.repository.snapshots import Member, StoredSnapshot
from blockhaul.runtime.errors import CancelledError, UsageError, VolumeError
from blockhaul.runtime.job import Observer
from blockhaul.runtime.text import path_text
from blockhaul.volumes.base import Volume


@dataclass(frozen=True)
class DiskOptions:
    member: str | None
    writable: bool
    overlay: str | os.PathLike[str] | None
    target: LiveTarget | None
    cache_size: int | None
    thawing: Thawing
    observer: Observer


@dataclass(frozen=True)
class SnapshotDisk:
    """What to give a server, and what lies behind it."""

    disk: Disk
    snapshot: Snapshot
    member: str
    overlay: Path | None = None
    resumed: bool = False
    """Whether the overlay was there already."""
    restore: LiveRestore | None = None


@contextlib.contextmanager
def snapshot_disk(repo: Repo, wanted: str, options: DiskOptions) -> Iterator[SnapshotDisk]:
    """When the context ends, all writes are durable."""
    repo.keyring.require_reading("export")
    check_tier(repo, options.thawing)
    if options.target and options.target.rules.overwrite:
        refuse_to_overwrite_repository(repo, options.target.locator)
    if options.cache_size is not None:
        check_cache_size(options.cache_size)
    if options.overlay is not None and (not (text := os.fspath(options.overlay)) or "\0" in text):
        raise UsageError("the overlay is empty or not a path; give a directory")
    with contextlib.ExitStack() as stack:
        opener = _Opener(repo, wanted, options, stack)
        is_writable = options.writable or options.overlay or options.target
        yield opener.writable() if is_writable else opener.read_only()


class _Opener:
    def __init__(
        self, repo: Repo, wanted: str, options: DiskOptions, stack: contextlib.ExitStack
    ) -> None:
        self._repo = repo
        self._wanted = wanted
        self._options = options
        self._stack = stack
        self._repository = repo.config.repository.hex()
        self._precedence = Precedence()

    def read_only(self) -> SnapshotDisk:
        snapshot, member, _ = self._asked_for
        base = self._base(snapshot, member)
        self._thaw(snapshot, member)
        identity = identity_of(self._repository, snapshot.key.id, member.name)
        return SnapshotDisk(VolumeDisk(base, identity), describe(snapshot), member.name)

    def writable(self) -> SnapshotDisk:
        repo, target, directory = self._repo, self._options.target, self._directory()
        overlay = self._stack.enter_context(open_overlay(directory))
        if record := overlay.record:
            member_name, target_name = self._options.member, target.name if target else None
            binding.refuse_other_use(
                repo, record, overlay.label, self._wanted, member_name, target_name
            )
        snapshot, member, mark = (
            binding.base_of(repo, record, overlay.label) if record else self._asked_for
        )
        base, restore = self._base(snapshot, member), None
        if target:
            disk, restore = self._restoring(overlay, snapshot, member, base, target)
        else:
            self._thaw(snapshot, member)
            if record is None:
                overlay.create(self._record(snapshot, member))
            disk = self._layered(overlay, Layers(base, overlay.data(), overlay.grains()))
            if record is None and overlay.record and self._options.overlay is None:
                binding.warn_of_earlier(repo, overlay.record, directory)
        needs_snapshot = not (restore and restore.ended_earlier)
        if needs_snapshot and mark == "forgotten":
            repo.job.warn(
                f"the disk needs snapshot {snapshot.key.id}, which is forgotten; run "
                f"`blockhaul pin {snapshot.key.id}` before the next prune"
            )
        elif needs_snapshot and mark != "pinned":
            repo.job.note(
                f"the disk needs its snapshot; `blockhaul pin {snapshot.key.id}` keeps it"
            )
        return SnapshotDisk(disk, describe(snapshot), member.name, directory, bool(record), restore)

    @functools.cached_property
    def _asked_for(self) -> tuple[StoredSnapshot, Member, str]:
        entry = find_entry(self._repo, self._wanted)
        snapshot = usable(entry)
        return snapshot, find_member(snapshot, self._options.member), entry.mark.state

    def _directory(self) -> Path:
        if self._options.overlay is not None:
            return Path(self._options.overlay).absolute()
        if target := self._options.target:  # whatever is restored to it, its state is found
            return binding.default_directory(target.name)
        snapshot, member, _ = self._asked_for
        return binding.default_directory(self._repository, snapshot.key.id, member.name)

    def _own_job(self) -> Repo:
        """Its stop ends its retries, and leaves the job that must still flush."""
        job = self._repo.job
        return self._repo.for_job(
            self._stack.enter_context(job.part(job.budget, self._options.observer))
        )

    def _base(self, snapshot: StoredSnapshot, member: Member) -> OnDemandVolume:
        repo = self._own_job()
        if self._options.target:
            repo.store = self._precedence.urgent(repo.store)
        cache_size = self._options.cache_size or repo.job.budget.total // 4
        base = self._stack.enter_context(OnDemandVolume(repo, snapshot, member, cache_size))
        self._stack.callback(repo.job.fail, CancelledError("the export was closed"))
        return base

    def _thaw(self, snapshot: StoredSnapshot, member: Member) -> None:
        if needs_thawing(repo := self._repo):
            with explaining_losses(repo, snapshot):
                blocks = MapReader(NodeReader(repo), member).walk(0)
                thaw(repo, (ref.pack for _, ref in blocks), self._options.thawing)

    def _record(
        self, snapshot: StoredSnapshot, member: Member, target: Opened | None = None
    ) -> Record:
        return Record(
            identity=uuid.uuid4(),
            repository=self._repository,
            snapshot=snapshot.key.id,
            name=snapshot.record.name,
            spelling=path_text(self._wanted),
            member=member.name,
            root=member.root.hex(),
            size=member.size,
            target=self._options.target.name if self._options.target else None,
            target_id=target.id if target else None,
            target_size=target.volume.size if target else None,
        )

    def _layered(self, overlay: Overlay, layers: Layers) -> LayeredDisk:
        assert overlay.record
        disk = LayeredDisk(layers, overlay.record.identity)
        self._stack.callback(disk.flush)
        return disk

    def _restoring(
        self,
        overlay: Overlay,
        snapshot: StoredSnapshot,
        member: Member,
        base: OnDemandVolume,
        target: LiveTarget,
    ) -> tuple[LayeredDisk, LiveRestore]:
        job, size, ended_earlier = self._repo.job, member.size, False
        if overlay.record:
            grains = overlay.grains(outlives_us=target.outlives_us)
            ended_earlier = not grains.count_missing(size)
            if not ended_earlier:
                self._thaw(snapshot, member)
            opened = self._resume(overlay, grains, target, has_ended=ended_earlier)
        else:
            if needs_thawing(self._repo):
                target.check(job, size)
                self._thaw(snapshot, member)
            if target.rules.overwrite:
                refuse_mixup(base, target.locator)
            opened = target.start(self._stack, job, size)
            overlay.create(self._record(snapshot, member, opened))
            grains = overlay.grains(outlives_us=target.outlives_us)
        self._stack.enter_context(self._sealing(overlay, opened.volume, grains, size))
        layers = Layers(base, opened.volume, grains, upper_names_holes=target.names_holes)
        disk, observer = self._layered(overlay, layers), self._options.observer
        attempts = Attempts(
            self._own_job(),
            snapshot,
            member,
            disk,
            self._precedence,
            observer,
            is_clean=opened.is_new,
        )
        restore = LiveRestore(attempts, target.name, ended_earlier=ended_earlier)
        return disk, self._stack.enter_context(restore)

    def _resume(
        self, overlay: Overlay, grains: Grains, target: LiveTarget, *, has_ended: bool
    ) -> Opened:
        """Every refusal comes before the target is opened for writing."""
        job, record, anew = self._repo.job, overlay.record, f"delete {overlay.label} to start anew"
        assert record
        with target.found(job, record.size, record.target_id) as volume:
            if volume is None:
                raise VolumeError(
                    f"{target.name} is gone, or is not the volume that an earlier restore began "
                    f"to fill; put that back, or {anew}"
                )
            if has_ended and volume.size > (record.target_size or volume.size):
                raise VolumeError(
                    f"{target.name} has grown since its restore ended; export it by itself with "
                    f"--writable, or {anew}"
                )
            if (seal := overlay.seal()) and seal != seal_of(volume, grains, record.size):
                raise VolumeError(
                    f"{target.name} was changed after its restore was stopped, and to go on would "
                    f"mix two disks; {anew}, or only {overlay.seal_label} to go on all the same"
                )
        opened = target.reopen(self._stack, job, volume.size)  # what was added to it is kept
        overlay.break_seal()
        if has_ended:
            job.warn(
                f"an earlier restore to {target.name} has ended, so nothing is restored, and it is "
                f"served as it is now; to restore it anew, delete {overlay.label}"
            )
        return opened

    @contextlib.contextmanager
    def _sealing(
        self, overlay: Overlay, target: Volume, grains: Grains, size: int
    ) -> Iterator[None]:
        """After the last flush, and not if that failed."""
        yield
        if grains.count_missing(size):
            try:
                overlay.set_seal(seal_of(target, grains, size))
            except VolumeError as error:
                self._repo.job.warn(f"a rerun will not notice changes to the target: {error}")
