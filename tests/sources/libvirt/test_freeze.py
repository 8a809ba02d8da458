"""Against a Linux guest that has an ext4 mounted, and a real qemu-guest-agent."""

import base64
import json
import os
import re
import shutil
import signal
import subprocess
import threading
from pathlib import Path

import pytest

from blockhaul import VolumeError
from blockhaul.volumes.qemu.live_scratch import Scratch
from tests.sources.qmp.disks import DIE_WITH_GUARDS, during, fill
from tests.support import guest
from tests.support.devices import tmpfs
from tests.support.libvirt import Vm, disk_xml
from tests.support.programs import require
from tests.support.qemu import qemu_img, until

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("libvirt")]

_INIT = """#!/bin/busybox sh
/bin/busybox --install -s /bin
mount -t devtmpfs dev /dev; mount -t proc proc /proc
for module in /*.ko; do insmod $module; done
mount -t ext4 -o commit=3600 /dev/vda /mnt
echo 0 >/proc/sys/vm/dirty_writeback_centisecs
until [ -e /dev/vport*p1 ]; do sleep 0.1; done
exec /qemu-ga --path /dev/vport*p1 --statedir /
"""
_AGENT = "<channel type='unix'><target type='virtio' name='org.qemu.guest_agent.0'/></channel>"

# Dies while the guest is frozen, alone or together with its guards.
_KILLED_WHILE_FROZEN = f"""{DIE_WITH_GUARDS}
from blockhaul.volumes.libvirt import running
running.firmware_state = die if sys.argv[1] == "all" else lambda *_: os.kill(os.getpid(), 9)
main(sys.argv[2:])
"""


def output(*argv, **options):
    return subprocess.run(argv, check=True, capture_output=True, **options).stdout


def boot_xml(folder):
    """Debian's kernel, which the guest's script unpacks, and an initramfs with the agent."""
    require("qemu-ga", "busybox", "cpio", "modprobe", "xz", "mkfs.ext4", "debugfs")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "blockhaul-tests"
    kernel = Path(os.environ.get("GUEST_CACHE", cache), "linux-image-amd64")
    if not (kernel / "ready").exists():
        assert guest.run(["true"]).returncode == 0
    (version,) = os.listdir(kernel / "lib/modules")
    root = folder / "root"
    for name in ("bin", "dev", "proc", "mnt"):
        (root / name).mkdir(parents=True)
    shutil.copy(shutil.which("busybox"), root / "bin")
    shutil.copy(shutil.which("qemu-ga"), root)
    for library in re.findall(r"/\S+", output("ldd", root / "qemu-ga", text=True)):
        (root / library[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(library, root / library[1:])
    wanted = ["virtio_pci", "virtio_blk", "virtio_console", "crc32c_generic", "ext4"]
    options = ["-C", "/dev/null", "-d", kernel, "-S", version, "--show-depends", "-a"]
    modules = re.findall(r"insmod (\S+)", output("modprobe", *options, *wanted, text=True))
    for number, module in enumerate(dict.fromkeys(modules), 100):
        (root / f"{number}.ko").write_bytes(output("xz", "-dcf", module))
    (root / "init").write_text(_INIT)
    (root / "init").chmod(0o755)
    files = output("find", ".", cwd=root)
    (folder / "initrd").write_bytes(output("cpio", "-o", "-H", "newc", cwd=root, input=files))
    return (
        f"<kernel>{kernel}/boot/vmlinuz-{version}</kernel><initrd>{folder}/initrd</initrd>"
        "<cmdline>quiet mitigations=off cryptomgr.notests</cmdline>"
    )


class Guest(Vm):
    def agent(self, command, arguments=None):
        request = json.dumps({"execute": command, "arguments": arguments or {}})
        return json.loads(self.virsh("qemu-agent-command", request))["return"]

    def is_frozen(self):
        return self.agent("guest-fsfreeze-status") == "frozen"

    def shell(self, script):
        arguments = {"path": "/bin/sh", "arg": ["-c", script], "capture-output": True}
        process = {"pid": self.agent("guest-exec", arguments)["pid"]}
        end = until(lambda: (now := self.agent("guest-exec-status", process))["exited"] and now)
        assert end["exitcode"] == 0, base64.b64decode(end.get("err-data", ""))


@pytest.fixture(scope="module")
def booted(libvirtd_process, tmp_path_factory):
    folder, daemon = tmp_path_factory.mktemp("guest"), libvirtd_process
    boot = boot_xml(folder)
    output("mkfs.ext4", folder / "raw", "16M")
    qemu_img("convert", "-f", "raw", "-O", "qcow2", folder / "raw", folder / "disk")
    devices = disk_xml("vda", folder / "disk") + _AGENT
    try:
        vm = Guest(daemon, "guest", devices, boot=boot, memory=256, features="<acpi/>")
        vm.virsh("start")
        ping = ["qemu-agent-command", vm.uuid, '{"execute": "guest-ping"}']
        until(lambda: daemon.try_virsh(*ping).returncode == 0, 240)
        yield vm
    finally:
        daemon.remove_all_domains()


@pytest.fixture
def vm(booted, libvirt_settings):
    return booted


def test_what_the_guest_had_only_in_memory_is_in_a_frozen_backup(site, vm, tmp_path):
    vm.shell("echo precious >/mnt/file")
    states = []
    site.store.once("after", "put", "leases/", lambda _: states.append(vm.is_frozen()))
    result = site.repo.backup(vm.locator)
    assert (result.snapshot.consistency, result.warnings, states) == ("frozen", (), [False])
    site.repo.restore(result.snapshot, tmp_path / "restored", member="vda")
    assert output("debugfs", "-R", "cat /file", tmp_path / "restored") == b"precious\n"


def test_a_run_that_is_killed_during_the_freeze_thaws_the_guest(site, vm):
    killed = site.command("backup", vm.locator, python=("-c", _KILLED_WHILE_FROZEN, "one"))
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert (vm.is_frozen(), vm.has_job()) == (False, False)


def test_the_next_run_thaws_a_guest_whose_guard_was_killed_too(site, vm):
    killed = site.command("backup", vm.locator, python=("-c", _KILLED_WHILE_FROZEN, "all"))
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert vm.is_frozen()
    assert site.repo.backup(vm.locator).snapshot.consistency == "frozen"
    assert not vm.is_frozen()


def test_the_guest_is_thawed_when_the_job_cannot_begin(site, vm, monkeypatch):
    monkeypatch.setattr("blockhaul.volumes.libvirt.job.job_xml", lambda *_: b"<wrong/>")
    with pytest.raises(VolumeError, match="did not begin a backup"):
        site.repo.backup(vm.locator)
    assert not vm.is_frozen()


def test_a_freeze_that_is_someone_elses_is_neither_ended_nor_claimed(site, vm):
    vm.virsh("domfsfreeze")
    result = site.repo.backup(vm.locator)
    was_frozen = vm.is_frozen()
    vm.virsh("domfsthaw")
    assert (was_frozen, result.snapshot.consistency) == (True, "crash")
    assert "only crash-consistent" in result.warnings[0]


def test_a_guest_that_a_full_scratch_filesystem_paused_is_resumed(site, vm, monkeypatch):
    may_look, shortage = threading.Event(), Scratch.shortage
    monkeypatch.setattr(Scratch, "shortage", lambda *a: may_look.is_set() and shortage(*a))

    def fill_and_write():
        fill(small)
        script = "sleep 1; echo kept >/mnt/late; sync"
        vm.agent("guest-exec", {"path": "/bin/sh", "arg": ["-c", script]})
        until(lambda: vm.virsh("domstate") == "paused")
        may_look.set()
        until(lambda: vm.virsh("domstate") == "running")

    with tmpfs(vm.daemon.scratch / "small", "32M") as small:
        monkeypatch.setenv("BLOCKHAUL_SCRATCH_DIR", str(small))
        during(site, fill_and_write)
        with pytest.raises(VolumeError, match="is nearly full"):
            site.repo.backup(vm.locator)
    vm.shell("until [ -s /mnt/late ]; do sleep 1; done")  # another write may have paused it first
    vm.shell("sync; echo 3 >/proc/sys/vm/drop_caches; grep kept /mnt/late")


def test_a_paused_guest_is_backed_up_with_a_warning(site, vm):
    vm.virsh("suspend")
    result = site.repo.backup(vm.locator)
    vm.virsh("resume")
    assert result.snapshot.consistency == "crash"
    assert "only crash-consistent" in result.warnings[0]


def test_a_guest_with_nothing_to_freeze_is_not_called_frozen(site, vm):
    vm.shell("umount /mnt")
    result = site.repo.backup(vm.locator)
    vm.shell("mount -t ext4 -o commit=3600 /dev/vda /mnt")
    assert result.snapshot.consistency == "crash"
    assert "no filesystem to freeze" in result.warnings[0]
