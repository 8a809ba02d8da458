"""Directories and times that are seldom met."""

import os
import tempfile
from pathlib import Path

import pytest

from blockhaul import VolumeError
from tests.files.trees import MIB, back_up, fill, noise, restore, unprivileged


@pytest.mark.parametrize("seconds", [-11_644_473_600, 10**12], ids=["1601", "33658"])
def test_an_mtime_that_cannot_be_stored_is_named_and_the_file_is_saved(rig, out, seconds):
    files = {"folder/small": b"x", "large": noise(5 * MIB)}
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:  # a tmpfs holds any time
        fill(tree := Path(name), files)
        for path in tree.rglob("*"):
            os.utime(path, (0, seconds))
        problems = back_up(rig, tree).problems
    assert [problem.path for problem in problems] == ["folder", *files]
    assert all("mtime is outside" in problem.cause for problem in problems)
    restore(rig, out)
    assert {name: (out / name).read_bytes() for name in files} == files


def test_a_root_that_can_be_listed_but_not_entered_is_refused(rig):
    with unprivileged(rig) as home:
        (home / "shut").mkdir(0o400)
        with pytest.raises(VolumeError, match="shut: Permission denied"):
            back_up(rig, home / "shut")
