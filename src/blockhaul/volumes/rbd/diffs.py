"""Where an image holds data, and where it has changed.

The OSDs know both exactly, but must be asked about each object. The object maps (fast-diff) answer
for all objects at once, and miss some changes. So the maps only pick the objects to ask about,
and wherever they are known to be wrong, more are picked.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from blockhaul.runtime.pool import Threads
from blockhaul.volumes.rbd.image import FAST_DIFF, HEAD, MIGRATING, Image, Run, Snapshot
from blockhaul.volumes.rbd.spans import Span, union, within

_THREADS = 16  # librbd keeps up to 10 requests in flight for each
_OBJECTS_AT_ONCE = 64


class Changes(NamedTuple):
    changed: list[Span]
    zeros: list[Span]
    """Parts of `changed` that are known to read as zeros now."""


class Differ:
    """Make it on the cluster's thread."""

    def __init__(self, image: Image, warn: Callable[[str], None]) -> None:
        self._image = image
        self._warn = warn
        self._cluster = image.cluster
        self.size = image.size()
        self.overlap = image.overlap()
        self.snapshots = [each for each in image.snapshots() if each.id <= image.snapshot_id]
        self.is_migrating = bool(image.features() & MIGRATING)
        self._has_maps = bool(image.features() & FAST_DIFF)
        self._is_striped = image.stripe_count() > 1
        self._period = image.object_size() * image.stripe_count()

    def allocated(self, end: int) -> list[Span]:
        """All below `end` that may hold data."""
        if self.is_migrating:  # its data is still elsewhere
            return union([(0, end)])
        end = min(end, self.size)
        objects = self.objects(end)
        data = [(run.start, run.end) for run in self._ask(None, objects, end) if run.exists]
        if inherited := min(self.overlap, end):
            # Asked apart, since librbd has lost a parent's data when it merged the two.
            parent = self._cluster.run(
                f"open the parent of {self._image.label}",
                lambda: Differ(self._image.parent(), self._warn),
            )
            data += parent.allocated(inherited)
        return union(data)

    def objects(self, end: int) -> list[Span]:
        """Where below `end` the image may have objects of its own."""
        return self._mapped(None, end) if self._maps_are_valid() else [(0, end)]

    def changes(self, base: Snapshot, oldest: int | None) -> Changes:
        """Of the image's own objects, within the smaller of the two sizes.

        `oldest` is the id of the oldest snapshot before `base` that a user may have gone back to.
        """
        end = min(base.size, self.size)
        objects = self._suspects(base, oldest, end) if self._maps_are_valid() else [(0, end)]
        runs = list(self._ask(base.name, objects, end))
        # Where a clone has no object, its parent shows through.
        zeros = [(run.start, run.end) for run in runs if not (run.exists or self.overlap)]
        return Changes(union((run.start, run.end) for run in runs), union(zeros))

    def _suspects(self, base: Snapshot, oldest: int | None, end: int) -> list[Span]:
        first, objects = base, self._mapped(base.name, end)
        # A rollback brings back a snapshot's object map with its data, and so marks as unchanged
        # what was written between that snapshot and the base. Nothing records that it happened.
        if oldest is not None:
            older = next((each for each in self.snapshots if each.id == oldest), None)
            if older and self._image.snapshot_named(older.name) == older.id:
                first = older
                objects += self._mapped(older.name, end)
            else:
                objects += self._mapped(None, end)
        # The maps also lose what was cut off at a snapshot and has grown back.
        smallest = min(each.size for each in self.snapshots if each.id >= first.id)
        return [*objects, (smallest, end)]

    def _maps_are_valid(self) -> bool:
        if not self._has_maps:
            return False
        ids = {self._image.snapshot_id, *(each.id for each in self.snapshots)}
        with Threads(_THREADS, "diff") as pool:
            answers = pool.map(lambda each: self._image.ask_header("get_flags", each), sorted(ids))
            flagged = [
                each for each, flags in zip(sorted(ids), answers, strict=True) if any(flags or b"")
            ]
        if flagged:
            where = "" if flagged == [HEAD] else " and on each of its snapshots"
            self._warn(
                f"{self._image.label} has an invalid object map, so every object is asked about, "
                f"which is slower; run `rbd object-map rebuild` on it{where}"
            )
        return not flagged

    def _mapped(self, since: str | None, end: int) -> list[Span]:
        runs = self._cluster.run(
            f"read the object maps of {self._image.label}",
            lambda: self._image.diff(since, 0, end, whole_objects=True) if end else [],
            is_long=True,
        )
        return [(run.start, run.end) for run in runs]

    def _ask(self, since: str | None, objects: list[Span], end: int) -> Iterator[Run]:
        step = self._period * _OBJECTS_AT_ONCE
        pieces = (
            (start, min(start + step, last))
            for first, last in within(union(objects, self._period), 0, end)
            for start in range(first, last, step)
        )

        def ask(piece: Span) -> list[Run]:
            self._cluster.sleep(0)
            runs = self._image.diff(since, *piece, whole_objects=False)
            if not self._is_striped:
                return runs
            # librbd drops one object's error if another in its set of stripes has an answer.
            sets = union(((run.start, run.end) for run in runs), self._period)
            return [Run(*span, exists=True) for span in within(sets, *piece)]

        with Threads(_THREADS, "diff") as pool:
            for runs in pool.map(ask, pieces):
                yield from runs
