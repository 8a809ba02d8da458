"""A restore with `delete` leaves a directory with the tree's entries and no others."""

import os

import pytest

from blockhaul import KeyFile, Repository, UsageError, VolumeError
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
