"""Disks of a running QEMU, as the contract suite wants them, and ways to upset a run."""

import contextlib
import json
import subprocess

from blockhaul.runtime.buffers import MIB
from tests.sources.contract import Disk, Mirrored
from tests.support.qemu import Qemu, blockdev, qemu_img, traces
from tests.support.volumes import noise

# Defines `die`, after which no guard is left either, as when systemd kills a whole service.
DIE_WITH_GUARDS = """
import os, subprocess, sys
from blockhaul.cli.main import main
children = []
class Popen(subprocess.Popen):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        children.append(self)
subprocess.Popen = Popen
def die(*_):
    for child in children:
        child.kill()
        child.wait()
    os.kill(os.getpid(), 9)
"""
KILLED_WITH_ITS_GUARD = f"""{DIE_WITH_GUARDS}
from blockhaul.repository.leases import Lease
Lease.commit = die
main(sys.argv[1:])
"""


def during(site, action):
    """After the instant, and before the first read."""
    site.store.once("after", "put", "leases/", lambda _: action())


def filled(disk, size=5 * MIB):
    volume = Mirrored(disk)
    volume.write(noise(size), MIB)
    return volume


def fill(directory):
    with contextlib.suppress(OSError), (directory / "filler").open("wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))


class MonitorDisk(Disk):
    """Changed through `io`, which takes a command of qemu-io."""

    is_target = False

    def write(self, data, offset):
        (self.folder / "data").write_bytes(data)
        self.io(f"write -s {self.folder / 'data'} {offset} {len(data)}")

    def zero(self, offset, length):
        self.io(f"write -z {offset} {length}")

    def discard(self, offset, length):
        self.io(f"discard {offset} {length}")


class GuestDisk(MonitorDisk):
    """The disk of a virtio device."""

    device = "/machine/peripheral/vda/virtio-backend"

    def __init__(self, folder, kind="qcow2", create=(), arguments=None, more=()):
        folder.mkdir()
        self.folder, self.image = folder, folder / "image"
        qemu_img("create", "-f", kind, *create, self.image, self.size)
        self.node = ["--blockdev", json.dumps(blockdev("disk", self.image, kind))]
        self.qemu = self.machine(arguments, more)
        self.locator = f"qmp:{self.qemu.socket}#disk"

    def machine(self, arguments, more):
        arguments = arguments or [*self.node, "-device", "virtio-blk-pci,drive=disk,id=vda"]
        return Qemu(self.folder, [*arguments, *more])

    def io(self, command):
        self.qemu.io(self.device, command)

    def resize(self, size):
        self.qemu.call("block_resize", {"node-name": "disk", "size": size})

    def leftovers(self):
        files = [path.name for path in (self.folder.parent / "scratch").iterdir()]
        return traces(self.qemu.call) + sorted(files)


class DaemonDisk(GuestDisk):
    """A disk that qemu-storage-daemon exports, on an NBD server that is the user's."""

    size_step = 0  # an export forbids it

    def machine(self, arguments, more):
        server = ["--nbd-server", "addr.type=unix,addr.path=nbd"]
        export = ["--export", "nbd,id=guest,name=guest,node-name=disk,writable=on"]
        return Qemu(self.folder, [*self.node, *server, *export], "qemu-storage-daemon")

    def io(self, command):
        argv = ["qemu-io", "-f", "raw", "-c", command, "nbd+unix:///guest?socket=nbd"]
        subprocess.run(argv, cwd=self.folder, check=True, capture_output=True)
