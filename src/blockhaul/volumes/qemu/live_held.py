"""Reading a disk that QEMU holds still. The hold can end at any time, so each answer is checked."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from blockhaul.runtime.errors import VolumeError
from blockhaul.volumes.base import Extent, Volume
from blockhaul.volumes.nbd.volume import NbdVolume
from blockhaul.volumes.qemu.bitmaps import (
    GRANULARITY,
    ImageInfo,
    changes,
    check_token,
    owner_of,
    parse_token,
)
from blockhaul.volumes.source import CapturedVolume, Request, UntrackedError

_EXTENTS_AT_ONCE = 256


@dataclass(frozen=True)
class Tracking:
    """A disk's bitmaps at the instant."""

    chain: Sequence[ImageInfo]
    token: str | None
    exported: Sequence[str]
    faults: Mapping[str, str] = field(default_factory=dict)
    """Why a bitmap is not exported."""
    otherwise: str = "its bitmap is missing"


class HeldVolume(Volume):
    """`check` raises unless the hold has lasted until it was called. It explains a failure too."""

    def __init__(self, inner: Volume, check: Callable[[], None]) -> None:
        self._inner = inner
        self._check = check
        self._lock = threading.Lock()
        self._checks_begun = self._checks_passed = 0
        self.size = inner.size
        self.holes_are_certain = inner.holes_are_certain

    def read_into(self, buffer: memoryview, offset: int) -> None:
        with self.checked():
            self._inner.read_into(buffer, offset)

    def extents(self, offset: int, length: int) -> Iterator[Extent]:
        found = self._inner.extents(offset, length)
        while True:
            with self.checked():
                batch = list(itertools.islice(found, _EXTENTS_AT_ONCE))
            yield from batch
            if len(batch) < _EXTENTS_AT_ONCE:
                return

    def data_size(self) -> int:
        with self.checked():
            return self._inner.data_size()

    @contextlib.contextmanager
    def checked(self) -> Iterator[None]:
        try:
            yield
        except VolumeError:
            self._confirm()
            raise
        self._confirm()

    def _confirm(self) -> None:
        """One check at a time. It vouches for all the reads that ended before it began."""
        needed = self._checks_begun + 1
        with self._lock:
            if self._checks_passed < needed:
                self._checks_begun += 1
                self._check()
                self._checks_passed = self._checks_begun


def held_member(
    name: str,
    view: NbdVolume,
    check: Callable[[], None],
    tracking: Tracking | None,
) -> CapturedVolume:
    volume = HeldVolume(view, check)
    if tracking is None:
        return CapturedVolume(name, volume)

    def changes_since(token: str) -> list[Extent]:
        parsed = check_token(token, tracking.chain)
        if parsed.bitmap not in tracking.exported:
            raise UntrackedError(tracking.faults.get(parsed.bitmap, tracking.otherwise))
        cluster_size = tracking.chain[0].get("cluster-size", GRANULARITY)
        with volume.checked():
            return changes(view, parsed.bitmap, cluster_size=cluster_size, seeded=parsed.seeded)

    return CapturedVolume(name, volume, token=tracking.token, changes_since=changes_since)


def parent_bitmaps(request: Request) -> list[str]:
    """Those of the job's owner that the parent snapshot names."""
    tokens = filter(None, map(parse_token, request.parent_tokens()))
    return [token.bitmap for token in tokens if owner_of(token.bitmap) == request.owner]
