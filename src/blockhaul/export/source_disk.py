"""What a backup could read, as a disk. A writable one is changed in place."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager

from blockhaul.export.disk import Disk
from blockhaul.export.file_disk import file_disk
from blockhaul.export.volume_disk import VolumeDisk, identity_of
from blockhaul.runtime.errors import UsageError
from blockhaul.runtime.job import Job
from blockhaul.volumes.backend import TargetRules
from blockhaul.volumes.destination import open_volume
from blockhaul.volumes.locator import SourceLike, backend_of, image_path, local_path, open_source
from blockhaul.volumes.rbd.spec import Spec
from blockhaul.volumes.source import CapturedVolume, Source, look_at


def is_source(text: str) -> bool:
    """Or else it names a snapshot."""
    return bool(backend_of(text)) or (os.path.exists(text) and not os.path.isdir(text))


def source_disk(
    locator: SourceLike, job: Job, *, member: str | None, writable: bool, force_in_use: bool
) -> AbstractContextManager[Disk]:
    text = "" if isinstance(locator, Source) else os.fspath(locator)
    if not isinstance(locator, Source) and backend_of(locator) is None:
        _check_member(member, os.path.basename(text))
        return file_disk(local_path(locator), writable=writable, force_in_use=force_in_use)
    if not writable:
        return _captured(open_source(locator), text, job, member)
    _check_member(member, None)
    if text.startswith("rbd:"):
        from blockhaul.export.rbd_disk import writable_image  # loads cffi

        if (spec := Spec.parse(text)).snapshot is None:
            return writable_image(spec, job)
    elif (backend := backend_of(text)) and backend.target and backend.can_read_target:
        return _in_place(text, job, TargetRules(overwrite=True, force_in_use=force_in_use))
    raise UsageError(
        f"{text or open_source(locator).identity} cannot be written in place; leave --writable "
        "out, or export a backup of it"
    )


def _follows_writes(locator: str) -> bool:
    """Whether its holes do."""
    return not ((backend := backend_of(locator)) and backend.maps_once)


def _check_member(wanted: str | None, name: str | None) -> None:
    if wanted not in (None, name):
        raise UsageError("the source is one volume; leave --member out")


@contextlib.contextmanager
def _captured(source: Source, text: str, job: Job, member: str | None) -> Iterator[Disk]:
    with look_at(source, job) as capture:
        captured = _chosen(capture.volumes, member)
        volume = captured.volume
        if unique := getattr(volume, "unique_id", None):  # the same on every gateway
            names = ["rbd", unique, *text.split("@")[1:]]
        else:
            names = [source.identity, *[captured.name] * (len(capture.volumes) > 1)]
        names_holes = capture.held or _follows_writes(text)
        yield VolumeDisk(volume, identity_of(*names), names_holes=names_holes)


def _chosen(volumes: Sequence[CapturedVolume], member: str | None) -> CapturedVolume:
    if not volumes:
        raise UsageError("the source has no volume; export a disk, and not a directory or a stream")
    fitting = [each for each in volumes if member in (None, each.name)]
    if len(fitting) != 1:
        problem = "several volumes" if fitting else f"no volume '{member}'"
        names = ", ".join(each.name for each in volumes)
        raise UsageError(f"the source has {problem}; give --member with one of: {names}")
    return fitting[0]


@contextlib.contextmanager
def _in_place(locator: str, job: Job, rules: TargetRules) -> Iterator[Disk]:
    source, size = open_source(locator), 0
    if image_path(locator):  # as a target it is given the size that is asked for
        with _captured(source, locator, job, None) as before:
            size = before.size
    with open_volume(job, locator, size, rules) as target:
        assert target.volume
        names_holes = _follows_writes(locator)
        identity = identity_of(source.identity)
        disk = VolumeDisk(target.volume, identity, writable=True, names_holes=names_holes)
        try:
            yield disk
        finally:
            disk.flush()
