"""What only a running QEMU can do to a backup."""

import json
import os
import random
import signal
import socket
import subprocess
import sys
import threading

import pytest

from blockhaul import BusyError, CancelledError, UsageError, VolumeError, open_source
from blockhaul.runtime.buffers import GIB, KIB, MIB
from blockhaul.volumes.qemu import qmp
from blockhaul.volumes.source import Request
from tests.sources.contract import BLOCK, Mirrored, Site, tracking
from tests.sources.qmp.disks import KILLED_WITH_ITS_GUARD, DaemonDisk, GuestDisk, during, fill
from tests.support.devices import tmpfs
from tests.support.programs import unavailable
from tests.support.qemu import bitmaps_in, blockdev, qemu_img, until
from tests.support.volumes import SparseVolume, noise

slow = pytest.mark.slow
both_ways = pytest.mark.parametrize("make", [GuestDisk, DaemonDisk])


def filled(disk, size=5 * MIB):
    volume = Mirrored(disk)
    volume.write(noise(size), MIB)
    return volume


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
    during(site, lambda: disk.qemu.call("blockdev-change-medium", change))
    assert site.backup(volume).warnings == ()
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
@both_ways
def test_backups_of_a_guest_that_keeps_writing_are_each_of_one_instant(site, start, make):
    """The guest numbers its writes, so the last one in a backup says what all else must be."""
    disk, rng, stop = start(make), random.Random(1), threading.Event()
    places = []

    def keep_writing():
        while not stop.is_set():
            places.append(rng.randrange(64) * 192 * KIB)
            disk.write(len(places).to_bytes(4) * KIB, places[-1])

    writer = threading.Thread(target=keep_writing)
    writer.start()
    try:
        until(lambda: len(places) > 20)
        results = [site.repo.backup(disk.locator) for _ in range(8)]
    finally:
        stop.set()
        writer.join()
    lasts = set()
    for result in results:
        site.repo.restore(result.snapshot, restored := SparseVolume(disk.size), overwrite=True)
        content = restored.bytes()
        found = {place: int.from_bytes(content[place : place + 4]) for place in set(places)}
        lasts.add(last := max(found.values()))
        expected = {place: number for number, place in enumerate(places[:last], 1)}
        assert {place: number for place, number in found.items() if number} == expected
    assert len(lasts) > 1
    assert {tracking(result) for result in results[1:]} == {"used"}


@slow
@both_ways
def test_too_little_scratch_space_fails_the_backup_and_spares_the_guest(
    site, start, make, monkeypatch
):
    volume = filled(start(make), 14 * MIB)
    site.backup(volume)
    kept = volume.disk.leftovers()
    monkeypatch.setenv("BLOCKHAUL_SCRATCH_MIB", "8")

    def overwrite():
        volume.write(noise(14 * MIB, 1), MIB)
        until(lambda: not any("view" in name for name in volume.disk.leftovers()))

    during(site, overwrite)
    with pytest.raises(VolumeError, match="overwrote more during the backup than the 8 MiB"):
        site.backup(volume)
    assert volume.disk.leftovers() == kept
    assert tracking(site.backup(volume)) == "used"


@slow
def test_qemu_enforces_the_scratch_limit_while_we_cannot_reach_it(site, start, monkeypatch):
    volume = filled(start(), 14 * MIB)
    monkeypatch.setenv("BLOCKHAUL_SCRATCH_MIB", "8")
    source, request = open_source(volume.disk.locator), Request(None, pytest.fail)
    with (
        source.claim(request),
        source.capture(request) as capture,
        qmp.session(str(volume.disk.qemu.socket)),
    ):
        held = capture.volumes[0].volume
        volume.write(noise(14 * MIB, 1), MIB)
        with pytest.raises(VolumeError, match="the 8 MiB"):
            held.read_into(memoryview(bytearray(MIB)), 14 * MIB)
        with pytest.raises(VolumeError, match="the 8 MiB"):
            list(held.extents(0, held.size))
    site.backup(volume)


@slow
def test_a_scratch_filesystem_that_fills_at_once_fails_no_write_of_the_guest(
    site, volume, tmp_path, monkeypatch
):
    def fill_and_write():
        with qmp.session(str(volume.disk.qemu.socket)):  # keeps the watchdog out
            fill(small)
            volume.write(noise(4 * MIB, 1), MIB)

    with tmpfs(tmp_path / "small", "32M") as small:
        monkeypatch.setenv("BLOCKHAUL_SCRATCH_DIR", str(small))
        during(site, fill_and_write)
        with pytest.raises(VolumeError, match="is nearly full"):
            site.backup(volume)
        (small / "filler").unlink()
        assert volume.disk.leftovers() == []
        site.backup(volume)


@slow
def test_a_job_that_someone_cancels_gives_no_backup(site, start):
    volume = filled(start(DaemonDisk))
    call = volume.disk.qemu.call

    def cancel_and_write():
        call("job-cancel", {"id": call("query-jobs")[0]["id"]})
        until(lambda: not call("query-jobs"))
        volume.write(noise(MIB, 1), MIB)

    during(site, cancel_and_write)
    with pytest.raises(VolumeError, match="stopped holding"):
        site.backup(volume)
    assert volume.disk.leftovers() == []


@slow
def test_a_qemu_that_dies_during_a_backup_fails_it(site, volume):
    during(site, volume.disk.qemu.kill)
    with pytest.raises(VolumeError, match="stopped holding"):
        site.backup(volume)


@slow
@both_ways
@pytest.mark.parametrize("first_to_end", [0, 1])
def test_two_repositories_hold_one_disk_at_once(start, make, first_to_end):
    volume = filled(start(make))
    runs = []

    def run(owner):
        source, request = open_source(volume.disk.locator), Request(owner * 16, pytest.fail)
        with source.claim(request), source.capture(request) as capture:
            expected, found = volume.model.bytes(), bytearray(volume.disk.size)
            yield
            capture.volumes[0].volume.read_into(memoryview(found), 0)
            assert found == expected

    for number, owner in enumerate("ab"):
        next(each := run(owner))
        runs.append(each)
        volume.write(noise(2 * MIB, number + 1), (1 + number) * MIB)
    with pytest.raises(BusyError):
        open_source(volume.disk.locator).untrack(None)
    for number, each in enumerate([runs[first_to_end], runs[1 - first_to_end]]):
        next(each, None)
        volume.write(noise(MIB, number + 3), (4 + number) * MIB)
    assert [name[:26] for name in volume.disk.leftovers()] == [f"blockhaul-{c * 16}" for c in "ab"]


@slow
def test_a_killed_run_lets_go_of_the_disk_by_itself(site, volume):
    argv = [sys.executable, "-m", "blockhaul", "backup", volume.disk.locator, *site.options]
    (volume.disk.folder / "stuck").touch()
    argv += ["--post-command", f"cd {volume.disk.folder}; while test -e stuck; do sleep 0.1; done"]
    with subprocess.Popen(argv) as process:
        until(lambda: any("probe" in name for name in volume.disk.leftovers()))
        process.kill()
    (volume.disk.folder / "stuck").unlink()
    until(lambda: len(volume.disk.leftovers()) == 1)
    assert volume.disk.qemu.call("query-block")[0]["inserted"]["node-name"] == "disk"


@slow
@both_ways
def test_what_a_run_killed_with_its_guard_left_is_cleared_by_any_next(site, start, make, tmp_path):
    volume = filled(start(make))
    site.backup(volume)
    for _ in range(2):
        python = ("-c", KILLED_WITH_ITS_GUARD)
        killed = site.command("backup", volume.disk.locator, python=python)
        assert killed.returncode == -signal.SIGKILL, killed.stderr
        assert any("view" in name for name in volume.disk.leftovers())
        volume.write(noise(BLOCK, 1), 2 * MIB)
    Site(tmp_path / "other").backup(volume)
    assert len(volume.disk.leftovers()) == 3  # the other's bitmap, the parent's, and one more
    assert tracking(site.backup(volume)) == "used"
    assert len(volume.disk.leftovers()) == 2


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
