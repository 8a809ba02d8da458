"""Disks of a libvirt domain, and a check of a snapshot with several members."""

from tests.sources.qmp.disks import MonitorDisk
from tests.support.qemu import qemu_img
from tests.support.volumes import SparseVolume


class DomainDisk(MonitorDisk):
    def __init__(self, folder, target, kind="qcow2"):
        folder.mkdir(exist_ok=True)
        self.folder, self.target, self.kind = folder.parent, target, kind
        self.image = folder / f"{target}.{kind}"
        qemu_img("create", "-f", kind, self.image, self.size)

    def io(self, command):
        self.vm.io(self.target, command)

    def resize(self, size):
        self.vm.virsh("blockresize", self.target, f"{size}B")

    def leftovers(self):
        files = sorted(path.name for path in self.vm.daemon.scratch.iterdir())
        return self.vm.traces() + self.vm.checkpoints() + files + ["job"] * self.vm.has_job()


def backup(site, vm, volumes):
    expected = {name: volume.model.content() for name, volume in volumes.items()}
    result, found = site.repo.backup(vm.locator), {}
    for member in result.snapshot.members:
        restored = SparseVolume(member.size)
        site.repo.restore(result.snapshot, restored, member=member.name, overwrite=True)
        found[member.name] = restored.content()
    assert found == expected
    assert not any("said not to" in state for state in result.tracking.values())
    return result
