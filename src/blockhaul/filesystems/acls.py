"""Turning the ACLs that filesystems store into the xattrs that Linux takes."""

import struct
from collections.abc import Iterable

from blockhaul.trees.target import DEFAULT_ACL

ACCESS_ACL = b"system.posix_acl_access"
ACLS = (ACCESS_ACL, DEFAULT_ACL)
_NAMED = (2, 8)  # the tags of a user and of a group that have an id


def from_ext(stored: bytes) -> bytes:
    entries, place = [], 4
    while place < len(stored):
        tag, rights = struct.unpack_from("<HH", stored, place)
        who = struct.unpack_from("<I", stored, place + 4)[0] if tag in _NAMED else 0
        entries.append((tag, who, rights))
        place += 8 if tag in _NAMED else 4
    return _xattr(entries)


def from_xfs(stored: bytes) -> bytes:
    return _xattr(struct.iter_unpack(">IIH2x", stored[4:]))


def _xattr(entries: Iterable[tuple[int, int, int]]) -> bytes:
    return struct.pack("<I", 2) + b"".join(
        struct.pack("<HHI", tag, rights, who if tag in _NAMED else 0xFFFFFFFF)
        for tag, who, rights in entries
    )
