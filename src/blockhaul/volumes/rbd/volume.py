"""An open image as a volume, with its holes and its changes."""

import errno
import threading
from collections.abc import Callable, Iterator

from blockhaul.runtime.buffers import GIB, MIB
from blockhaul.runtime.errors import VolumeError
from blockhaul.volumes.base import Extent, Volume, WritableVolume
from blockhaul.volumes.rbd.diffs import Changes, Differ
from blockhaul.volumes.rbd.image import HEAD, Image, Snapshot
from blockhaul.volumes.rbd.library import CephError
from blockhaul.volumes.rbd.spans import Span, gaps, union, within
from blockhaul.volumes.rbd.tokens import Token
from blockhaul.volumes.source import UntrackedError

_LARGEST_BLOCK = 4 * MIB


def unique_id(image: Image) -> str:
    return f"{image.cluster.fsid}/{image.place.pool_id}/{image.id}"


class _ImageVolume(Volume):
    """Make it on the cluster's thread. Diffs have had faults, so its holes are not certain."""

    def __init__(self, image: Image, warn: Callable[[str], None]) -> None:
        self._image = image
        self._differ = Differ(image, warn)
        self.size = self._differ.size
        self.unique_id = unique_id(image)

    def changes_since(self, token: str) -> list[Extent]:
        return [Extent(start, end - start) for start, end in self._changes(token).changed]

    def _changes(self, text: str) -> Changes:
        token, differ = Token.parse(text), self._differ
        if token is None:
            raise UntrackedError("the last backup was not of an RBD image")
        if token.image != unique_id(self._image):
            raise UntrackedError("the image is not the one of the last backup, or was made anew")
        if token.snapshot == self._image.snapshot_id:
            return Changes([], [])
        if token.snapshot > self._image.snapshot_id:
            raise UntrackedError("the last backup was of a later RBD snapshot")
        if differ.is_migrating:
            raise UntrackedError("the image is being migrated")
        if token.overlap and not differ.overlap:
            raise UntrackedError("the image was flattened")
        gone = UntrackedError("the RBD snapshot of the last backup has been removed")
        base = next((each for each in differ.snapshots if each.id == token.snapshot), None)
        if base is None or self._image.snapshot_named(base.name) != base.id:
            raise gone
        try:
            changed, zeros = differ.changes(base, token.oldest)
        except CephError as error:
            if error.code == errno.ENOENT:
                raise gone from error
            raise
        if not self._is_there(base):  # or else the OSDs may have forgotten it halfway
            raise gone
        # Shrinking a clone hides that part of its parent for good, and need not touch an object.
        low, high = sorted([token.overlap, differ.overlap])
        return Changes(union([*changed, (low, min(high, self.size, base.size))]), zeros)

    def _is_there(self, snapshot: Snapshot) -> bool:
        """Its removal begins with a change of name, before any data goes."""
        answer = self._image.ask_header("get_snapshot_name", snapshot.id)
        return answer is not None and answer[4:] == snapshot.name.encode(errors="surrogateescape")


class SourceVolume(_ImageVolume):
    """An image that was opened only to be read, so that it does not look in use.

    Such a handle hears of no change, and would read wrong data from a snapshot that is removed,
    or from a parent that is removed after a flatten. So nothing is returned until the header has
    shown, after the read, that neither has happened.
    """

    def __init__(self, image: Image, warn: Callable[[str], None]) -> None:
        super().__init__(image, warn)
        self._allocated: list[Span] | None = None
        self._near_changes: list[Span] | None = None
        self._zeros: list[Span] = []
        self._mapping = threading.Lock()
        self._confirming = threading.Lock()
        self._begun = self._confirmed = 0
        self._failure: VolumeError | None = None

    def token(self, is_leaving: Callable[[str], bool]) -> str | None:
        """`is_leaving` knows the names of the snapshots that this run removes."""
        image, differ = self._image, self._differ
        if image.snapshot_id == HEAD or differ.is_migrating:
            return None
        older = (each.id for each in differ.snapshots[:-1] if not is_leaving(each.name))
        return str(Token(unique_id(image), image.snapshot_id, differ.overlap, next(older, None)))

    def read_into(self, buffer: memoryview, offset: int) -> None:
        if buffer:
            self._image.read_into(buffer, offset)
            self._confirm()

    def extents(self, offset: int, length: int) -> Iterator[Extent]:
        end = offset + length
        # An incremental asks only about its changes, which spares it a pass over all objects.
        if self._near_changes is not None and not any(gaps(self._near_changes, offset, end)):
            spans = gaps(self._zeros, offset, end)
        else:
            spans = within(self._allocation(), offset, end)
        return (Extent(start, last - start) for start, last in spans)

    def data_size(self) -> int:
        if self._near_changes is not None and self._allocated is None:
            return self.size
        return sum(end - start for start, end in self._allocation())

    def _changes(self, text: str) -> Changes:
        changes = super()._changes(text)
        self._confirm()
        self._near_changes, self._zeros = union(changes.changed, _LARGEST_BLOCK), changes.zeros
        return changes

    def _allocation(self) -> list[Span]:
        with self._mapping:
            if self._allocated is None:
                allocated = self._differ.allocated(self.size)
                self._confirm()
                self._allocated = allocated
            return self._allocated

    def _confirm(self) -> None:
        """One question to the header serves all the reads that ended before it was asked."""
        earlier = self._begun
        with self._confirming:
            if self._confirmed <= earlier and self._failure is None:
                self._begun += 1
                try:
                    self._check_header()
                    self._confirmed = self._begun
                except VolumeError as error:
                    self._failure = error
            if self._failure is not None:
                raise self._failure

    def _check_header(self) -> None:
        image, differ = self._image, self._differ
        if image.snapshot_id == HEAD:
            size = image.ask_header("get_size", HEAD)
            if size is None or int.from_bytes(size[1:], "little") != self.size:
                raise VolumeError(f"{image.label} was removed or resized meanwhile; run this again")
        elif not self._is_there(differ.snapshots[-1]):
            raise VolumeError(
                f"the snapshot of {image.label} was removed or renamed while it was read; "
                "see that nothing else does so, and run this again"
            )
        if differ.overlap and not differ.is_migrating:
            overlap = image.ask_header("parent_overlap_get", image.snapshot_id)
            if not any(overlap or b""):
                raise VolumeError(f"{image.label} was flattened while it was read; run this again")


class TargetVolume(_ImageVolume, WritableVolume):
    """Its holes move as it is written, so it names none."""

    def read_into(self, buffer: memoryview, offset: int) -> None:
        if buffer:
            self._image.read_into(buffer, offset)

    def write(self, data: memoryview, offset: int) -> None:
        if data:
            self._image.write(data, offset)

    def compare_and_write(self, expected: memoryview, data: memoryview, offset: int) -> bool:
        return not data or self._image.compare_and_write(expected, data, offset)

    def zero(self, offset: int, length: int) -> None:
        # librbd asks for all the objects of a call at once.
        for boundary in range(offset - offset % GIB, offset + length, GIB):
            start, end = max(boundary, offset), min(boundary + GIB, offset + length)
            if start < end:
                self._image.write_zeros(start, end - start)

    def flush(self) -> None:
        self._image.cluster.run(f"flush {self._image.label}", self._image.flush)


class MappedTarget(TargetVolume):
    def allocated(self) -> list[Extent]:
        """Where it holds data now, as far as a diff can be trusted."""
        return [Extent(start, end - start) for start, end in self._differ.allocated(self.size)]
