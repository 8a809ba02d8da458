"""An open image, at its head or at one snapshot. Each method is one thing that librbd does."""

import contextlib
import errno
import os
import struct
from typing import Any, NamedTuple

from blockhaul.runtime.errors import AtomicLimitError, VolumeError
from blockhaul.runtime.text import path_text
from blockhaul.volumes.rbd.library import ffi, text
from blockhaul.volumes.rbd.place import Place, pool_named

HEAD = (1 << 64) - 2  # the snapshot id of the image itself

EXCLUSIVE_LOCK = 1 << 2
FAST_DIFF = 1 << 4
MIGRATING = 1 << 9
NON_PRIMARY = 1 << 10
_MIRRORED_HERE = (2, 3)  # states of a mirror snapshot

_NO_CACHE = 0x40  # a backup should not push the guests' data out of the OSDs' caches


class Snapshot(NamedTuple):
    id: int
    size: int
    name: str


class Run(NamedTuple):
    """A part of a diff."""

    start: int
    end: int
    exists: bool


@ffi.callback("int(uint64_t, size_t, int, void *)", error=-errno.EIO)  # type: ignore[untyped-decorator]
def _collect(offset: int, length: int, exists: int, handle: Any) -> int:
    runs = ffi.from_handle(handle)
    if runs and runs[-1].end == offset and runs[-1].exists == bool(exists):
        runs[-1] = Run(runs[-1].start, offset + length, bool(exists))
    else:
        runs.append(Run(offset, offset + length, bool(exists)))
    return 0


def find_image(place: Place, name: str) -> "Image | None":
    """Its head, to be read. The caller closes it."""
    library, label = place.cluster.library, place.describe(name)
    handle, is_old, image_id = ffi.new("void **"), ffi.new("uint8_t *"), ffi.new("char[256]")
    result = library.rbd_open_read_only(place.handle, os.fsencode(name), handle, ffi.NULL)
    if result == -errno.ENOENT:
        return None
    place.cluster.check(result, f"open {label}")
    with contextlib.ExitStack() as undo:
        undo.callback(library.rbd_close, handle[0])
        place.cluster.check(library.rbd_get_old_format(handle[0], is_old), f"open {label}")
        if is_old[0]:
            raise VolumeError(f"{label} has the old format 1; convert it with `rbd migration`")
        place.cluster.check(library.rbd_get_id(handle[0], image_id, len(image_id)), f"open {label}")
        undo.pop_all()
    return Image(place, text(image_id), label, handle[0])


def open_image(place: Place, image_id: str, label: str, *, writable: bool = False) -> "Image":
    """A writable one is watched and kept up to date. Any other knows the image as it was opened."""
    library, handle = place.cluster.library, ffi.new("void **")
    opener = library.rbd_open_by_id if writable else library.rbd_open_by_id_read_only
    place.cluster.check(opener(place.handle, image_id.encode(), handle, ffi.NULL), f"open {label}")
    return Image(place, image_id, label, handle[0])


class Image:
    def __init__(self, place: Place, image_id: str, label: str, handle: Any) -> None:
        self.place = place
        self.cluster = place.cluster
        self.id = image_id
        self.label = label
        self.snapshot_id = HEAD
        self._library = place.cluster.library
        self._handle = handle

    def close(self) -> None:
        handle, self._handle = self._handle, None
        if handle is not None:
            self._check(self._library.rbd_close(handle), "close")

    def kept_open(self) -> "Image":
        """Until the cluster is closed."""
        self.cluster.closing.callback(self.close)
        return self

    def go_to(self, snapshot_id: int) -> None:
        self._check(
            self._library.rbd_snap_set_by_id(self._handle, snapshot_id), "open a snapshot of"
        )
        self.snapshot_id = snapshot_id

    def size(self) -> int:
        return int(self._info().size)

    def object_size(self) -> int:
        return int(self._info().object_size)

    def stripe_count(self) -> int:
        return self._number(self._library.rbd_get_stripe_count)

    def data_place(self) -> tuple[Place, bytes]:
        """A new handle of where its objects are, and how their names begin."""
        prefix = ffi.new("char[]", 256)
        self._check(self._library.rbd_get_block_name_prefix(self._handle, prefix, 256), "look at")
        pool = self._check(self._library.rbd_get_data_pool_id(self._handle), "look at")
        place = Place(self.cluster, pool_named(self.cluster, pool), "")
        self._library.rados_ioctx_set_namespace(place.handle, os.fsencode(self.place.namespace))
        return place, ffi.string(prefix)

    def features(self) -> int:
        return self._number(self._library.rbd_get_features)

    def overlap(self) -> int:
        """How far a clone reads its parent's data where it has none of its own."""
        return self._number(self._library.rbd_get_overlap)

    def parent(self) -> "Image":
        """The snapshot that this is a clone of. It is closed with the cluster."""
        image, snapshot = ffi.new("parent_image *"), ffi.new("parent_snapshot *")
        self._check(
            self._library.rbd_get_parent(self._handle, image, snapshot), "find the parent of"
        )
        pool, namespace, image_id, name = map(text, (image.pool, image.space, image.id, image.name))
        snapshot_id = snapshot.id
        self._library.rbd_linked_image_spec_cleanup(image)
        self._library.rbd_snap_spec_cleanup(snapshot)
        place = Place(self.cluster, pool, namespace)
        parent = open_image(place, image_id, place.describe(name)).kept_open()
        parent.go_to(snapshot_id)
        return parent

    def snapshots(self) -> list[Snapshot]:
        """Oldest first, with those of groups, mirrors and the trash."""
        room, result = ffi.new("int *", 64), -errno.ERANGE
        while result == -errno.ERANGE:
            found = ffi.new("snapshot_info[]", room[0])
            result = self._library.rbd_snap_list(self._handle, found, room)
        count = self._check(result, "list the snapshots of")
        snapshots = [Snapshot(each.id, each.size, text(each.name)) for each in found[0:count]]
        self._library.rbd_snap_list_end(found)
        return sorted(snapshots)

    def snapshot_named(self, name: str) -> int | None:
        """The id of an ordinary snapshot, the only kind that a diff can count from."""
        found = ffi.new("uint64_t *")
        result = self._library.rbd_snap_get_id(self._handle, os.fsencode(name), found)
        if result == -errno.ENOENT:
            return None
        self._check(result, "list the snapshots of")
        return int(found[0])

    def is_mirrored_up_to(self, snapshot_id: int) -> bool | None:
        """Whether all data before a mirror snapshot is here. None for any other kind."""
        found, size = ffi.new("mirror_snapshot *"), ffi.sizeof("mirror_snapshot")
        result = self._library.rbd_snap_get_mirror_namespace(self._handle, snapshot_id, found, size)
        if result == -errno.EINVAL:
            return None
        self._check(result, "list the snapshots of")
        is_here = found.is_complete or found.state not in _MIRRORED_HERE
        self._library.rbd_snap_mirror_namespace_cleanup(found, size)
        return bool(is_here)

    def create_snapshot(self, name: str) -> None:
        self._check(
            self._library.rbd_snap_create(self._handle, name.encode()), "take a snapshot of"
        )

    def remove_snapshot(self, name: str) -> None:
        if self.snapshot_named(name) is None:
            return
        result = self._library.rbd_snap_remove(self._handle, os.fsencode(name))
        if result == -errno.EBUSY:
            raise VolumeError(
                f"{self.label}@{path_text(name)} is protected, so it cannot be removed; "
                "run `rbd snap unprotect` on it"
            )
        if result != -errno.ENOENT:
            self._check(result, f"remove the snapshot {path_text(name)} of")

    def ask_header(self, method: str, snapshot_id: int) -> bytes | None:
        """What the cluster says now, whatever this handle remembers. None if it is gone.

        These are the methods that the kernel's client calls, so they do not change.
        """
        header, question = f"rbd_header.{self.id}".encode(), struct.pack("<Q", snapshot_id)
        answer = ffi.new("char[]", 8192)
        result = self._library.rados_exec(
            self.place.handle, header, b"rbd", method.encode(), question, 8, answer, len(answer)
        )
        if result == -errno.ENOENT:
            return None
        return bytes(ffi.buffer(answer, self._check(result, "read the header of")))

    def other_watchers(self) -> list[str]:
        count, result = ffi.new("size_t *", 16), -errno.ERANGE
        while result == -errno.ERANGE:
            found = ffi.new("watcher[]", count[0])
            result = self._library.rbd_watchers_list(self._handle, found, count)
        self._check(result, "list the watchers of")
        ours = self.cluster.client_id
        addresses = [text(each.address) for each in found[0 : count[0]] if each.id != ours]
        self._library.rbd_watchers_list_cleanup(found, count[0])
        return addresses

    def lock(self) -> None:
        """Keep other writers out until it is closed, if the image has such a lock."""
        if self.features() & EXCLUSIVE_LOCK:
            self._check(self._library.rbd_lock_acquire(self._handle, 0), "lock")

    def resize(self, size: int) -> None:
        self._check(self._library.rbd_resize(self._handle, size), "resize")

    def diff(self, since: str | None, start: int, end: int, *, whole_objects: bool) -> list[Run]:
        """Of the image's own objects, not its parent's. With no `since`, where they hold data."""
        runs: list[Run] = []
        name, handle = os.fsencode(since) if since else ffi.NULL, ffi.new_handle(runs)
        result = self._library.rbd_diff_iterate2(
            self._handle, name, start, end - start, False, whole_objects, _collect, handle
        )
        self._check(result, "list the extents of")
        return runs

    def read_into(self, buffer: memoryview, offset: int) -> None:
        with ffi.from_buffer(buffer, require_writable=True) as memory:
            count = self._library.rbd_read2(self._handle, offset, len(buffer), memory, _NO_CACHE)
        self._check_count(count, len(buffer), "read", offset)

    def write(self, data: memoryview, offset: int) -> None:
        with ffi.from_buffer(data) as memory:
            count = self._library.rbd_write(self._handle, offset, len(data), memory)
        self._check_count(count, len(data), "write", offset)

    def compare_and_write(self, expected: memoryview, data: memoryview, offset: int) -> bool:
        """One operation of an OSD, so no client of the image comes in between."""
        with ffi.from_buffer(expected) as old, ffi.from_buffer(data) as new:
            count = self._library.rbd_compare_and_write(
                self._handle, offset, len(data), old, new, ffi.new("uint64_t *"), 0
            )
        if count == -errno.EILSEQ:
            return False
        if count == -errno.EINVAL:
            raise AtomicLimitError(
                f"librbd cannot compare and write {len(data)} bytes at offset {offset} of "
                f"{self.label} in one step; stay within a stripe unit, and with Ceph 16 "
                "within 512 bytes"
            )
        self._check_count(count, len(data), "compare and write", offset)
        return True

    def write_zeros(self, offset: int, length: int) -> None:
        # Unlike a discard, this never skips the ends of the range.
        count = self._library.rbd_write_zeroes(self._handle, offset, length, 0, 0)
        self._check_count(count, length, "zero", offset)

    def flush(self) -> None:
        self._check(self._library.rbd_flush(self._handle), "flush")

    def _info(self) -> Any:
        info = ffi.new("image_info *")
        self._check(self._library.rbd_stat(self._handle, info, ffi.sizeof(info[0])), "look at")
        return info

    def _number(self, getter: Any) -> int:
        number = ffi.new("uint64_t *")
        self._check(getter(self._handle, number), "look at")
        return int(number[0])

    def _check(self, result: int, verb: str) -> int:
        return self.cluster.check(result, f"{verb} {self.label}")

    def _check_count(self, count: int, length: int, verb: str, offset: int) -> None:
        if count != length:
            self._check(count, f"{verb} {length} bytes at offset {offset} of")
            raise VolumeError(f"{self.label} has shrunk meanwhile; stop what is resizing it")
