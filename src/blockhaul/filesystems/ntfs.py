"""NTFS, through libfsntfs. Windows' rights are not kept, so files are private to this user."""

import contextlib
import os
import stat
import struct
from collections.abc import Iterator
from functools import partial
from typing import Any

from blockhaul.filesystems.base import (
    Filesystem,
    Node,
    Note,
    check_fits,
    damaged,
    needs_replay,
    unsupported,
)
from blockhaul.filesystems.library import SPARSE, Window, extents_of, load
from blockhaul.filesystems.mapped import MappedVolume, Run, read_at
from blockhaul.filesystems.signatures import NTFS
from blockhaul.trees.base import MADE_UP, Item, UnreadableError, Xattrs, shown
from blockhaul.volumes.base import Volume

_LOG, _VOLUME, _FIRST_FILE = 2, 3, 16
_NUMBER = (1 << 48) - 1  # the rest of a reference counts the record's uses
_FILE_NAME, _VOLUME_INFORMATION, _REPARSE_POINT = 0x30, 0x70, 0xC0
_SHORT_NAME, _NAME_OFFSET = 2, 66
_UTF16 = "utf-16-le", "surrogatepass"
_READ_ONLY, _SYSTEM, _IS_SPARSE, _COMPRESSED, _ENCRYPTED = 0x1, 0x4, 0x200, 0x800, 0x4000
_JUNCTION, _SYMLINK, _WOF, _NAMES_ANOTHER = 0xA0000003, 0xA000000C, 0x80000017, 0x20000000
_WOF_STREAM = "WofCompressedData"
_INTERIX_LINK = b"IntxLNK\1"  # how ntfs-3g stores a symbolic link
_UNIX_EPOCH = 116_444_736_000_000_000
_PAGE = 4096
_MOST_XATTR = 1 << 16
_MOST_XATTR_NAME = 255


class Ntfs(Filesystem):
    root = 5

    def __init__(self, volume: Volume) -> None:
        sector_size, sectors = struct.unpack_from("<H27xQ", read_at(volume, 0, 512), 11)
        check_fits(volume, sectors * sector_size)
        self._library = load("pyfsntfs", NTFS).volume()
        self._window = Window(volume)
        self._calling = partial(self._window.calling, check=_check_untorn)
        with self._calling("the volume's own files"):
            self._library.open_file_object(self._window)
            is_dirty = any(
                each.flags & 1 for each in _attributes(self._entry(_VOLUME), _VOLUME_INFORMATION)
            )
            log = _Stream(self._window, self._entry(_LOG))
        if not _is_settled(read_at(log, 0, 2 * _PAGE)):
            raise needs_replay(
                "Windows was running or asleep when it was backed up, and its journal needs replay"
            )
        if is_dirty:
            raise needs_replay("it is marked dirty, for Windows to check")

    def node(self, number: int) -> Node:
        with self._calling(f"record {number}"):
            entry = self._entry(number)
            flags, mtime = entry.file_attribute_flags, entry.get_modification_time_as_integer()
            if flags is None or mtime is None:
                raise damaged(f"record {number} is incomplete")
            names = sum(each.name_space != _SHORT_NAME for each in _attributes(entry, _FILE_NAME))
            point = next(_attributes(entry, _REPARSE_POINT), None)
            tag = point.tag if point else 0
            target = point.substitute_name if point and tag in (_JUNCTION, _SYMLINK) else None
            streams = {
                each.name: _Stream(self._window, each) for each in entry.alternate_data_streams
            }
            is_directory, data = entry.has_directory_entries_index(), _Stream(self._window, entry)
        item = Item(b"", 0, os.geteuid(), os.getegid(), (mtime - _UNIX_EPOCH) * 100)
        node = Node(number, item, names)
        if tag == _WOF and streams.pop(_WOF_STREAM, None):
            tag, flags = 0, flags | _COMPRESSED
        item.xattrs = {} if flags & _ENCRYPTED else _xattrs(streams, node.lacks.append)
        if target is not None:
            item.mode, item.target = (
                stat.S_IFLNK | 0o777,
                _bytes(target.removeprefix("\\??\\").replace("\\", "/")),
            )
        elif is_directory:
            if tag & _NAMES_ANOTHER:
                raise unsupported(f"it is a reparse point of the type {tag:#x}")
            item.mode = stat.S_IFDIR | 0o700
            item.device = MADE_UP if number == self.root else 0
        elif flags & _SYSTEM and not tag and (target := _interix_target(data)):
            item.mode, item.target = stat.S_IFLNK | 0o777, _bytes(target)
        else:
            item.mode, item.size = (
                stat.S_IFREG | (0o400 if flags & _READ_ONLY else 0o600),
                data.size,
            )
            node.content = partial(self._content, entry, data, flags, tag)
        return node

    def children(self, number: int, note: Note) -> Iterator[tuple[bytes, int]]:
        with self._calling("a directory"):
            directory = self._entry(number)
            count = directory.number_of_sub_file_entries
        for index in range(count):
            try:
                with self._calling("an entry of this directory"):
                    entry = directory.get_sub_file_entry(index)
                    name, child = _bytes(entry.name or ""), _number_of(entry)
                    if child >= _FIRST_FILE and (number, name) not in _names(entry):
                        raise unsupported(
                            f"its entry {shown(name)} has a byte order mark or damage in its name"
                        )
            except UnreadableError as error:
                note(str(error))
            else:
                if child >= _FIRST_FILE:
                    yield name, child

    def child(self, number: int, path: bytes) -> int | None:
        """A listing would fetch every entry's record. The library's search ignores case."""
        # If this fails, the listing tells what is wrong.
        with contextlib.suppress(UnreadableError), self._calling("a directory"):
            if entry := self._library.get_file_entry_by_path(
                "\\" + path.decode().replace("/", "\\")
            ):
                child = _number_of(entry)
                if child >= _FIRST_FILE and (number, path.rpartition(b"/")[2]) in _names(entry):
                    return child
        return super().child(number, path)

    def _entry(self, number: int) -> Any:
        entry = self._library.get_file_entry(number)
        if entry.is_empty() or not entry.is_allocated():
            raise damaged(f"record {number} is not in use")
        return entry

    def _content(self, entry: Any, data: Volume, flags: int, tag: int) -> Volume:
        if flags & _ENCRYPTED:
            raise unsupported("it is encrypted with EFS")
        if tag:
            raise unsupported(
                f"it is a reparse point of the type {tag:#x}, such as a deduplicated or cloud file"
            )
        if flags & (_IS_SPARSE | _COMPRESSED) != _IS_SPARSE or data.size <= _PAGE:
            return data
        with self._calling("a file's extents"):
            extents = list(extents_of(entry))
        if sum(length for _, length, _, _ in extents) < data.size or any(
            each[3] & ~SPARSE for each in extents
        ):
            return data
        return MappedVolume(
            data.size, (Run(at, length, data, at) for at, length, _, kind in extents if not kind)
        )


class _Stream(Volume):
    """It is read by the library, which decompresses it."""

    def __init__(self, window: Window, stream: Any) -> None:
        self._window = window
        self._stream = stream
        self.size = stream.size

    def read_into(self, buffer: memoryview, offset: int) -> None:
        if not buffer:
            return
        with self._window.calling("a file's data"):
            data = self._stream.read_buffer_at_offset(len(buffer), offset)
        if len(data) != len(buffer):
            raise damaged("a file is cut short")
        buffer[:] = data


def _attributes(entry: Any, kind: int) -> Iterator[Any]:
    return (each for each in entry.attributes if each.attribute_type == kind)


def _number_of(entry: Any) -> int:
    if entry.get_i30_file_reference() != entry.file_reference:
        raise damaged("an entry of this directory is of a file that is gone")
    return int(entry.file_reference & _NUMBER)


def _names(entry: Any) -> set[tuple[int, bytes]]:
    """With their directories. The library drops a leading byte order mark, as the size shows."""
    return {
        (each.parent_file_reference & _NUMBER, _bytes(each.name))
        for each in _attributes(entry, _FILE_NAME)
        if each.name_space != _SHORT_NAME
        and each.data_size == _NAME_OFFSET + len((each.name or "").encode(*_UTF16)) > _NAME_OFFSET
    }


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _xattrs(streams: dict[str, _Stream], note: Note) -> Xattrs:
    """Named streams, as ntfs-3g shows them."""
    found = {}
    for name, stream in streams.items():
        xattr = b"user." + _bytes(name)
        if stream.size > _MOST_XATTR or len(xattr) > _MOST_XATTR_NAME:
            note(str(unsupported(f"its stream {shown(_bytes(name))} is too long for an xattr")))
        else:
            found[xattr] = read_at(stream, 0, stream.size)
    return found


def _interix_target(data: Volume) -> str | None:
    if not len(_INTERIX_LINK) < data.size <= 2 * _PAGE or data.size % 2:
        return None
    content = read_at(data, 0, data.size)
    if not content.startswith(_INTERIX_LINK):
        return None
    return content[len(_INTERIX_LINK) :].decode(*_UTF16)


def _check_untorn(record: bytes) -> None:
    """Each sector of a record ends with the same number, unless it was written in part."""
    if record[:4] in (b"FILE", b"INDX"):
        place = int.from_bytes(record[4:6], "little")
        ends = {record[end - 2 : end] for end in range(512, len(record) + 1, 512)}
        if ends - {record[place : place + 2]}:
            raise damaged("a record is torn")


def _is_settled(start: bytes) -> bool:
    """By the newer of the journal's two restart pages, as ntfs-3g judges it."""
    states = []
    for page in start[:_PAGE], start[_PAGE:]:
        if page[:4] in (b"RSTR", b"CHKD"):
            area, major = struct.unpack_from("<H2xH", page, 24)
            sequence, in_use, flags = struct.unpack_from("<Q4xHH", page, area)
            # Windows goes back to version 1 when it lets go of a volume.
            states.append((sequence, major < 2 and (in_use == 0xFFFF or bool(flags & 2))))
    return max(states)[1] if states else not start.strip(b"\xff")
