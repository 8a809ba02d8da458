"""Holding a disk still: busy guests, scratch space, other runs, and runs that die."""

import random
import signal
import subprocess
import sys
import threading

import pytest

from blockhaul import BusyError, VolumeError, open_source
from blockhaul.runtime.buffers import KIB, MIB
from blockhaul.volumes.qemu import qmp
from blockhaul.volumes.source import Request
from tests.sources.contract import BLOCK, Site, tracking
from tests.sources.qmp.disks import (
    KILLED_WITH_ITS_GUARD,
    DaemonDisk,
    GuestDisk,
    during,
    fill,
    filled,
)
from tests.support.devices import tmpfs
from tests.support.qemu import until
from tests.support.volumes import SparseVolume, noise

slow = pytest.mark.slow
both_ways = pytest.mark.parametrize("make", [GuestDisk, DaemonDisk])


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


def external_snapshot(disk, **which):
    overlay = {"snapshot-file": str(disk.folder / "overlay"), "snapshot-node-name": "overlay"}
    disk.qemu.call("blockdev-snapshot-sync", {**which, **overlay})


@slow
def test_scratch_files_that_a_run_died_handing_over_are_closed(site, volume, monkeypatch):
    disk, call = volume.disk, qmp.Qmp.call
    disk.qemu.call("cont")  # some releases close nothing while the guest is paused
    disk.qemu.call("add-fd", {"opaque": "the user's"}, [sys.__stderr__.fileno()])

    def die_before_taking_it_back(self, command, *arguments, **more):
        if command == "remove-fd":
            monkeypatch.setattr(qmp.Qmp, "call", call)
            raise VolumeError("killed")
        return call(self, command, *arguments, **more)

    monkeypatch.setattr(qmp.Qmp, "call", die_before_taking_it_back)
    with pytest.raises(VolumeError, match="killed"):
        site.backup(volume)
    held = [fd.get("opaque") for each in disk.qemu.call("query-fdsets") for fd in each["fds"]]
    assert held == ["the user's"]


@slow
def test_qemu_refuses_an_external_snapshot_during_a_backup(site, start):
    drive = ["-drive", "file=image,format=qcow2,if=none,id=drive0"]
    disk = start(arguments=[*drive, "-device", "virtio-blk-pci,drive=drive0,id=vda"])
    disk.locator = f"qmp:{disk.qemu.socket}#drive0"

    def refused():
        with pytest.raises(VolumeError, match=r"busy|in use"):
            external_snapshot(disk, device="drive0")

    during(site, refused)
    site.backup(volume := filled(disk))
    external_snapshot(disk, device="drive0")
    volume.write(noise(BLOCK, 1), MIB)
    site.backup(volume)


@slow
def test_a_node_that_an_external_snapshot_has_covered_is_refused(site, disk, monkeypatch):
    site.backup(filled(disk))
    monkeypatch.chdir(disk.folder)
    assert site.repo.find("qmp:qmp#disk").name.endswith(disk.locator)
    external_snapshot(disk, **{"node-name": "disk"})
    with pytest.raises(VolumeError, match="is now the backing image of overlay"):
        site.repo.backup(disk.locator)
