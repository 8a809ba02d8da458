"""Restoring a snapshot. Only checked bytes are written, and success means they are durable."""

import contextlib
import io
import os
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import BinaryIO, cast

from blockhaul.engine.catalog import Snapshot, describe, find_member, find_snapshot
from blockhaul.engine.compare import Difference, compare
from blockhaul.engine.fetch import fetch_blocks, stream_volume
from blockhaul.engine.image_mixups import refuse_mixup
from blockhaul.engine.names import is_file_name
from blockhaul.engine.rollback import suspect_runs
from blockhaul.engine.runs import extents_of
from blockhaul.engine.tracking import TRACKING_USED
from blockhaul.repository.blobs import Ref
from blockhaul.repository.map_reader import MapReader, NodeReader
from blockhaul.repository.repo import Repo
from blockhaul.repository.snapshots import StoredSnapshot
from blockhaul.runtime.diskio import sync_directory
from blockhaul.runtime.errors import DamageError, UsageError
from blockhaul.runtime.job import Job, Requests
from blockhaul.runtime.newfile import NewFile
from blockhaul.runtime.text import path_text
from blockhaul.volumes.backend import Target, TargetRules
from blockhaul.volumes.base import WritableVolume
from blockhaul.volumes.file import explained
from blockhaul.volumes.locator import Locator, backend_of, local_path
from blockhaul.volumes.source import UntrackedError
from blockhaul.volumes.target import (
    check_directory,
    check_fits,
    check_parent,
    is_stream,
    open_target,
)

Destination = Locator | BinaryIO | WritableVolume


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
    seconds: float
    requests: Requests
    warnings: tuple[str, ...]


def restore(
    repo: Repo, wanted: str, destination: Destination, member: str | None, rules: TargetRules
) -> RestoreResult:
    job = repo.job
    repo.keyring.require_reading("restore")
    snapshot = find_snapshot(repo, wanted)
    tracking: dict[str, str] = {}
    created = None

    def chosen() -> MapReader:
        return MapReader(NodeReader(repo), find_member(snapshot, member))

    if isinstance(destination, WritableVolume | str | os.PathLike) and _is_volume(
        destination, rules, several=len(snapshot.record.members) > 1 and not member
    ):
        volume_map = chosen()
        if rules.overwrite and not isinstance(destination, WritableVolume):
            refuse_mixup(repo, volume_map, destination)
        with _open_volume(job, destination, volume_map.member.size, rules) as target:
            tracking = _to_target(repo, snapshot, volume_map, target, rules)
        created = target.created
        if (attachments := snapshot.record.attachments) and not member:
            job.warn(f"{', '.join(attachments)} can be restored only to a directory (a final /)")
    elif not isinstance(destination, str | os.PathLike):
        _to_stream(repo, chosen(), cast(BinaryIO, destination), rules)
    elif is_stream(path := Path(destination), rules):
        with explained(f"write to {path_text(path)}"), path.open("wb") as stream:
            _to_stream(repo, chosen(), stream, rules)
    else:
        tracking = _to_directory(repo, snapshot, member, path, rules)
    return RestoreResult(
        snapshot=describe(snapshot),
        bytes_written=job.counts["written"],
        bytes_zeroed=job.counts["zeroed"],
        bytes_read=job.counts["read"],
        bytes_downloaded=job.counts["downloaded"],
        tail_kept=job.counts["tail"],
        tracking=tracking,
        created=created,
        seconds=job.seconds,
        requests=job.requests,
        warnings=job.warnings,
    )


def _is_volume(destination: Locator | WritableVolume, rules: TargetRules, *, several: bool) -> bool:
    """Or else it is a directory or a stream."""
    if isinstance(destination, WritableVolume) or backend_of(destination):
        return True
    path = Path(text := local_path(destination))
    return not (is_stream(path, rules) or text.endswith("/") or path.is_dir() or several)


@contextlib.contextmanager
def _open_volume(
    job: Job, destination: Locator | WritableVolume, size: int, rules: TargetRules
) -> Iterator[Target]:
    if isinstance(destination, WritableVolume):
        if not rules.overwrite:
            raise UsageError("a volume that exists is restored only with overwrite=True")
        check_fits("the target", destination.size, size)
        yield Target(destination, is_new=False, keeps_tail=True)
        if not rules.dry_run:
            destination.flush()
        return
    text = os.fspath(destination)
    if (backend := backend_of(destination)) is None:
        check_parent(Path(text))
        opener: AbstractContextManager[Target] = open_target(Path(text), size, rules)
    elif backend.target is None:
        raise UsageError(
            f"a running machine ({text.partition(':')[0]}:) is no target; shut it down, and "
            "restore to its disk with --overwrite"
        )
    else:
        opener = backend.target(text, size, rules, job)
    with opener as target:
        yield target


def _to_directory(
    repo: Repo, snapshot: StoredSnapshot, member: str | None, directory: Path, rules: TargetRules
) -> dict[str, str]:
    members = [find_member(snapshot, member)] if member else snapshot.record.members
    attachments = {} if member else snapshot.record.attachments
    for name in [*(member.name for member in members), *attachments]:
        if not is_file_name(name):
            raise DamageError(f"the snapshot holds {name!r}, which is not a file name")
    maps = [MapReader(NodeReader(repo), member) for member in members]
    check_directory(directory, rules)
    if not rules.dry_run:
        with explained(f"create {path_text(directory)}"):
            directory.mkdir(exist_ok=True)
            sync_directory(directory.absolute().parent)
    # A member that is in use stops the restore before any other is touched.
    trial = TargetRules(rules.overwrite, rules.force_in_use, dry_run=True)
    for volume_map in maps:
        if (path := directory / volume_map.member.name).exists():
            refuse_mixup(repo, volume_map, path)
            with open_target(path, volume_map.member.size, trial):
                pass
    tracking: dict[str, str] = {}
    for volume_map in maps:
        path = directory / volume_map.member.name
        with open_target(path, volume_map.member.size, rules) as target:
            tracking |= _to_target(repo, snapshot, volume_map, target, rules)
    for name, content in attachments.items():
        repo.job.count(written=len(content))
        if not rules.dry_run:
            path = directory / name
            with explained(f"write {path_text(path)}"), NewFile(path, 0o600) as new:
                new.file.write(content, 0)
                new.publish(replace=rules.overwrite)
    return tracking


def _to_target(
    repo: Repo, snapshot: StoredSnapshot, volume_map: MapReader, target: Target, rules: TargetRules
) -> dict[str, str]:
    """Returns the member's entry for `RestoreResult.tracking`, if the target existed."""
    job, member = repo.job, volume_map.member
    if target.is_new or target.volume is None:
        job.begin(member.name, member.data_size)
        blocks = volume_map.walk(0, 0, volume_map.block_count)
        _write_blocks(repo, volume_map, blocks, target.volume, advance=True)
        return {}
    if target.keeps_tail:
        job.count(tail=target.volume.size - member.size)
    try:
        within, tracking = suspect_runs(repo, snapshot, volume_map, target), TRACKING_USED
        job.begin(member.name, min(sum(map(len, within)) * member.block_size, member.size))
    except UntrackedError as error:
        within, tracking = None, str(error)
        job.begin(member.name, min(member.size, target.volume.data_size()))
    _update(repo, volume_map, target.volume, within, rules)
    return {member.name: tracking}


def _update(
    repo: Repo,
    volume_map: MapReader,
    volume: WritableVolume,
    within: Sequence[range] | None,
    rules: TargetRules,
) -> None:
    """Change only what differs. The progress follows the comparison, which sets the pace."""
    job, member = repo.job, volume_map.member

    def with_data(differences: Iterable[Difference]) -> Iterator[tuple[int, Ref]]:
        for is_zero, group in groupby(differences, lambda difference: difference[1] is None):
            if not is_zero:
                yield from ((number, ref) for number, ref in group if ref)
                continue
            runs = (range(number, number + 1) for number, _ in group)
            for extent in extents_of(runs, member.block_size, member.size):
                if not rules.dry_run:
                    volume.zero(*extent)
                job.count(zeroed=extent.length)

    with _warning_if_left_partial(repo, rules), compare(repo, volume, volume_map, within) as found:
        output = None if rules.dry_run else volume
        _write_blocks(repo, volume_map, with_data(found), output, advance=False)


@contextlib.contextmanager
def _warning_if_left_partial(repo: Repo, rules: TargetRules) -> Iterator[None]:
    try:
        yield
    except BaseException:
        if not rules.dry_run:
            repo.job.warn("the target may be partly restored; do not use it before a restore ends")
        raise


def _write_blocks(
    repo: Repo,
    volume_map: MapReader,
    blocks: Iterable[tuple[int, Ref]],
    volume: WritableVolume | None,
    *,
    advance: bool,
) -> None:
    """With no volume, only count."""
    job, member = repo.job, volume_map.member
    if volume is None:
        runs = (range(number, number + 1) for number, _ in blocks)
        job.count(written=sum(e.length for e in extents_of(runs, member.block_size, member.size)))
        return

    def write(data: memoryview, offset: int) -> None:
        volume.write(data, offset)
        job.count(written=len(data))
        job.advance(len(data) if advance else 0)

    fetch_blocks(repo, member, blocks, write)


def _to_stream(repo: Repo, volume_map: MapReader, stream: BinaryIO, rules: TargetRules) -> None:
    job, member = repo.job, volume_map.member
    job.count(written=member.size)
    if rules.dry_run:
        return

    def write(data: memoryview) -> None:
        job.advance(len(data))
        with explained("write to the output"):
            while data:  # an unbuffered stream may take a part
                taken: int | None = stream.write(data)
                if taken is None and not isinstance(stream, io.RawIOBase):
                    return  # only from a raw stream does None mean "nothing yet"
                data = data[taken:]

    job.begin(member.name, member.size)
    stream_volume(repo, volume_map, write)
    with explained("write to the output"):
        stream.flush()
        with contextlib.suppress(io.UnsupportedOperation, AttributeError):
            mode = os.fstat(stream.fileno()).st_mode
            if stat.S_ISREG(mode) or stat.S_ISBLK(mode):
                os.fsync(stream.fileno())
