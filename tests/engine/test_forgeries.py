"""Whoever may only add what a backup adds, even with a key, cannot make a prune drop data."""

import contextlib
import dataclasses

import msgspec
import pytest

from blockhaul import DamageError
from blockhaul.repository.leases import LeaseRecord
from blockhaul.repository.snapshots import Fence, SnapshotKey, SnapshotRecord
from tests.support.rig import BLOCK
from tests.support.volumes import SparseVolume, noise

EMPTY = SnapshotRecord("forged", "host", "source", [], None, [], {}, b"")
VOLUME = SparseVolume.of(noise(8 * BLOCK))


def test_a_packs_name_in_another_directory_does_not_outdate_the_pack(rig):
    snapshot = rig.backup(VOLUME).snapshot
    [name] = rig.memory.names("data/")
    elsewhere = "data/00" if name.startswith("data/ff") else "data/ff"
    rig.memory.put(elsewhere + name[len(elsewhere) :], rig.memory.get(name))
    rig.repo.prune(grace=0)
    assert rig.restored(snapshot) == VOLUME.content()


@pytest.mark.parametrize("target", ["keys/{key}.removed", "marks/{snapshot}/1", "anything"])
def test_a_lease_cannot_have_a_prune_write_under_a_name_of_its_choice(rig, target):
    [key] = rig.repo.keys()
    target = target.format(key=key.id, snapshot=rig.backup(VOLUME).snapshot.id)
    rig.inside().write_record(f"leases/0/{'0' * 32}", LeaseRecord(target, "host", "disk"))
    rig.repo.abandon("disk")
    with contextlib.suppress(DamageError):
        rig.repo.prune(grace=0, dead_after=0)
    assert target not in rig.memory.objects


@pytest.mark.parametrize(
    "record",
    [EMPTY, msgspec.structs.replace(EMPTY, partial=True), Fence()],
    ids=["snapshot", "checkpoint", "fence"],
)
def test_an_object_with_the_id_of_a_running_backup_does_not_pass_for_its_snapshot(rig, record):
    def forge_and_prune(name):
        twin = SnapshotKey("0" * 32, 1, 0, name[-32:])
        rig.inside().write_record(twin.object_name, record)
        later = dataclasses.replace(twin, time=2, id="1" * 32)  # it makes a checkpoint spent
        rig.inside().write_record(later.object_name, EMPTY)
        rig.repo.prune(grace=0)

    rig.store.once("before", "put", "snapshots/", forge_and_prune)
    rig.backup(VOLUME)
    rig.repo.prune(grace=0)
    assert rig.restored("disk") == VOLUME.content()
