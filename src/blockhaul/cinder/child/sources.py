"""What Cinder hands over, as a source.

Cinder's own RBD snapshots do not last, so a later one, the base, is kept for the next diff. The
token then has the base's token too, and the drift: where the base differs from what was read.
"""

import bisect
import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import msgspec

from blockhaul.api import (
    Capture,
    CapturedVolume,
    Extent,
    Request,
    Source,
    UntrackedError,
    Volume,
)
from blockhaul.api.volumes import CephLogin, RbdSource, open_file_volume
from blockhaul.cinder.messages import METADATA, BackUp, RbdImage

# Cinder reverts a volume only to the snapshots of users.
_NOT_A_USERS = re.compile(r"backup\..+\.snap\..+|.+\.clone_snap")
_MOST_DRIFTS = 4096
_SHORT = 64 << 20


class _Token(msgspec.Struct, frozen=True):
    own: str
    base: str
    drift: list[Extent]


class CinderSource(Source):
    def __init__(self, order: BackUp, descriptor: int | None) -> None:
        self.identity = f"cinder:{order.volume_id}"
        self._order = order
        self._descriptor = descriptor

    @contextlib.contextmanager
    def capture(self, request: Request) -> Iterator[Capture]:
        order = self._order
        with contextlib.ExitStack() as stack:
            if order.image:
                captured = stack.enter_context(_tracked(order.image, request))
            else:
                path = f"/proc/self/fd/{self._descriptor}"
                volume = stack.enter_context(open_file_volume(path, "the volume"))
                captured = CapturedVolume("", volume)
            attachments = {METADATA: order.metadata.encode()} if order.metadata else {}
            members = [replace(captured, name=order.volume_id)]
            yield Capture(members, attachments=attachments, time=order.taken, host="cinder")


@contextlib.contextmanager
def _opened(image: RbdImage, snapshot: str | None, request: Request) -> Iterator[CapturedVolume]:
    source = RbdSource(
        f"rbd:{image.pool}/{image.name}" + (f"@{snapshot}" if snapshot else ""),
        CephLogin(image.conf, image.user),
        never_rolled_back_to=lambda name: bool(_NOT_A_USERS.fullmatch(name)),
    )
    looking = replace(request, owner=None)  # the driver takes and removes the snapshots
    with source.claim(looking), source.capture(looking) as capture:
        yield capture.volumes[0]


@contextlib.contextmanager
def _tracked(image: RbdImage, request: Request) -> Iterator[CapturedVolume]:
    with _opened(image, image.snapshot, request) as own:
        token = own.token
        if token and image.base not in (None, image.snapshot):
            with _opened(image, image.base, request) as base, contextlib.suppress(UntrackedError):
                if base.token and base.changes_since and base.volume.size == own.volume.size:
                    drift = coarsened(base.changes_since(token), own.volume.size)
                    token = msgspec.json.encode(_Token(token, base.token, drift)).decode()
        volume = _Drifted(own)
        yield CapturedVolume("", volume, token=token, changes_since=volume.changes_since)


class _Drifted(Volume):
    def __init__(self, captured: CapturedVolume) -> None:
        assert captured.changes_since
        self._since = captured.changes_since
        self._inner = captured.volume
        self._drift: Sequence[Extent] = ()
        self.size = self._inner.size

    def changes_since(self, text: str) -> Iterable[Extent]:
        try:
            token = msgspec.json.decode(text, type=_Token)
        except (msgspec.DecodeError, RecursionError):
            return self._since(text)
        try:
            return self._since(token.own)
        except UntrackedError:
            changes = [*self._since(token.base), *token.drift]
            self._drift = token.drift
            return changes

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self._inner.read_into(buffer, offset)

    def extents(self, offset: int, length: int) -> Iterator[Extent]:
        # To find holes away from the diff, Ceph would be asked about every object of the image.
        after = bisect.bisect_right(self._drift, offset, key=lambda extent: extent.end)
        has_drift = after < len(self._drift) and self._drift[after].offset < offset + length
        if has_drift and length <= _SHORT:
            return super().extents(offset, length)
        return self._inner.extents(offset, length)

    def data_size(self) -> int:
        return self._inner.data_size()


def coarsened(extents: Iterable[Extent], size: int, most: int = _MOST_DRIFTS) -> list[Extent]:
    """At most `most` extents within `size`, in order, that cover all of these."""
    ordered = [each for each in sorted(extents) if each.length and each.offset < size]
    gap = 0
    while True:
        joined: list[Extent] = []
        for offset, length in ordered:
            end = min(offset + length, size)
            if joined and offset <= joined[-1].end + gap:
                last = joined.pop()
                offset, end = last.offset, max(end, last.end)
            joined.append(Extent(offset, end - offset))
        if len(joined) <= most:
            return joined
        ordered, gap = joined, 2 * gap + 4096
