"""What a backup leaves out: by the user's rules, or since it cannot be read."""

import os

import pytest

from blockhaul import UsageError
from blockhaul.trees.local import LocalTree
from tests.files.trees import (
    MIB,
    back_up,
    fill,
    mounted,
    noise,
    paths,
    restore,
    settle,
    state,
    unprivileged,
)

FILES = ["a.log", "b.txt", "build/c.txt", "src/build", "src/d.log", "src/e/f.txt"]


@pytest.mark.parametrize(
    ("exclude", "gone"),
    [
        (["*.log"], "a.log src/d.log"),
        (["/*.log"], "a.log"),
        (["*.log", "!d.log"], "a.log"),
        (["build/"], "build build/c.txt"),
        (["build"], "build build/c.txt src/build"),
        (["build/", "!build/c.txt"], "build build/c.txt"),
        (["build/*", "!build/c.txt"], ""),
        (["build/**"], "build/c.txt"),
        (["src/**", "!src/d.log"], "src/build src/e src/e/f.txt"),
        (["src/**/*.txt"], "src/e/f.txt"),
        (["*", "!*/", "!*.txt"], "a.log src/build src/d.log"),
        (["*.log", "!src"], "a.log src/d.log"),
        (["# b.txt", "", "  "], ""),
    ],
)
def test_excludes_mean_what_they_do_to_git(rig, tree, exclude, gone):
    fill(tree, dict.fromkeys(FILES, b"x"))
    back_up(rig, tree, exclude=exclude)
    assert sorted(state(tree).keys() - {".", *paths(rig)}) == gone.split()


def test_excludes_take_a_newline_for_part_of_a_name(rig, tree):
    fill(tree, dict.fromkeys(["a\nb/c.log", "kept.log\n", b"\x80.log"], b"x"))
    back_up(rig, tree, exclude=["*.log"])
    assert paths(rig) == ["a\nb", "kept.log\n"]


def test_a_wrong_exclude_is_refused(rig, tree):
    with pytest.raises(UsageError, match="gitignore"):
        rig.repo.backup(tree, exclude=["a\\"])


def test_one_file_system_leaves_a_mount_point_empty(rig, tree):
    with mounted(tree / "mount") as mount:
        fill(mount, {"file": b"x"})
        back_up(rig, tree, one_file_system=True)
        assert paths(rig) == ["mount"]
        back_up(rig, tree)
        assert paths(rig) == ["mount", "mount/file"]


def test_what_cannot_be_read_is_named_and_the_rest_is_saved(rig):
    with unprivileged(rig) as home:
        fill(home, dict.fromkeys(["fine", "secret", "shut/file"], b"x"))
        for name in "secret", "shut":
            (home / name).chmod(0)
        result = back_up(rig, home)
    assert sorted(problem.path for problem in result.problems) == ["secret", "shut"]
    assert all("Permission denied" in problem.cause for problem in result.problems)
    assert paths(rig) == ["fine", "shut"]


def replace_by(make):
    def replace(path):
        make(new := path.with_name("new"))
        new.rename(path)

    return replace


MISHAPS = {
    "vanishes": (os.unlink, "vanished", False),
    "shrinks": (lambda path: os.truncate(path, 10), "changed", True),
    "grows": (lambda path: os.truncate(path, 6 * MIB), "changed", True),
    "is rewritten": (lambda path: path.write_bytes(path.read_bytes()[::-1]), "changed", True),
    "is replaced": (replace_by(lambda new: new.write_bytes(b"other")), "replaced", False),
    "becomes a FIFO": (replace_by(os.mkfifo), "", False),
    "becomes a link": (replace_by(lambda new: new.symlink_to("fine")), "cannot be read", False),
}


@pytest.mark.parametrize("size", [100, 5 * MIB], ids=["small", "large"])
@pytest.mark.parametrize("mishap", MISHAPS)
def test_a_file_that_changes_after_the_walk_is_named(rig, tree, out, monkeypatch, mishap, size):
    act, cause, is_kept = MISHAPS[mishap]
    walk = LocalTree.walk

    def meddling(*arguments):
        for item in walk(*arguments):
            if item.path == b"busy":
                act(tree / "busy")
            yield item

    fill(tree, {"busy": noise(size), "fine": b"fine"})
    settle()
    with monkeypatch.context() as patch:
        patch.setattr(LocalTree, "walk", meddling)
        (problem,) = back_up(rig, tree).problems
    assert problem.path == "busy"
    assert cause in problem.cause
    assert paths(rig) == ["busy"] * is_kept + ["fine"]
    assert rig.streamed("tree")

    assert not back_up(rig, tree).problems
    restore(rig, out)
    assert state(out) == state(tree)
