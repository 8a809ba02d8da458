"""Entries as the headers of a tar stream, in the pax format."""

import os
import stat
import tarfile

from blockhaul.trees.target import Described

TAR_TYPES = {
    stat.S_IFREG: tarfile.REGTYPE,
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
    stat.S_IFCHR: tarfile.CHRTYPE,
    stat.S_IFBLK: tarfile.BLKTYPE,
    stat.S_IFIFO: tarfile.FIFOTYPE,
}


def tar_header(entry: Described, first_name: bytes | None) -> bytes:
    def text(raw: bytes) -> str:
        return raw.decode(errors="surrogateescape")

    info = tarfile.TarInfo(text(entry.path) or ".")
    info.type = tarfile.LNKTYPE if first_name else TAR_TYPES[stat.S_IFMT(entry.mode)]
    info.linkname = text(first_name or entry.target)
    info.size = 0 if first_name else entry.size
    info.mode, info.uid, info.gid = stat.S_IMODE(entry.mode), entry.uid, entry.gid
    info.devmajor, info.devminor = os.major(entry.device), os.minor(entry.device)
    seconds, nanoseconds = divmod(abs(entry.mtime), 10**9)
    info.mtime = entry.mtime // 10**9
    headers = {"mtime": f"{'-' * (entry.mtime < 0)}{seconds}.{nanoseconds:09}"}
    for name, value in entry.xattrs.items():
        escaped = text(name).replace("%", "%25").replace("=", "%3D")
        headers[f"SCHILY.xattr.{escaped}"] = text(value)
    info.pax_headers = headers
    return info.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")
