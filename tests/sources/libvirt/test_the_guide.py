"""docs/guides/libvirt.md, as written."""

import pytest

from tests.manual.reader import following
from tests.support.libvirt import Vm, disk_xml
from tests.support.qemu import qemu_img

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("libvirt")]

MIB = 1 << 20


def test_the_guide(libvirtd, s3_location, tmp_path):
    def content():
        qemu_img("convert", "-U", "-f", "qcow2", "-O", "raw", image, tmp_path / "raw")
        return (tmp_path / "raw").read_bytes()

    qemu_img("create", "-f", "qcow2", image := tmp_path / "web.qcow2", "4M")
    vm = Vm(libvirtd, "web", disk_xml("vda", image))
    vm.virsh("start", "--paused")
    expected = b"\1" * MIB + b"\2" * MIB + bytes(2 * MIB)
    replacements = {"s3://backups": s3_location, "/var/lib/libvirt/images": tmp_path}

    with following("guides/libvirt.md", tmp_path, replacements) as reader:
        vm.io("vda", "write -P 1 0 2M")
        reader.run("Back up")
        vm.io("vda", "write -P 2 1M 1M")
        reader.run("Back up all domains")
        vm.io("vda", "write -P 3 0 3M")
        reader.run("Roll back")
        assert content() == expected
        libvirtd.remove_all_domains()
        image.unlink()
        reader.run("Build it on another host")
    assert vm.virsh("domstate") == "running"
    assert content() == expected
