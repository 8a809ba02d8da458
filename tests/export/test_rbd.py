"""Disks on a real Ceph cluster."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from blockhaul import VolumeError, open_disk
from blockhaul.runtime.buffers import MIB
from tests.export.disks import Heard, by_extents, read, write
from tests.export.test_live_restore import change, copy_cut_off, rig  # noqa: F401
from tests.sources.rbd.conftest import running_ceph  # noqa: F401
from tests.sources.rbd.disks import LAYERING, RbdDisk
from tests.support.volumes import noise

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("export-rbd")]


@pytest.fixture
def image(ceph):
    return RbdDisk(ceph)


@pytest.mark.parametrize(("features", "rounds"), [({"features": LAYERING}, 50), ({}, 3)])
def test_compare_and_write_is_atomic_across_gateways(image, features, rounds):
    def count(disk):
        for _ in range(rounds):
            while True:
                old = read(disk, 512, 512)
                new = (int.from_bytes(old) + 1).to_bytes(512)
                if disk.compare_and_write(memoryview(old), memoryview(new), 512):
                    break

    image.create(**features)
    with (
        open_disk(image.locator, writable=True) as first,
        open_disk(image.locator, writable=True, observer=(heard := Heard())) as second,
        ThreadPoolExecutor(4) as threads,
    ):
        assert first.identity == second.identity
        list(threads.map(count, [first, second] * 2))
    assert int.from_bytes(image.read(512, 512)) == 4 * rounds
    assert "is also open" in heard
    assert ("exclusive-lock" in heard) == (not features)


def test_compare_and_write_sees_a_clones_parent_and_refuses_to_span_objects(image):
    image.create().write(old := noise(512), 512)
    clone, new = RbdDisk(image.ceph).clone_of(image), memoryview(noise(512, 1))
    with open_disk(clone.locator, writable=True) as disk:
        assert not disk.compare_and_write(memoryview(bytes(512)), new, 512)
        assert read(disk, 512, 512) == old
        assert disk.compare_and_write(memoryview(old), new, 512)
        with pytest.raises(VolumeError, match="in one step"):
            disk.compare_and_write(memoryview(bytes(512)), new, 4 * MIB - 256)
    assert (image.read(512, 512), clone.read(512, 512)) == (old, new)


def test_a_read_only_image_shows_later_writes_and_its_snapshot_does_not(image):
    image.create().write(b"first", 0)
    image.call("create_snap", "then")
    with open_disk(image.locator) as head, open_disk(f"{image.locator}@then") as then:
        assert by_extents(head) == by_extents(then)
        image.write(b"later", 8 * MIB)
        assert by_extents(head) == image.read(0, image.size) != by_extents(then)
        assert sum(extent.length for extent in then.extents(0, then.size)) <= 4 * MIB
    with open_disk(image.locator, writable=True) as writable:
        write(0, b"mine", writable)
        assert writable.identity == head.identity != then.identity
    assert image.read(0, 5) == b"minet"
    assert image.snapshots() == ["then"]


def test_a_live_restore_fills_a_new_image_across_a_restart(image, rig):  # noqa: F811
    with copy_cut_off(rig), rig.disk(image.locator) as opened:
        change(opened.disk, rig.model, 0)
    with rig.disk(image.locator) as opened:
        change(opened.disk, rig.model, 1)
        assert opened.restore.wait(60)
    assert image.read(0, rig.model.size) == rig.model.bytes()
    image.remove()
    image.create()
    with pytest.raises(VolumeError, match="start anew"), rig.disk(image.locator):
        pass
    assert image.call("size") == image.size
