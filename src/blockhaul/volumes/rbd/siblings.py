"""What differs between two clones of one image, which is how ceph-csi keeps its snapshots.

The snapshots that they were cloned from lie in the RBD trash, and `rbd_diff_iterate2` cannot count
from there. But an OSD gives an object a new version with every change, and a snapshot keeps that.
So an object is unchanged if it has the same version in both.
"""

import contextlib
import errno
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

from blockhaul.runtime.errors import VolumeError
from blockhaul.volumes.base import Extent
from blockhaul.volumes.rbd.cluster import Cluster, connect
from blockhaul.volumes.rbd.diffs import Differ
from blockhaul.volumes.rbd.image import Image, find_image
from blockhaul.volumes.rbd.library import ffi
from blockhaul.volumes.rbd.place import Place, pool_named
from blockhaul.volumes.rbd.settings import CephLogin
from blockhaul.volumes.rbd.spans import Span, union, within
from blockhaul.volumes.rbd.volume import unique_id
from blockhaul.volumes.source import UntrackedError

_OBJECTS_AT_ONCE = 128


@contextlib.contextmanager
def open_clones(
    login: CephLogin,
    pool_id: int,
    namespace: str = "",
    *,
    warn: Callable[[str], None],
    sleep: Callable[[float], None] = time.sleep,
) -> Iterator["Clones"]:
    """Nothing is written, so the user needs no more than `profile rbd-read-only`."""
    with connect(sleep, login) as cluster:
        place = cluster.run(
            "open a pool", lambda: Place(cluster, pool_named(cluster, pool_id), namespace)
        )
        yield Clones(place, warn)


class Clones:
    """The images of a pool that each have a snapshot under their own name, and never change."""

    def __init__(self, place: Place, warn: Callable[[str], None]) -> None:
        self._place = place
        self._cluster = place.cluster
        self._warn = warn

    def find(self, prefix: str, ending: str) -> str:
        """The name of an image. `prefix` is the usual one, and spares listing them all."""

        def look() -> list[str]:
            if usual := find_image(self._place, prefix + ending):
                usual.close()
                return [prefix + ending]
            return [name for name in self._place.images() if name.endswith(ending)]

        names = self._cluster.run(f"list the images in {self._place.label}", look)
        if len(names) != 1:
            raise UntrackedError(f"{self._place.describe(prefix + ending)} is not there")
        return names[0]

    def head(self, name: str, length: int) -> bytes:
        """Its first bytes."""

        def read() -> bytes:
            clone, differ = self._open(name)
            found = bytearray(min(length, differ.size))
            clone.read_into(memoryview(found), 0)
            return bytes(found)

        return self._cluster.run(f"read {name}", read)

    def allocated(self, name: str) -> tuple[int, list[Extent]]:
        """Its size, and all that may hold data."""
        clone, differ = self._cluster.run(f"open {name}", lambda: self._open(name))
        spans = differ.allocated(differ.size)
        _confirm(clone, differ)
        return differ.size, _extents(spans)

    def changes(self, base: str, target: str) -> tuple[int, list[Extent]]:
        """The target's size, and the whole objects in which it may differ from the base.

        Past its end, the base counts as zeros.
        """
        sides = self._cluster.run(f"open {target}", lambda: [self._side(base), self._side(target)])
        old, new = sides
        if unique_id(old.source) != unique_id(new.source):
            raise UntrackedError("the two RBD snapshots are not of one image")
        end, period = new.differ.size, new.object_size * new.stripes
        had = old.differ.objects(min(end, old.differ.size))
        suspects = union([*had, *new.differ.objects(end)], period)
        numbers = (
            number
            for start, last in suspects
            for number in range(start // new.object_size, last // new.object_size)
        )
        changed: list[Span] = []
        while batch := list(islice(numbers, _OBJECTS_AT_ONCE)):
            self._cluster.sleep(0)
            versions = zip(batch, old.versions(batch), new.versions(batch), strict=True)
            starts = (n // new.stripes * period for n, before, now in versions if before != now)
            changed += [(start, start + period) for start in starts]
        for side in sides:
            _confirm(side.clone, side.clone_differ)
        # Shrinking a clone hides a part of its own parent, and need not touch an object.
        low, high = sorted([old.differ.overlap, new.differ.overlap])
        return end, _extents(list(within(union([*changed, (low, high)]), 0, end)))

    def _open(self, name: str) -> tuple[Image, Differ]:
        image = find_image(self._place, name)
        snapshot = image.kept_open().snapshot_named(name) if image else None
        if image is None or snapshot is None:
            raise UntrackedError(f"{self._place.describe(name)} or its snapshot is gone")
        image.go_to(snapshot)
        return image, Differ(image, self._warn)

    def _side(self, name: str) -> "_Side":
        clone, differ = self._open(name)
        if differ.overlap != differ.size:
            raise UntrackedError(f"{clone.label} was flattened, and has lost its tie to the volume")
        return _Side(clone, differ, self._warn)


class _Side:
    """The snapshot that a clone was made from. Make it on the cluster's thread."""

    def __init__(self, clone: Image, clone_differ: Differ, warn: Callable[[str], None]) -> None:
        self.clone, self.clone_differ = clone, clone_differ
        self.source = source = clone.parent()
        self.differ = Differ(source, warn)
        if self.differ.is_migrating or self.differ.size != clone_differ.size:
            raise UntrackedError(f"{source.label} is being migrated, or its clone was resized")
        self.object_size, self.stripes = source.object_size(), source.stripe_count()
        self._objects, self._prefix = source.data_place()
        source.cluster.library.rados_ioctx_snap_set_read(self._objects.handle, source.snapshot_id)

    def versions(self, numbers: Sequence[int]) -> list[int | None]:
        """None for an object that does not exist."""
        cluster, action = self.source.cluster, f"look at the objects of {self.source.label}"
        with contextlib.ExitStack() as stack:
            asked = [self._ask(cluster, number, stack, action) for number in numbers]
            return [_answer(cluster, each, action) for each in asked]

    def _ask(self, cluster: Cluster, number: int, stack: contextlib.ExitStack, action: str) -> Any:
        library, made = cluster.library, ffi.new("void **")
        cluster.check(library.rados_aio_create_completion2(ffi.NULL, ffi.NULL, made), action)
        stack.callback(library.rados_aio_release, made[0])
        name, handle = b"%b.%016x" % (self._prefix, number), self._objects.handle
        cluster.check(library.rados_aio_stat(handle, name, made[0], ffi.NULL, ffi.NULL), action)
        return made[0]


def _answer(cluster: Cluster, completion: Any, action: str) -> int | None:
    library = cluster.library
    library.rados_aio_wait_for_complete(completion)
    if (result := library.rados_aio_get_return_value(completion)) == -errno.ENOENT:
        return None
    cluster.check(result, action)
    if not (version := int(library.rados_aio_get_version(completion))):
        raise VolumeError(f"cannot {action}: an OSD gave no version")
    return version


def _confirm(clone: Image, differ: Differ) -> None:
    """Ceph keeps a parent's snapshot only for as long as a clone needs it."""
    overlap = clone.ask_header("parent_overlap_get", clone.snapshot_id)
    if overlap is None or (differ.overlap and not any(overlap)):
        raise UntrackedError(f"{clone.label} was removed or flattened meanwhile")


def _extents(spans: list[Span]) -> list[Extent]:
    return [Extent(start, end - start) for start, end in spans]
