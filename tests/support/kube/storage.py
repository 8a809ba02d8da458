"""What lies behind the CSI stand-in: RBD images laid out as ceph-csi does, or nothing at all."""

import contextlib
import json
import subprocess
import threading
import uuid
from pathlib import Path

from tests.support.devices import loop_device

CLUSTER_ID = "test-cluster"
_PAGE = 4096


class NoStorage:
    """Handles without data, for hundreds of PVCs whose movers are pretended."""

    pool_id = 1

    def __init__(self):
        self.sizes = {}
        """Of each volume and snapshot that exists, by its handle."""

    def create(self, size, snapshot=None):
        return self.hollow(size)

    def snapshot(self, volume):
        return self.hollow(self.sizes[volume])

    def delete(self, handle):
        self.sizes.pop(handle, None)

    def hollow(self, size):
        handle = f"0001-{len(CLUSTER_ID):04x}-{CLUSTER_ID}-{self.pool_id:016x}-{uuid.uuid4()}"
        self.sizes[handle] = size
        return handle


class RbdStorage(NoStorage):
    """Volumes pass whole through memory, so keep them small."""

    def __init__(self, ceph, folder):
        super().__init__()
        self.ceph = ceph
        self.pool_id = ceph.call("", "pool_lookup", "rbd")
        self.snapshot_prefix = "csi-snap-"
        self.images = {}
        """POOL/IMAGE, by handle."""
        self.sources = {}
        """The volume of each snapshot."""
        self.origins = {}
        """The snapshot that a volume was cloned from."""
        self.bytes_read = {}
        """By handle, what the kernel counted while the volume was last attached."""
        self._folder = folder
        self._trash = []
        self._attaching = threading.Lock()

    def create(self, size, snapshot=None):
        handle = self.hollow(size)
        image = self.images[handle] = f"rbd/csi-vol-{handle[-36:]}"
        if snapshot is None:
            self.ceph.call("rbd/", "create", image[4:], size)
            return handle
        self.ceph.call(image, "clone", self.images[snapshot], self.images[snapshot][4:])
        self.origins[handle] = snapshot
        if size != self.sizes[snapshot]:
            self.resize(handle, size)
        return handle

    def snapshot(self, volume):
        handle = super().snapshot(volume)
        if volume not in self.images:
            return handle
        name = self.snapshot_prefix + handle[-36:]
        source, clone = self.images[volume], f"rbd/{name}"
        self.ceph.call(source, "create_snap", name)
        self.ceph.call(clone, "clone", source, name, features=1 | 32)  # layering, deep-flatten
        self.ceph.call(source, "remove_snap", name)  # to the trash, while the clone needs it
        self.ceph.call(clone, "create_snap", name)
        self.images[handle], self.sources[handle] = clone, volume
        return handle

    def delete(self, handle):
        super().delete(handle)
        if handle not in self.images:
            return
        image = self.images.pop(handle)
        if self.sources.pop(handle, None):
            self.ceph.call(image, "remove_snap", image[4:])
        self._trash.append(self.ceph.call(image, "id"))
        self.ceph.call("rbd/", "trash_move", image[4:])
        while any(map(self._purge, self._trash[-4:])):  # a clone may have freed its parents
            pass

    def _purge(self, image_id):
        with contextlib.suppress(RuntimeError):  # it still has clones
            self.ceph.call("rbd/", "trash_remove", image_id)
            self._trash.remove(image_id)
        return image_id not in self._trash

    def resize(self, handle, size):
        self.ceph.call(self.images[handle], "resize", size)
        self.sizes[handle] = size

    def read(self, handle):
        return self.ceph.call(self.images[handle], "read", 0, self.sizes[handle])

    def write(self, handle, data, offset=0):
        self.ceph.call(self.images[handle], "write", bytes(data), offset)

    def discard(self, handle, offset, length):
        self.ceph.call(self.images[handle], "discard", offset, length)

    @contextlib.contextmanager
    def attached(self, handle, *, read_only=False):
        """A block device. With no RBD driver in the kernel it is a copy, and is written back."""
        before, copy = self.read(handle), self._folder / f"{uuid.uuid4()}.img"
        copy.write_bytes(before)
        try:
            with contextlib.ExitStack() as stack:
                with self._attaching:
                    device = stack.enter_context(loop_device(copy, *["--read-only"] * read_only))
                start = _bytes_read(device)
                yield device
                self.bytes_read[handle] = _bytes_read(device) - start
            after = copy.read_bytes()
            for start, end in differences(before, after, _PAGE):
                self.write(handle, after[start:end], start)
        finally:
            copy.unlink()

    @contextlib.contextmanager
    def mounted(self, handle, *, read_only=False):
        """A directory with the volume's ext4, which is made at the first use."""
        with self.attached(handle, read_only=read_only) as device:
            if subprocess.run(["blkid", "--probe", device], capture_output=True).returncode:
                subprocess.run(["mkfs.ext4", "-q", device], check=True)
            directory = self._folder / str(uuid.uuid4())
            directory.mkdir()
            subprocess.run(["mount", "-r" if read_only else "-w", device, directory], check=True)
            try:
                yield directory
            finally:
                subprocess.run(["umount", directory], check=True)
                directory.rmdir()

    def credentials(self):
        """The monitors, and the user and key with which a client may read the pool."""
        user = {
            "entity": "client.mover",
            "caps": ["mon", "profile rbd", "osd", "profile rbd-read-only"],
        }
        [found] = json.loads(self.ceph.ask_monitor("auth get-or-create", format="json", **user))
        return self.ceph.call("", "conf_get", "mon_host"), "mover", found["key"]


def differences(old, new, unit):
    """Where `new` differs, as (start, end) in whole units. `old` goes on with zeros."""
    old, spans, stride = old.ljust(len(new), b"\0"), [], max(unit, 1 << 18)
    for piece in range(0, len(new), stride):
        if old[piece : piece + stride] == new[piece : piece + stride]:
            continue
        for start in range(piece, min(piece + stride, len(new)), unit):
            if old[start : start + unit] != new[start : start + unit]:
                first = spans.pop()[0] if spans and spans[-1][1] == start else start
                spans.append((first, start + unit))
    return spans


def _bytes_read(device):
    return int(Path(f"/sys/block/{Path(device).name}/stat").read_text().split()[2]) * 512
