"""Verify, repair and the tidying of their records, beside real prunes and backups."""

import pytest

from blockhaul import NoSnapshotError, Repository
from blockhaul.repository.checks import Damage, tidy_checks
from blockhaul.repository.index_files import list_index
from tests.support.prunes import HandPrune
from tests.support.repairs import BLOB, is_sound, known_damage, repair
from tests.support.rig import BLOCK, Rig, new_secret
from tests.support.volumes import SparseVolume, noise


class Shrinking:
    """One pack of eight blocks. Each prune after a `drop` has one of them less to keep."""

    def __init__(self):
        self.rig, self.volume = Rig(), SparseVolume.of(noise(8 * BLOCK))
        self.rig.backup(self.volume)
        self.stem = self.rig.memory.names("data/")[0][:-1]

    def supersede(self, block):
        old = self.rig.repo.find("disk")
        self.volume.zero(block * BLOCK, BLOCK)
        self.rig.backup(self.volume)
        return old

    def drop(self, block):
        self.rig.repo.forget(self.supersede(block))

    def prune(self, key=None):
        return (key or self.rig.repo).prune(grace=0, max_unused=0)

    def damage_first_blob(self):
        self.rig.memory.flip(self.rig.memory.names(self.stem)[-1], BLOB // 2)
        assert not self.rig.repo.verify(read_data=True).ok

    def generations(self):
        return [int(name.removeprefix(self.stem)) for name in self.rig.memory.names(self.stem)]

    def check_that_it_is_whole_and_stays_so(self):
        for _ in range(2):
            assert self.rig.restored("disk") == self.volume.content()
            assert is_sound(self.rig)
            self.prune()
        assert len(self.generations()) == 1


@pytest.fixture
def scene():
    return Shrinking()


@pytest.fixture
def blind(scene, monkeypatch):
    """A write-only key cannot check blocks, so its prune carries a damaged one along, if it read
    the records of damage before that was found."""
    monkeypatch.setattr("blockhaul.engine.prune.soundness.read_damage", lambda *_: Damage())
    scene.rig.repo.add_key(secret := new_secret(), write_only=True)
    return Repository.open(scene.rig.store, secret)


def test_a_shrink_takes_the_generation_that_a_repair_was_about_to_put(scene, blind):
    scene.drop(7)
    scene.damage_first_blob()
    scene.rig.store.once("before", "put", scene.stem, lambda _: scene.prune(blind))
    assert repair(scene.rig, None, scene.volume).ok
    assert scene.generations() == [1, 2]
    scene.check_that_it_is_whole_and_stays_so()


def test_a_repair_takes_the_generation_that_a_shrink_was_about_to_put(scene, blind):
    scene.drop(7)
    scene.damage_first_blob()
    scene.rig.store.once(
        "before", "put", scene.stem, lambda _: repair(scene.rig, None, scene.volume)
    )
    scene.prune(blind)
    assert scene.generations() == [1]
    scene.check_that_it_is_whole_and_stays_so()


@pytest.mark.parametrize("moment", ["its put", "its read"])
def test_a_repair_that_sleeps_through_two_shrinks_heals_the_newest(scene, blind, moment):
    def shrink_twice(_):
        for old in olds:
            scene.rig.repo.forget(old)
            scene.prune(blind)
        assert scene.generations() == [2]

    def arm(_):
        scene.rig.store.once("before", "get", scene.stem, shrink_twice)

    olds, store = [scene.supersede(block) for block in (7, 6)], scene.rig.store
    scene.damage_first_blob()
    if moment == "its put":
        store.once("before", "put", scene.stem, shrink_twice)
    else:
        store.once("after", "list", scene.stem, arm)
    assert repair(scene.rig, None, scene.volume).ok
    assert scene.generations()[-1] == 3
    scene.check_that_it_is_whole_and_stays_so()


def test_a_lost_pack_comes_back_above_what_a_stalled_prune_may_delete(scene):
    for block in (7, 6):
        scene.drop(block)
        scene.prune()
    scene.rig.memory.delete(scene.stem + "2")
    assert repair(scene.rig, None, scene.volume).ok
    for name in scene.rig.store.requests("delete", scene.stem):  # each lands a second time
        scene.rig.memory.delete(name)
    scene.check_that_it_is_whole_and_stays_so()


def test_the_index_names_no_block_of_a_snapshot_that_the_open_plan_drops(scene):
    old = scene.rig.repo.find("disk")
    scene.drop(7)
    HandPrune(scene.rig).plan(1, drop=[old])
    assert repair(scene.rig).blocks_indexed == 7
    assert [file.number for file, _ in list_index(scene.rig.inside())] == [1]


@pytest.mark.slow
def test_a_prune_at_any_request_of_a_verify_is_not_taken_for_damage(scene):
    start = scene.rig
    doomed = [start.repo.find("disk"), start.backup(SparseVolume.numbered(200), "other").snapshot]
    scene.volume.zero(0, 3 * BLOCK)
    start.backup(scene.volume)
    counted = Rig(like=start)
    counted.repo.verify(read_data=True)
    for moment in range(len(counted.store.log)):
        rig = Rig(like=start)
        turns = iter(range(moment + 1))

        def prune(verb, name, rig=rig, turns=turns, moment=moment):
            if next(turns, None) == moment:
                rig.repo.forget(doomed)
                assert rig.repo.prune(grace=0, max_unused=0).packs_shrunk

        rig.store.before = prune
        assert rig.repo.verify(read_data=True).problems == ()
        assert (len(rig.ids()), rig.memory.names("checks/damage/")) == (1, [])


def test_real_damage_is_still_found_when_a_prune_takes_another_snapshot(scene):
    rig = scene.rig
    other = rig.backup(SparseVolume.numbered(5), "other").snapshot
    rig.memory.flip(scene.stem + "0", 99)
    rig.store.once("before", "get", "meta/", lambda _: (rig.repo.forget(other), scene.prune()))
    result = rig.repo.verify(read_data=True)
    assert ([each.name for each in result.damaged], len(result.problems)) == (["disk"], 1)


def test_a_verify_of_a_snapshot_that_is_pruned_meanwhile_says_so(scene):
    rig = scene.rig
    rig.store.once("before", "get", "meta/", lambda _: (rig.repo.forget(rig.ids()), scene.prune()))
    with pytest.raises(NoSnapshotError, match="pruned while it was read"):
        rig.repo.verify("disk")


@pytest.mark.parametrize("lost", [True, False])
def test_a_record_of_damage_goes_only_with_the_last_snapshot_that_needs_the_pack(scene, lost):
    rig, name = scene.rig, scene.stem + "0"
    rig.memory.delete(name) if lost else rig.memory.flip(name, 99)
    rig.repo.verify(read_data=True)
    rig.repo.forget(rig.ids())
    rig.repo.prune(grace=3600)
    tidy_checks(rig.inside(), (), ())  # however stale its arguments are
    assert known_damage(rig)
    scene.prune()
    assert rig.memory.names("checks/damage/") == []


def test_a_backup_that_lists_the_records_while_a_repair_revises_them_keeps_off_the_rest(scene):
    rig, changed = scene.rig, scene.volume.copy()
    changed.write(b"changed", 0)
    rig.memory.delete(scene.stem + "0")
    rig.repo.verify()

    def revise(_):
        assert repair(rig, None, changed).blobs_healed == 7
        tidy_checks(rig.inside(), (), ())

    rig.store.once("after", "list", "checks/damage/", revise)
    snapshot = rig.backup(scene.volume, parent="disk", changed=[]).snapshot
    assert rig.restored(snapshot) == scene.volume.content()


def test_damage_that_a_verify_records_during_a_repair_outlasts_it(scene):
    rig = scene.rig
    with rig.new_objects("data/") as packs:
        rig.backup(SparseVolume.numbered(5), "other")
    scene.damage_first_blob()

    def find_more(_):
        rig.memory.flip(*packs, 20)
        rig.repo.verify(read_data=True)

    rig.store.once("before", "put", scene.stem, find_more)
    assert [each.name for each in repair(rig, None, scene.volume).damaged] == ["other"]
    assert len(known_damage(rig).by_pack()) == 1
