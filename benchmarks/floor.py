"""floor SOURCE DIRECTORY: the calls that a backup cannot do without, and nothing else.

Each block that is not a hole is read, hashed, compressed, sealed and written durably. There is no
password, dedupe or map, so nothing can be restored.
"""

import mmap
import os
import queue
import sys
import uuid
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import zstandard
from blake3 import blake3
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from benchmarks.files import BLOCK, MIB, data_blocks

ZSTD_LEVEL = 1
PACK_SIZE = 16 * MIB
WRITERS = 3
TAG_SIZE = 16


def aligned_buffer(size: int) -> memoryview:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


def main(source: Path, directory: Path) -> None:
    cores = len(os.sched_getaffinity(0))
    fd = os.open(source, os.O_RDONLY)
    free: queue.SimpleQueue[memoryview] = queue.SimpleQueue()
    for _ in range(2 * cores + WRITERS):
        free.put(aligned_buffer(PACK_SIZE))
    writes: list[Future[None]] = []

    def write(pack: memoryview, used: int) -> None:
        try:
            flags = os.O_WRONLY | os.O_CREAT | os.O_DIRECT
            with open(os.open(directory / uuid.uuid4().hex, flags, 0o600), "wb", 0) as file:
                rest = pack[: used + -used % mmap.PAGESIZE]
                while rest:
                    rest = rest[file.write(rest) :]
                os.fsync(file.fileno())
        finally:
            free.put(pack)

    def work(offsets: Iterator[int]) -> None:
        key = os.urandom(32)
        seal = AESGCM(key).encrypt_into
        compress = zstandard.ZstdCompressor(level=ZSTD_LEVEL).compress
        buffer, pack, used = aligned_buffer(BLOCK), free.get(), 0
        for offset in offsets:
            block = buffer[: os.preadv(fd, [buffer], offset)]
            block_id = blake3(block, key=key).digest()
            body = min(block, compress(block), key=len)
            size = len(body) + TAG_SIZE
            if used + size > PACK_SIZE:
                writes.append(writers.submit(write, pack, used))
                pack, used = free.get(), 0
            seal(offset.to_bytes(12), body, block_id, pack[used : used + size])
            used += size
        writes.append(writers.submit(write, pack, used))

    offsets = iter(list(data_blocks(fd)))  # unlike a generator, threads can share this
    with ThreadPoolExecutor(WRITERS) as writers, ThreadPoolExecutor(cores) as workers:
        list(workers.map(work, [offsets] * cores))
    for written in writes:
        written.result()
    os.fsync(os.open(directory, os.O_RDONLY))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
