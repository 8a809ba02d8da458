"""Opening a file or device for a restore. Every refusal comes before the first write."""

import contextlib
import errno
import fcntl
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path

from blockhaul.runtime.diskio import FLOCK, DiskFile, sync_directory
from blockhaul.runtime.errors import TargetExistsError, UsageError, VolumeError
from blockhaul.runtime.newfile import NewFile
from blockhaul.runtime.text import path_text
from blockhaul.volumes.backend import Target, TargetRules
from blockhaul.volumes.file import FileVolume, explained

_DESCRIPTORS = re.compile(r"/proc/.*/fd")
_DEVICES = Path("/dev")


def status_of(path: Path) -> os.stat_result | None:
    with explained(f"look at {path_text(path)}"), contextlib.suppress(FileNotFoundError):
        return path.stat()
    return None


def is_stream(path: Path, rules: TargetRules) -> bool:
    """Whether `path` can only be written from start to end, as a pipe or a tape."""
    status = status_of(path)
    if status and stat.S_ISCHR(status.st_mode):
        if not rules.overwrite and status.st_rdev != os.stat(os.devnull).st_rdev:
            raise needs_overwrite(path_text(path), "is a device")
        return True
    return bool(status and stat.S_ISFIFO(status.st_mode))


def check_parent(path: Path) -> None:
    with explained(f"create {path_text(path)}"):
        if not path.exists():
            _refuse_mistyped_device(path.resolve(), path_text(path))
            path.resolve().parent.stat()


def check_directory(path: Path, rules: TargetRules) -> None:
    check_parent(path)
    with explained(f"restore into the directory {path_text(path)}"):
        if path.exists() and not path.is_dir():
            raise VolumeError(
                f"{path_text(path)} is not a directory, as a tree, several members or a final / "
                "need; give a directory, or a file and a --member that is no tree"
            )
        if not rules.overwrite and path.exists() and set(os.listdir(path)) - {"lost+found"}:
            raise needs_overwrite(path_text(path), "is a directory that is not empty")


def make_directory(path: Path, mode: int = 0o777) -> None:
    """It may exist. Its name is durable afterwards."""
    with explained(f"create {path_text(path)}"):
        path.mkdir(mode, exist_ok=True)
        sync_directory(path.absolute().parent)


def check_member_path(path: Path) -> None:
    """A name that the snapshot chose, and the user did not, must not lead out of its directory."""
    with explained(f"look at {path_text(path)}"):
        if path.is_symlink() or path.is_block_device():
            raise UsageError(
                f"{path_text(path)} is a {'link' if path.is_symlink() else 'device'}, which leads "
                "out of the directory; remove it, or give it as the target of that one member"
            )


def unshare(path: Path) -> None:
    """Remove a file that has other names, since those may lie outside its directory."""
    if (status := status_of(path)) and stat.S_ISREG(status.st_mode) and status.st_nlink > 1:
        with explained(f"replace {path_text(path)}"):
            path.unlink()


@contextlib.contextmanager
def open_target(path: Path, size: int, rules: TargetRules) -> Iterator[Target]:
    """If the context ends without an exception, the target is durable under its name."""
    status = status_of(path)
    is_empty = bool(status and stat.S_ISREG(status.st_mode) and not status.st_size)
    if status and is_empty and _DESCRIPTORS.fullmatch(os.path.realpath(path.parent)):
        opener = _reopen(path, size, status, rules)  # its holder would not see a replacement
    elif status is None or (is_empty and not rules.overwrite):
        opener = _create(path, size, status, rules)
    elif not (stat.S_ISREG(status.st_mode) or stat.S_ISBLK(status.st_mode)):
        raise VolumeError(f"{path_text(path)} is no file or block device; choose another target")
    elif not rules.overwrite:
        raise needs_overwrite(path_text(path), "exists")
    else:
        opener = _reopen(path, size, status, rules)
    with opener as target:
        yield target


@contextlib.contextmanager
def _create(
    path: Path, size: int, empty_file: os.stat_result | None, rules: TargetRules
) -> Iterator[Target]:
    label = path_text(path)
    with explained(f"create {label}"):
        real = path.resolve()
        _refuse_mistyped_device(real, label)
    if rules.dry_run:
        yield Target(None, is_new=True)
        return
    with contextlib.ExitStack() as stack:
        with explained(f"create {label} with {size} bytes"):
            new = stack.enter_context(NewFile(real, 0o600))
            os.ftruncate(new.file.fd, size)
            if empty_file:
                with contextlib.suppress(PermissionError):
                    os.fchown(new.file.fd, empty_file.st_uid, empty_file.st_gid)
                os.fchmod(new.file.fd, stat.S_IMODE(empty_file.st_mode))
        yield Target(FileVolume(new.file, label), is_new=True)
        with explained(f"finish {label}"):
            new.publish(replace=empty_file is not None)


def _refuse_mistyped_device(real: Path, label: str) -> None:
    """A file in /dev/mapper would be restored into memory. /dev/shm is another filesystem."""
    if _DEVICES in real.parents:
        nearest = next(parent for parent in real.parents if parent.exists())
        if nearest.stat().st_dev == _DEVICES.stat().st_dev:
            raise VolumeError(f"there is no device {label}; check its name with lsblk")


@contextlib.contextmanager
def _reopen(path: Path, size: int, status: os.stat_result, rules: TargetRules) -> Iterator[Target]:
    label = path_text(path)
    is_device = stat.S_ISBLK(status.st_mode)
    flags = os.O_RDONLY if rules.dry_run else os.O_RDWR
    if is_device and not rules.force_in_use:
        flags |= os.O_EXCL  # fails if it is mounted, and keeps it from being mounted meanwhile
    with explained(f"open {label}"):
        try:
            file = DiskFile(os.open(path, flags), writable=not rules.dry_run)
        except OSError as error:
            if error.errno == errno.EBUSY:
                raise in_use(label, "is mounted, or held by another program") from error
            raise
    with contextlib.closing(file):
        with explained(f"prepare {label} for {size} bytes"):
            if is_device and _is_read_only(status.st_rdev):
                raise VolumeError(f"{label} is read-only; make it writable, or choose another")
            if not rules.force_in_use:
                refuse_if_in_use(file.fd, label, lock=not rules.dry_run)
            if not (is_device or rules.dry_run) and status.st_size < size:
                os.ftruncate(file.fd, size)
            volume = FileVolume(file, label)
        if is_device:
            check_fits(label, volume.size, size)
        yield Target(volume, is_new=False, keeps_tail=is_device)
        if not (is_device or rules.dry_run):
            with explained(f"shorten {label}"):
                os.ftruncate(file.fd, size)  # last, so that a restore that fails has not cut it
        if not rules.dry_run:
            volume.flush()


def _is_read_only(device: int) -> bool:
    """Such a device opens for writing, and fails only at the first write."""
    with contextlib.suppress(OSError):
        return Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}/ro").read_text() == "1\n"
    return False


def check_fits(label: str, capacity: int, size: int) -> None:
    if capacity < size:
        raise VolumeError(
            f"{label} holds {capacity} bytes and the volume needs {size}; choose a larger target"
        )


def refuse_if_in_use(fd: int, label: str, *, lock: bool) -> None:
    """QEMU marks its images with byte locks. Taking one also keeps it out while we write."""
    whole_file = FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
    try:
        if lock:
            fcntl.fcntl(fd, fcntl.F_OFD_SETLK, whole_file)
        elif FLOCK.unpack(fcntl.fcntl(fd, fcntl.F_OFD_GETLK, whole_file))[0] != fcntl.F_UNLCK:
            raise BlockingIOError
    except (BlockingIOError, PermissionError):
        raise in_use(label, "is locked by another program, such as QEMU") from None
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.EINVAL, errno.EOPNOTSUPP):
            raise
    for backing in Path("/sys/block").glob("loop*/loop/backing_file"):
        with contextlib.suppress(OSError):
            if os.path.samestat(os.stat(backing.read_bytes().rstrip(b"\n")), os.fstat(fd)):
                raise in_use(label, f"is attached to /dev/{backing.parts[3]}")


def needs_overwrite(label: str, state: str) -> VolumeError:
    return TargetExistsError(f"{label} {state}; pass --overwrite, or choose another target")


def in_use(label: str, state: str) -> VolumeError:
    return VolumeError(f"{label} {state}; release it first, or pass --force-in-use")
