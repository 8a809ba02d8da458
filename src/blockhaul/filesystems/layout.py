"""Where a disk's filesystems appear: at `p1`, at `VG/LV`, or at the root if it has only one."""

import contextlib
from collections.abc import Callable, Iterable
from functools import cached_property

from blockhaul.filesystems.base import EXPORT, Filesystem, Note, unsupported
from blockhaul.filesystems.ext import Ext
from blockhaul.filesystems.lvm import open_logical, visible_names
from blockhaul.filesystems.lvm_metadata import Group, Physical, read_physical
from blockhaul.filesystems.ntfs import Ntfs
from blockhaul.filesystems.partitions import read_partitions
from blockhaul.filesystems.signatures import (
    BITLOCKER,
    EXT,
    IMAGES,
    LUKS,
    LVM,
    NTFS,
    SWAP,
    XFS,
    kind_of,
)
from blockhaul.filesystems.xfs import Xfs
from blockhaul.trees.base import UnreadableError, is_tree_path
from blockhaul.volumes.base import Volume


class NoFilesystemError(UnreadableError):
    """There is no sign of files, as in a BIOS boot partition."""


class Layout:
    """It reads only what a path needs. `others` gives the disks that a volume group may span."""

    def __init__(self, disk: Volume, others: Callable[[], Iterable[Volume]], warn: Note) -> None:
        self._disk = disk
        self._others = others
        self._warn = warn

    def names(self, path: bytes) -> list[bytes]:
        """What is in the root or in a volume group."""
        if path:
            return [name.encode() for name in visible_names(self._groups[path])]
        # A physical volume that cannot be read stays in sight, to say why.
        hidden = [volume for volume, _ in self._physicals]
        partitions = [
            name
            for name, volume in self._partitions.items()
            if volume not in hidden and kind_of(volume) != SWAP
        ]
        return [*{*partitions, *self._groups}]

    def has(self, path: bytes) -> bool:
        folder, _, name = path.rpartition(b"/")
        return path in self._partitions or name in self.names(folder)

    def open(self, path: bytes) -> Filesystem | None:
        """None for the root or a volume group, if it only holds others."""
        if not path:
            return None if self._partitions or self._groups else self._open(self._disk)
        if path in self._partitions:
            return self._open(self._partitions[path])
        group, _, name = path.partition(b"/")
        if not name:
            return None
        return self._open(open_logical(self._groups[group], name.decode(), self._find_physical))

    def _open(self, volume: Volume) -> Filesystem:
        kind = kind_of(volume)
        if kind == EXT:
            return Ext(volume, self._warn)
        if kind == XFS:
            return Xfs(volume)
        if kind == NTFS:
            return Ntfs(volume)
        if kind in (LUKS, BITLOCKER):
            raise UnreadableError(f"it is encrypted with {kind}; {EXPORT}, and unlock it there")
        if kind in IMAGES:
            raise UnreadableError(
                f"it is a {kind} image, which was backed up byte for byte; restore all of it, "
                f"and back it up as {kind.lower()}:PATH to see its files"
            )
        if kind == LVM and (group := read_physical(volume).group):
            raise UnreadableError(
                f"it is a part of the LVM group {group.name}; look in /{group.name}"
            )
        if kind in (None, SWAP, LVM):
            raise NoFilesystemError(
                f"it holds no filesystem that blockhaul knows; restore all of it, or {EXPORT}"
            )
        raise unsupported(f"it holds {kind}")

    @cached_property
    def _partitions(self) -> dict[bytes, Volume]:
        found = read_partitions(self._disk, self._warn)
        return {b"p%d" % number: volume for number, volume in found.items()}

    @cached_property
    def _physicals(self) -> list[tuple[Volume, Physical]]:
        return _physicals_among(self._partitions.values() or [self._disk])

    @cached_property
    def _other_physicals(self) -> list[tuple[Volume, Physical]]:
        found = []
        for disk in self._others():
            with contextlib.suppress(UnreadableError):
                found += _physicals_among(read_partitions(disk, self._warn).values() or [disk])
        return found

    @cached_property
    def _groups(self) -> dict[bytes, Group]:
        copies = [physical.group for _, physical in self._physicals if physical.group]
        newest = {group.id: group for group in sorted(copies, key=lambda group: group.seqno)}
        found: dict[bytes, Group] = {}
        for _, group in sorted(newest.items()):
            name = group.name.encode()
            if name in found or name in self._partitions:
                name += b"-" + group.id.encode()
            if b"/" not in name and is_tree_path(name):
                found[name] = group
        return found

    def _find_physical(self, wanted: str) -> Volume | None:
        def among(physicals: list[tuple[Volume, Physical]]) -> Volume | None:
            return next((volume for volume, each in physicals if each.id == wanted), None)

        return among(self._physicals) or among(self._other_physicals)


def _physicals_among(volumes: Iterable[Volume]) -> list[tuple[Volume, Physical]]:
    found = []
    for volume in volumes:
        if kind_of(volume) == LVM:
            with contextlib.suppress(UnreadableError):
                found.append((volume, read_physical(volume)))
    return found
