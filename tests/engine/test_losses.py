"""Snapshots and prune records that are gone although no command removed them."""

import time

import pytest

from blockhaul import DamageError, NoSnapshotError
from blockhaul.engine.prune import await_verdict
from blockhaul.repository.leases import Lease
from blockhaul.repository.marks import Mark, put_mark
from blockhaul.repository.prunes import look
from tests.support.prunes import HandPrune
from tests.support.repairs import is_sound, repair
from tests.support.rig import BLOCK
from tests.support.volumes import SparseVolume, noise

DATA = noise(8 * BLOCK)


@pytest.fixture
def snapshot(rig):
    return rig.backup(SparseVolume.of(DATA)).snapshot


def take(rig, prefix):
    return {name: rig.memory.objects.pop(name) for name in rig.memory.names(prefix)}


def seen_by_a_prune(rig, snapshot):
    rig.repo.prune()
    return snapshot


def pinned(rig, snapshot):
    rig.repo.pin(snapshot)
    return snapshot


def pinned_since_the_last_prune(rig, snapshot):
    rig.repo.forget(snapshot)
    rig.repo.prune(grace=0)
    return pinned(rig, rig.backup(SparseVolume.of(DATA)).snapshot)


WITNESSES = [seen_by_a_prune, pinned, pinned_since_the_last_prune]


@pytest.mark.parametrize("witness", WITNESSES)
def test_a_lost_snapshot_keeps_its_data_until_its_record_is_back(rig, snapshot, witness):
    lost = witness(rig, snapshot).id
    records = take(rig, "snapshots/")
    for result in (rig.repo.verify(), repair(rig), repair(rig, dry_run=True)):
        assert [f"blockhaul forget {lost}" in each for each in result.problems] == [True]
    for options in ({}, {"dry_run": True}, {"exclusive": True}):
        with pytest.raises(DamageError, match=f"{lost} is lost"):
            rig.repo.prune(grace=0, **options)
    rig.memory.objects.update(records)
    rig.repo.prune(grace=0)
    assert (rig.streamed(lost), is_sound(rig)) == (DATA, True)


@pytest.mark.parametrize("witness", WITNESSES)
def test_forgetting_a_lost_snapshot_accepts_the_loss(rig, snapshot, witness):
    lost = witness(rig, snapshot).id
    take(rig, "snapshots/")
    rig.repo.forget(lost, dry_run=True)
    with pytest.raises(NoSnapshotError):
        rig.repo.forget([lost, "0" * 32])
    assert not rig.repo.verify().ok
    assert [each.id for each in rig.repo.forget(lost[:8])] == [lost]
    assert rig.repo.verify().ok
    rig.memory.skew += 3600  # a lease without its snapshot looks like a running backup
    rig.repo.prune()
    assert rig.memory.names(("data/", "meta/", "marks/")) == []


def test_a_snapshot_that_is_lost_under_a_prune_is_not_dropped(rig, snapshot):
    records = {}

    def lose(verb, name):
        if verb == "put" and name.endswith("/plan"):
            records.update(take(rig, "snapshots/"))

    rig.store.before = lose
    with pytest.raises(DamageError, match="is lost"):
        rig.repo.prune()
    assert not rig.repo.verify().ok
    rig.memory.objects.update(records)
    assert rig.streamed("disk") == DATA


def test_a_pin_that_lands_after_its_snapshot_was_pruned_is_no_loss(rig, snapshot):
    rig.repo.forget(snapshot)
    rig.repo.prune(grace=0)
    put_mark(rig.inside(), snapshot.id, Mark(1), "pinned")
    assert rig.repo.verify().ok
    rig.repo.prune()


def test_a_checkpoint_that_is_gone_is_no_loss(rig, snapshot):
    repo = rig.inside()
    lease = Lease(repo, "stopped")
    lease.begin(lambda _: (None, time.time_ns()))
    record = repo.read_record(*rig.memory.names("snapshots/"), dict)
    repo.write_record(lease.key.object_name, record | {"partial": True})
    rig.repo.prune()
    assert take(rig, lease.key.object_name)
    assert rig.repo.verify().ok
    rig.repo.prune()


def test_a_fence_that_a_verdict_spared_is_no_loss(rig, snapshot):
    lease = Lease(rig.inside(), "stopped")
    lease.begin(lambda _: (None, time.time_ns()))
    lease.fence()
    HandPrune(rig).plan(1)
    rig.memory.flip(*rig.memory.names("prunes/"), 20)
    await_verdict(rig.inside())
    assert lease.key.id in look(rig.inside()).verdict.stay
    take(rig, lease.key.object_name)
    assert repair(rig).ok


def test_what_a_full_store_made_a_prune_delete_first_is_no_loss(rig, snapshot):
    big = rig.backup(SparseVolume.of(noise(200 * BLOCK, 1)), "big").snapshot
    rig.repo.prune()
    rig.repo.forget(big)
    rig.memory.quota = rig.memory.size() - 150 * BLOCK
    assert rig.repo.prune(exclusive=True, grace=0).packs_deleted
    assert rig.repo.verify().ok


@pytest.mark.parametrize("backed_up_since", [False, True])
@pytest.mark.parametrize("left", [0, 1])
def test_repair_replaces_lost_prune_records(rig, snapshot, left, backed_up_since):
    pruned = rig.backup(SparseVolume.of(noise(BLOCK, 1)), "pruned").snapshot
    rig.repo.prune()
    first = take(rig, "prunes/")
    rig.memory.objects.update(first)
    rig.repo.forget(pruned)
    rig.repo.prune(grace=0)
    if backed_up_since:
        rig.backup(SparseVolume.of(DATA))
    ids = rig.ids()
    take(rig, "prunes/")
    rig.memory.objects.update(first if left else {})
    with pytest.raises(DamageError, match=r"prunes/ are lost.*blockhaul repair"):
        rig.repo.prune()
    assert ["prunes/ are lost" in each for each in rig.repo.verify().problems] == [True]
    assert repair(rig).ok
    assert look(rig.inside()).number > 2
    rig.repo.prune(grace=0)
    assert (rig.ids(), is_sound(rig)) == (ids, True)


def test_new_prune_records_wait_for_a_backup_that_began_without_any(rig, snapshot, monkeypatch):
    def pass_time(job, seconds):
        rig.memory.skew += 3600

    monkeypatch.setattr("blockhaul.runtime.job.Job.sleep", pass_time)
    rig.repo.prune()
    take(rig, "prunes/")
    Lease(rig.inside(), "running").begin(lambda _: (None, time.time_ns()))
    assert "waiting for the backup of running" in "".join(repair(rig).warnings)
