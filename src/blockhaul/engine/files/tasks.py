"""The work of a tree's backup, as it goes from the walk to the workers and on to the listing."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from blockhaul.repository.blobs import BlobId, Ref
from blockhaul.repository.listings import Chunk, Entry
from blockhaul.trees.base import Item, Reading


@dataclass
class Batch:
    """Entries in order. Where one is None, the next of `files` is to be read."""

    entries: list[Entry | None] = field(default_factory=list)
    files: list[Item] = field(default_factory=list)
    known: dict[BlobId, Ref] = field(default_factory=dict)  # what the parent had in those files
    size: int = 0
    buffer: memoryview | None = None
    stored: list[tuple[Reading, tuple[Chunk, ...]]] = field(default_factory=list)


@dataclass
class Begin:
    """A large file, whose parts follow."""

    item: Item
    old: Entry | None


@dataclass
class Part:
    """Its `chunks` are given, or else a worker makes them of `data`, as cut into `sizes`."""

    chunks: list[Chunk] = field(default_factory=list)
    data: memoryview | None = None
    sizes: list[int] = field(default_factory=list)
    known: Mapping[BlobId, Ref] = field(default_factory=dict)


@dataclass
class End:
    reading: Reading


Task = Batch | Begin | Part | End


def entry_of(item: Item, size: int = 0, chunks: tuple[Chunk, ...] = ()) -> Entry:
    return Entry(
        item.path,
        item.mode,
        item.uid,
        item.gid,
        item.mtime,
        size,
        item.target,
        item.device,
        item.xattrs or {},
        item.link,
        chunks,
        item.stamp,
    )
