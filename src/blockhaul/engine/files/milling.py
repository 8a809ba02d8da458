"""The work on a batch that needs no repository, and so may be done in another process."""

import errno
from collections.abc import Callable, Iterable, Sequence

from blockhaul.repository.blobs import BlobId, hash_blob
from blockhaul.repository.chunker import LEAST_CHUNK, Chunker
from blockhaul.repository.listings import Chunk, Entry
from blockhaul.runtime.buffers import is_zero
from blockhaul.trees.base import Item, Reading
from blockhaul.trees.target import Maker, OnRefusal

MANY_FILES = 2000  # fewer are done before a process has started

Cut = tuple[BlobId | None, int, int]
"""A chunk's id, or None for zeros, with its place in a buffer and its length."""


def hashed(key: bytes, data: memoryview, place: int, sizes: Iterable[int]) -> list[Cut]:
    cuts: list[Cut] = []
    for size in sizes:
        chunk = data[place : place + size]
        cuts.append(
            (None if not chunk[0] and is_zero(chunk) else hash_blob(key, chunk), place, size)
        )
        place += size
    return cuts


def cut_files(
    key: bytes, seed: int, buffer: memoryview, items: Sequence[Item], readings: Sequence[Reading]
) -> list[list[Cut]]:
    chunker, place, files = Chunker(seed), 0, list[list[Cut]]()
    for item, reading in zip(items, readings, strict=True):
        length = reading.length or 0
        is_one = 0 < length <= LEAST_CHUNK
        sizes = (length,) if is_one else chunker.sizes(buffer[place : place + length])
        files.append(hashed(key, buffer, place, sizes))
        place += item.size
    return files


def write_files(
    root: int, files: Iterable[Entry], data: memoryview, on_refusal: OnRefusal
) -> tuple[bytes, int] | None:
    """Their data lies back to back. Returns the path and the errno of a failure, which ends it."""
    place = 0
    with Maker(root, on_refusal) as maker:
        for entry in files:
            file = None
            try:
                file = maker.start_file(entry)
                size = lay_out(entry.chunks, data[place:], 0, file.write)
                maker.finish_file(file, has_holes=size < entry.size)
            except OSError as error:
                if file:
                    maker.discard(file)
                return entry.path, error.errno or errno.EIO
            place += size
    return None


def lay_out(
    chunks: Sequence[Chunk], data: memoryview, offset: int, write: Callable[[memoryview, int], None]
) -> int:
    """Write what `read` gave at its offsets, past the holes. Returns its length."""
    start = place = 0
    for chunk in chunks:
        if chunk.ref:
            place += chunk.size
            continue
        if place > start:
            write(data[start:place], offset)
        offset, start = offset + place - start + chunk.size, place
    if place > start:
        write(data[start:place], offset)
    return place
