import pytest

from tests.sources.contract import Mirrored, Site
from tests.sources.libvirt.disks import DomainDisk
from tests.support.libvirt import (  # noqa: F401
    Vm,
    disk_xml,
    libvirt_settings,
    libvirtd,
    libvirtd_process,
)
from tests.support.volumes import noise


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path / "site")


@pytest.fixture
def define(libvirtd, tmp_path):  # noqa: F811
    """Gives a started domain, and its disks by target, each with some data."""

    def define(kinds=("qcow2",), devices="", name="vm", **options):
        disks = [DomainDisk(tmp_path / name, f"vd{'abc'[n]}", k) for n, k in enumerate(kinds)]
        xml = "".join(disk_xml(disk.target, disk.image, disk.kind) for disk in disks)
        vm = Vm(libvirtd, name, xml + devices, **options)
        vm.virsh("start", "--paused")
        for disk in disks:
            disk.vm, disk.locator = vm, vm.locator
        volumes = {disk.target: Mirrored(disk) for disk in disks}
        for seed, volume in enumerate(volumes.values()):
            volume.write(noise(1 << 20, 100 + seed), 1 << 20)
        return vm, volumes

    return define


@pytest.fixture
def disk(define):
    _, volumes = define()
    volumes["vda"].zero(0, 2 << 20, "discard")
    return volumes["vda"].disk
