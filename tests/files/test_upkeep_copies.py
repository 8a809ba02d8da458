"""Copying trees and streams under another key, and healing them from a copy or a source."""

import os

import pytest

from blockhaul.engine.files import backup
from blockhaul.repository.marks import read_mark
from blockhaul.runtime.job import Job
from tests.engine.test_thaw import ColdRig
from tests.files.upkeep_support import (
    MIB,
    held,
    listing_of,
    lose,
    many,
    noise,
    on_disk,
    plant,
    rewrite,
    save,
    source_of,
    spoil,
    spoil_chunk,
    verified,
)
from tests.support.repairs import copy_of
from tests.support.rig import Rig, own_budget
from tests.support.volumes import PlainSource, SparseVolume

DUMP = noise(MIB, 5) + bytes(2 * MIB) + b"end"


@pytest.fixture
def tree(tmp_path):
    root = plant(tmp_path / "tree", many(150) | {"big": noise(3 * MIB), "empty": b""})
    with (root / "sparse").open("wb") as file:
        file.seek(MIB)
        file.write(b"middle")
        file.truncate(2 * MIB)
    os.link(root / "d0/f0000", root / "hard")
    (root / "soft").symlink_to("big")
    return plant(root, {})


@pytest.fixture
def cold(monkeypatch):
    rig = ColdRig()

    def sleep(job, seconds):
        rig.memory.clock += seconds

    monkeypatch.setattr(Job, "sleep", sleep)
    return rig


def save_mixed(rig, tree):
    sources = [source_of(tree), PlainSource(SparseVolume.of(b"disk"), "disk"), source_of(DUMP)]
    return rig.repo.backup(sources, name="mixed", budget=own_budget()).snapshot


def is_mixed(rig, tree):
    [found] = rig.repo.snapshots()
    assert [member.kind for member in found.members] == ["tree", "volume", "stream"]
    disk, dump = (rig.streamed(found, member.name) for member in found.members[1:])
    return (held(rig, found, "tree"), disk, dump) == (on_disk(tree), b"disk", DUMP)


def copied(rig, other, **options):
    return rig.repo.copy(other.repo, budget=own_budget(), **options)


def repaired(rig, copy=None, **options):
    assert not verified(rig).ok
    return rig.repo.repair(copy=copy and copy.repo, budget=own_budget(), **options)


def test_a_mixed_snapshot_is_copied_exactly(tree):
    rig, other = Rig(), Rig()
    snapshot = save_mixed(rig, tree)
    planned = copied(rig, other, dry_run=True)
    assert other.ids() == []
    assert copied(rig, other).bytes_read == planned.bytes_read
    assert is_mixed(other, tree)
    assert other.streamed("mixed", "tree") == rig.streamed(snapshot, "tree")
    assert [each.state for each in copied(rig, other).snapshots] == ["present"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tree", "stream"])
def test_a_later_copy_reads_and_thaws_little_of_a_large_file(tree, cold, kind):
    other, data = Rig(), noise(24 * MIB)
    for content in (data, data[: 9 * MIB] + b"inserted" + data[9 * MIB :]):
        save(cold, plant(tree, {"big": content}) if kind == "tree" else content)
        planned, result = copied(cold, other, dry_run=True), copied(cold, other)
    assert 0 < result.bytes_read <= planned.bytes_read < 10 * MIB
    assert other.streamed("files") == cold.streamed("files")


def test_a_later_copy_reads_only_the_files_that_changed(tree):
    rig = Rig()
    save(rig, tree)
    other = copy_of(rig)
    rewrite(tree / "d1/f0001", 0, b"new")
    save(rig, tree)
    assert copied(rig, other, dry_run=True).bytes_read == copied(rig, other).bytes_read == 5
    assert held(other, "files") == on_disk(tree)


def test_a_copy_goes_back_onto_an_original(tree):
    rig = Rig()
    save(rig, tree)
    other = copy_of(rig)
    save(other, plant(tree, {"later": b"1"}))
    assert copied(other, rig, dry_run=True).bytes_read == copied(other, rig).bytes_read
    assert held(rig, "files") == on_disk(tree)


def test_a_copy_keeps_the_count_of_problems(tmp_path, monkeypatch):
    rig = Rig()
    os.setxattr(plant(tmp_path, {"a": b"1"}) / "a", "user.long", b"too long")
    with monkeypatch.context() as patch:
        patch.setattr(backup, "MAX_XATTR_BYTES", 1)
        save(rig, tmp_path)
    assert copy_of(rig).repo.find("files").members[0].problems == 1


def test_a_copied_pin_has_the_prune_number_of_the_copy():
    rig, other = Rig(), Rig()
    other.repo.forget(save(other, b"gone", "gone"))
    other.repo.prune(grace=0)
    rig.repo.pin(save(rig, b"dump"))
    [outcome] = copied(rig, other).snapshots
    assert read_mark(other.inside(), outcome.copy).snapshot_number == 1


@pytest.mark.parametrize("path", [b"big", b"d1/f0001"])
def test_a_damaged_tree_is_not_copied_and_stops_no_other(tree, path):
    rig, other = Rig(), Rig()
    spoil_chunk(rig, save(rig, tree), path)
    save(rig, b"dump", "dump")
    assert [each.state for each in copied(rig, other).snapshots] == ["damaged", "copied"]
    assert len(other.ids()) == 1


@pytest.mark.parametrize("donor", ["copy", "source"])
@pytest.mark.slow
def test_lost_data_is_healed_in_place(tree, tmp_path, donor):
    rig = Rig()
    snapshot, other = save_mixed(rig, tree), copy_of(rig)
    files = plant(tmp_path, {"dump": DUMP, "disk": b"disk"})
    lose(rig, "data/")
    sources = [tree, files / "dump", files / "disk"]
    result = repaired(rig, other) if donor == "copy" else repaired(rig, sources=sources)
    assert (result.ok, result.rebuilt, rig.ids()) == (True, (), [snapshot.id])
    assert is_mixed(rig, tree)


def test_what_has_changed_in_the_source_stays_damaged(tree):
    rig = Rig()
    save(rig, tree)
    lose(rig, "data/")
    rewrite(tree / "big", 2 * MIB, b"new")
    (tree / "d1/f0001").unlink()
    assert [each.paths for each in repaired(rig, sources=tree).damaged] == [("big", "d1/f0001")]


@pytest.mark.parametrize("lost", ["data/", "meta/"])
@pytest.mark.slow
def test_a_cold_copy_is_thawed_to_heal(tree, cold, lost):
    rig = Rig()
    save(rig, tree)
    copied(rig, cold)
    lose(rig, lost)
    assert repaired(rig, cold).ok
    assert held(rig, "files") == on_disk(tree)


@pytest.mark.parametrize("lost", ["listing", "leaf", "record"])
@pytest.mark.slow
def test_a_snapshot_is_rebuilt_from_its_twin(tree, lost):
    rig = Rig()
    snapshot, other = save_mixed(rig, tree), copy_of(rig)
    if lost == "listing":
        lose(rig, "meta/")
    elif lost == "leaf":
        spoil(rig, list(listing_of(rig, snapshot).leaves(lambda *_: True))[-1].ref)
    else:
        rig.memory.flip(*rig.memory.names("snapshots/"), 50)
    assert [each.replacement for each in repaired(rig, other, dry_run=True).rebuilt] == [None]
    result = repaired(rig, other)
    assert (result.ok, [each.snapshot for each in result.rebuilt]) == (True, [snapshot.id])
    assert is_mixed(rig, tree)
    assert rig.repo.find("mixed").time == snapshot.time


def test_another_snapshot_in_the_copy_is_no_twin(tree):
    rig = Rig()
    save(rig, tree)
    other = copy_of(rig)
    rewrite(tree / "big", 0, b"new")
    spoil(rig, listing_of(rig, save(rig, tree)).member.top)
    assert repaired(rig, other).rebuilt == ()


@pytest.mark.parametrize("has_changed", [False, True])
def test_a_source_rebuilds_a_listing_only_if_it_gives_the_same_root(tree, has_changed):
    rig = Rig()
    save(rig, tree)
    lose(rig, "meta/")
    if has_changed:
        rewrite(tree / "big", 0, b"new")
    assert repaired(rig, sources=tree).ok != has_changed
    if has_changed:
        assert (len(rig.ids()), rig.repo.snapshots(forgotten=True)) == (1, [])
    else:
        assert held(rig, "files") == on_disk(tree)


def test_a_source_takes_over_from_a_twin_that_is_damaged(tree):
    rig = Rig()
    save(rig, tree)
    other = copy_of(rig)
    lose(rig, "meta/")
    lose(other, "data/")
    assert repaired(rig, other, sources=tree).ok
