import mmap
import platform
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from blockhaul.runtime.buffers import (
    KIB,
    MIB,
    Arena,
    BufferPool,
    address_of,
    allocate,
    fill_zeros,
    is_zero,
)


@pytest.mark.parametrize("size", [0, 1, 4095, 4096, 4097, 8192, 12_289])
def test_one_set_bit_anywhere_is_not_zero_and_bytes_outside_do_not_count(size):
    whole = allocate(size + 2)
    whole[0] = whole[-1] = 1
    view = whole[1:-1]
    assert is_zero(view)
    for position in range(size):
        view[position] = 1
        assert not is_zero(view)
        view[position] = 0


@pytest.mark.parametrize("page", [b"\xff" * 4096, bytes(4095) + b"\1"], ids=["ones", "last"])
def test_a_repeating_page_is_not_zero(page):
    assert not is_zero(memoryview(bytearray(page * 4)))


def test_filling_with_zeros_stays_within_the_view():
    data = bytearray(b"abcd")
    fill_zeros(memoryview(data)[1:3])
    fill_zeros(memoryview(data)[3:3])
    assert data == b"a\0\0d"


def test_a_new_buffer_is_aligned_and_zeroed():
    buffer = allocate(5000)
    assert address_of(buffer) % mmap.PAGESIZE == 0
    assert buffer == bytes(5000)


def test_an_exhausted_pool_waits_and_then_reuses_the_buffer():
    pool = BufferPool(4096, 1)
    with ThreadPoolExecutor(1) as thread:
        with pool.borrow() as first:
            second = thread.submit(pool.take)
            assert not wait([second], 0.05).done
        assert second.result(30) is first


def test_an_arena_lends_each_byte_once_and_a_large_taker_gets_its_turn():
    arena, size = Arena(1 << 20), 1 << 18

    def hold(number):
        with arena.borrow(4 * size if number % 10 == 0 else size - number) as buffer:
            content = bytes([number]) * len(buffer)
            buffer[:] = content
            time.sleep(0.001)
            return buffer == content

    with ThreadPoolExecutor(12) as threads:
        assert all(threads.map(hold, range(100)))


def test_threads_slice_what_they_borrow_from_an_arena_side_by_side():
    """On free-threaded Python, plain slices of one view fail this."""
    arena = Arena(MIB)

    def slice_away(_):
        for _ in range(300):
            with arena.borrow(KIB) as buffer:
                assert sum(len(buffer[n:]) for n in range(50)) == 50 * KIB - 1225

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(slice_away, range(4)))


_THREADS_THAT_ALLOCATE = """
import ctypes, threading
from blockhaul.runtime.buffers import limit_heaps

limit_heaps()
libc, together = ctypes.CDLL(None), threading.Barrier(6)
work = lambda: (libc.malloc(5000), together.wait())
threads = [threading.Thread(target=work) for _ in range(6)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
libc.malloc_stats()
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc has these heaps")
@pytest.mark.parametrize(("chosen", "heaps"), [(None, 2), ("4", 4)])
def test_a_service_has_two_heaps_unless_its_operator_chose(monkeypatch, chosen, heaps):
    monkeypatch.delenv("MALLOC_ARENA_MAX", raising=False)
    if chosen:
        monkeypatch.setenv("MALLOC_ARENA_MAX", chosen)
    command = [sys.executable, "-c", _THREADS_THAT_ALLOCATE]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stderr.count("Arena ") == heaps
