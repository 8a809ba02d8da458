import contextlib
import tempfile

import pytest

from tests.sources.contract import Mirrored, Site
from tests.sources.qmp.disks import GuestDisk
from tests.support.volumes import noise


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Makes a disk, and starts its QEMU. All temporary files go where `leftovers` looks."""
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("BLOCKHAUL_SCRATCH_DIR", str(tmp_path / "scratch"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    monkeypatch.setattr(tempfile, "tempdir", None)

    def start(make=GuestDisk, **options):
        disk = make(tmp_path / "vm", **options)
        stack.callback(disk.qemu.kill)
        disk.qemu.start()
        return disk

    with contextlib.ExitStack() as stack:
        yield start


@pytest.fixture
def disk(start):
    return start()


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path / "site")


@pytest.fixture
def volume(disk):
    volume = Mirrored(disk)
    volume.write(noise(5 << 20), 1 << 20)
    return volume
