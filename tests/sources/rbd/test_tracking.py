"""What users do to images between backups, and during them. No backup may be wrong."""

import random
import struct

import pytest

from blockhaul import Request, UntrackedError, VolumeError, open_source
from blockhaul.runtime.buffers import GIB, KIB, MIB, allocate
from blockhaul.volumes.rbd.diffs import Differ
from blockhaul.volumes.rbd.image import Image
from tests.sources.contract import BLOCK, SPOT_CHECK, Mirrored, tracking
from tests.sources.rbd.disks import (
    DEEP_FLATTEN,
    EXCLUSIVE_LOCK,
    FAST_DIFF,
    LAYERING,
    NON_PRIMARY,
    OBJECT_MAP,
    RbdDisk,
)
from tests.support.volumes import SparseVolume, noise

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ceph")]

WITH_MAPS = LAYERING | EXCLUSIVE_LOCK | OBJECT_MAP | FAST_DIFF


@pytest.fixture
def no_spot_check(monkeypatch):
    """On a small disk it would hide a change that the diff missed."""
    monkeypatch.setattr("blockhaul.engine.tracking._choose_spots", lambda *_: [])


@pytest.fixture
def parent(ceph):
    disk = RbdDisk(ceph).create()
    disk.write(b"\xaa" * 8 * MIB, 0)
    return disk


def cloned(parent, **options):
    volume = Mirrored(RbdDisk(parent.ceph).clone_of(parent, **options))
    volume.model = SparseVolume(parent.size, {0: parent.read(0, parent.size)})
    return volume


def at(volume, snapshot):
    """The disk as it is now, under a new snapshot of the user's."""
    volume.disk.call("create_snap", snapshot)
    frozen = Mirrored(RbdDisk(volume.disk.ceph, volume.disk.place, volume.disk.name))
    frozen.disk.locator += f"@{snapshot}"
    frozen.model = volume.model.copy()
    return frozen


def roll_back(volume, frozen):
    volume.disk.call("rollback_to_snap", frozen.disk.locator.partition("@")[2])
    volume.model = frozen.model.copy()


def assert_reads_all_and_recovers(site, volume, reason):
    result = site.backup(volume)
    assert reason in tracking(result)
    assert any(f"because {tracking(result)}" in warning for warning in result.warnings)
    assert tracking(site.backup(volume)) == "used"
    assert len(volume.disk.leftovers()) == 1


def test_the_users_snapshots_are_used_in_turn_and_none_is_added_or_removed(site, volume):
    monday = at(volume, "monday")
    volume.write(noise(BLOCK, 1), 9 * MIB)
    tuesday = at(volume, "tuesday")
    volume.write(noise(BLOCK, 2), 10 * MIB)
    assert site.backup(monday).snapshot.name == volume.disk.locator
    volume.disk.call("rename_snap", "monday", "old")
    result = site.backup(tuesday)
    assert (tracking(result), result.bytes_new) == ("used", BLOCK)
    assert tracking(site.backup(tuesday)) == "used"
    monday.disk.locator = f"{volume.disk.locator}@old"
    assert "later RBD snapshot" in tracking(site.backup(monday))
    assert volume.disk.snapshots() == ["old", "tuesday"]
    assert tracking(site.backup(volume)) == "used"
    assert volume.disk.snapshots() == ["old", "tuesday", *volume.disk.leftovers()]


@pytest.mark.parametrize("is_recreated", [False, True])
def test_a_base_that_was_removed_or_recreated_is_not_trusted(site, volume, is_recreated):
    site.backup(volume)
    (base,) = volume.disk.leftovers()
    volume.write(noise(BLOCK, 1), 2 * MIB)
    volume.disk.call("remove_snap", base)
    if is_recreated:
        volume.disk.call("create_snap", base)
    assert_reads_all_and_recovers(site, volume, "has been removed")


def test_an_image_that_was_recreated_is_not_trusted(site, volume):
    site.backup(volume)
    (base,) = volume.disk.leftovers()
    volume.disk.remove()
    volume = Mirrored(volume.disk.create())
    volume.write(noise(BLOCK, 1), 2 * MIB)
    volume.disk.call("create_snap", base)
    assert_reads_all_and_recovers(site, volume, "made anew")


def test_a_renamed_image_keeps_its_tracking_under_the_old_name(site, volume):
    old, new = volume.disk, RbdDisk(volume.disk.ceph)
    site.backup(volume)
    old.ceph.call("rbd/", "rename", old.name, new.name)
    volume.disk = new
    assert tracking(site.backup(volume, name=old.locator)) == "used"


@pytest.mark.parametrize("removed", [[], ["second"], ["first", "second"]])
def test_a_rollback_to_before_the_base_is_seen_though_the_object_maps_hide_it(
    site, volume, removed, no_spot_check
):
    at(volume, "first")
    second = at(volume, "second")
    volume.write(noise(BLOCK, 1), 2 * MIB)
    volume.write(noise(BLOCK, 2), 12 * MIB)  # an object that the rollback removes
    site.backup(volume)
    roll_back(volume, second)
    for name in removed:
        volume.disk.call("remove_snap", name)
    result = site.backup(volume)
    assert (tracking(result), result.bytes_read) == ("used", BLOCK)


def test_a_range_that_was_cut_off_at_a_snapshot_and_grew_back_is_zeros(site, volume, no_spot_check):
    volume.write(noise(7 * MIB, 1), 9 * MIB)
    site.backup(volume)
    volume.resize(5 * MIB)
    at(volume, "small")
    volume.resize(16 * MIB)
    assert tracking(site.backup(volume)) == "used"


def test_each_size_in_a_chain_restores(site, ceph, no_spot_check):
    volume = Mirrored(RbdDisk(ceph).create(8 * MIB))
    volume.write(noise(8 * MIB), 0)
    site.backup(volume)
    for size in (12 * MIB, 6 * MIB + 511, 12 * MIB + 1):
        volume.resize(size)
        volume.write(noise(4097, size), size - 4097)
        assert tracking(site.backup(volume)) == "used"


def test_a_clone_holds_the_data_of_all_its_ancestors(site, parent):
    child = cloned(parent)
    child.write(noise(4 * KIB), 5 * MIB)
    child.write(noise(4 * KIB, 1), 13 * MIB)
    grandchild = cloned(child.disk, order=20)
    grandchild.zero(MIB, MIB, "discard")
    parent.call("remove_snap", child.disk.name)  # to the trash, where it lives on
    assert site.backup(child).bytes_read <= 10 * MIB
    assert site.backup(grandchild).bytes_read <= 10 * MIB


def test_a_clone_that_shrank_and_grew_back_has_lost_its_parents_data(site, parent, no_spot_check):
    volume = cloned(parent)
    site.backup(volume)
    volume.resize(3 * MIB)
    volume.resize(16 * MIB)
    assert tracking(site.backup(volume)) == "used"


@pytest.mark.parametrize("features", [WITH_MAPS, WITH_MAPS | DEEP_FLATTEN])
def test_a_flattened_clone_is_read_again(site, parent, features):
    volume = cloned(parent, features=features)
    site.backup(volume)
    volume.write(noise(BLOCK), 5 * MIB)
    volume.disk.call("flatten")
    assert_reads_all_and_recovers(site, volume, "flattened")


def test_an_invalid_object_map_gives_a_warning_and_an_exact_diff(site, volume, no_spot_check):
    disk = volume.disk
    site.backup(volume)
    disk.call("update_features", OBJECT_MAP | FAST_DIFF, False)
    volume.write(noise(4 * KIB, 1), 12 * MIB)
    disk.call("update_features", OBJECT_MAP | FAST_DIFF, True)
    result = site.backup(volume)
    assert (tracking(result), result.bytes_read) == ("used", BLOCK)
    assert any("rbd object-map rebuild" in warning for warning in result.warnings)


def test_a_comparison_reads_what_a_faulty_diff_calls_a_hole(site, volume, monkeypatch):
    volume.write(noise(BLOCK, 1), 9 * MIB)
    monkeypatch.setattr(Differ, "allocated", lambda *_: [(0, 8 * MIB)])
    snapshot = site.repo.backup(volume.disk.locator).snapshot
    (differing,) = site.repo.verify(snapshot, against=volume.disk.locator).differing
    assert differing.extents == ((9 * MIB, BLOCK),)


def test_the_snapshots_of_an_image_under_migration_are_left_alone(site, volume, ceph):
    site.backup(volume)
    volume.write(noise(BLOCK, 1), 9 * MIB)
    frozen = at(volume, "s")
    ceph.rbd("migration", "prepare", volume.disk.path)
    with pytest.raises(VolumeError, match="is being migrated"):
        site.repo.backup(volume.disk.locator)
    assert tracking(site.backup(frozen)) != "used"
    for step in ("execute", "commit"):
        ceph.call("rbd/", f"migration_{step}", volume.disk.name)
    site.backup(volume)
    assert len(volume.disk.leftovers()) == 1


def test_a_snapshot_whose_data_rbd_mirror_is_still_copying_is_refused(site, ceph):
    """The header is changed by the calls that rbd-mirror makes, in its order."""
    volume = Mirrored(RbdDisk(ceph).create(features=LAYERING))
    volume.write(noise(BLOCK), 0)
    frozen, header = at(volume, "nightly"), f"rbd/rbd_header.{volume.disk.call('id')}"
    later = volume.disk.call("list_snaps")[0]["id"] + 1
    incomplete = struct.pack("<IB?III", 3, 2, False, 0, 0, 0) + bytes(16)
    kind = struct.pack("<BBI", 1, 1, len(incomplete)) + incomplete
    for method, question in [
        ("set_features", struct.pack("<QQ", NON_PRIMARY, NON_PRIMARY)),
        ("snapshot_add", struct.pack("<I7sQ", 7, b".mirror", later) + kind),
    ]:
        ceph.call(header, "execute", "rbd", method, question)
        with pytest.raises(VolumeError, match=r"has not copied all of .*@nightly"):
            site.repo.backup(frozen.disk.locator)
    done = struct.pack("<Q?Q", later, True, 0)
    ceph.call(header, "execute", "rbd", "mirror_image_snapshot_set_copy_progress", done)
    site.backup(frozen)


def test_a_clone_with_an_encryption_key_of_its_own_is_refused(site, parent):
    volume = cloned(parent)
    volume.write(b"LUKS\xba\xbe\0\2", 0)  # as a guest's own encryption begins
    site.backup(volume)
    volume.write(b"RBDL", 0)  # as `rbd encryption format` leaves a clone
    with pytest.raises(VolumeError, match="could not be decrypted; run `rbd flatten`"):
        site.repo.backup(volume.disk.locator)
    assert len(volume.disk.leftovers()) == 1


def test_a_large_thin_image_costs_only_its_objects(site, ceph, monkeypatch):
    def diff(image, since, start, end, *, whole_objects):
        asked.append(0 if whole_objects else end - start)
        return real(image, since, start, end, whole_objects=whole_objects)

    real, asked = Image.diff, []
    monkeypatch.setattr(Image, "diff", diff)
    volume = Mirrored(RbdDisk(ceph).create(1024 * GIB))
    for offset in (0, 300 * GIB, 1024 * GIB - 4 * MIB):
        volume.write(noise(BLOCK, offset), offset)
    assert site.backup(volume).bytes_read == 3 * BLOCK
    assert sorted(asked) == [0, *[4 * MIB] * 3]
    asked.clear()
    volume.write(noise(4 * KIB), 300 * GIB + 4 * KIB)
    volume.zero(0, 4 * MIB, "discard")
    assert site.backup(volume).bytes_read <= BLOCK + SPOT_CHECK
    assert sorted(asked) == [0, *[4 * MIB] * 2]


def test_a_guest_that_holds_the_lock_takes_the_snapshot_and_goes_on(site, volume):
    disk, watchers = volume.disk, []
    disk.call("hold")
    volume.write(noise(BLOCK, 1), 0)
    site.store.once(
        "after", "put", "leases/", lambda _: watchers.extend(disk.call("watchers_list"))
    )
    site.backup(volume)
    volume.write(noise(BLOCK, 2), 0)
    assert tracking(site.backup(volume)) == "used"
    assert disk.call("is_exclusive_lock_owner")
    assert len(watchers) == 1  # the guest, and not the backup
    disk.call("release")


def test_a_snapshot_that_is_removed_while_it_is_read_fails_the_backup(site, volume):
    def remove(_):
        volume.disk.call("remove_snap", *volume.disk.leftovers())

    site.store.once("after", "put", "leases/", remove)
    with pytest.raises(VolumeError, match="removed or renamed while it was read"):
        site.repo.backup(volume.disk.locator)
    assert not site.repo.snapshots()


def test_a_clone_that_loses_its_parent_while_it_is_read_fails_the_backup(site, parent):
    volume, request = cloned(parent), Request("0" * 16, pytest.fail)
    source = open_source(volume.disk.locator)
    with source.claim(request), source.capture(request) as capture:
        volume.disk.call("flatten")
        parent.remove()
        with pytest.raises(VolumeError, match="flattened while it was read"):
            capture.volumes[0].volume.read_into(allocate(BLOCK), 0)


def test_a_base_that_is_removed_during_the_backup_is_not_trusted(site, volume):
    site.backup(volume)
    (base,) = volume.disk.leftovers()
    volume.write(noise(BLOCK, 1), 2 * MIB)
    site.store.once("after", "put", "leases/", lambda _: volume.disk.call("remove_snap", base))
    assert_reads_all_and_recovers(site, volume, "has been removed")


def test_a_snapshot_of_ours_that_cannot_be_removed_is_a_warning(site, volume):
    site.backup(volume)
    (base,) = volume.disk.leftovers()
    volume.disk.call("protect_snap", base)
    assert any("rbd snap unprotect" in warning for warning in site.backup(volume).warnings)
    volume.disk.call("unprotect_snap", base)
    assert tracking(site.backup(volume)) == "used"
    assert len(volume.disk.leftovers()) == 1


def test_text_that_is_no_token_of_the_image_is_refused(disk):
    source, request = open_source(disk.locator), Request("0" * 16, pytest.fail)
    with source.claim(request), source.capture(request) as capture:
        (captured,) = capture.volumes
        assert not captured.changes_since(captured.token)
        for text in ("", "rbd", captured.token + " 1", captured.token.replace("/", "/1")):
            with pytest.raises(UntrackedError):
                captured.changes_since(text)


@pytest.mark.parametrize(("kind", "seed"), [("image", 1), ("clone", 2)])
def test_after_any_snapshots_and_rollbacks_a_backup_is_right(
    site, ceph, parent, kind, seed, no_spot_check
):
    is_clone = kind == "clone"
    volume = cloned(parent, order=20) if is_clone else Mirrored(RbdDisk(ceph).create(order=20))
    rng, kept = random.Random(seed), []
    site.backup(volume)
    for turn in range(10):
        for step in range(rng.randint(1, 6)):
            action = rng.choice(["change"] * 4 + ["take", "take", "remove", "roll back"])
            if action == "take":
                kept.append(at(volume, f"{turn}.{step}"))
            elif action == "remove" and kept:
                gone = kept.pop(rng.randrange(len(kept)))
                volume.disk.call("remove_snap", gone.disk.locator.partition("@")[2])
            elif action == "roll back" and kept:
                roll_back(volume, rng.choice(kept))
            else:
                volume.change_at_random(rng)
        assert tracking(site.backup(volume)) == "used"
