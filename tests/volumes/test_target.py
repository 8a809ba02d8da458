import contextlib
import fcntl
import os
import random
import struct
from pathlib import Path

import pytest

from blockhaul import KeyFile, Repository, VolumeError
from blockhaul.runtime.buffers import MIB
from blockhaul.volumes.backend import TargetRules
from blockhaul.volumes.target import open_target
from tests.support.devices import loop_device, make_ext4, mounted, tmpfs

CONTENT = random.Random(0).randbytes(MIB) + bytes(6 * MIB) + random.Random(1).randbytes(MIB)
DIRT = b"\xff" * 8 * MIB


@pytest.fixture(scope="module")
def restore(tmp_path_factory):
    root = tmp_path_factory.mktemp("source")
    (root / "disk").write_bytes(CONTENT)
    with Repository.create(root / "repo", KeyFile.generate(root / "key")) as repository:
        repository.backup(root / "disk")
        yield lambda target, **options: repository.restore("latest", target, **options)


@pytest.fixture
def dirty(tmp_path):
    (tmp_path / "target").write_bytes(DIRT)
    return tmp_path / "target"


def holds(path, content):
    """Spares pytest a diff of megabytes."""
    return Path(path).read_bytes() == content


def test_a_new_file_appears_only_when_complete(tmp_path):
    with open_target(tmp_path / "new", 5, TargetRules()) as target:
        target.volume.write(memoryview(b"abc"), 1)
        assert not (tmp_path / "new").exists()
    assert os.listdir(tmp_path) == ["new"]
    assert holds(tmp_path / "new", b"\0abc\0")


def test_a_failure_leaves_no_new_file(tmp_path):
    with pytest.raises(KeyboardInterrupt), open_target(tmp_path / "new", 5, TargetRules()):
        raise KeyboardInterrupt
    assert os.listdir(tmp_path) == []


def test_a_file_that_appears_meanwhile_is_not_replaced(tmp_path):
    path = tmp_path / "new"
    with pytest.raises(VolumeError, match="exists"), open_target(path, 5, TargetRules()):
        path.write_bytes(b"theirs")
    assert holds(path, b"theirs")


def test_a_new_file_is_sparse_and_private(restore, tmp_path):
    restore(path := tmp_path / "new")
    assert holds(path, CONTENT)
    assert path.stat().st_blocks * 512 < 3 * MIB
    assert path.stat().st_mode & 0o777 == 0o600


def test_an_empty_file_needs_no_overwrite_and_keeps_its_mode(restore, tmp_path):
    (path := tmp_path / "empty").touch()
    path.chmod(0o640)
    restore(path)
    assert holds(path, CONTENT)
    assert path.stat().st_mode & 0o777 == 0o640


def test_a_dangling_link_is_followed(restore, tmp_path):
    (tmp_path / "link").symlink_to("real")
    restore(tmp_path / "link")
    assert holds(tmp_path / "real", CONTENT)


@pytest.mark.parametrize("size", [1, 9 * MIB + 1])
def test_an_overwritten_file_takes_the_size_of_the_volume(restore, dirty, size):
    os.truncate(dirty, size)
    restore(dirty, overwrite=True, dry_run=True)
    assert dirty.stat().st_size == size
    restore(dirty, overwrite=True)
    assert holds(dirty, CONTENT)


@pytest.mark.parametrize("kind", [contextlib.nullcontext, loop_device])
def test_a_dirty_target_needs_overwrite_and_then_gets_its_zeros(restore, dirty, kind):
    with kind(dirty) as target:
        with pytest.raises(VolumeError, match="--overwrite"):
            restore(target)
        assert holds(target, DIRT)
        result = restore(target, overwrite=True)
    assert (result.bytes_written, result.bytes_zeroed) == (2 * MIB, 6 * MIB)
    assert holds(dirty, CONTENT)


@pytest.mark.parametrize("kind", [contextlib.nullcontext, loop_device])
def test_zeros_are_written_where_discard_does_nothing(restore, tmp_path, kind):
    # ramfs cannot punch holes, and so neither can a loop device on it.
    with mounted("ramfs", tmp_path / "mount", "-t", "ramfs") as directory:
        (backing := directory / "target").write_bytes(DIRT)
        with kind(backing) as target:
            restore(target, overwrite=True)
        assert holds(backing, CONTENT)


def test_a_device_that_is_too_small_is_refused_before_any_write(restore, dirty):
    os.truncate(dirty, 8 * MIB - 512)
    with loop_device(dirty) as device, pytest.raises(VolumeError, match="larger target"):
        restore(device, overwrite=True)
    assert holds(dirty, DIRT[512:])


def test_a_larger_device_keeps_its_tail(restore, dirty):
    dirty.write_bytes(DIRT + b"tail" * 128)
    with loop_device(dirty) as device:
        assert restore(device, overwrite=True).tail_kept == 512
    assert holds(dirty, CONTENT + b"tail" * 128)


@pytest.mark.parametrize("dry_run", [False, True])
def test_a_read_only_device_is_refused_as_such(restore, dirty, dry_run):
    with loop_device(dirty, "--read-only") as device, pytest.raises(VolumeError, match="read-only"):
        restore(device, overwrite=True, dry_run=dry_run)


@contextlib.contextmanager
def locked_as_by_qemu(path):
    with open(path, "rb") as file:
        byte_100 = struct.pack("hhqqi4x", fcntl.F_RDLCK, os.SEEK_SET, 100, 1, 0)
        fcntl.fcntl(file, fcntl.F_OFD_SETLK, byte_100)
        yield path


@contextlib.contextmanager
def attached(path):
    with loop_device(path):
        yield path


@contextlib.contextmanager
def claimed(path):
    with loop_device(path) as device, open(os.open(device, os.O_RDONLY | os.O_EXCL), "rb"):
        yield device


@pytest.mark.parametrize(
    ("in_use", "reason"),
    [(locked_as_by_qemu, "QEMU"), (attached, "attached to /dev/loop"), (claimed, "held by")],
)
def test_a_target_in_use_is_refused_unless_forced(restore, dirty, in_use, reason):
    with in_use(dirty) as target:
        for dry_run in (True, False):
            with pytest.raises(VolumeError, match=f"{reason}.*--force-in-use"):
                restore(target, overwrite=True, dry_run=dry_run)
        assert holds(dirty, DIRT)
        restore(target, overwrite=True, force_in_use=True)
    assert holds(dirty, CONTENT)


def test_a_mounted_device_is_refused_unless_forced(restore, dirty, tmp_path):
    make_ext4(dirty)
    before = dirty.read_bytes()
    with loop_device(dirty) as device, mounted(device, tmp_path / "mount", "-o", "ro"):
        with pytest.raises(VolumeError, match="is mounted"):
            restore(device, overwrite=True)
        # Writing under a live filesystem could upset the kernel.
        assert restore(device, overwrite=True, force_in_use=True, dry_run=True).bytes_written
    assert holds(dirty, before)


def test_qemu_is_kept_out_while_a_target_is_written(dirty):
    with (
        open_target(dirty, 8 * MIB, TargetRules(overwrite=True)),
        pytest.raises(BlockingIOError),
        locked_as_by_qemu(dirty),
    ):
        pass


@pytest.mark.parametrize("dry_run", [False, True])
@pytest.mark.parametrize("name", ["sdz", "mapper/vg-typo", "typo/lv"])
def test_a_mistyped_device_does_not_become_a_file(restore, tmp_path, monkeypatch, name, dry_run):
    monkeypatch.setattr("blockhaul.volumes.target._DEVICES", tmp_path)
    (tmp_path / "mapper").mkdir()
    with pytest.raises(VolumeError, match="there is no device"):
        restore(tmp_path / name, dry_run=dry_run)


def test_a_filesystem_mounted_among_the_devices_takes_files(restore, tmp_path, monkeypatch):
    monkeypatch.setattr("blockhaul.volumes.target._DEVICES", tmp_path)
    with tmpfs(tmp_path / "shm", "16M") as directory:
        restore(directory / "new")
        assert holds(directory / "new", CONTENT)
