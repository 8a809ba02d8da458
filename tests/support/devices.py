"""Loop devices, small filesystems and a view of the page cache."""

import contextlib
import ctypes
import mmap
import os
import shutil
import subprocess

import pytest

from tests.support.programs import unavailable


def _as_root(*command):
    if os.geteuid() or not shutil.which(command[0]):
        unavailable(f"needs root and {command[0]}")
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        unavailable(done.stderr.strip())
    return done.stdout.strip()


@contextlib.contextmanager
def loop_device(backing, *options):
    device = _as_root("losetup", "--find", "--show", *options, backing)
    try:
        yield device
    finally:
        subprocess.run(["losetup", "--detach", device], check=True)


@contextlib.contextmanager
def mounted(source, directory, *options):
    directory.mkdir()
    _as_root("mount", *options, source, directory)
    try:
        yield directory
    finally:
        subprocess.run(["umount", "--lazy", directory], check=True)


def tmpfs(directory, size):
    return mounted("tmpfs", directory, "-t", "tmpfs", "-o", f"size={size}")


def make_ext4(path):
    _as_root("mkfs.ext4", "-q", "-F", "-O", "^has_journal", path)


def cached_pages(path):
    """The numbers of the file's pages that are in the page cache."""
    with open(path, "rb") as file:
        size = file.seek(0, os.SEEK_END)
        with mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY) as region:
            flags = ctypes.create_string_buffer(-(-size // mmap.PAGESIZE))
            start = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(region)))
            assert ctypes.CDLL(None).mincore(start, ctypes.c_size_t(size), flags) == 0
    return {number for number, flag in enumerate(flags.raw) if flag & 1}


def cache_only(path, pages=()):
    with open(path, "rb", buffering=0) as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        if cached_pages(path):
            pytest.skip("this filesystem lives in the page cache")
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        for page in pages:
            os.pread(file.fileno(), 1, page * mmap.PAGESIZE)
    assert cached_pages(path) == set(pages)
