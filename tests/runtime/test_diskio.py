import contextlib
import errno
import fcntl
import mmap
import os
import random

import pytest

from blockhaul.runtime.buffers import MIB, allocate
from blockhaul.runtime.diskio import DiskFile
from tests.support.devices import cache_only, cached_pages

CONTENT = random.Random(0).randbytes(MIB + 123)


@pytest.fixture(autouse=True, params=["direct", "refused at open", "refused at transfer"])
def direct_io(request, monkeypatch):
    def refuse(name, is_direct):
        real = getattr(os, name)

        def call(*args, **kwargs):
            if is_direct(*args) & os.O_DIRECT:
                raise OSError(errno.EINVAL, "invalid")
            return real(*args, **kwargs)

        monkeypatch.setattr(os, name, call)

    if request.param == "refused at open":
        refuse("open", lambda path, flags, *_: flags)
    if request.param == "refused at transfer":
        for name in ("preadv", "pwrite"):
            refuse(name, lambda fd, *_: fcntl.fcntl(fd, fcntl.F_GETFL))


@pytest.fixture
def path(tmp_path):
    (tmp_path / "file").write_bytes(CONTENT)
    return tmp_path / "file"


@pytest.fixture
def file(path, direct_io):
    with contextlib.closing(DiskFile(os.open(path, os.O_RDWR), writable=True)) as file:
        yield file


@pytest.mark.parametrize("pages", [[], [0, 2, 3, 9]], ids=["cold", "partly cached"])
def test_reads_are_right_and_leave_the_page_cache_as_it_was(path, file, pages):
    cache_only(path, pages)
    for offset, length in [(0, 2 * MIB), (0, 4097), (1, 70_000), (MIB, 4096), (2 * MIB, 1), (0, 0)]:
        buffer = allocate(length + 1)[:length]
        count = file.read_into(buffer, offset)
        assert buffer[:count] == CONTENT[offset : offset + length]
        assert cached_pages(path) == set(pages)


def test_a_large_write_does_not_stay_in_the_page_cache(path, file):
    cache_only(path)
    data = allocate(MIB)
    data[:] = CONTENT[123:]
    file.write(data, 0)
    file.sync()
    assert cached_pages(path) == set()
    assert path.read_bytes() == CONTENT[123:] + CONTENT[MIB:]


def test_short_transfers_are_continued(file, monkeypatch):
    write, read, most = os.pwrite, os.preadv, 3 * mmap.PAGESIZE
    monkeypatch.setattr(os, "pwrite", lambda fd, data, at: write(fd, data[:most], at))
    monkeypatch.setattr(os, "preadv", lambda fd, views, at: read(fd, [views[0][:most]], at))
    data, back = allocate(MIB + 1), allocate(MIB + 1)
    data[:] = CONTENT[122:]
    file.write(data, 0)
    assert file.read_into(back, 0) == len(data)
    assert back == data


def test_a_punched_range_reads_as_zeros_and_the_size_stays(path, file):
    assert file.punch(100, 2 * MIB)
    assert path.read_bytes() == CONTENT[:100].ljust(len(CONTENT), b"\0")
