"""What only a running QEMU can do to a backup."""

import json
import os
import socket

import pytest

from blockhaul import CancelledError, UsageError, VolumeError, open_source
from blockhaul.runtime.buffers import GIB, MIB
from blockhaul.volumes.qemu import qmp
from blockhaul.volumes.source import Request
from tests.sources.contract import BLOCK, Mirrored, tracking
from tests.sources.qmp.disks import (
    GuestDisk,
    during,
    filled,
)
from tests.support.programs import unavailable
from tests.support.qemu import bitmaps_in, blockdev, qemu_img
from tests.support.volumes import SparseVolume, noise

slow = pytest.mark.slow


def test_the_identity_names_the_host_the_absolute_socket_and_the_node(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    start = f"{os.uname().nodename}:qmp:{tmp_path}"
    assert open_source("qmp:a#b/qmp#disk").identity == f"{start}/a#b/qmp#disk"
    assert open_source("qmp:qmp##block12").identity == f"{start}/qmp##block12"


@pytest.mark.parametrize("locator", ["qmp:", "qmp:socket", "qmp:socket#", "qmp:#disk"])
def test_a_locator_without_a_socket_or_a_disk_is_wrong_usage(locator):
    with pytest.raises(UsageError, match="write qmp:SOCKET#NODE"):
        open_source(locator)


def test_a_missing_socket_is_explained(site, tmp_path):
    with pytest.raises(VolumeError, match="check the path, and that the VM runs"):
        site.repo.backup(f"qmp:{tmp_path}/none#disk")


def test_a_wrong_node_is_answered_with_the_right_ones(site, disk):
    with pytest.raises(VolumeError, match="give one of: vda, disk"):
        site.repo.backup(f"{disk.locator}2")


def test_a_human_monitor_is_told_from_qmp(site, start):
    disk = start(more=["-monitor", "unix:human,server=on,wait=off"])
    with pytest.raises(VolumeError, match="does not speak QMP"):
        site.repo.backup(f"qmp:{disk.folder}/human#disk")


def test_the_wait_for_an_occupied_socket_ends(site, disk, monkeypatch):
    def cancel(seconds):
        raise CancelledError("stop")

    with qmp.session(str(disk.qemu.socket)):
        with (
            pytest.raises(CancelledError),
            open_source(disk.locator).claim(Request(None, print, sleep=cancel)),
        ):
            pass
        monkeypatch.setattr(qmp, "GREETING_TIMEOUT", 0.2)
        with pytest.raises(VolumeError, match="give QEMU another -qmp socket"):
            site.repo.backup(disk.locator)


@pytest.mark.parametrize("value", ["lots", "-1", "1", "9" * 5000], ids=range(4))
def test_a_wrong_scratch_limit_is_wrong_usage(site, monkeypatch, value):
    monkeypatch.setenv("BLOCKHAUL_SCRATCH_MIB", value)
    with pytest.raises(UsageError, match="BLOCKHAUL_SCRATCH_MIB"):
        site.repo.backup("qmp:socket#disk")


def test_a_bitmap_outlives_a_clean_restart(site, volume):
    site.backup(volume)
    volume.write(noise(BLOCK, 1), 2 * MIB)
    volume.disk.qemu.quit()
    volume.disk.qemu.start()
    assert tracking(site.backup(volume)) == "used"


@pytest.mark.slow
def test_after_qemu_is_killed_all_is_read_and_a_new_bitmap_is_started(site, volume):
    qemu = volume.disk.qemu
    for reason in ("its bitmap is missing", "its bitmap is inconsistent"):
        site.backup(volume)
        if "inconsistent" in reason:  # only a bitmap that was stored once is in the image
            qemu.quit()
            qemu.start()
        volume.write(noise(BLOCK, len(reason)), 2 * MIB)
        volume.disk.io("flush")
        qemu.kill()
        qemu.start()
        assert tracking(site.backup(volume)).startswith(reason)
    assert tracking(site.backup(volume)) == "used"
    assert len(volume.disk.leftovers()) == 1


@slow
@pytest.mark.parametrize(("how", "reason"), [("disable", "disabled"), ("remove", "missing")])
def test_a_bitmap_that_was_tampered_with_is_not_used(site, volume, how, reason):
    site.backup(volume)
    (name,) = volume.disk.leftovers()
    volume.disk.qemu.call(f"block-dirty-bitmap-{how}", {"node": "disk", "name": name})
    volume.write(noise(BLOCK, 1), 12 * MIB)
    assert tracking(site.backup(volume)) == f"its bitmap is {reason}"


@slow
@pytest.mark.parametrize("options", [{"kind": "raw"}, {"create": ["-o", "compat=0.10"]}])
def test_a_disk_that_stores_no_bitmaps_is_tracked_until_qemu_restarts(site, start, options):
    volume = filled(start(**options))
    site.backup(volume)
    assert tracking(site.backup(volume)) == "used"
    volume.disk.qemu.quit()
    volume.disk.qemu.start()
    assert "after QEMU restarts" in tracking(site.backup(volume))


@slow
def test_an_internal_snapshot_that_was_applied_is_not_missed(site, volume):
    disk = volume.disk
    disk.qemu.call("blockdev-snapshot-internal-sync", {"device": "disk", "name": "old"})
    old = volume.model.copy()
    volume.write(noise(BLOCK, 1), 12 * MIB)
    site.backup(volume)
    disk.qemu.quit()
    qemu_img("snapshot", "-a", "old", disk.image)
    qemu_img("snapshot", "-d", "old", disk.image)
    disk.qemu.start()
    volume.model = old
    assert "internal snapshots" in tracking(site.backup(volume))


@slow
def test_a_thin_overlay_is_read_with_its_backing_file_and_without_its_holes(site, start, tmp_path):
    class Large(GuestDisk):
        size = 100 * GIB

    (tmp_path / "base").write_bytes(noise(MIB, 7))
    volume = Mirrored(start(Large, create=["-b", "../base", "-F", "raw"]))
    volume.model.write(noise(MIB, 7), 0)
    volume.write(noise(MIB), 90 * GIB)
    during(site, lambda: volume.write(noise(MIB, 2), 90 * GIB))
    assert site.backup(volume).bytes_read == 2 * MIB
    assert tracking(site.backup(volume)) == "used"


@slow
def test_a_changed_medium_is_read_in_full(site, start, tmp_path):
    scsi = ["-device", "virtio-scsi-pci", "-device", "scsi-hd,id=vda,drive=slot,removable=on"]
    disk = start(arguments=["-drive", "if=none,id=slot,format=qcow2,file=image", *scsi])
    disk.device, disk.locator = "vda", f"qmp:{disk.qemu.socket}#slot"
    volume = filled(disk)
    site.backup(volume)
    assert tracking(site.backup(volume)) == "used"
    disk.qemu.quit()
    disk.qemu.argv[disk.qemu.argv.index(scsi[-1])] = "floppy,id=vda,drive=slot,drive-type=144"
    disk.qemu.argv[1:1] = ["-device", "isa-fdc"]
    disk.qemu.start()
    assert tracking(site.backup(volume)) == "used"
    qemu_img("create", "-f", "qcow2", tmp_path / "other", disk.size)
    change = {"id": "vda", "filename": str(tmp_path / "other"), "format": "qcow2"}

    def refused():
        with pytest.raises(VolumeError, match="is busy"):
            disk.qemu.call("blockdev-change-medium", change)

    during(site, refused)
    assert site.backup(volume).warnings == ()
    disk.qemu.call("blockdev-change-medium", change)
    volume.model = SparseVolume(disk.size)
    assert tracking(site.backup(volume)) == "its bitmap is missing"
    assert len(disk.leftovers()) == 1
    disk.qemu.call("eject", {"id": "vda"})
    with pytest.raises(VolumeError, match="has no medium"):
        site.backup(volume)


@slow
@pytest.mark.parametrize("kind", ["iothread", "shared", "read-only", "throttled"])
def test_a_disk_is_held_however_it_is_attached(site, start, tmp_path, kind):
    node = blockdev("disk", tmp_path / "vm/image")
    device, more = "virtio-blk-pci,drive=disk,id=vda", []
    if kind == "iothread":
        device, more = f"{device},iothread=io", ["-object", "iothread,id=io"]
    elif kind == "shared":
        device += ",share-rw=on"
        more = ["-device", "virtio-blk-pci,drive=disk,share-rw=on"]
    elif kind == "throttled":
        node = {"driver": "throttle", "node-name": "top", "throttle-group": "g", "file": node}
        device, more = device.replace("disk", "top"), ["-object", "throttle-group,id=g"]
    node["read-only"] = kind == "read-only"
    disk = start(arguments=["--blockdev", json.dumps(node), "-device", device, *more])
    disk.locator = f"qmp:{disk.qemu.socket}#vda"
    volume = Mirrored(disk) if kind == "read-only" else filled(disk)
    if kind != "read-only":
        during(site, lambda: (volume.write(noise(2 * MIB, 1), 0), volume.zero(3 * MIB, MIB)))
    assert site.backup(volume).warnings == ()
    assert tracking(site.backup(volume)) == "used"
    assert len(disk.leftovers()) == 1


@slow
def test_qemu_may_run_as_a_user_who_cannot_enter_the_scratch_directory(site, start, tmp_path):
    if os.geteuid():
        unavailable("it takes root to run QEMU as another user")
    (tmp_path / "scratch").chmod(0o700)
    disk = start(more=["-runas", "65534:65534"])
    assert "Uid:\t65534" in open(f"/proc/{disk.qemu.process.pid}/status").read()  # noqa: SIM115
    volume = Mirrored(disk)

    def write(byte):
        disk.io(f"write -P {byte} 1M 1M")
        volume.model.write(bytes([byte]) * MIB, MIB)

    write(1)
    during(site, lambda: write(2))
    site.backup(volume)
    assert tracking(site.backup(volume)) == "used"
    assert len(disk.leftovers()) == 1


@slow
def test_the_users_nbd_server_is_used_once_it_is_named_and_is_left_running(
    site, volume, monkeypatch
):
    disk = volume.disk
    disk.qemu.call("nbd-server-start", {"addr": {"type": "unix", "data": {"path": "nbd"}}})
    with pytest.raises(VolumeError, match="set BLOCKHAUL_QEMU_NBD"):
        site.backup(volume)
    assert disk.leftovers() == []
    monkeypatch.setenv("BLOCKHAUL_QEMU_NBD", str(disk.folder / "nbd"))
    site.backup(volume)
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(str(disk.folder / "nbd"))
        assert client.recv(8) == b"NBDMAGIC"


@slow
def test_a_vm_that_was_shut_down_is_rolled_back_through_its_image(site, volume):
    disk = volume.disk
    wanted, old = site.backup(volume).snapshot, volume.model.copy()
    volume.write(noise(BLOCK, 1), 2 * MIB)
    disk.qemu.quit()
    assert len(bitmaps_in(disk.image)) == 1
    result = site.repo.restore(wanted, f"qcow2:{disk.image}", overwrite=True)
    assert (tracking(result), result.bytes_written) == ("used", BLOCK)
    disk.qemu.start()
    volume.model = old
    assert tracking(site.backup(volume)) == "used"
