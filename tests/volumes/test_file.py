import errno
import mmap
import os
import random
from pathlib import Path

import pytest

from blockhaul import KeyFile, Repository, Request, UsageError, VolumeError, open_source
from blockhaul.runtime.buffers import MIB, allocate
from tests.support.devices import cache_only, cached_pages, loop_device, tmpfs


@pytest.fixture
def disk(tmp_path):
    (tmp_path / "disk").write_bytes(random.Random(0).randbytes(4 * MIB))
    return tmp_path / "disk"


def failing(code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    return fail


def test_the_data_of_a_64_tib_file_is_found_without_its_holes(tmp_path):
    with tmpfs(tmp_path / "mount", "16M") as directory:
        with open(directory / "disk", "wb") as file:
            file.truncate(64 << 40)
            os.pwrite(file.fileno(), b"x" * 2 * MIB, 33 << 40)
        with open_source(directory / "disk").capture(Request(None, pytest.fail)) as capture:
            volume = capture.volumes[0].volume
            assert list(volume.extents(0, 64 << 40)) == [(33 << 40, 2 * MIB)]
            assert (volume.size, volume.data_size()) == (64 << 40, 2 * MIB)


def test_without_a_hole_map_everything_counts_as_data(disk, monkeypatch):
    os.truncate(disk, 8 * MIB)
    with (
        open_source(disk).capture(Request(None, pytest.fail)) as capture,
        monkeypatch.context() as patch,
    ):
        patch.setattr(os, "lseek", failing(errno.EINVAL))
        assert list(capture.volumes[0].volume.extents(5, 7 * MIB)) == [(5, 7 * MIB)]


def test_a_file_that_is_cut_while_open_fails_and_is_not_taken_for_zeros(disk):
    warnings = []
    with open_source(disk).capture(Request(None, warnings.append)) as capture:
        volume = capture.volumes[0].volume
        os.truncate(disk, MIB)
        with pytest.raises(VolumeError, match="ended before"):
            volume.read_into(allocate(2 * MIB), 0)
        with pytest.raises(VolumeError, match="ended before"):
            list(volume.extents(0, volume.size))
    assert "changed while it was read" in warnings[0]


def test_a_read_error_names_the_file_and_the_offset(disk, monkeypatch):
    monkeypatch.setattr(os, "preadv", failing(errno.EIO))
    with (
        open_source(disk).capture(Request(None, pytest.fail)) as capture,
        pytest.raises(VolumeError, match=r"offset 8192 of .*disk: Input/output.*kernel log"),
    ):
        capture.volumes[0].volume.read_into(allocate(4096), 8192)


def test_a_named_pipe_is_refused_at_once(tmp_path):
    os.mkfifo(tmp_path / "thing")
    with pytest.raises(VolumeError, match="a pipe"):
        open_source(tmp_path / "thing")


def test_a_file_with_content_and_no_size_is_not_saved_as_empty():
    with (
        pytest.raises(VolumeError, match="size"),
        open_source("/proc/version").capture(Request(None, print)),
    ):
        pass


@pytest.mark.parametrize("name", ["RBD:image", "QCOW2:a", "-"])
def test_a_reserved_spelling_is_a_file_only_when_written_as_a_path(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    Path(name).touch()
    with pytest.raises(UsageError, match=r"put \./ before it"):
        open_source(name)
    assert open_source(f"./{name}").identity == open_source(Path(name)).identity


def test_a_link_keeps_its_own_name(disk, tmp_path):
    (tmp_path / "link").symlink_to(disk)
    assert open_source(tmp_path / "link").identity == f"{os.uname().nodename}:{tmp_path}/link"


@pytest.fixture
def repository(tmp_path):
    with Repository.create(tmp_path / "repo", KeyFile.generate(tmp_path / "key")) as repository:
        yield repository


@pytest.mark.parametrize("pages", [[], [0, 7, 8, 60], range(4 * MIB // mmap.PAGESIZE)])
def test_a_backup_leaves_the_page_cache_of_a_file_as_it_was(repository, disk, pages):
    os.truncate(disk, 4 * MIB - 100)
    cache_only(disk, pages)
    repository.backup(disk)
    assert cached_pages(disk) == set(pages)


def test_a_backup_caches_nothing_of_a_device(repository, disk):
    # The last close would empty the device's cache.
    with loop_device(disk) as device, open(device, "rb"):
        cache_only(device, [3])
        repository.backup(device)
        assert cached_pages(device) == {3}


def test_a_device_is_read_past_its_stale_cache(repository, disk, tmp_path):
    with loop_device(disk) as device, open(device, "rb") as held:
        held.read()
        with open(disk, "r+b") as file:
            file.write(b"newer")
        repository.restore(repository.backup(device).snapshot, tmp_path / "out")
    assert (tmp_path / "out").read_bytes() == disk.read_bytes()
