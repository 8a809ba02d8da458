"""Whoever may only add what a backup adds, even with a key, cannot make a prune drop data."""

import contextlib
import dataclasses

import msgspec
import pytest

from blockhaul import DamageError, Keep
from blockhaul.repository.index_files import list_index
from blockhaul.repository.leases import LeaseRecord
from blockhaul.repository.prunes import look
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


def forge(rig, record, id_, time=1):
    """Under the name `forged`. Returns the object's name."""
    key = SnapshotKey(rig.inside().name_tag("forged"), time, 0, id_)
    rig.inside().write_record(key.object_name, record)
    return key.object_name


@pytest.mark.parametrize("partial", [False, True], ids=["keep-rule", "abandon"])
def test_forgetting_a_forgery_does_not_drop_the_snapshot_whose_id_it_took(rig, partial):
    snapshot = rig.backup(VOLUME).snapshot
    name = forge(rig, msgspec.structs.replace(EMPTY, partial=partial), snapshot.id)
    forge(rig, EMPTY, "1" * 32, time=2)
    if partial:
        rig.repo.abandon("forged")
    else:
        rig.repo.forget_by_rules(Keep(last=1), names="forged")
    assert any(name in warning for warning in rig.repo.prune(grace=0).warnings)
    rig.memory.delete(name)
    rig.repo.undo_forget([snapshot.id])
    assert rig.restored(snapshot) == VOLUME.content()


def test_forgetting_a_forgery_does_not_drop_the_running_backup_whose_id_it_took(rig):
    forged = []

    def forge_forget_and_prune(name):
        forged.append(forge(rig, EMPTY, name[-32:]))
        rig.repo.forget([name[-32:]])
        rig.repo.prune(grace=0)

    rig.store.once("before", "put", "snapshots/", forge_forget_and_prune)
    snapshot = rig.backup(VOLUME).snapshot
    rig.repo.prune(grace=0)
    rig.memory.delete(*forged)
    rig.repo.undo_forget([snapshot.id])
    assert rig.restored(snapshot) == VOLUME.content()


def test_an_id_that_two_objects_have_is_explained(rig):
    snapshot = rig.backup(VOLUME).snapshot
    name = forge(rig, EMPTY, snapshot.id)
    with pytest.raises(DamageError, match=f"forged.*{name}"):
        rig.repo.forget([snapshot.id])


def test_a_packs_name_in_the_other_area_does_not_make_the_pack_seem_dead(rig):
    rig.backup(VOLUME)
    [name] = rig.memory.names("data/")
    rig.memory.put(name.replace("data/", "meta/"), b"forged")
    rig.repo.prune(grace=0)
    assert [file.count for file, _ in list_index(rig.inside())] == [8]


def test_a_forged_prune_number_does_not_have_repair_use_up_the_numbers(rig):
    rig.memory.put(f"leases/9999999997/{'0' * 32}", b"forged")
    with pytest.raises(DamageError, match="forged"):
        rig.repo.repair()
    assert look(rig.inside()).number == 0
