"""A backup of a tree or a stream costs what changed, and equals a full read."""

import io
import os
import random
import shutil

import pytest

from blockhaul import StreamSource
from blockhaul.trees.local import LocalTree
from tests.files.trees import KIB, MIB, back_up, fill, noise, restore, settle, sparse, state
from tests.support.rig import Rig


def many(count, size=100):
    return {f"{n % 7}/{n}": noise(size, n) for n in range(count)}


def test_unchanged_files_are_not_opened_and_nothing_is_stored_again(rig, tree, monkeypatch):
    fill(tree, many(300) | {"large": noise(10 * MIB)})
    settle()
    first = back_up(rig, tree)
    monkeypatch.delattr(LocalTree, "_open")
    with rig.new_objects() as added:
        second = back_up(rig, tree)
    assert (second.bytes_read, second.bytes_new, second.problems) == (0, 0, ())
    assert [name for name in added if name.startswith(("data/", "meta/"))] == []
    assert second.snapshot.members[0].root == first.snapshot.members[0].root


def test_a_change_that_keeps_size_and_mtime_is_seen(rig, tree, out):
    fill(tree, {"file": b"old", "other": b"same"})
    settle()
    back_up(rig, tree)
    when = (tree / "file").stat().st_mtime_ns
    fill(tree, {"file": b"new"})
    os.utime(tree / "file", ns=(when, when))
    settle()
    assert back_up(rig, tree).bytes_read == 3
    restore(rig, out)
    assert state(out) == state(tree)


def test_a_rescan_reads_all_and_stores_nothing(rig, tree):
    fill(tree, many(20))
    settle()
    back_up(rig, tree)
    result = back_up(rig, tree, rescan=True)
    assert (result.bytes_read, result.bytes_new) == (2000, 0)


@pytest.mark.slow
def test_one_change_rewrites_little_of_a_large_listing(rig, tree):
    fill(tree, many(5000, 10))
    settle()
    back_up(rig, tree)
    whole = rig.memory.size("meta/")
    fill(tree, {"3/new": b"x"})
    back_up(rig, tree)
    assert rig.memory.size("meta/") - whole < whole / 5


def change(tree, dice):
    found = sorted(tree.rglob("*"))
    folders = [tree, *(path for path in found if path.is_dir() and not path.is_symlink())]
    files = [path for path in found if path.is_file() and not path.is_symlink()]
    new = dice.choice(folders) / dice.choice(["a", "a.b", "a-", "b", "\udc80", "a\x01", "c", "d"])
    actions = "write write mkdir symlink link edit cut move mode xattr holes"
    action = dice.choice(actions.split())
    if os.path.lexists(new):
        shutil.rmtree(new) if new in folders else new.unlink()
        files = [file for file in files if file.exists()]
    if action == "mkdir":
        new.mkdir()
    elif action == "symlink":
        new.symlink_to("nowhere")
    elif action == "holes":
        sparse(new, 6 * MIB, {dice.randrange(5 * MIB): dice.randbytes(100 * KIB)})
    elif action == "write" or not files:
        new.write_bytes(dice.randbytes(dice.choice([0, 1, 5000, 300 * KIB, 10 * MIB])))
    elif action == "link":
        os.link(dice.choice(files), new)
    elif action == "move":
        dice.choice(files).rename(new)
    elif action == "mode":
        dice.choice(files).chmod(0o600 | dice.randrange(0o100))
    elif action == "xattr":
        os.setxattr(dice.choice(files), "user.k", dice.randbytes(3))
    elif action == "cut":
        os.truncate(dice.choice(files), dice.randrange(MIB))
    else:
        content = (file := dice.choice(files)).read_bytes()
        at = dice.randrange(len(content) + 1)
        file.write_bytes(content[:at] + dice.randbytes(50) + content[at:])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_after_random_changes_an_incremental_equals_a_full_read(rig, tree, tmp_path, seed):
    dice = random.Random(seed)
    for turn in range(6):
        for _ in range(8):
            change(tree, dice)
        settle()
        every = dice.choice([None, 0])
        incremental = back_up(rig, tree, checkpoint_every=every).snapshot
        full = back_up(rig, tree, f"full {turn}").snapshot
        assert incremental.members[0].root == full.members[0].root
        restore(rig, out := tmp_path / "out")
        assert state(out) == state(tree)
        shutil.rmtree(out)
    assert rig.repo.verify(read_data=True).ok


@pytest.mark.slow
def test_insertions_into_a_stream_upload_little(rig):
    old = noise(40 * MIB)
    new = b"first" + old[: 20 * MIB] + b"second" + old[20 * MIB :]
    rig.backup(StreamSource(io.BytesIO(old)), "dump")
    assert rig.backup(StreamSource(io.BytesIO(new)), "dump").bytes_uploaded < 4 * MIB
    assert rig.streamed("dump") == new


def test_a_stream_is_cut_alike_however_it_arrives(rig):
    class Trickle(io.BytesIO):
        def readinto(self, buffer):
            return super().readinto(buffer[:70_001])

    data = noise(5 * MIB) + bytes(3 * MIB) + b"end"
    one, other = (rig.backup(StreamSource(kind(data)), "s") for kind in (io.BytesIO, Trickle))
    assert one.snapshot.members[0].root == other.snapshot.members[0].root
    assert rig.streamed("s") == data


@pytest.mark.slow
def test_requests_follow_bytes_and_not_files(tmp_path):
    def requests(count):
        rig, tree = Rig(), tmp_path / f"tree{count}"
        fill(tree, many(count, 8_000_000 // count))
        back_up(rig, tree)
        backup = len(rig.store.log)
        restore(rig, tmp_path / f"out{count}")
        return backup, len(rig.store.log) - backup

    for few, lots in zip(requests(4), requests(4000), strict=True):
        assert lots <= few + 20
