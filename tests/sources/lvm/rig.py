"""A real volume group on a loop device. It is made only inside the guest."""

import contextlib
import fcntl
import os
import struct
import subprocess
from pathlib import Path

import pytest

from blockhaul.runtime.buffers import KIB, MIB
from tests.sources.contract import Disk, Mirrored, Site
from tests.support.devices import loop_device
from tests.support.forked import run_python
from tests.support.guest import IS_INSIDE
from tests.support.volumes import SparseVolume, noise

IN_GUEST = [
    pytest.mark.slow,
    pytest.mark.xdist_group("lvm"),
    pytest.mark.guest("lvm", "dmsetup", "thin_delta", "mkfs.ext4", "dumpe2fs"),
]
VG = "my-vg"  # device-mapper doubles the hyphens
CHUNK = 64 * KIB

_BLKDISCARD = 0x1277
_SETTINGS = """
devices { filter = ["a|^/dev/loop0$|", "r|.*|"] obtain_device_list_from_udev = 0 hints = "none" }
activation { udev_sync = 0 udev_rules = 0 monitoring = 0 reserved_memory = 0 mlock_filter = ["/"] }
backup { backup = 0 archive = 0 }
global { thin_check_executable = "" use_aio = 0 io_memory_size = 1024 }
"""


def sh(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def lvs(field, *names):
    return sh("lvs", "--noheadings", "-o", field, *(names or [VG])).split()


class Pool:
    def __init__(self, name, *options, size="128m", chunk=CHUNK):
        self.name, self.label = name, f"{VG}/{name}"
        self.target = f"{VG.replace('-', '--')}-{name.replace('-', '--')}-tpool"
        sizes = ("-L", size, "--chunksize", f"{chunk}b", "--poolmetadatasize", "4m")
        sh("lvcreate", "-T", self.label, *sizes, "--poolmetadataspare", "n", *options)

    def message(self, text):
        sh("dmsetup", "message", self.target, 0, text)

    def held_root(self):
        """The place of its metadata snapshot, or "-"."""
        return sh("dmsetup", "status", self.target).split()[6]

    def create(self, name, size=Disk.size):
        sh("lvcreate", "-T", self.label, "-n", name, "-V", f"{size}b")
        return ThinDisk(name)


class ThinDisk(Disk):
    def __init__(self, name):
        self.name, self.label = name, f"{VG}/{name}"
        self.locator, self.path = f"lvm:{self.label}", f"/dev/{self.label}"

    @contextlib.contextmanager
    def _opened(self):
        with open(self.path, "r+b", buffering=0) as device:
            yield device.fileno()
            os.fsync(device.fileno())

    def write(self, data, offset):
        with self._opened() as fd:
            assert os.pwrite(fd, data, offset) == len(data)

    def discard(self, offset, length):
        with self._opened() as fd:
            fcntl.ioctl(fd, _BLKDISCARD, struct.pack("QQ", offset, length))

    def read(self, offset=0, length=1 << 40):
        with open(self.path, "rb") as device:
            length = min(length, device.seek(0, os.SEEK_END) - offset)
            return os.pread(device.fileno(), length, offset)

    def resize(self, size, *, discard=True):
        with self._opened() as fd:
            old = os.lseek(fd, 0, os.SEEK_END)
        if size < old and discard:  # or else the pool keeps what is cut off
            self.discard(size, old - size)
        if size != old:
            sh("lvresize", "-f", "-L", f"{size}b", self.label)

    def leftovers(self):
        return [name for name in lvs("lv_name") if name.startswith("blockhaul")]

    def as_it_reads(self):
        """For where no model says what it must hold."""
        volume = Mirrored(self)
        volume.model = SparseVolume.of(self.read())
        return volume


@pytest.fixture(scope="session")
def group():
    assert IS_INSIDE, "this would change the host's kernel; mark the test with IN_GUEST"
    sh("modprobe", "-a", "dm-thin-pool", "dm-snapshot", "loop")
    settings = Path("/run/lvm-settings")
    settings.mkdir()
    (settings / "lvm.conf").write_text(_SETTINGS)
    os.environ.update(LVM_SYSTEM_DIR=str(settings), DM_DISABLE_UDEV="1")
    sh("truncate", "-s", "512M", "/run/lvm-disk")
    with loop_device("/run/lvm-disk") as device:
        sh("vgcreate", "-s", "1m", VG, device)
        yield Pool("a-pool")


@pytest.fixture
def pool(group):
    yield group
    sh("lvremove", "-y", "-S", f"lv_name != {group.name}", VG)
    if Path("/dev/mapper", group.target).exists():  # not before the pool's first volume
        assert group.held_root() == "-"


@pytest.fixture
def disk(pool):
    return pool.create("vm-1")


@pytest.fixture
def volume(disk):
    volume = Mirrored(disk)
    volume.write(noise(4 * CHUNK), MIB)
    return volume


class EmulatedSite(Site):
    def command(self, *arguments, python=("-m", "blockhaul")):
        return run_python(*python, *arguments, *self.options)

    def compare_maps(self, member, model):
        """The bytes are compared. The map's shape is the engine's, and other sources check it."""


@pytest.fixture
def site(tmp_path):
    return EmulatedSite(tmp_path / "site")
