"""The directory in which a writable export keeps its state. One process has it at a time.

Its record is written last, so a directory that has one is whole.
"""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path
from uuid import UUID

import msgspec

from blockhaul.export.file_disk import CachedFile
from blockhaul.export.grains import Grains, map_size
from blockhaul.runtime.diskio import sync_directory
from blockhaul.runtime.errors import NewerFormatError, UsageError, VolumeError
from blockhaul.runtime.newfile import TEMPORARY_PREFIX, NewFile
from blockhaul.runtime.text import path_text
from blockhaul.volumes.file import FileVolume, explained

FORMAT = 1
_RECORD, _DATA, _MAP, _RECENT = (f"overlay.{part}" for part in ("json", "data", "map", "recent"))
_SEAL = "overlay.seal"
_LONGEST_RECORD = 1 << 20


class _Version(msgspec.Struct):
    format: int


class Record(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    identity: UUID
    repository: str
    snapshot: str
    name: str
    spelling: str  # how the snapshot was asked for; that may mean a newer one by now
    member: str
    root: str
    size: int
    target: str | None = None  # of a live restore, which then holds the data
    target_id: str | None = None
    target_size: int | None = None


def read_record(directory: Path) -> Record | None:
    label = path_text(directory / _RECORD)
    with explained(f"read {label}"):
        try:
            with (directory / _RECORD).open("rb") as file:
                text = file.read(_LONGEST_RECORD)
        except FileNotFoundError:
            return None
    try:
        if msgspec.json.decode(text, type=_Version).format > FORMAT:
            raise NewerFormatError(f"{label} is of a newer format; upgrade blockhaul")
        return msgspec.json.decode(text, type=Record)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise VolumeError(f"{label} is damaged ({error}); put it back from a copy") from None


class Overlay:
    def __init__(self, directory: Path, stack: contextlib.ExitStack) -> None:
        self.label = path_text(directory)
        self.seal_label = path_text(directory / _SEAL)
        self.record = read_record(directory)
        self._directory = directory
        self._stack = stack
        if self.record is None:
            self._refuse_other_content()

    def create(self, record: Record) -> None:
        sizes = dict.fromkeys((_MAP, _RECENT), map_size(record.size))
        sizes |= {} if record.target else {_DATA: record.size}
        with explained(f"make an overlay of {record.size} bytes in {self.label}"):
            for name, size in sizes.items():
                with NewFile(self._directory / name, 0o600) as new:
                    os.ftruncate(new.file.fd, size)
                    new.publish(replace=True)
            with NewFile(self._directory / _RECORD, 0o600) as new:
                new.file.write(msgspec.json.format(msgspec.json.encode(record)) + b"\n", 0)
                new.publish(replace=False)
        self.record = record

    def data(self) -> FileVolume:
        assert self.record
        return self._open(_DATA, self.record.size)

    def grains(self, *, outlives_us: bool = True) -> Grains:
        """`outlives_us` if the volume above keeps unflushed writes when this process is killed."""
        assert self.record
        size = map_size(self.record.size)
        recent = self._open(_RECENT, size) if outlives_us else None
        return Grains(self.record.size, self._open(_MAP, size), recent)

    def seal(self) -> bytes | None:
        """What an unfinished target held when its export ended. After a crash there is none."""
        with explained(f"read {self.seal_label}"), contextlib.suppress(FileNotFoundError):
            return (self._directory / _SEAL).read_bytes()
        return None

    def set_seal(self, seal: bytes) -> None:
        with explained(f"write {self.seal_label}"), NewFile(self._directory / _SEAL, 0o600) as new:
            new.file.write(seal, 0)
            new.publish(replace=True)

    def break_seal(self) -> None:
        with explained(f"remove {self.seal_label}"):
            (self._directory / _SEAL).unlink(missing_ok=True)
            sync_directory(self._directory)

    def _open(self, name: str, size: int) -> FileVolume:
        label = path_text(self._directory / name)
        with explained(f"open {label}"):
            file = CachedFile(os.open(self._directory / name, os.O_RDWR))
            self._stack.callback(file.close)
            volume = FileVolume(file, label)
        if volume.size != size:
            raise VolumeError(
                f"{label} has {volume.size} bytes and not {size}, so the overlay is damaged; "
                "put it back from a copy"
            )
        return volume

    def _refuse_other_content(self) -> None:
        """What a start that was cut short left has no data, and does not count."""
        with explained(f"list {self.label}"):
            for entry in self._directory.iterdir():
                if entry.name == "lost+found" or entry.name.startswith(TEMPORARY_PREFIX):
                    continue
                if entry.name not in (_DATA, _MAP, _RECENT) or _has_data(entry):
                    raise UsageError(
                        f"{self.label} is not empty, and has no {_RECORD}; give an empty "
                        "directory, or an overlay"
                    )


def _has_data(path: Path) -> bool:
    with contextlib.closing(CachedFile(os.open(path, os.O_RDONLY))) as file:
        volume = FileVolume(file, path_text(path))
        return any(volume.extents(0, volume.size))


@contextlib.contextmanager
def open_overlay(directory: Path, *, must_exist: bool = False) -> Iterator[Overlay]:
    """A directory that this makes is removed again, unless an overlay is created in it."""
    label = path_text(directory)
    if must_exist and read_record(directory) is None:
        raise UsageError(f"{label} is no overlay; give the directory that `export` named")
    with contextlib.ExitStack() as stack:
        with explained(f"open the overlay {label}"):
            missing = [each for each in (directory, *directory.parents) if not each.exists()]
            for each in reversed(missing):
                each.mkdir(0o700, exist_ok=True)
                sync_directory(each.parent)
            fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, fd)
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise VolumeError(
                    f"the overlay {label} is in use by an export or a commit; end that first"
                ) from None
        if missing:
            stack.callback(_remove_if_empty, directory)
        yield Overlay(directory, stack)


def _remove_if_empty(directory: Path) -> None:
    with contextlib.suppress(OSError):
        directory.rmdir()
