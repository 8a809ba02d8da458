"""Copying snapshots between repositories, each with its own keys."""

import random
import threading

import pytest

from blockhaul import (
    Budget,
    Extent,
    NoSnapshotError,
    Repository,
    StoreError,
    UsageError,
    WriteOnlyError,
)
from blockhaul.engine.backup_run import Run
from blockhaul.runtime.errors import DeniedError
from tests.support.prunes import HandPrune
from tests.support.rig import BLOCK, Rig, new_secret, own_budget
from tests.support.volumes import PlainSource, SparseVolume, noise


@pytest.fixture
def other():
    return Rig(block_size=4 * BLOCK)


@pytest.fixture
def volume():
    return SparseVolume.numbered(200)


def copy(source, destination, *snapshots, **options):
    source.store.log.clear()
    return source.repo.copy(
        destination.repo, snapshots or None, **{"budget": own_budget(), **options}
    )


def states(result):
    return [each.state for each in result.snapshots]


def blocks_read(result):
    return [each.bytes_read / BLOCK for each in result.snapshots if each.state == "copied"]


def history(rig, volume, count):
    """Snapshots that each differ from the one before in two blocks."""
    snapshots = []
    for _ in range(count):
        step = len(rig.ids())
        for number in (step, 150 + step):
            volume.write(b"step %d of %d" % (step, number), number * BLOCK)
        snapshots.append(rig.backup(volume).snapshot)
    return snapshots


def assert_equal_copies(source, destination, result):
    for each in result.snapshots:
        if each.state == "copied":
            assert destination.restored(each.copy) == source.restored(each.id)


def test_a_copy_keeps_all_that_describes_a_snapshot(rig, other, tmp_path, monkeypatch):
    volumes = {"a": SparseVolume.of(noise(3 * BLOCK + 5)), "b": SparseVolume(1 << 40, {99: b"x"})}
    source = PlainSource(volumes, "vm", {"vm.xml": b"<vm/>"})
    monkeypatch.setattr("blockhaul.engine.instant.host_name", lambda: "far away")
    first = rig.backup(source, "vm", tags=["a", "b"], pre_command="true").snapshot
    monkeypatch.undo()
    rig.repo.pin(first)
    [outcome] = copy(rig, other).snapshots
    [copied] = other.repo.snapshots()
    assert (outcome.id, outcome.copy, copied.original) == (first.id, copied.id, first.id)
    for field in ("name", "time", "host", "source", "tags", "attachments", "consistency"):
        assert getattr(copied, field) == getattr(first, field)
    assert [member.block_size for member in copied.members] == [BLOCK, BLOCK]
    for name, volume in volumes.items():
        assert other.restored(copied, name) == volume.content()
    assert [mark.state for mark in other.repo.unpin(copied) if mark.changed] == ["kept"]


@pytest.mark.slow
def test_each_snapshot_reads_only_what_differs_and_a_rerun_nothing(rig, other, volume):
    history(rig, volume, 3)
    result = copy(rig, other)
    assert blocks_read(result) == [200, 2, 2]
    assert_equal_copies(rig, other, result)
    before = dict(other.memory.objects)
    assert states(copy(rig, other)) == ["present"] * 3
    assert (other.memory.objects, rig.store.requests("get", "data/")) == (before, [])
    history(rig, volume, 1)
    assert blocks_read(copy(rig, other)) == [2]


@pytest.mark.slow
def test_an_older_snapshot_builds_on_its_nearest_and_keeps_its_place(rig, other, volume):
    snapshots = history(rig, volume, 4)
    copy(rig, other, snapshots[3])
    result = copy(rig, other)
    assert blocks_read(result) == [6, 2, 2]
    assert [each.original for each in other.repo.snapshots()] == rig.ids()
    assert_equal_copies(rig, other, result)


def test_a_clone_builds_on_its_parent_of_another_name(rig, other, volume):
    template = rig.backup(volume, "template").snapshot
    volume.write(b"clone", 0)
    rig.backup(volume, "clone", parent=template)
    assert blocks_read(copy(rig, other)) == [200, 1]


@pytest.mark.slow
def test_a_chain_and_the_way_back_skip_what_is_there(rig, other, volume):
    third = Rig()
    history(rig, volume, 1)
    copy(rig, third)
    history(rig, volume, 1)
    copy(rig, other)
    onward = copy(other, third)
    assert (states(onward), blocks_read(onward)) == (["present", "copied"], [2])
    volume.write(b"made at the third", 0)
    third.backup(volume)
    back = copy(third, rig)
    assert (states(back), blocks_read(back)) == (["present", "present", "copied"], [1])
    assert rig.restored("disk") == volume.content()


@pytest.mark.slow
def test_what_the_destination_gave_up_is_copied_again_only_by_name(rig, other, volume):
    old, _ = history(rig, volume, 2)
    other.repo.forget(copy(rig, other).snapshots[0].copy)
    assert states(copy(rig, other)) == ["forgotten", "present"]
    assert states(copy(rig, other, old)) == ["forgotten"]
    other.repo.prune(grace=0)
    assert states(copy(rig, other)) == ["forgotten", "present"]
    result = copy(rig, other, old)
    assert states(result) == ["copied"]
    assert_equal_copies(rig, other, result)


def test_a_forgotten_snapshot_is_not_copied_but_is_built_on(rig, other, volume):
    first, second, _ = history(rig, volume, 3)
    copy(rig, other, first)
    rig.repo.forget([first, second])
    assert blocks_read(copy(rig, other)) == [4]
    with pytest.raises(NoSnapshotError, match="forgotten"):
        copy(rig, other, second)


def test_all_is_read_when_the_source_has_pruned_the_base(rig, other, volume):
    first, _ = history(rig, volume, 2)
    copy(rig, other, first)
    rig.repo.forget(first)
    rig.repo.prune(grace=0)
    result = copy(rig, other)
    assert (blocks_read(result), result.bytes_new) == ([200], 2 * BLOCK)
    assert_equal_copies(rig, other, result)


def test_a_later_pin_follows_unless_the_destination_has_decided(rig, other, volume):
    [snapshot] = history(rig, volume, 1)
    [copied] = [each.copy for each in copy(rig, other).snapshots]
    rig.repo.pin(snapshot)
    copy(rig, other)
    assert other.repo.unpin(copied)[0].changed
    copy(rig, other)
    assert not other.repo.unpin(copied)[0].changed


def test_a_destination_that_takes_only_backups_gets_the_copy_and_warnings(rig, other, volume):
    def deny(verb, name):
        if verb == "delete" or (verb == "put" and name.startswith(("marks/", "copies/"))):
            raise DeniedError("denied")

    rig.repo.pin(history(rig, volume, 2)[0])
    other.repo.add_key(secret := new_secret(), write_only=True)
    other.store.before = deny
    agent = Repository.open(other.store, secret)
    result = rig.repo.copy(agent, budget=own_budget())
    assert (blocks_read(result), len(result.warnings)) == ([200, 2], 2)
    assert_equal_copies(rig, other, result)
    with pytest.raises(WriteOnlyError):
        agent.copy(rig.repo)


def test_a_repository_is_not_its_own_destination(rig):
    for same in (rig, Rig(like=rig)):
        with pytest.raises(UsageError, match="that is copied from"):
            copy(rig, same)


def test_a_dry_run_counts_what_a_copy_reads_and_writes_nothing(rig, other, volume):
    history(rig, volume, 3)
    result = copy(rig, other, dry_run=True)
    assert blocks_read(result) == [200, 2, 2]
    assert other.store.requests("put") == rig.store.requests("get", "data/") == []


@pytest.mark.slow
@pytest.mark.parametrize("area", ["data/", "meta/", "snapshots/"])
def test_a_damaged_snapshot_stops_no_other(rig, other, volume, area):
    rig.backup(volume)
    with rig.new_objects(area) as added:
        rig.backup(SparseVolume.numbered(200, b"second"))
    rig.backup(SparseVolume.numbered(200, b"third"))
    for name in added:
        rig.memory.flip(name, 20)
    result = copy(rig, other)
    assert (states(result), result.ok) == (["copied", "damaged", "copied"], False)
    assert any(name in result.snapshots[1].error for name in added)
    assert bool(rig.memory.names("checks/damage/")) == (area != "snapshots/")
    assert len(other.ids()) == 2
    assert_equal_copies(rig, other, result)


def test_a_copy_that_is_known_to_be_damaged_is_warned_of_until_it_is_repaired(rig, other, volume):
    rig.backup(volume)
    [copied] = copy(rig, other).snapshots
    other.memory.delete(other.memory.names("data/")[0])
    assert not other.repo.verify().ok
    for wanted in ((), ("disk",)):
        [warning] = copy(rig, other, *wanted).warnings
        assert copied.copy in warning
        assert "blockhaul repair -r" in warning
    rig.backup(SparseVolume.of(b"unrelated"), "sound")
    assert not any("repair" in each for each in copy(rig, other, "sound").warnings)
    other.repo.repair(copy=rig.repo)
    assert copy(rig, other).warnings == ()


def test_a_snapshot_that_is_pruned_meanwhile_is_no_damage(rig, other, volume):
    [snapshot] = history(rig, volume, 1)
    prune, packs = HandPrune(rig), rig.memory.names("data/")
    rig.store.once("before", "get", "data/", lambda _: prune.whole(1, drop=[snapshot], packs=packs))
    result = copy(rig, other)
    assert (states(result), result.ok, rig.memory.names("checks/")) == (["pruned"], True, [])


def test_an_interrupted_copy_goes_on_from_its_checkpoint(rig, other, monkeypatch):
    def fail(name):
        raise StoreError("the store is down")

    def then_fail(name):
        other.store.once("before", "put", "data/", fail)

    volume = SparseVolume.numbered(300)
    rig.backup(volume)
    with monkeypatch.context() as patch:
        patch.setattr(Run, "is_checkpoint_due", lambda self: True)
        other.store.once("after", "put", "snapshots/", then_fail)
        with pytest.raises(StoreError, match="down"):
            copy(rig, other)
    assert other.ids() == []
    assert blocks_read(copy(rig, other)) == [300 - 128]
    assert other.restored("disk") == volume.content()
    assert other.repo.find("disk").time == rig.repo.find("disk").time


def test_an_aged_snapshot_is_fetched_by_pack_side_by_side_and_once(rig, other):
    volume = SparseVolume.of(noise(128 * BLOCK))
    rig.backup(volume)
    for step in range(4):
        for number in range(step, 128, 4):
            volume.write(noise(BLOCK, 1000 + number), number * BLOCK)
        newest = rig.backup(volume, ageing=0).snapshot
    together = threading.Barrier(4, timeout=60)

    def meet(verb, name):
        if name.startswith("data/") and not together.broken:
            together.wait()

    rig.store.before = meet
    result = copy(rig, other, newest)
    assert len(rig.store.requests("get", "data/")) == 4
    assert other.restored("disk") == volume.content()
    assert result.bytes_downloaded < 1.05 * volume.size


def test_scattered_changes_share_their_requests(rig, other):
    volume = SparseVolume(1 << 32, {n << 24: b"old %d" % n for n in range(100)})
    rig.backup(volume)
    copy(rig, other)
    for n in range(100):
        volume.write(b"new %d" % n, n << 24)
    rig.backup(volume)
    assert blocks_read(copy(rig, other)) == [100]
    assert len(rig.store.requests("get", "data/")) <= 4
    assert len(rig.store.requests("get", "meta/")) <= 20


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_random_histories_copied_in_any_order_restore_the_same(rig, other, seed, monkeypatch):
    draw = random.Random(seed)
    monkeypatch.setattr(Run, "is_checkpoint_due", lambda self: seed % 2)
    volumes = {name: SparseVolume.numbered(700, name.encode()) for name in "ab"}
    contents = {}
    for _ in range(6):
        for volume in volumes.values():
            volume.resize(draw.choice([volume.size] * 2 + [draw.randrange(9, 900 * BLOCK)]))
            for _ in range(10):
                start = draw.randrange(volume.size)
                extent = Extent(start, min(draw.randrange(3 * BLOCK), volume.size - start))
                volume.zero(*extent)
                if draw.random() < 0.7:
                    volume.write(draw.choice([b"same", draw.randbytes(9)])[: extent.length], start)
        chosen = {name: volumes[name] for name in draw.sample("ab", draw.randint(1, 2))}
        size = draw.choice([BLOCK] * 3 + [2 * BLOCK])
        snapshot = rig.backup(PlainSource(chosen), block_size=size).snapshot
        contents[snapshot.id] = {name: volume.content() for name, volume in chosen.items()}
    budget = Budget(cpus=draw.randint(1, 4), memory=draw.choice([128, 512]) << 20)
    for each in draw.sample(list(contents), 3):
        copy(rig, other, each, budget=budget)
    planned = copy(rig, other, dry_run=True)
    assert copy(rig, other, budget=budget).bytes_read <= planned.bytes_read + 12 * BLOCK
    assert [each.original for each in other.repo.snapshots()] == list(contents)
    for each in other.repo.snapshots():
        for name, content in contents[each.original].items():
            assert other.restored(each, name) == content
