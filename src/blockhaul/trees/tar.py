"""Entries as a tar stream, in the pax format."""

import os
import stat
import tarfile
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

from blockhaul.trees.base import is_made_up, shown
from blockhaul.trees.target import Described

TAR_END = bytes(2 * tarfile.BLOCKSIZE)

_Entry = TypeVar("_Entry", bound=Described)
_Part = TypeVar("_Part")

_TYPES = {
    stat.S_IFREG: tarfile.REGTYPE,
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
    stat.S_IFCHR: tarfile.CHRTYPE,
    stat.S_IFBLK: tarfile.BLKTYPE,
    stat.S_IFIFO: tarfile.FIFOTYPE,
}


def tar_parts(
    entries: Iterable[_Entry],
    first_name: Callable[[_Entry], bytes | None],
    content: Callable[[_Entry], Iterable[_Part]],
    warn: Callable[[str], None],
) -> Generator[bytes | _Part]:
    """Headers and padding, around each file's `content`. The caller adds TAR_END if all went well.

    `first_name` gives the earlier entry that one is a hard link to.
    """
    for entry in entries:
        if is_made_up(entry.path, entry.device):
            continue
        if stat.S_IFMT(entry.mode) not in _TYPES:
            warn(f"tar cannot hold the socket {shown(entry.path)}; restore to a directory")
            continue
        first = first_name(entry)
        yield _header(entry, first)
        if first is None and stat.S_ISREG(entry.mode):
            yield from content(entry)
            yield bytes(-entry.size % tarfile.BLOCKSIZE)


class _Keyword(str):
    """An xattr's name is any bytes, as GNU tar has it, but `tarfile` insists on UTF-8."""

    def encode(self, encoding: str = "utf-8", errors: str = "strict") -> bytes:
        return super().encode(encoding, "surrogateescape")


def _header(entry: Described, first_name: bytes | None) -> bytes:
    def text(raw: bytes) -> str:
        return raw.decode(errors="surrogateescape")

    info = tarfile.TarInfo(text(entry.path) or ".")
    info.type = tarfile.LNKTYPE if first_name else _TYPES[stat.S_IFMT(entry.mode)]
    info.linkname = text(first_name or entry.target)
    info.size = 0 if first_name else entry.size
    info.mode, info.uid, info.gid = stat.S_IMODE(entry.mode), entry.uid, entry.gid
    seconds, nanoseconds = divmod(abs(entry.mtime), 10**9)
    info.mtime = entry.mtime // 10**9
    headers = {"mtime": f"{'-' * (entry.mtime < 0)}{seconds}.{nanoseconds:09}"}
    for field, number in ("devmajor", os.major(entry.device)), ("devminor", os.minor(entry.device)):
        if 0 <= number < 8**7:
            setattr(info, field, number)
        else:  # imported from a system with wider numbers than Linux's, or than tar's field
            headers[f"SCHILY.{field}"] = str(number)
    for name, value in entry.xattrs.items():
        escaped = text(name).replace("%", "%25").replace("=", "%3D")
        headers[_Keyword(f"SCHILY.xattr.{escaped}")] = text(value)
    info.pax_headers = headers
    return info.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")
