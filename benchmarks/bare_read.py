"""bare_read DEVICE THREADS: read a whole device by direct I/O and do nothing with it."""

import mmap
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

READ_SIZE = 2 << 20


def main(device: str, threads: int) -> None:
    fd = os.open(device, os.O_RDONLY | os.O_DIRECT)
    size = os.lseek(fd, 0, os.SEEK_END)

    def read(offsets: Iterator[int]) -> int:
        buffer = mmap.mmap(-1, READ_SIZE, flags=mmap.MAP_PRIVATE)
        if os.path.exists("/sys/kernel/mm/transparent_hugepage"):
            buffer.madvise(mmap.MADV_HUGEPAGE)
        return sum(os.preadv(fd, [buffer], offset) for offset in offsets)

    with ThreadPoolExecutor(threads) as pool:
        done = sum(pool.map(read, [iter(range(0, size, READ_SIZE))] * threads))
    if done != size:
        sys.exit(f"read {done} of {size} bytes")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
