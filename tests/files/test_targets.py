"""What a target holds already, and what it cannot hold."""

import errno
import io
import os
import stat
from types import SimpleNamespace

import pytest

from blockhaul import OldRepository, UsageError, VolumeError
from tests.files.trees import back_up, fill, restore, set_xattr
from tests.importers.cinder_backups import write_backup
from tests.support.stores import MemoryStore


@pytest.fixture(params=["snapshot", "old backup"])
def member(request, rig, tree, tmp_path, out):
    """A volume's path in `out`, and how to restore over that directory."""
    out.mkdir()
    if request.param == "snapshot":
        fill(tmp_path, {"disk": b"volume"})
        rig.repo.backup([tree, tmp_path / "disk"], name="both")
        return out / "disk", lambda: restore(rig, out, "both", overwrite=True)
    write_backup(store := MemoryStore(), 1, {0: b"volume"})
    old = OldRepository("cinder", store)
    (backup,) = old.snapshots().snapshots
    return out / backup.paths[0], lambda: old.restore(backup.id, out, overwrite=True)


@pytest.mark.parametrize("target", ["precious", "nowhere"])
def test_a_volume_is_not_restored_through_a_link_in_a_directory(member, tmp_path, target):
    path, overwrite = member
    fill(tmp_path, {"precious": b"kept"})
    path.symlink_to(tmp_path / target)
    with pytest.raises(UsageError, match="is a link"):
        overwrite()
    assert (tmp_path / "precious").read_bytes() == b"kept"
    assert not (tmp_path / "nowhere").exists()


def test_a_volume_is_not_restored_through_a_hard_link_in_a_directory(member, tmp_path):
    path, overwrite = member
    fill(tmp_path, {"precious": b"kept"})
    os.link(tmp_path / "precious", path)
    overwrite()
    assert (path.read_bytes(), (tmp_path / "precious").read_bytes()) == (b"volume", b"kept")


def test_a_volume_is_not_restored_to_a_device_in_a_directory(member):
    path, overwrite = member
    try:
        os.mknod(path, stat.S_IFBLK | 0o600, os.makedev(0, 1))  # no driver has that number
    except PermissionError:
        pytest.skip("devices cannot be made here")
    with pytest.raises(UsageError, match="is a device"):
        overwrite()


def test_an_xattr_that_does_not_fit_is_a_warning_unless_the_disk_is_full(
    rig, tree, out, monkeypatch
):
    def no_room(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    fill(tree, {"file": b"data"})
    set_xattr(tree / "file", "user.fork", b"large")
    back_up(rig, tree)
    monkeypatch.setattr(os, "setxattr", no_room)
    (warning,) = restore(rig, out).warnings
    assert "an xattr or ACL could not be set, for file" in warning
    assert (out / "file").read_bytes() == b"data"
    monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(f_bavail=0, f_frsize=4096))
    with pytest.raises(VolumeError, match="space"):
        restore(rig, out, overwrite=True)


def test_a_salvage_lists_every_name_of_a_file_that_suffered(rig, tree, out):
    fill(tree, {"first": b"content"})
    os.link(tree / "first", tree / "second")
    back_up(rig, tree)
    rig.memory.flip(rig.memory.names("data/")[0], 20)
    for target in out, io.BytesIO():
        assert restore(rig, target, salvage=True).lost_paths == {"tree": ("first", "second")}
