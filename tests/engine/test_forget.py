"""Forgetting by id and by rules, pins, and undoing. tests/simulation has the races with prunes."""

import contextlib
from datetime import UTC
from zoneinfo import ZoneInfo

import pytest

from blockhaul import (
    BlockhaulError,
    DamageError,
    Keep,
    NoSnapshotError,
    Repository,
    StoreError,
    UsageError,
)
from blockhaul.repository.marks import Mark, put_mark
from blockhaul.repository.prunes import record_name
from tests.support.dates import dated, local_zone
from tests.support.prunes import HandPrune
from tests.support.rig import BLOCK, Rig, new_secret, own_budget
from tests.support.volumes import SparseVolume, noise

DAY = 86400
LAST = Keep(last=1)


def backups(rig, count, name="disk", **options):
    volumes = (SparseVolume.of(f"{name} {options} {n}".encode()) for n in range(count))
    return [rig.backup(volume, name, **options).snapshot.id for volume in volumes]


def backup_at(rig, moment, name="disk"):
    with dated(moment):
        return rig.backup(SparseVolume.of(moment.encode()), name).snapshot.id


def why(result):
    return {each.id: each.reasons for each in result.kept}


def gone(result):
    return [each.id for each in result.forgotten]


def states(marked):
    return [(each.state, each.changed) for each in marked]


def harm_record(rig, snapshot):
    [name] = (each for each in rig.memory.names("snapshots/") if each.endswith(snapshot))
    rig.memory.flip(name, 40)


def test_a_forget_hides_a_snapshot_and_deletes_nothing(rig):
    old, new = backups(rig, 2)
    assert states(rig.repo.forget([new[:8].upper(), new])) == [("forgotten", True)]
    assert (rig.ids(), rig.repo.find("disk").id, rig.store.requests("delete")) == ([old], old, [])
    [listed] = rig.repo.snapshots(forgotten=True)
    assert (listed.id, listed.forgotten >= listed.time) == (new, True)
    with pytest.raises(NoSnapshotError, match=f"forget --undo {new}"):
        rig.streamed(new)


def test_forgetting_again_does_not_restart_the_grace_period(rig):
    [snapshot] = backups(rig, 1)
    rig.repo.forget(snapshot)
    rig.memory.skew = 4 * DAY
    assert states(rig.repo.forget(snapshot)) == [("forgotten", False)]
    assert rig.repo.prune().snapshots_removed == 1


@pytest.mark.parametrize(
    ("other", "error"), [("0" * 32, NoSnapshotError), ("disk", UsageError), ("abc", UsageError)]
)
def test_one_wrong_id_forgets_none(rig, other, error):
    ids = backups(rig, 1)
    with pytest.raises(error):
        rig.repo.forget([*ids, other])
    assert rig.ids() == ids


def test_dry_runs_write_nothing(rig):
    old, middle, new = backups(rig, 3)
    rig.repo.forget(old)
    with rig.new_objects() as added:
        assert states(rig.repo.forget(new, dry_run=True)) == [("forgotten", True)]
        assert states(rig.repo.undo_forget(old, dry_run=True)) == [("kept", True)]
        assert gone(rig.repo.forget_by_rules(LAST, everything=True, dry_run=True)) == [middle]
    assert added == []


def test_a_forget_can_be_undone_until_it_is_pruned(rig):
    old, new = backups(rig, 2)
    content = rig.streamed(old)
    rig.repo.forget(old)
    assert rig.repo.prune().snapshots_in_grace == 1
    assert states(rig.repo.undo_forget([old, new])) == [("kept", True), ("kept", False)]
    rig.repo.prune(grace=0)
    assert rig.streamed(old) == content

    rig.repo.forget(old)
    rig.repo.prune(grace=0)
    for bring_back in (rig.repo.undo_forget, rig.repo.pin):
        with pytest.raises(NoSnapshotError, match="already pruned"):
            bring_back(old)


@pytest.mark.parametrize("how", ["undo_forget", "pin"])
def test_bringing_back_what_an_open_plan_drops_settles_the_verdict(rig, how):
    old, new = backups(rig, 2)
    snapshot = rig.repo.find(old)
    rig.repo.forget(old)
    HandPrune(rig).plan(1, drop=[snapshot])
    getattr(rig.repo, how)(old)
    assert record_name(1, "verdict") in rig.memory.objects
    rig.repo.prune(grace=0)
    assert rig.ids() == [old, new]


@pytest.mark.parametrize("how", ["undo_forget", "pin"])
def test_bringing_back_fails_if_a_prune_gets_in_just_before(rig, how):
    old, new = backups(rig, 2)
    rig.repo.forget(old)
    rig.store.once("before", "put", "marks/", lambda _: rig.repo.prune(grace=0))
    with pytest.raises(NoSnapshotError, match="too late"):
        getattr(rig.repo, how)(old)
    assert rig.ids() == [new]


def test_an_undo_is_not_confirmed_by_an_unreadable_verdict(rig):
    [snapshot] = backups(rig, 1)
    rig.repo.forget(snapshot)
    rig.repo.prune()
    rig.memory.flip(record_name(1, "verdict"), 40)
    with pytest.raises(DamageError, match="unknown whether"):
        rig.repo.undo_forget(snapshot)


def test_a_pin_holds_against_ids_rules_and_prunes_until_it_is_taken_off(rig):
    old, middle, new = backups(rig, 3)
    assert states(rig.repo.pin(old) + rig.repo.pin(old)) == [("pinned", True), ("pinned", False)]
    with pytest.raises(BlockhaulError, match="is pinned, so nothing was forgotten"):
        rig.repo.forget([middle, old])
    assert states(rig.repo.undo_forget(old)) == [("pinned", False)]
    result = rig.repo.forget_by_rules(LAST, everything=True)
    assert (why(result), gone(result)) == ({old: ("pinned",), new: ("last",)}, [middle])
    rig.repo.prune(grace=0)
    assert [(each.id, each.pinned) for each in rig.repo.snapshots()] == [(old, True), (new, False)]
    assert states(rig.repo.unpin([old, "disk"])) == [("kept", True), ("kept", False)]
    assert gone(rig.repo.forget_by_rules(LAST, everything=True)) == [old]


def test_a_pin_brings_a_forgotten_snapshot_back_and_an_unpin_does_not(rig):
    [snapshot] = backups(rig, 1)
    rig.repo.forget(snapshot)
    assert states(rig.repo.unpin(snapshot)) == [("forgotten", False)]
    rig.repo.pin(snapshot[:8])
    assert rig.repo.find("disk").pinned


def test_a_pin_that_lands_first_wins_and_is_reported(rig):
    first, second, new = backups(rig, 3)

    def pin_just_before(snapshot):
        def pin(_):
            put_mark(rig.inside(), snapshot, Mark(), "pinned")

        rig.store.once("before", "put", f"marks/{snapshot}", pin)

    pin_just_before(first)
    with pytest.raises(BlockhaulError, match="is pinned, so it stays"):
        rig.repo.forget(first)
    pin_just_before(second)
    assert why(rig.repo.forget_by_rules(LAST, everything=True))[second] == ("pinned",)
    assert rig.ids() == [first, second, new]


def test_an_unreadable_mark_counts_as_a_pin(rig):
    old, _ = backups(rig, 2)
    rig.repo.forget(old)
    rig.memory.flip(f"marks/{old}/1", 20)
    assert why(rig.repo.forget_by_rules(LAST, everything=True))[old] == ("pinned",)
    rig.repo.unpin(old)
    assert gone(rig.repo.forget_by_rules(LAST, everything=True)) == [old]


def test_a_forget_that_fails_midway_is_finished_by_the_next(rig):
    ids = backups(rig, 4)

    def fail(_):
        raise StoreError("down")

    rig.store.once("before", "put", f"marks/{ids[1]}", fail)
    with pytest.raises(StoreError, match="down"):
        rig.repo.forget_by_rules(LAST, everything=True)
    assert ids[1] in gone(rig.repo.forget_by_rules(LAST, everything=True))
    assert rig.ids() == ids[-1:]


def test_a_write_only_key_is_enough(rig):
    first, second, _, new = backups(rig, 4)
    rig.repo.add_key(secret := new_secret(), write_only=True)
    agent = Repository.open(rig.store, secret)
    agent.pin(first)
    agent.forget_by_rules(LAST, everything=True)
    agent.undo_forget(second)
    assert [each.id for each in agent.snapshots()] == [first, second, new]


def test_a_full_store_can_forget(rig):
    ids = backups(rig, 4)
    rig.memory.quota = rig.memory.size()
    rig.repo.forget_by_rules(LAST, everything=True)
    assert rig.ids() == ids[-1:]


def test_rules_apply_to_each_name_alone_and_do_not_count_the_forgotten(rig):
    stopped = [backup_at(rig, f"2020-01-0{day}", "stopped") for day in (1, 2, 3)]
    current = [backup_at(rig, f"2021-01-0{day}") for day in (1, 2, 3, 4)]
    rig.repo.forget(current[-1])
    result = rig.repo.forget_by_rules(Keep(within=DAY, daily=1), everything=True)
    assert gone(result) == [stopped[0], current[0]]
    assert list(why(result).values()) == [("within",), ("within", "daily")] * 2
    assert rig.ids() == stopped[1:] + current[1:3]


@pytest.mark.parametrize(
    ("names", "reached"),
    [
        ("vm1", ["vm1"]),
        ("vm[1]", ["vm[1]"]),
        ("vm[12]", ["vm1"]),
        ("vm*", ["vm1", "vm[1]", "vm/a"]),
        (["VM?", "vm1", "vm?"], ["vm1", "VM2"]),
    ],
)
def test_a_name_stands_for_itself_and_else_is_a_glob(rig, names, reached):
    for name in ("vm1", "vm[1]", "vm/a", "VM2"):
        backups(rig, 2, name)
    result = rig.repo.forget_by_rules(LAST, names=names)
    assert [each.name for each in result.forgotten] == reached


def test_tags_narrow_the_selection_and_others_neither_go_nor_count(rig):
    hourly, weekly = backups(rig, 1, tags=["hourly"]), backups(rig, 2, tags=["weekly", "x"])
    others = backups(rig, 1) + backups(rig, 2, "other", tags=["hourly"])
    result = rig.repo.forget_by_rules(LAST, names=["disk", "dsk"], tags=["hourly", "weekly", "y"])
    assert (gone(result), rig.ids()) == (hourly + weekly[:1], weekly[1:] + others)
    assert result.warnings == (
        "no snapshot has the name 'dsk'",
        "no selected snapshot has the tag 'y'",
    )


@pytest.mark.parametrize(
    ("selection", "error"),
    [
        ({}, UsageError),
        ({"names": "disk", "everything": True}, UsageError),
        ({"names": ""}, UsageError),
        ({"tags": " "}, UsageError),
        ({"names": "dis"}, NoSnapshotError),
        ({"names": "x*"}, NoSnapshotError),
        ({"names": "disk", "tags": "gold"}, NoSnapshotError),
    ],
)
def test_a_selection_that_is_unclear_or_empty_is_refused(rig, selection, error):
    ids = backups(rig, 2)
    with pytest.raises(error):
        rig.repo.forget_by_rules(LAST, **selection)
    assert rig.ids() == ids


def test_days_are_local_unless_a_zone_is_given(rig):
    old, _ = backup_at(rig, "2020-03-01 14:00"), backup_at(rig, "2020-03-01 16:00")

    def going(**zone):
        return gone(rig.repo.forget_by_rules(Keep(daily=2), everything=True, dry_run=True, **zone))

    with local_zone("Asia/Tokyo"):
        assert (going(), going(zone=UTC)) == ([], [old])
    with local_zone("UTC"):
        assert (going(), going(zone=ZoneInfo("Asia/Tokyo"))) == ([old], [])


def test_the_local_zone_has_the_offset_of_each_snapshots_season(rig):
    moments = ["2020-01-10 22:30", "2020-01-10 22:50", "2020-07-10 21:30", "2020-07-10 22:30"]
    ids = [backup_at(rig, moment) for moment in moments]
    with local_zone("Europe/Berlin"):
        assert gone(rig.repo.forget_by_rules(Keep(daily=9), everything=True)) == ids[:1]


def test_a_snapshot_from_the_future_stays_and_displaces_none(rig):
    old, new = backups(rig, 2)
    future = backup_at(rig, "2200-01-01")
    result = rig.repo.forget_by_rules(LAST, everything=True)
    assert (why(result), gone(result)) == ({new: ("last",), future: ("future",)}, [old])
    assert "check clocks" in result.warnings[0]


@pytest.mark.parametrize("selection", [{"everything": True}, {"names": "d*"}, {"tags": "t"}])
def test_an_unreadable_snapshot_stays_displaces_none_and_goes_by_id(rig, selection):
    old, sound, unreadable = backups(rig, 3, tags=["t"])
    harm_record(rig, unreadable)
    result = rig.repo.forget_by_rules(LAST, **selection)
    assert (why(result), gone(result)) == ({sound: ("last",), unreadable: ("unreadable",)}, [old])
    assert [each.name for each in rig.repo.forget(unreadable)] == [None]
    assert rig.repo.prune(grace=0).snapshots_removed == 2


def test_a_snapshot_that_was_found_damaged_has_a_stand_in(rig):
    old, sound = backups(rig, 2)
    with rig.new_objects("data/") as packs:
        damaged = rig.backup(SparseVolume.of(noise(BLOCK))).snapshot.id
    rig.memory.flip(*packs, 100)
    assert not rig.repo.verify(read_data=True).ok
    result = rig.repo.forget_by_rules(LAST, everything=True)
    assert (why(result), gone(result)) == ({sound: ("stand-in",), damaged: ("last",)}, [old])


@pytest.mark.parametrize("area", ["data/", "meta/"])
@pytest.mark.parametrize("finder", ["restore", "salvage", "copy"])
def test_damage_that_any_reader_met_gets_a_stand_in(rig, finder, area):
    old, sound = backups(rig, 2)
    with rig.new_objects(area) as packs:
        damaged = rig.backup(SparseVolume.of(noise(BLOCK))).snapshot.id
    rig.memory.flip(*packs, 20)
    if finder == "copy":
        assert not rig.repo.copy(Rig().repo, budget=own_budget()).ok
    else:
        with contextlib.suppress(DamageError):
            target = SparseVolume(BLOCK)
            rig.repo.restore(damaged, target, overwrite=True, salvage=finder == "salvage")
    result = rig.repo.forget_by_rules(LAST, everything=True)
    assert (why(result), gone(result)) == ({sound: ("stand-in",), damaged: ("last",)}, [old])


def requests_of(rig, action):
    rig.store.log.clear()
    action()
    return len(rig.store.log)


@pytest.mark.slow
@pytest.mark.parametrize("count", [30, 300])
def test_requests_follow_the_snapshots_that_are_selected(count):
    rig = Rig(page_size=1000, in_order=True)
    ids, few = backups(rig, count), backups(rig, 3, "few")
    repo, fixed = rig.repo, 12
    assert requests_of(rig, repo.snapshots) <= count + fixed
    assert requests_of(rig, lambda: repo.forget_by_rules(LAST, names="disk")) <= 2 * count + fixed
    assert requests_of(rig, lambda: repo.forget_by_rules(LAST, names="few")) <= fixed
    assert requests_of(rig, lambda: repo.pin(few[-1])) <= fixed
    assert requests_of(rig, lambda: repo.undo_forget(ids)) <= 3 * count + fixed
    assert rig.ids() == ids + few[-1:]
    assert rig.store.requests("get", ("data/", "meta/")) == []
