"""RBD images as their users change them."""

import itertools

from blockhaul.runtime.buffers import MIB
from tests.sources.contract import Disk

LAYERING, EXCLUSIVE_LOCK, OBJECT_MAP, FAST_DIFF, DEEP_FLATTEN = 1, 4, 8, 16, 32
NON_PRIMARY = 1024

_NUMBERS = itertools.count()


class RbdDisk(Disk):
    granularity = 4 * MIB  # a new object counts from its start; writes to an old one are exact

    def __init__(self, ceph, place="rbd", name=None):
        """It is not created yet."""
        self.ceph = ceph
        self.place = place
        self.name = name or f"disk{next(_NUMBERS)}"
        self.path = f"{place}/{self.name}"
        self.locator = f"rbd:{self.path}"

    def create(self, size=16 * MIB, **options):
        self.size = size
        self.ceph.call(f"{self.place}/", "create", self.name, size, old_format=False, **options)
        return self

    def clone_of(self, parent, **options):
        self.size = parent.size
        if "order" in options:
            options |= {"stripe_unit": 1 << options["order"], "stripe_count": 1}
        parent.call("create_snap", self.name)
        self.call("clone", parent.path, self.name, **options)
        return self

    def call(self, method, *arguments, **options):
        return self.ceph.call(self.path, method, *arguments, **options)

    def remove(self):
        for name in self.snapshots():
            self.call("remove_snap", name)
        self.ceph.call(f"{self.place}/", "remove", self.name)

    def write(self, data, offset):
        self.call("write", data, offset)

    def zero(self, offset, length):
        self.call("write_zeroes", offset, length)

    def discard(self, offset, length):
        self.call("discard", offset, length)

    def resize(self, size):
        self.call("resize", size)

    def read(self, offset, length):
        return self.call("read", offset, length) if length else b""

    def snapshots(self):
        return [snapshot["name"] for snapshot in self.call("list_snaps")]

    def leftovers(self):
        return [name for name in self.snapshots() if name.startswith("blockhaul")]

    def neighbours(self):
        return sorted(self.ceph.call(f"{self.place}/", "list"))
