"""Restoring to an image file: a new one, or one that exists and is changed in place."""

import contextlib
import os
import stat
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from blockhaul.runtime.errors import VolumeError
from blockhaul.runtime.job import Job
from blockhaul.runtime.newfile import NewFile
from blockhaul.volumes.backend import Target, TargetRules
from blockhaul.volumes.base import Extent
from blockhaul.volumes.file import explained, file_identity
from blockhaul.volumes.qemu.image_file import (
    ALL_USERS,
    Image,
    changes_since,
    data_estimate,
    our_bitmaps,
    sound_bitmaps,
)
from blockhaul.volumes.qemu.image_tools import ToolError, path_of, require_tools, run
from blockhaul.volumes.target import check_fits, check_parent, in_use, needs_overwrite, status_of

_SECTOR = 512
_OPTIONS = {
    "qcow2": "compat=1.1",
    "vmdk": "subformat=monolithicSparse",
    "vhdx": "subformat=dynamic,block_state_zero=on",
}
_LARGEST = {
    "qcow2": 1 << 51,
    "vmdk": (1 << 41) - (1 << 30),  # its own sectors are counted in 32 bits, tables included
    "vhdx": 1 << 46,
}


@contextlib.contextmanager
def open_image(locator: str, size: int, rules: TargetRules, job: Job) -> Iterator[Target]:
    image = Image.parse(locator)
    require_tools()
    status = status_of(Path(image.path))
    if status is None or (stat.S_ISREG(status.st_mode) and not status.st_size):
        opener = _create(image, size, status, rules, job)
    elif not rules.overwrite:
        raise needs_overwrite(image.label, "exists")
    else:
        opener = _reopen(image, size, rules, job)
    with opener as target:
        target.identity = file_identity(locator.partition(":")[2])
        yield target


def _in_sectors(image: Image, size: int, job: Job) -> int:
    if padding := -size % _SECTOR:
        job.warn(f"{image.format} holds whole sectors, so {padding} zero bytes follow the volume")
    return size + padding


@contextlib.contextmanager
def _create(
    image: Image, size: int, empty_file: os.stat_result | None, rules: TargetRules, job: Job
) -> Iterator[Target]:
    action = f"create {image.label}"
    check_parent(Path(image.path))
    if size > (largest := _LARGEST[image.format]):
        raise VolumeError(
            f"a new {image.format} holds at most {largest} bytes and the volume needs {size}; "
            "choose another kind of target"
        )
    size = _in_sectors(image, size, job)
    if rules.dry_run:
        yield Target(None, is_new=True)
        return
    with contextlib.ExitStack() as stack:
        with explained(action):
            new = stack.enter_context(NewFile(Path(image.path).resolve(), 0o600))
            if empty_file:
                with contextlib.suppress(PermissionError):
                    os.fchown(new.file.fd, empty_file.st_uid, empty_file.st_gid)
            unnamed = replace(image, path=path_of(new.file.fd))
            with tempfile.TemporaryDirectory() as folder:  # a VMDK records its own file's name
                os.symlink(unnamed.path, link := os.path.join(folder, Path(image.path).name))
                options = ["-f", image.format, "-o", _OPTIONS[image.format]]
                run(action, "qemu-img", "create", *options, link, str(size))
        # It has no name until it is synced, so QEMU's own syncs would only cost time.
        with unnamed.serve(["--cache=unsafe", "--discard=unmap"], [], job.sleep) as volume:
            check_fits(image.label, volume.size, size)
            yield Target(volume, is_new=True)
            volume.flush()
        with explained(f"finish {image.label}"):
            if empty_file:
                os.fchmod(new.file.fd, stat.S_IMODE(empty_file.st_mode))
            new.publish(replace=empty_file is not None)


@contextlib.contextmanager
def _reopen(image: Image, size: int, rules: TargetRules, job: Job) -> Iterator[Target]:
    with image.turn(job.warn, job.sleep):
        if image.is_locked_by(ALL_USERS):
            if not rules.force_in_use:
                raise in_use(image.label, "is locked by another program, such as QEMU")
            image = replace(image, locking=False)
        info = image.chain()[0]
        is_qcow2 = image.format == "qcow2"
        whole = _in_sectors(image, size, job) if is_qcow2 else size
        if not is_qcow2:  # QEMU cannot resize the others
            check_fits(image.label, info["virtual-size"], size)
        elif info["virtual-size"] != whole and not rules.dry_run:
            _resize(image, whole, job)
        options = ["--read-only"] if rules.dry_run else ["--discard=unmap"]
        # Asked before the image is opened for writing, which marks its bitmaps as in use.
        chain = image.chain()
        with image.serve(options, sound_bitmaps(chain[0]), job.sleep) as volume:
            volume.data_estimate = data_estimate(chain)

            def changes(token: str) -> list[Extent]:
                not_yet_grown = Extent(volume.size, max(0, size - volume.size))
                return [*changes_since(volume, chain, token), not_yet_grown]

            if not rules.dry_run:
                volume.zero(size, whole - size)
            yield Target(
                volume,
                is_new=False,
                keeps_tail=not is_qcow2,
                changes_since=changes if is_qcow2 else None,
            )
            volume.flush()


def _resize(image: Image, size: int, job: Job) -> None:
    # QEMU resizes no image that holds an inconsistent bitmap, and such a one is of no more use.
    for name, fault in our_bitmaps(image.chain()[0]).items():
        if fault:
            job.check()
            image.remove_bitmap(name)
    try:
        run("", "qemu-img", "resize", "--shrink", *image.arguments, str(size))
    except ToolError as error:
        raise VolumeError(
            f"cannot resize {image.label} to {size} bytes: {error.words}; restore to a new image"
        ) from None
