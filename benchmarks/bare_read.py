"""bare_read DEVICE THREADS [test]: read a whole device by direct I/O.

It does nothing with the bytes, or with `test` only what a backup cannot do without: see that they
are zeros.
"""

import ctypes
import mmap
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

READ_SIZE = 2 << 20


def main(device: str, threads: int, *, test: bool) -> None:
    memcmp = ctypes.CDLL(None).memcmp
    memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]
    fd = os.open(device, os.O_RDONLY | os.O_DIRECT)
    size = os.lseek(fd, 0, os.SEEK_END)

    def read(offsets: Iterator[int]) -> int:
        buffer = mmap.mmap(-1, READ_SIZE, flags=mmap.MAP_PRIVATE)
        if os.path.exists("/sys/kernel/mm/transparent_hugepage"):
            buffer.madvise(mmap.MADV_HUGEPAGE)
        start, done = ctypes.addressof(ctypes.c_char.from_buffer(buffer)), 0
        for offset in offsets:
            done += os.preadv(fd, [buffer], offset)
            if test and memcmp(start, start + mmap.PAGESIZE, READ_SIZE - mmap.PAGESIZE):
                sys.exit(f"there is data at {offset}")
        return done

    with ThreadPoolExecutor(threads) as pool:
        done = sum(pool.map(read, [iter(range(0, size, READ_SIZE))] * threads))
    if done != size:
        sys.exit(f"read {done} of {size} bytes")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), test=sys.argv[3:] == ["test"])
