"""Comparing a tree or a stream with its source, by hashes alone: no chunk is downloaded."""

import stat
from collections.abc import Callable, Iterator

from blockhaul.engine.files.changes import stream_entry
from blockhaul.engine.files.compare import Comparer
from blockhaul.engine.files.pairs import paired
from blockhaul.repository.blobs import hash_blob
from blockhaul.repository.config import MAX_BLOCK_SIZE
from blockhaul.repository.listing_reader import ListingReader
from blockhaul.repository.listings import Entry
from blockhaul.repository.repo import Repo
from blockhaul.runtime.buffers import allocate, is_zero
from blockhaul.trees.base import Dense, Item, Tree, is_made_up, shown
from blockhaul.volumes.base import Volume
from blockhaul.volumes.throttled import ThrottledContent, ThrottledVolume

Fill = Callable[[memoryview], int]
"""Reads on. The count is short only at the end."""


def differing_paths(repo: Repo, listing: ListingReader, tree: Tree) -> Iterator[str]:
    """Paths that only the source has are warned of: an exclude may have left them out."""
    job, comparer, extra, first = repo.job, Comparer(repo, listing, tree), 0, b""
    items = tree.walk(job, lambda path, cause: job.warn(f"{shown(path)}: {cause}"))
    for entry, item in paired(listing.entries(), items):
        if entry is None:
            extra, first = extra + 1, first or (item.path if item else b"")
        elif item is None or not _is_same(comparer, entry, item):
            yield shown(entry.path)
        job.advance(entry.size if entry else 0)
    if extra:
        job.warn(
            f"{listing.member.name} lacks {shown(first)}{f' and {extra - 1:,} more' * (extra > 1)} "
            "of the source; what is new or was excluded does not count as a difference"
        )


def _is_same(comparer: Comparer, entry: Entry, item: Item) -> bool:
    if is_made_up(entry.path, entry.device):
        return True
    fields = ("mode", "uid", "gid", "mtime", "target", "device")
    if any(getattr(entry, name) != getattr(item, name) for name in fields):
        return False
    if not stat.S_ISREG(item.mode):
        return entry.xattrs == (item.xattrs or {})
    reading = comparer.reading_if_same(item, entry)
    return reading is not None and entry.xattrs == (reading.xattrs or item.xattrs or {})


def stream_differences(
    repo: Repo, listing: ListingReader, source: Tree | Volume
) -> tuple[list[range], int]:
    """The chunks that differ at equal offsets, and the source's size."""
    if isinstance(source, Volume):
        return _differing(repo, listing, _filler(ThrottledVolume(source, repo.job)))[0], source.size
    with source.open(next(source.walk(repo.job, lambda path, cause: None))) as content:
        fill = Dense(ThrottledContent(content, repo.job)).fill
        runs, size = _differing(repo, listing, fill)
        buffer = allocate(MAX_BLOCK_SIZE)
        while count := fill(buffer):
            size += count
        content.finish()
    return runs, size


def _differing(repo: Repo, listing: ListingReader, fill: Fill) -> tuple[list[range], int]:
    key, buffer = repo.keyring.hash_key("block"), allocate(MAX_BLOCK_SIZE)
    runs, position = [], 0
    for chunk in listing.chunks(stream_entry(listing)):
        end = position + chunk.size
        while position < end:
            repo.job.check()
            data = buffer[: end - position]
            count = fill(data)
            repo.job.count(read=count)
            repo.job.advance(count)
            is_same = hash_blob(key, data) == chunk.ref.id if chunk.ref else is_zero(data)
            if count and (count < len(data) or not is_same):
                runs.append(range(position, position + count))
            position += count
            if count < len(data):
                return runs, position
    return runs, position


def _filler(volume: Volume) -> Fill:
    position = 0

    def fill(buffer: memoryview) -> int:
        nonlocal position
        if part := buffer[: volume.size - position]:
            volume.read_into(part, position)
        position += len(part)
        return len(part)

    return fill
