"""Diff, verify, costs and the doctor, for trees and streams."""

import os
import random
import shutil

import pytest

from blockhaul import DirectorySource, Keep, UsageError
from tests.files.upkeep_support import (
    MIB,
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
from tests.support.rig import Rig, own_budget
from tests.support.volumes import SparseVolume


def changes(rig, old, new):
    [member] = rig.repo.diff(old, new).members
    return [(each.path, each.change) for each in member.paths]


def test_a_diff_names_each_kind_of_change(tmp_path):
    rig = Rig()
    old = save(rig, plant(tmp_path, {f"d/{name}": b"1" for name in ("a", "b", "c", "e", "same")}))
    (tmp_path / "d/a").unlink()
    (tmp_path / "d/c").chmod(0o400)
    (tmp_path / "d/e").unlink()
    new = save(rig, plant(tmp_path, {"d/b": b"2", "d/e/inner": b"", "d/z": b"3"}))
    assert changes(rig, old, new) == [
        ("d", "metadata"),
        ("d/a", "removed"),
        ("d/b", "modified"),
        ("d/c", "metadata"),
        ("d/e", "modified"),
        ("d/e/inner", "added"),
        ("d/z", "added"),
    ]
    assert rig.repo.diff(new, save(rig, tmp_path)).members[0].change == "same"


@pytest.mark.slow
def test_a_diff_reads_only_the_nodes_that_differ(tmp_path):
    rig = Rig()
    old = save(rig, plant(tmp_path, many(3000)))
    new = save(rig, plant(tmp_path, {"d3/f0003": b"new"}))
    for leaf in list(listing_of(rig, old).leaves(lambda child, after: after < b"d3")):
        spoil(rig, leaf.ref)
    assert changes(rig, old, new) == [("d3/f0003", "modified")]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_diff_agrees_with_comparing_the_files(tmp_path, seed):
    rig, chance = Rig(), random.Random(seed)
    old, before = save(rig, plant(tmp_path, many(600))), on_disk(tmp_path)
    shutil.rmtree(tmp_path / f"d{seed}")
    plant(tmp_path, dict(chance.sample(sorted(many(900, "new").items()), 10**seed)))
    new, after = save(rig, tmp_path), on_disk(tmp_path)
    expected = {
        path: "added" if path not in before else "modified" if path in after else "removed"
        for path in before | after
        if before.get(path) != after.get(path)
    }
    assert {path: change for path, change in changes(rig, old, new) if "/" in path} == expected


@pytest.mark.slow
def test_a_diff_sees_a_large_file_change_though_its_entry_does_not(tmp_path):
    rig = Rig()
    old = save(rig, plant(tmp_path, {"big": noise(14 * MIB), "z": b""}))
    assert listing_of(rig, old).find(b"big").lists
    rewrite(tmp_path / "big", 13 * MIB, b"new")
    assert changes(rig, old, new := save(rig, tmp_path)) == [("big", "modified")]
    (tmp_path / "big").chmod(0o400)
    assert changes(rig, new, save(rig, tmp_path)) == [("big", "metadata")]


@pytest.mark.slow
@pytest.mark.parametrize("size", [5 * MIB, 14 * MIB])
def test_a_diff_of_streams_finds_an_insertion(size):
    rig, data = Rig(), noise(size)
    old, new = save(rig, data), save(rig, data[:MIB] + b"inserted" + data[MIB:])
    [member] = rig.repo.diff(old, new).members
    assert any(each.offset <= MIB < each.end for each in member.extents)
    assert member.bytes_changed < 3 * MIB


def test_members_of_any_kinds_can_be_compared(tmp_path):
    rig, tree = Rig(), plant(tmp_path / "t", {"a": b"1"})
    alone = [save(rig, tree), save(rig, b"dump"), rig.backup(SparseVolume.of(b"disk")).snapshot]
    for old in alone:
        for new in alone:
            [member] = rig.repo.diff(old, new).members
            assert (member.change == "same", member.exact) == (old is new, old is new)
    both = rig.repo.backup([source_of(tree), source_of(b"dump")], name="both").snapshot
    added = {m.name: m for m in rig.repo.diff(alone[2], both).members if m.change == "added"}
    assert [each.path for each in added["t"].paths] == [".", "a"]
    assert added["stream"].extents == ((0, 4),)
    assert len(rig.repo.diff(both, alone[2]).members) == 3


def test_damage_is_named_by_path_in_each_snapshot_that_it_touches(tmp_path):
    rig = Rig()
    first = save(rig, plant(tmp_path, many(200) | {"twin": b"old 5"}))
    second = save(rig, plant(tmp_path, {"d5/f0005": b"other"}))
    spoil_chunk(rig, first, b"twin")
    assert [(each.snapshot, each.paths, each.extents) for each in verified(rig).damaged] == [
        (first.id, ("d5/f0005", "twin"), ()),
        (second.id, ("twin",), ()),
    ]
    assert all(each.verified.damaged for each in rig.repo.snapshots())


@pytest.mark.slow
@pytest.mark.parametrize("size", [3 * MIB, 14 * MIB])
def test_damage_in_a_stream_is_named_by_range(size):
    rig = Rig()
    extent = spoil_chunk(rig, save(rig, noise(size)), b"", -2)
    assert [(each.extents, each.paths) for each in verified(rig).damaged] == [((extent,), ())]


def test_a_lost_listing_is_damage_even_in_an_empty_stream(tmp_path):
    rig = Rig()
    for name, what in enumerate([plant(tmp_path, {"a": b"1"}), b"dump", b""]):
        save(rig, what, str(name))
    lose(rig, "meta/")
    assert [(each.paths, each.extents) for each in verified(rig).damaged] == [
        ((". and what follows it",), ()),
        ((), ((0, 4),)),
        ((), ()),
    ]


def test_rules_keep_a_sound_tree_when_the_newest_is_damaged(tmp_path):
    rig = Rig()
    sound = save(rig, plant(tmp_path, {"a": b"1"}))
    spoil_chunk(rig, save(rig, plant(tmp_path, {"a": b"2"})), b"a")
    verified(rig)
    rig.repo.forget_by_rules(Keep(last=1), everything=True)
    assert sound.id in rig.ids()


def test_a_directory_is_compared_path_by_path_and_extra_paths_are_only_warned_of(tmp_path):
    rig = Rig()
    plant(tmp_path, {"a": b"1", "b": b"2", "d/c": b"3", "e": b"4", "x.log": b"5"})
    (tmp_path / "link").symlink_to("a")
    snapshot = rig.backup(DirectorySource(tmp_path, exclude=["*.log"])).snapshot
    result = verified(rig, snapshot, against=tmp_path)
    assert result.ok
    assert "lacks x.log" in result.warnings[0]
    rewrite(tmp_path / "a", 0, b"9")
    (tmp_path / "b").chmod(0o400)
    os.unlink(tmp_path / "d/c")
    result = verified(rig, snapshot, against=tmp_path)
    assert [each.paths for each in result.differing] == [("a", "b", "d", "d/c")]
    assert not result.ok


def test_a_stream_is_compared_with_a_file_or_another_stream(tmp_path):
    rig, data = Rig(), noise(MIB) + bytes(2 * MIB) + b"end"
    snapshot, file = save(rig, data), plant(tmp_path, {"dump": data}) / "dump"
    assert verified(rig, snapshot, against=file).ok
    assert verified(rig, snapshot, against=source_of(data)).ok
    longer = verified(rig, snapshot, against=source_of(data + b"more"))
    assert longer.differing[0].extents == ((len(data), 4),)
    rewrite(file, 5, b"other")
    [(offset, length)] = verified(rig, snapshot, against=file).differing[0].extents
    assert (offset, length <= MIB) == (0, True)
    with pytest.raises(UsageError, match="is a stream and the source is a tree"):
        verified(rig, snapshot, against=tmp_path)


def test_stats_and_costs_count_trees_and_streams(tmp_path):
    rig = Rig()
    save(rig, plant(tmp_path, {"a": noise(MIB), "b": b"1"}))
    save(rig, noise(MIB, 1), "dump")
    assert rig.repo.stats().bytes_protected == 2 * MIB + 1
    cost = rig.repo.cost()
    assert cost.complete
    assert [each.bytes_downloaded // MIB for each in cost.restores] == [1, 1]
    lose(rig, "meta/")
    assert not rig.repo.cost().complete


def test_a_tree_has_no_tracking_and_is_no_volume(tmp_path):
    rig = Rig()
    snapshot = save(rig, plant(tmp_path, {"a": b"1"}))
    assert rig.repo.untrack(tmp_path) == []
    with pytest.raises(UsageError, match=r"is a tree.*restore it"):
        rig.repo.volume(snapshot)


@pytest.mark.slow
def test_the_doctor_measures_a_directory(tmp_path):
    def measured(what):
        return Rig().repo.doctor(source_of(what), duration=0.1, budget=own_budget()).source

    assert measured(tmp_path).read_rate is None
    report = measured(plant(tmp_path, {"a": noise(MIB)}))
    assert (report.size, report.entries, report.read_rate > 0) == (MIB, 2, True)
    with pytest.raises(UsageError, match="only once"):
        measured(b"dump")
