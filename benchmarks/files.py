"""Hole-aware reading: where a file's data is, what it adds up to, and whether it is cached."""

import errno
import os
from collections.abc import Iterator
from pathlib import Path

from blake3 import blake3

KIB, MIB, GIB, TIB = 1 << 10, 1 << 20, 1 << 30, 1 << 40
BLOCK = 256 * KIB


def data_extents(fd: int) -> Iterator[range]:
    end = 0
    while True:
        try:
            start = os.lseek(fd, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        end = os.lseek(fd, start, os.SEEK_HOLE)
        yield range(start, end)


def data_blocks(fd: int) -> Iterator[int]:
    """The offset of each block that is not wholly a hole."""
    last = -1
    for extent in data_extents(fd):
        for offset in range(extent.start - extent.start % BLOCK, extent.stop, BLOCK):
            if offset > last:
                yield (last := offset)


def fingerprint(path: Path) -> str:
    """A hash of the size and content, the same whether zeros are written or are holes."""
    zeros = bytes(BLOCK)
    digest = blake3(path.stat().st_size.to_bytes(8))
    with path.open("rb", buffering=0) as file:
        # Read-ahead into holes would take longer than the data does.
        if mostly_holes(path):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        for offset in data_blocks(file.fileno()):
            block = os.pread(file.fileno(), BLOCK, offset)
            if not zeros.startswith(block):
                digest.update(offset.to_bytes(8))
                digest.update(block)
    return digest.hexdigest()


def files_under(path: Path) -> list[Path]:
    return [file for file in path.rglob("*") if file.is_file()] if path.is_dir() else [path]


def allocated(path: Path) -> int:
    return sum(file.stat().st_blocks * 512 for file in files_under(path))


def mostly_holes(path: Path) -> bool:
    return path.stat().st_size > 4 * allocated(path)


def warm(path: Path) -> None:
    """Read into the page cache. Peers read holes too, so those are cached if they are few."""
    with open(os.devnull, "wb") as sink:
        for name in files_under(path):
            with name.open("rb", buffering=0) as file:
                extents = [range(name.stat().st_size)]
                if mostly_holes(name):
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
                    extents = list(data_extents(file.fileno()))
                for extent in extents:
                    for offset in extent[:: 64 * MIB]:
                        count = min(64 * MIB, extent.stop - offset)
                        os.sendfile(sink.fileno(), file.fileno(), offset, count)


def evict(path: Path) -> None:
    """Drop from the page cache. Dirty pages stay, so sync first."""
    for name in files_under(path):
        with name.open("rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
