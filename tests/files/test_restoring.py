"""Restores onto what exists, from what is forged or damaged, and with too little room."""

import errno
import io
import os
import stat

import pytest

from blockhaul import (
    Budget,
    DamageError,
    Limits,
    Repository,
    StreamSource,
    UsageError,
    VolumeError,
    WriteOnlyError,
)
from blockhaul.trees.base import Item
from blockhaul.trees.local import LocalTree
from tests.files.trees import KIB, MIB, back_up, fill, noise, restore, settle, state
from tests.support.rig import new_secret


@pytest.fixture
def outside(tmp_path):
    """A directory that the test must leave as it is."""
    fill(path := tmp_path / "outside", {"file": b"precious", "same": b"same"})
    before = state(path)
    yield path
    assert state(path) == before


def test_a_directory_that_is_not_empty_needs_overwrite(rig, tree, out):
    fill(tree, {"same": noise(MIB), "differs": b"right"})
    back_up(rig, tree)
    fill(out, {"same": noise(MIB), "differs": b"wrong", "extra": b"stays"})
    os.setxattr(out / "same", "user.stale", b"x")
    with pytest.raises(VolumeError, match="overwrite"):
        restore(rig, out)
    assert restore(rig, out, overwrite=True).bytes_written == 5
    found = state(out)
    assert found.pop("extra")
    assert found == state(tree)


def test_overwriting_follows_no_link_out_of_the_target(rig, tree, out, outside):
    files = {"folder/file": b"1", "soft": b"2", "hard": b"3", "same": b"same", "dangling": b"4"}
    fill(tree, files | {"large": noise(5 * MIB), "was-folder": b"5", "was-file/file": b"6"})
    (tree / "link").symlink_to("soft")
    (tree / "same").chmod(0o604)
    back_up(rig, tree)
    fill(out, {"was-file": b""})
    (out / "was-folder").mkdir()
    for name, target in {"folder": "", "link": "", "soft": "file", "dangling": "new"}.items():
        (out / name).symlink_to(outside / target)
    for name, target in {"hard": "file", "large": "file", "same": "same"}.items():
        os.link(outside / target, out / name)
    restore(rig, out, overwrite=True)
    assert state(out) == state(tree)


def test_a_chosen_path_is_not_reached_through_a_link(rig, tree, out, outside):
    fill(tree, {"folder/file": b"1"})
    back_up(rig, tree)
    out.mkdir()
    (out / "folder").symlink_to(outside)
    restore(rig, out, paths="folder/file", overwrite=True)
    assert (out / "folder/file").read_bytes() == b"1"


@pytest.mark.parametrize(("member", "target"), [("tree", ""), ("stream", "file")])
def test_a_member_is_not_restored_through_a_link(rig, tree, out, outside, member, target):
    fill(tree, {"file": b"1"})
    rig.repo.backup([tree, StreamSource(io.BytesIO(b"2"))], name="both")
    out.mkdir()
    (out / member).symlink_to(outside / target)
    with pytest.raises(UsageError, match="is a link"):
        restore(rig, out, "both", overwrite=True)


def test_a_stream_in_a_directory_is_not_written_through_a_hard_link(rig, out, outside):
    rig.backup(StreamSource(io.BytesIO(b"2")), "s")
    out.mkdir()
    os.link(outside / "file", out / "stream")
    restore(rig, out, "s", overwrite=True)
    assert (out / "stream").read_bytes() == b"2"


def test_a_directory_with_files_is_not_given_up_for_a_file(rig, tree, out):
    fill(tree, {"name": b"file"})
    back_up(rig, tree)
    fill(out, {"name/kept": b"x"})
    with pytest.raises(VolumeError, match="name"):
        restore(rig, out, overwrite=True)
    assert sorted(state(out)) == [".", "name", "name/kept"]


def entry(path, kind=stat.S_IFIFO, **fields):
    return Item(path, kind | 0o700, os.geteuid(), os.getegid(), xattrs={}, **fields)


ROOT = entry(b"", stat.S_IFDIR)
FORGERIES = {
    "dots": lambda _: [ROOT, entry(b"../outside/new")],
    "absolute": lambda outside: [ROOT, entry(outside + b"/new")],
    "a NUL": lambda _: [ROOT, entry(b"a\0b")],
    "unsorted": lambda _: [ROOT, entry(b"b"), entry(b"a")],
    "twice": lambda to: [ROOT, entry(b"a", stat.S_IFLNK, target=to), entry(b"a", stat.S_IFDIR)],
    "below a link": lambda to: [ROOT, entry(b"a", stat.S_IFLNK, target=to), entry(b"a/new")],
    "a link as the root": lambda to: [entry(b"", stat.S_IFLNK, target=to)],
    "a NUL in a link": lambda _: [ROOT, entry(b"a", stat.S_IFLNK, target=b"\0")],
}


def forge(rig, tree, monkeypatch, items):
    with monkeypatch.context() as patch:
        patch.setattr(LocalTree, "walk", lambda *_: iter(items))
        back_up(rig, tree)


@pytest.mark.parametrize("forgery", FORGERIES)
def test_a_forged_listing_is_damage(rig, tree, out, outside, monkeypatch, forgery):
    forge(rig, tree, monkeypatch, FORGERIES[forgery](bytes(outside)))
    for target in out, io.BytesIO():
        with pytest.raises(DamageError):
            restore(rig, target)


def test_a_forged_hard_link_reaches_nothing_outside(rig, tree, out, outside, monkeypatch):
    forge(rig, tree, monkeypatch, [ROOT, entry(b"a", link=b"../outside/file")])
    restore(rig, out)
    assert (out / "a").stat().st_nlink == 1
    assert b"outside" not in rig.streamed("tree")


def test_damage_stops_a_restore_and_a_salvage_names_what_suffered(rig, tree, out, tmp_path):
    fill(tree, {"hurt": noise(50 * KIB)})
    settle()
    back_up(rig, tree)
    (pack,) = rig.memory.names("data/")
    fill(tree, {"fine": b"fine"})
    back_up(rig, tree)
    rig.memory.flip(pack, 100)
    with pytest.raises(DamageError, match="--salvage"):
        restore(rig, tmp_path / "failed")
    assert not (tmp_path / "failed/hurt").exists()
    for target in out, io.BytesIO():
        assert restore(rig, target, salvage=True).lost_paths == {"tree": ("hurt",)}
    assert (out / "hurt").read_bytes() == bytes(50 * KIB)
    assert (out / "fine").read_bytes() == b"fine"


def test_a_salvage_goes_past_a_lost_part_of_the_listing(rig, tree, out):
    fill(tree, {f"{n // 50}/{n}": b"%d" % n for n in range(600)})
    back_up(rig, tree)
    rig.memory.flip(rig.memory.names("meta/")[0], 20)
    assert restore(rig, out, salvage=True).lost_paths
    saved = [path for path in out.rglob("*") if path.is_file()]
    assert saved
    assert all(path.read_text() == path.name for path in saved)


def test_a_dry_run_counts_what_would_be_written_and_touches_nothing(rig, tree, out):
    fill(tree, {"a": noise(1000), "b/c": noise(500)})
    os.link(tree / "a", tree / "again")
    back_up(rig, tree)
    rig.store.log.clear()
    assert restore(rig, out, dry_run=True).bytes_written == 1500
    assert not out.exists()
    assert not rig.store.requests("get", "data/")
    assert restore(rig, out).bytes_written == 1500


@pytest.mark.parametrize("size", [1000, 5 * MIB], ids=["small", "large"])
def test_a_full_disk_is_named_and_leaves_no_half_file(rig, tree, out, monkeypatch, size):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    fill(tree, {"new": noise(size), "old": noise(size, 1)})
    back_up(rig, tree)
    fill(out, {"old": b"as before"})
    monkeypatch.setattr(os, "pwrite", full)
    for name in "new", "old":
        with pytest.raises(VolumeError, match=f"out/{name}.*space"):
            restore(rig, out, paths=name, overwrite=True)
    assert {path.name: path.read_bytes() for path in out.iterdir()} == {"old": b"as before"}


def test_a_write_only_key_backs_up_incrementally_and_cannot_restore(rig, tree, out):
    fill(tree, {"file": b"secret"})
    settle()
    rig.repo.add_key(secret := new_secret(), write_only=True)
    with Repository.open(rig.store, secret) as agent:
        assert [agent.backup(tree, name="tree").bytes_read for _ in range(2)] == [6, 0]
        assert [file.path for file in agent.files("tree")] == [b"file"]
        with pytest.raises(WriteOnlyError):
            agent.restore("tree", out)
    restore(rig, out)
    assert state(out) == state(tree)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limits", "count", "size"),
    [({"read": 4 * MIB}, 80, 64 * KIB), ({"read": 4 * MIB}, 1, 5 * MIB), ({"iops": 100}, 120, 9)],
)
def test_reading_a_tree_keeps_to_the_limits(rig, tree, limits, count, size):
    fill(tree, {str(n): noise(size, n) for n in range(count)})
    assert back_up(rig, tree, budget=Budget(limits=Limits(**limits))).seconds > 0.7
