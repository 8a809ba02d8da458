"""What only a libvirt domain can do to a backup."""

import json
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from blockhaul import VolumeError, open_source
from blockhaul.engine.instant import Instant
from blockhaul.runtime.buffers import MIB
from tests.sources.contract import BLOCK, Mirrored, Site
from tests.sources.libvirt.disks import DomainDisk, backup
from tests.sources.qmp.disks import KILLED_WITH_ITS_GUARD, during
from tests.support.libvirt import Vm, disk_xml
from tests.support.programs import require, unavailable
from tests.support.qemu import bitmaps_in, qemu_img, until
from tests.support.volumes import noise

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("libvirt")]

TWO = ("qcow2", "qcow2")


def touch(volumes, seed):
    for number, volume in enumerate(volumes.values()):
        volume.write(noise(BLOCK, 10 * seed + number), (2 + seed + number) * MIB)


def used(result):
    return sorted(name for name, state in result.tracking.items() if state == "used")


def shut_off(vm):
    vm.virsh("destroy", "--graceful")


def test_the_writable_disks_are_the_members_of_one_instant(site, define, tmp_path):
    for name in ("cd", "fixed"):
        (tmp_path / name).write_bytes(noise(MIB))
    cdrom = f"<disk device='cdrom'><source file='{tmp_path}/cd'/><target dev='hdc'/></disk>"
    others = cdrom + disk_xml("vdd", tmp_path / "fixed", "raw", "<readonly/>")
    vm, volumes = define(("qcow2", "raw", "qcow2"), others)
    during(site, lambda: touch(volumes, 1))
    first = backup(site, vm, volumes)
    assert (first.snapshot.name, first.snapshot.consistency) == ("libvirt:vm", "crash")
    (warning,) = first.warnings
    assert "only crash-consistent, because no guest agent is connected" in warning
    assert used(backup(site, vm, volumes)) == ["vda", "vdc"]


def test_a_vm_is_defined_again_from_its_members_and_attachments(site, define, libvirtd, tmp_path):
    require("swtpm", "swtpm_setup")
    code, template = Path("/usr/share/OVMF/OVMF_CODE_4M.fd"), "/usr/share/OVMF/OVMF_VARS_4M.fd"
    if not code.exists():
        unavailable("OVMF is not installed")
    boot = f"<loader readonly='yes' type='pflash'>{code}</loader>"
    boot += f"<nvram template='{template}'>{tmp_path}/vars</nvram>"
    tpm = "<tpm model='tpm-tis'><backend type='emulator' version='2.0'/></tpm>"
    vm, volumes = define(devices=tpm, boot=boot, features="<acpi/>")
    out = tmp_path / "out"
    site.repo.restore(backup(site, vm, volumes).snapshot, f"{out}/")
    names = ["domain.xml", "nvram", "running.xml", "tpm.tpm2-00.permall", "vda"]
    assert sorted(path.name for path in out.iterdir()) == names
    state = libvirtd.root / f"config/libvirt/qemu/swtpm/{vm.uuid}/tpm2/tpm2-00.permall"
    assert (out / "tpm.tpm2-00.permall").read_bytes() == state.read_bytes()
    assert (out / "nvram").read_bytes() == (tmp_path / "vars").read_bytes()

    libvirtd.remove_all_domains()
    volumes["vda"].disk.image.unlink()
    site.repo.restore("libvirt:vm", f"qcow2:{volumes['vda'].disk.image}", member="vda")
    shutil.copy(out / "nvram", tmp_path / "vars")
    state.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(out / "tpm.tpm2-00.permall", state)
    libvirtd.virsh("define", out / "domain.xml")
    vm.virsh("start", "--paused")
    backup(site, vm, volumes)


def test_tracking_goes_on_across_shutting_off_and_starting(site, define):
    vm, volumes = define((*TWO, "raw"))
    backup(site, vm, volumes)
    touch(volumes, 1)
    shut_off(vm)
    result = backup(site, vm, volumes)
    assert (used(result), result.warnings, vm.checkpoints()) == (["vda", "vdb"], (), [])
    vm.virsh("start", "--paused")
    touch(volumes, 2)
    assert used(backup(site, vm, volumes)) == ["vda", "vdb"]
    assert vm.traces() == vm.checkpoints()
    assert len(vm.traces()) == 2


@pytest.mark.parametrize("kind", ["qcow2", "raw"])
def test_a_domain_cannot_start_while_its_images_are_read(site, define, libvirtd, kind):
    vm, volumes = define([kind])
    shut_off(vm)
    attempts = []
    during(site, lambda: attempts.append(libvirtd.try_virsh("start", vm.uuid)))
    backup(site, vm, volumes)
    assert "lock" in attempts[0].stderr


def test_a_domain_that_is_shut_off_is_refused_if_its_disks_cannot_be_opened(site, libvirtd):
    source = "<source protocol='nbd'><host transport='unix' socket='/nonexistent'/></source>"
    vm = Vm(libvirtd, "vm", f"<disk type='network'>{source}<target dev='vda'/></disk>")
    with pytest.raises(VolumeError, match="virsh start --paused"):
        site.repo.backup(vm.locator)


def test_checkpoints_whose_records_were_lost_are_still_used_and_removed(site, define):
    vm, volumes = define(TWO)
    backup(site, vm, volumes)
    for name in vm.checkpoints():
        vm.virsh("checkpoint-delete", name, "--metadata")
    touch(volumes, 1)
    assert used(backup(site, vm, volumes)) == ["vda", "vdb"]
    assert len(vm.traces()) == 2


def test_a_lost_bitmap_costs_a_full_read_of_its_disk_alone(site, define):
    vm, volumes = define(TWO)
    backup(site, vm, volumes)
    shut_off(vm)
    image = volumes["vda"].disk.image
    qemu_img("bitmap", "--remove", image, *bitmaps_in(image))
    vm.virsh("start", "--paused")
    touch(volumes, 1)
    result = backup(site, vm, volumes)
    assert used(result) == ["vdb"]
    assert "its bitmap is missing" in result.tracking["vda"]
    assert vm.traces() == vm.checkpoints()


def test_after_qemu_is_killed_all_is_read_and_the_broken_bitmap_is_removed(site, define):
    vm, volumes = define()
    backup(site, vm, volumes)
    shut_off(vm)
    vm.virsh("start", "--paused")
    touch(volumes, 1)
    vm.io("vda", "flush")
    vm.crash()
    vm.virsh("start", "--paused")
    assert "inconsistent" in backup(site, vm, volumes).tracking["vda"]
    assert len(vm.traces()) == 1
    assert used(backup(site, vm, volumes)) == ["vda"]


def test_disks_may_be_added_removed_and_swapped(site, define, tmp_path):
    vm, volumes = define(TWO)
    backup(site, vm, volumes)

    def arrange(**places):
        shut_off(vm)
        for target in volumes:
            vm.virsh("detach-disk", target, "--config")
        volumes.clear()
        for target, volume in places.items():
            xml = disk_xml(target, volume.disk.image)
            vm.virsh("attach-device", "/dev/stdin", "--config", text=xml)
            volumes[target], volume.disk.target, volume.disk.vm = volume, target, vm
        vm.virsh("start", "--paused")

    first, second = volumes.values()
    arrange(vda=second, vdb=first)
    assert used(backup(site, vm, volumes)) == []
    arrange(vda=second, vdc=Mirrored(DomainDisk(tmp_path / "new", "vdc")))
    touch(volumes, 1)
    assert used(backup(site, vm, volumes)) == ["vda"]
    assert vm.traces() == vm.checkpoints()


def test_an_external_snapshot_leads_to_a_right_backup(site, define):
    vm, volumes = define()
    backup(site, vm, volumes)
    touch(volumes, 1)
    vm.virsh("snapshot-create-as", "overlay", "--disk-only", "--no-metadata")
    touch(volumes, 2)
    assert "backing file" in backup(site, vm, volumes).tracking["vda"]
    assert len(vm.traces()) == 1
    backup(site, vm, volumes)
    assert used(backup(site, vm, volumes)) == ["vda"]


def test_the_job_and_checkpoint_of_another_program_are_left_alone(site, define, tmp_path):
    vm, volumes = define()
    server = f"<server transport='unix' socket='{vm.daemon.root}/theirs'/>"
    (tmp_path / "job").write_text(f"<domainbackup mode='pull'>{server}</domainbackup>")
    (tmp_path / "point").write_text("<domaincheckpoint><name>theirs</name></domaincheckpoint>")
    vm.virsh("backup-begin", tmp_path / "job", tmp_path / "point")
    with pytest.raises(VolumeError, match="another program has a backup job"):
        site.repo.backup(vm.locator)
    assert open_source(vm.locator).untrack(None) == []
    assert vm.has_job()
    vm.virsh("domjobabort")
    until(lambda: not vm.has_job())
    backup(site, vm, volumes)
    open_source(vm.locator).untrack(None)
    assert (vm.checkpoints(), vm.traces()) == (["theirs"], [])


def test_a_second_repository_waits_for_its_turn(site, define, tmp_path):
    vm, volumes = define()
    results = []
    other = Site(tmp_path / "other")
    thread = threading.Thread(target=lambda: results.append(backup(other, vm, volumes)))
    during(site, thread.start)
    backup(site, vm, volumes)
    thread.join()
    assert len(results) == 1
    assert len(vm.checkpoints()) == 2


def test_too_little_scratch_space_fails_the_backup_and_spares_the_guest(site, define, monkeypatch):
    vm, volumes = define()
    volumes["vda"].write(noise(12 * MIB), MIB)
    backup(site, vm, volumes)
    kept = volumes["vda"].disk.leftovers()
    monkeypatch.setenv("BLOCKHAUL_SCRATCH_MIB", "8")

    def overwrite():
        volumes["vda"].write(noise(12 * MIB, 1), MIB)
        until(lambda: not vm.has_job())

    during(site, overwrite)
    with pytest.raises(VolumeError, match="overwrote more during the backup than the 8 MiB"):
        site.repo.backup(vm.locator)
    assert volumes["vda"].disk.leftovers() == kept
    assert used(backup(site, vm, volumes)) == ["vda"]


def test_an_aborted_job_fails_the_backup_though_every_read_succeeded(site, define, monkeypatch):
    vm, volumes = define()

    def abort():
        vm.virsh("domjobabort")
        until(lambda: not vm.has_job())

    during(site, abort)
    with pytest.raises(VolumeError):
        site.repo.backup(vm.locator)
    backup(site, vm, volumes)
    with monkeypatch.context() as patch:
        confirm = Instant.confirm
        patch.setattr(Instant, "confirm", lambda instant: (abort(), confirm(instant)))
        with pytest.raises(VolumeError, match="was aborted"):
            site.repo.backup(vm.locator)
    assert used(backup(site, vm, volumes)) == ["vda"]


def test_a_killed_run_ends_its_job_by_itself(site, define, tmp_path):
    vm, _ = define()
    (tmp_path / "stuck").touch()
    wait = f"cd {tmp_path}; touch held; while test -e stuck; do sleep 0.1; done"
    argv = [sys.executable, "-m", "blockhaul", "backup", vm.locator, "--post-command", wait]
    with subprocess.Popen([*argv, *site.options]) as process:
        until((tmp_path / "held").exists)
        assert vm.has_job()
        process.kill()
    (tmp_path / "stuck").unlink()
    until(lambda: not vm.has_job() and not any(vm.daemon.scratch.iterdir()))


def test_the_job_of_a_run_killed_with_its_guard_is_ended_after_libvirt_restarts(site, define):
    vm, volumes = define()
    backup(site, vm, volumes)
    killed = site.command("backup", vm.locator, python=("-c", KILLED_WITH_ITS_GUARD))
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    vm.daemon.stop()
    vm.daemon.start()
    assert vm.has_job()
    touch(volumes, 1)
    assert used(backup(site, vm, volumes)) == ["vda"]
    assert len(volumes["vda"].disk.leftovers()) == 2  # a bitmap and its record


def test_a_domain_that_is_shut_off_is_untracked(site, define):
    vm, volumes = define(TWO)
    backup(site, vm, volumes)
    shut_off(vm)
    assert len(site.repo.untrack(vm.locator)) == 2
    assert [bitmaps_in(volume.disk.image) for volume in volumes.values()] == [[], []]
    assert vm.checkpoints() == []


def test_each_domain_is_found_by_its_name_however_odd(site, define):
    odd = "--a 'b' $c <d>, é"
    first, _ = define(name=odd)
    number = first.virsh("domid")
    second, volumes = define(TWO, name=number)
    backup(site, second, volumes)
    done = site.command("backup", "--each", "libvirt:*", "--json")
    assert done.returncode == 0, done.stderr
    listed = json.loads(site.command("snapshots", "--json").stdout)
    found = {each["name"]: len(each["members"]) for each in listed}
    assert found == {f"libvirt:{odd}": 1, f"libvirt:{number}": 2}
    with pytest.raises(VolumeError, match="there is no domain none"):
        site.repo.backup("libvirt:none")


def test_a_missing_virsh_names_its_package(site, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(VolumeError, match="install libvirt-clients"):
        site.repo.backup("libvirt:vm")


def test_a_connection_that_is_not_to_qemu_is_refused(site, libvirtd, monkeypatch):
    monkeypatch.setenv("LIBVIRT_DEFAULT_URI", "test:///default")  # lives within virsh
    with pytest.raises(VolumeError, match="not to QEMU on this host"):
        site.repo.backup("libvirt:test")
