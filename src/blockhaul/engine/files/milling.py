"""The work on a batch that needs no repository, and so may be done in another process."""

from collections.abc import Iterable, Sequence

from blockhaul.repository.blobs import BlobId, hash_blob
from blockhaul.repository.chunker import LEAST_CHUNK, Chunker
from blockhaul.runtime.buffers import is_zero
from blockhaul.trees.base import Item, Reading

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
