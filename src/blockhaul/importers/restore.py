"""Restoring straight from another tool's repository. Success means that the target is durable."""

import os
import stat
from pathlib import Path
from typing import BinaryIO

from blockhaul.engine.files.problems import MAX_PROBLEMS, FileProblem
from blockhaul.engine.files.tree_writer import DirectoryWriter
from blockhaul.engine.image_mixups import refuse_mixup
from blockhaul.engine.runs import runs_of
from blockhaul.importers.catalog import Catalog
from blockhaul.importers.results import OldRestoreResult
from blockhaul.importers.source import fetch_pool, member_name
from blockhaul.importers.tree import ForeignTree
from blockhaul.importers.volume import ForeignVolume
from blockhaul.runtime.buffers import MIB, allocate, is_zero
from blockhaul.runtime.errors import UsageError
from blockhaul.runtime.job import Job
from blockhaul.trees.base import shown
from blockhaul.volumes.backend import Target, TargetRules
from blockhaul.volumes.base import Volume, WritableVolume
from blockhaul.volumes.destination import Destination, Output, open_stream, open_volume, path_of
from blockhaul.volumes.target import (
    check_directory,
    check_member_path,
    is_stream,
    make_directory,
    unshare,
)
from blockhaul.volumes.throttled import ThrottledTarget

_STEP = MIB


def restore_old(
    job: Job, catalog: Catalog, wanted: str, destination: Destination, rules: TargetRules
) -> OldRestoreResult:
    archive, snapshot = catalog.archive, catalog.find(wanted)
    root, name, pool = archive.root(snapshot), member_name(snapshot), fetch_pool(job)
    problems: list[FileProblem] = []
    created = None

    def note(path: bytes, cause: str) -> None:
        if len(problems) < MAX_PROBLEMS:
            problems.append(FileProblem(name, shown(path), cause))

    if stat.S_ISREG(root.mode):
        with pool:
            volume = ForeignVolume(archive, root, pool)
            job.begin(name, volume.data_size())
            created = _restore_volume(job, volume, name, destination, rules)
    elif (text := path_of(destination)) is None:
        raise UsageError("this snapshot is a tree; give a directory, or import it to get tar")
    else:
        check_directory(Path(text), rules)
        if not rules.dry_run:
            job.begin(name, snapshot.size or 0)
            DirectoryWriter(job, ForeignTree(archive, root, pool), Path(text)).run(pool, note)
    return OldRestoreResult(
        old=catalog.describe(snapshot),
        bytes_written=job.counts["written"],
        bytes_downloaded=job.counts["downloaded"],
        tail_kept=job.counts["tail"],
        created=created,
        problems=tuple(problems),
        seconds=job.seconds,
        requests=job.requests,
        warnings=job.warnings,
    )


def _restore_volume(
    job: Job, volume: Volume, name: str, destination: Destination, rules: TargetRules
) -> str | None:
    """Returns `OldRestoreResult.created`."""
    if not isinstance(destination, WritableVolume | str | os.PathLike):
        if not rules.dry_run:
            _to_stream(job, volume, destination)
        return None
    if (text := path_of(destination)) is not None:
        if is_stream(path := Path(text), rules):
            if not rules.dry_run:
                with open_stream(path) as stream:
                    _to_stream(job, volume, stream)
            return None
        if text.endswith("/") or path.is_dir():
            check_directory(path, rules)
            if rules.dry_run and not path.exists():
                return None
            if not rules.dry_run:
                make_directory(path)
            check_member_path(destination := path / name)
            if rules.overwrite and not rules.dry_run:
                unshare(destination)
    if rules.overwrite and not isinstance(destination, WritableVolume):
        refuse_mixup(volume, destination)
    with open_volume(job, destination, volume.size, rules) as target:
        if target.keeps_tail and target.volume:
            job.count(tail=target.volume.size - volume.size)
        if not rules.dry_run:
            _to_target(job, volume, target)
    return target.created


def _to_target(job: Job, volume: Volume, target: Target) -> None:
    assert target.volume
    out, buffer, done = ThrottledTarget(target.volume, job), allocate(_STEP), 0

    def zero_up_to(offset: int) -> None:
        if offset > done and not target.is_new:
            out.zero(done, offset - done)

    for run in runs_of(volume.extents(0, volume.size), _STEP):
        for offset in range(run.start * _STEP, run.stop * _STEP, _STEP):
            volume.read_into(data := buffer[: volume.size - offset], offset)
            if not is_zero(data):
                zero_up_to(offset)
                out.write(data, offset)
                job.count(written=len(data))
                done = offset + len(data)
            job.advance(len(data))
    zero_up_to(volume.size)


def _to_stream(job: Job, volume: Volume, stream: BinaryIO) -> None:
    output, buffer = Output(job, stream), allocate(_STEP)
    for offset in range(0, volume.size, _STEP):
        volume.read_into(data := buffer[: volume.size - offset], offset)
        job.count(written=len(data))
        job.advance(len(data))
        output.write(data)
    output.flush()
