"""Logical volumes that are linear or striped, on any number of physical ones."""

from collections.abc import Callable

from blockhaul.filesystems.base import EXPORT, unsupported
from blockhaul.filesystems.lvm_metadata import SECTOR, Group, Segment, lvm_damaged
from blockhaul.filesystems.mapped import MappedVolume, Run, StripedVolume, part
from blockhaul.trees.base import UnreadableError
from blockhaul.volumes.base import Volume

Finder = Callable[[str], Volume | None]
"""A physical volume by its id."""


def visible_names(group: Group) -> list[str]:
    """A snapshot is known by the name of the hidden volume that holds its changes."""
    return [
        next((s.cow_store or s.merging_store for s in each.segments), "") or name
        for name, each in group.logical_volumes.items()
        if "VISIBLE" in each.status
    ]


def open_logical(group: Group, name: str, find: Finder) -> Volume:
    for other in group.logical_volumes.values():
        for segment in other.segments:
            if name in (segment.cow_store, segment.merging_store):
                raise unsupported("it is an LVM snapshot")
            if segment.merging_store and name == segment.origin:
                raise unsupported("an LVM snapshot is being merged into it")
    runs, size = [], 0
    for segment in sorted(group.logical_volumes[name].segments, key=lambda s: s.start_extent):
        if segment.start_extent * group.extent_size * SECTOR != size:
            raise lvm_damaged()
        source = _open_segment(group, segment, find)
        runs.append(Run(size, source.size, source, 0))
        size += source.size
    return MappedVolume(size, runs)


def _open_segment(group: Group, segment: Segment, find: Finder) -> Volume:
    if segment.type != "striped":  # linear is one stripe
        raise unsupported(f"it is an LVM volume of the type {segment.type}")
    names, firsts = segment.stripes[::2], segment.stripes[1::2]
    if not names or len(names) != len(firsts) or (len(names) > 1 and not segment.stripe_size):
        raise lvm_damaged()
    extent, stripes = group.extent_size * SECTOR, []
    length = segment.extent_count // len(names) * extent
    for name, first in zip(names, firsts, strict=True):
        if (place := group.physical_volumes.get(str(name))) is None or isinstance(first, str):
            raise unsupported("it is an LVM volume that is being moved")
        if (physical := find(place.id.replace("-", ""))) is None:
            raise UnreadableError(
                f"a part of it is on the LVM physical volume {place.id}, which is not in this "
                f"snapshot; {EXPORT}, and the other disk too"
            )
        stripes.append(part(physical, place.pe_start * SECTOR + first * extent, length))
        if stripes[-1].size != length:
            raise lvm_damaged()
    return StripedVolume(stripes, segment.stripe_size * SECTOR) if names[1:] else stripes[0]
