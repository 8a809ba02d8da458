"""A restore with `delete` leaves a directory with the tree's entries and no others."""

import errno
import os
import random

import pytest

from blockhaul import KeyFile, Repository, UsageError, VolumeError
from blockhaul.trees import walk
from tests.support.devices import tmpfs


def make(root, *paths):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(path)
    return root


def names(root):
    return sorted(str(path.relative_to(root)) for path in root.rglob("*"))


@pytest.fixture
def repository(tmp_path):
    with Repository.create(tmp_path / "repository", KeyFile.generate(tmp_path / "key")) as opened:
        opened.backup(make(tmp_path / "tree", "a/kept", "a.b", "file", "folder/x"), name="tree")
        yield opened


def test_extra_entries_go_and_no_link_is_followed(repository, tmp_path):
    extra = ["a/kept", "a/z/deep/er", "a-", "file/was/a/folder", "folder", "z", "lost+found/#12"]
    target, outside = make(tmp_path / "target", *extra), make(tmp_path / "outside", "safe")
    (target / "link").symlink_to(outside)
    os.mkfifo(target / "a/fifo")
    before = names(target)
    repository.restore("tree", target, overwrite=True, delete=True, dry_run=True)
    assert names(target) == before
    repository.restore("tree", target, overwrite=True, delete=True)
    assert names(target) == sorted([*names(tmp_path / "tree"), "lost+found"])
    assert (target / "file").read_text() == "file"
    assert names(outside) == ["safe"]


def test_another_filesystem_below_the_target_is_not_emptied(repository, tmp_path):
    (tmp_path / "target").mkdir()
    with tmpfs(tmp_path / "target/mount", "1m") as mount:
        make(mount, "safe")
        with pytest.raises(VolumeError, match="mount"):
            repository.restore("tree", tmp_path / "target", overwrite=True, delete=True)
        assert names(mount) == ["safe"]


@pytest.mark.parametrize("options", [{"overwrite": False}, {"paths": "a"}, {"salvage": True}])
def test_only_a_whole_tree_says_what_is_extra(repository, tmp_path, options):
    target = make(tmp_path / "target", "extra")
    with pytest.raises(UsageError, match="delete is for a whole tree"):
        repository.restore("tree", target, **{"overwrite": True, "delete": True} | options)
    assert names(target) == ["extra"]


@pytest.mark.parametrize("target", [".", "repository", "repository/snapshots"])
def test_the_repository_is_never_taken_for_extra(repository, tmp_path, target):
    before = names(tmp_path)
    with pytest.raises(UsageError, match="would reach the repository"):
        repository.restore("tree", tmp_path / target, overwrite=True, delete=True)
    assert names(tmp_path) == before


def test_a_file_that_the_backup_could_not_read_is_not_deleted(repository, tmp_path, monkeypatch):
    def describe(folder, name, *rest, describe=walk.describe):
        if name == b"file":
            raise OSError(errno.EIO, "Input/output error")
        return describe(folder, name, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(walk, "describe", describe)
        assert repository.backup(tmp_path / "tree", name="incomplete").problems
    (tmp_path / "tree/a.b").write_text("changed")
    result = repository.restore("incomplete", tmp_path / "tree", overwrite=True, delete=True)
    assert [(tmp_path / "tree" / name).read_text() for name in ("a.b", "file")] == ["a.b", "file"]
    [warning] = result.warnings
    assert "not deleted, such as file;" in warning


def test_a_file_that_fills_most_of_its_filesystem_is_restored_in_place(repository, tmp_path):
    content = random.Random(0).randbytes(1 << 20) * 12
    with tmpfs(tmp_path / "volume", "16m") as volume:
        (volume / "disk.img").write_bytes(content)
        repository.backup(volume, name="volume")
        (volume / "disk.img").write_bytes(content[::-1])
        repository.restore("volume", volume, overwrite=True, delete=True)
        assert (volume / "disk.img").read_bytes() == content
