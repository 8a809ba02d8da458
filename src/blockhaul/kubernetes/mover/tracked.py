"""A snapshot's device with what a tracker knows of it. A tracker's failure only costs time."""

import random
import re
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
        # A driver may give the handle of a deleted snapshot to a new one, so the name is in it too.
        self.token = f"{self._prefix}{self.size} {claim.snapshot} {claim.handle}"
        self._old_size = 0
        self._allocated: Marks | None = None
        self._mapping = threading.Lock()

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self._device.read_into(buffer, offset)

    def changes_since(self, token: str) -> list[api.Extent]:
        if token == self.token:  # that of a checkpoint, by an earlier attempt
            return []
        if isinstance(self._tracker, api.UntrackedError):
            raise self._tracker
        old = re.fullmatch(re.escape(self._prefix) + r"(\d{1,20}) \S+ (.*)", token, re.DOTALL)
        if old is None:
            raise api.UntrackedError("the last backup was of another PVC, or it was made anew")
        if old[2] != self._claim.base_handle:
            raise api.UntrackedError("the VolumeSnapshot of the last backup is gone")
        changed = Marks(self.size, self._block_size)
        self._tracker.mark_changes(old[2], changed)
        self._old_size = int(old[1])
        return list(changed.marked(0, self.size))

    def extents(self, offset: int, length: int) -> Iterator[api.Extent]:
        """After a delta, only what has grown has holes.

        That spares an incremental the list of all that exists. And if the delta proves wrong,
        the full read that follows does not lean on the same tracker.
        """
        if known := max(0, min(length, self._old_size - offset)):
            yield api.Extent(offset, known)
        if known < length:
            yield from self._allocation().marked(offset + known, length - known)

    def data_size(self) -> int:
        return sum(extent.length for extent in self.extents(0, self.size))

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
