"""A snapshot's device with what a tracker knows of it. A tracker's failure only costs time."""

import random
import threading
from collections.abc import Callable, Iterator

from blockhaul import api
from blockhaul.kubernetes.mover.marks import Marks
from blockhaul.kubernetes.mover.trackers import Tracker
from blockhaul.kubernetes.orders import SourceVolume

_SPOTS = 16  # holes that are read, besides the first
_SPOT_SIZE = 64 << 10


class TrackedVolume(api.Volume):
    def __init__(
        self,
        claim: SourceVolume,
        device: api.Volume,
        tracker: Tracker | api.UntrackedError,
        block_size: int,
        warn: Callable[[str], None],
    ) -> None:
        self.size, self.least_read = device.size, device.least_read
        self._claim, self._device, self._tracker = claim, device, tracker
        self._block_size = block_size
        self._warn = warn
        self._prefix = f"csi {claim.driver} {claim.claim_uid} "
        self.token = self._prefix + claim.handle
        self._changed: Marks | None = None
        self._allocated: Marks | None = None
        self._mapping = threading.Lock()

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self._device.read_into(buffer, offset)

    def changes_since(self, token: str) -> list[api.Extent]:
        changed, base = Marks(self.size, self._block_size), self._claim.base_handle
        if token != self.token:  # which is that of a checkpoint, by an earlier attempt
            if isinstance(self._tracker, api.UntrackedError):
                raise self._tracker
            if not token.startswith(self._prefix):
                raise api.UntrackedError("the last backup was of another PVC, or it was made anew")
            if base is None or token != self._prefix + base:
                raise api.UntrackedError("the VolumeSnapshot of the last backup is gone")
            self._tracker.mark_changes(base, changed)
        self._changed = changed
        return list(changed.marked(0, self.size))

    def extents(self, offset: int, length: int) -> Iterator[api.Extent]:
        # An incremental asks only about its changes, which spares it the list of all that exists.
        if self._changed and not any(self._changed.unmarked(offset, length)):
            return self._changed.marked(offset, length)
        return self._allocation().marked(offset, length)

    def data_size(self) -> int:
        if self._changed and not self._allocated:
            return self.size
        return sum(extent.length for extent in self._allocation().marked(0, self.size))

    def _allocation(self) -> Marks:
        with self._mapping:
            if self._allocated is None:
                self._allocated = self._ask_for_allocation()
            return self._allocated

    def _ask_for_allocation(self) -> Marks:
        marks = Marks(self.size, self._block_size)
        if not isinstance(self._tracker, api.UntrackedError):
            try:
                self._tracker.mark_allocated(marks)
                self._check_holes(marks)
                return marks
            except api.UntrackedError as error:
                self._warn(f"reading the holes of {self._claim.member} too, because {error}")
        marks.add(0, self.size)
        return marks

    def _check_holes(self, marks: Marks) -> None:
        """Drivers have left out a clone's inherited data, and not every hole reads as zeros."""
        holes = list(marks.unmarked(0, self.size))
        spots = [(hole, hole.offset) for hole in holes[:1]]
        if holes:
            for hole in random.choices(holes, [each.length for each in holes], k=_SPOTS):
                spots.append((hole, random.randrange(hole.offset, hole.end, _SPOT_SIZE)))
        for hole, offset in spots:
            found = bytearray(min(_SPOT_SIZE, hole.end - offset))
            self._device.read_into(memoryview(found), offset)
            if found != bytes(len(found)):
                raise api.UntrackedError(f"there is data near byte {offset}, said to be a hole")
