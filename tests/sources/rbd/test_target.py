"""Restoring to a new image, and over one that exists."""

import signal

import pytest

from blockhaul import BusyError, StoreError, UsageError, VolumeError
from blockhaul.runtime.buffers import GIB, MIB
from tests.sources.contract import BLOCK, tracking
from tests.sources.rbd.disks import RbdDisk
from tests.support.volumes import PlainSource, SparseVolume, noise

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ceph")]

CONTENT = noise(MIB, 1) + bytes(6 * MIB) + noise(MIB + 4097, 2)

_KILLED_AT_A_WRITE = """
import os, sys
from blockhaul.cli.main import main
from blockhaul.volumes.rbd.image import Image
write = Image.write
def die(*arguments):
    write(*arguments)
    os.kill(os.getpid(), 9)
Image.write = die
main(sys.argv[1:])
"""


@pytest.fixture
def snapshot(site):
    return site.repo.backup(PlainSource(SparseVolume.of(CONTENT))).snapshot


@pytest.fixture
def new(ceph, namespace):
    return RbdDisk(ceph, namespace, "-a b,'é")


def content(disk):
    return disk.read(0, disk.call("size"))


def test_a_new_image_is_thin_and_has_its_name_only_when_it_is_whole(site, new, ceph):
    model, seen = SparseVolume(100 * GIB + 1, {50 * GIB: CONTENT}), []
    snapshot = site.repo.backup(PlainSource(model)).snapshot
    site.store.once("before", "get", "data/", lambda _: seen.extend(new.neighbours()))
    site.repo.restore(snapshot, new.locator)
    assert (len(seen), new.name in seen, new.neighbours()) == (1, False, [new.name])
    assert (new.call("size"), new.read(50 * GIB, len(CONTENT))) == (model.size, CONTENT)
    again = site.repo.backup(new.locator)
    assert again.snapshot.members[0].root == snapshot.members[0].root
    assert again.bytes_read <= 12 * MIB


def test_an_empty_volume_restores(site, new):
    site.repo.restore(site.repo.backup(PlainSource(SparseVolume(0))).snapshot, new.locator)
    assert new.call("size") == 0


def test_a_failed_restore_and_a_dry_run_leave_no_image(site, snapshot, new):
    def fail(_):
        raise StoreError("injected")

    assert site.repo.restore(snapshot, new.locator, dry_run=True).bytes_written
    assert not new.neighbours()
    site.store.once("before", "get", "data/", fail)
    with pytest.raises(StoreError, match="injected"):
        site.repo.restore(snapshot, new.locator)
    assert not new.neighbours()


def test_what_a_killed_restore_left_is_cleared_by_the_next(site, snapshot, new):
    killed = site.command("restore", snapshot.id, new.locator, python=("-c", _KILLED_AT_A_WRITE))
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert len(new.neighbours()) == 1
    assert "nothing fits" in site.command("backup", "--each", f"rbd:{new.place}/*").stderr
    site.repo.restore(snapshot, new.locator)
    assert (new.neighbours(), content(new)) == ([new.name], CONTENT)


def test_a_second_restore_to_a_new_name_leaves_the_first_alone(site, snapshot, new):
    def overlap(_):
        with pytest.raises(BusyError, match="another restore is creating"):
            site.repo.restore(snapshot, new.locator)
        overlaps.append(True)

    overlaps = []
    site.store.once("before", "get", "data/", overlap)
    site.repo.restore(snapshot, new.locator)
    assert (overlaps, content(new)) == ([True], CONTENT)


def test_an_image_that_took_the_name_meanwhile_is_not_replaced(site, snapshot, new):
    site.store.once("before", "get", "data/", lambda _: new.create(MIB))
    with pytest.raises(VolumeError, match="was made meanwhile"):
        site.repo.restore(snapshot, new.locator)
    assert (new.neighbours(), content(new)) == ([new.name], bytes(MIB))


@pytest.mark.parametrize(("size", "is_clone"), [(MIB, False), (12 * MIB, False), (12 * MIB, True)])
def test_an_image_that_exists_needs_overwrite_and_ends_up_exact(
    site, snapshot, ceph, size, is_clone
):
    disk = RbdDisk(ceph).create(size)
    disk.write(b"\xff" * size, 0)
    disk = RbdDisk(ceph).clone_of(disk) if is_clone else disk
    with pytest.raises(VolumeError, match="--overwrite"):
        site.repo.restore(snapshot, disk.locator)
    planned = site.repo.restore(snapshot, disk.locator, overwrite=True, dry_run=True)
    assert content(disk) == b"\xff" * size
    done = site.repo.restore(snapshot, disk.locator, overwrite=True)
    assert content(disk) == CONTENT
    assert (done.bytes_written, done.bytes_zeroed) == (planned.bytes_written, planned.bytes_zeroed)


def test_a_watched_image_is_refused_unless_forced(site, snapshot, disk):
    disk.call("hold")
    disk.write(b"guest", 0)
    for dry_run in (False, True):
        with pytest.raises(VolumeError, match=r"is open on 127\.0\.0\.1.*--force-in-use"):
            site.repo.restore(snapshot, disk.locator, overwrite=True, dry_run=dry_run)
    assert content(disk) == b"guest".ljust(disk.size, b"\0")
    site.repo.restore(snapshot, disk.locator, overwrite=True, force_in_use=True)
    disk.call("release")
    assert content(disk) == CONTENT


def test_a_dry_rollback_uses_the_tracking_and_changes_nothing(site, volume):
    snapshot = site.backup(volume).snapshot
    volume.write(noise(BLOCK, 3), 2 * MIB)
    volume.resize(20 * MIB)
    result = site.repo.restore(snapshot, volume.disk.locator, overwrite=True, dry_run=True)
    assert (tracking(result), result.bytes_written) == ("used", BLOCK)
    assert content(volume.disk) == volume.model.bytes()


def test_a_snapshot_is_no_target(site, snapshot, disk):
    with pytest.raises(UsageError, match=f"restore to {disk.locator}$"):
        site.repo.restore(snapshot, f"{disk.locator}@s", overwrite=True)
