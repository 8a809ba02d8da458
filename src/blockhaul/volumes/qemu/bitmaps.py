"""QEMU's dirty bitmaps as change tracking, for image files and running machines alike.

A bitmap sees only the writes that go through its node. The rest is covered here:

- A shrink and regrow: `changes` adds the tail that may have been cut off. Pass the image's
  `cluster_size`, and connect with `holes_are_certain=True`, or a rollback reads all of an empty
  tail. With nothing more at capture time, the tail is found from the data. That trusts what grew
  back to be zeros, and after `qemu-img resize --preallocation` it may be stale bytes of the file.
  A *ruler* makes it exact: a disabled bitmap called `ruler_of(bitmap)`, started at the same time
  with the bits at `ruler_offsets` set. A shrink drops them, and nothing sets them again.
- Backing files and internal snapshots: `make_token` records them and `check_token` compares. Both
  take the chain as QEMU's `ImageInfo` objects, top first, which is what `qemu-img info
  --backing-chain` prints and what `chain_of` makes of a node's `image` in QMP. So a token made
  from a running machine is good for its image file, and the other way round.
- A bitmap that was cleared, or made anew under its name: if it was started with the bit at
  `seed_offset` set, say so in the token, and pass that on to `changes`. This is optional.

The caller checks that the bitmap is in the top image, is recording and is consistent.
"""

import bisect
import os
import re
import stat
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from blake3 import blake3

from blockhaul.runtime.buffers import GIB, KIB, MIB, allocate, is_zero
from blockhaul.volumes.base import Extent
from blockhaul.volumes.nbd.volume import NbdVolume
from blockhaul.volumes.source import UntrackedError

ImageInfo = Mapping[str, Any]

GRANULARITY = 64 * KIB
"""Of our bitmaps. It is QEMU's default, but for images with smaller clusters."""

_NAME = re.compile(r"blockhaul-([0-9a-f]{16})-.+")
_TOKEN = re.compile(r"qemu (blockhaul-\S+) (\S+) (seeded|plain)")
_SNAPSHOTS, _UNKNOWN = "snapshots", "unknown"
_RULER = "-ruler"
_LARGEST_READ = 4 * MIB


class Token(NamedTuple):
    bitmap: str
    surroundings: str
    seeded: bool


def new_bitmap_name(owner: str) -> str:
    """No name comes twice, so a bitmap's name stands for the state that it counts from."""
    return f"blockhaul-{owner}-{os.urandom(12).hex()}"


def owner_of(name: str) -> str | None:
    """None for a bitmap that is not ours."""
    match = _NAME.fullmatch(name)
    return match[1] if match else None


def chain_of(image: ImageInfo) -> list[ImageInfo]:
    backing = image.get("backing-image")
    return [image, *(chain_of(backing) if backing else [])]


def details_of(image: ImageInfo) -> Mapping[str, Any]:
    return dict(image.get("format-specific", {}).get("data", {}))


def make_token(bitmap: str, chain: Sequence[ImageInfo], *, seeded: bool = False) -> str:
    """Call it before the volume is read."""
    return f"qemu {bitmap} {surroundings(chain)} {'seeded' if seeded else 'plain'}"


def parse_token(token: str) -> Token | None:
    match = _TOKEN.fullmatch(token)
    return Token(match[1], match[2], match[3] == "seeded") if match else None


def check_token(token: str, chain: Sequence[ImageInfo]) -> Token:
    """UntrackedError if the image may have changed since in a way that no bitmap sees."""
    parsed, now = parse_token(token), surroundings(chain)
    if now == _SNAPSHOTS:
        raise UntrackedError("the image has internal snapshots, which a bitmap would make unusable")
    if now == _UNKNOWN:
        raise UntrackedError("the image rests on storage whose changes cannot be seen")
    if parsed is None:
        raise UntrackedError("the last backup started no bitmap on this image")
    if parsed.surroundings == _SNAPSHOTS:
        raise UntrackedError("the image had internal snapshots at the last backup")
    if parsed.surroundings != now:
        raise UntrackedError("a backing file was changed, replaced, added or removed")
    return parsed


def can_track(chain: Sequence[ImageInfo]) -> bool:
    """If not, add no bitmap: QEMU applies no internal snapshot to an image that holds one."""
    return surroundings(chain) not in (_SNAPSHOTS, _UNKNOWN)


def surroundings(chain: Sequence[ImageInfo]) -> str:
    """A word that stays the same while only writes to the top image can change its content."""
    if chain[0].get("snapshots"):
        return _SNAPSHOTS
    if chain[-1].get("backing-filename") or any("data-file" in details_of(i) for i in chain):
        return _UNKNOWN
    stamps = []
    for image in chain[1:]:
        extents = details_of(image).get("extents", [])  # the files of a VMDK
        for path in [image["filename"], *(extent["filename"] for extent in extents)]:
            if (stamp := _stamp(path)) is None:
                return _UNKNOWN
            stamps.append((image["format"], *stamp))
    return blake3(repr(stamps).encode()).hexdigest(16)


def _stamp(path: str) -> tuple[int, ...] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    # Writes to a device leave its times alone, and a relative path is not relative to us.
    if not (stat.S_ISREG(status.st_mode) and os.path.isabs(path)):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def seed_offset(size: int) -> int:
    """Just before where first partitions start, so it is seldom written and cheap to read."""
    return max(0, min(size, MIB) - 1) // GRANULARITY * GRANULARITY


def ruler_of(bitmap: str) -> str:
    return bitmap + _RULER


def is_ruler(name: str) -> bool:
    return name.endswith(_RULER)


def ruler_offsets(size: int) -> list[int]:
    """Closer together towards the end, so that a cut costs at most twice its length."""
    last = (size - 1) // GRANULARITY
    return [(last + 1 - (1 << n)) * GRANULARITY for n in range((last + 1).bit_length())]


def changes(
    volume: NbdVolume,
    bitmap: str,
    *,
    cluster_size: int = GRANULARITY,
    seeded: bool = False,
    ruler: str | None = None,
) -> list[Extent]:
    """What the bitmap marks, and the tail that may have been cut off and grown back."""
    dirty = list(volume.dirty_extents(bitmap))
    if seeded and not any(e.offset <= seed_offset(volume.size) < e.end for e in dirty):
        raise UntrackedError("its bitmap was cleared, or made anew under its name")
    if ruler:  # a cut within the range of a bit leaves that bit
        end = max((mark.end for mark in volume.dirty_extents(ruler)), default=1)
        start = (end - 1) // GRANULARITY * GRANULARITY
    else:
        start = _proven_end(volume, dirty)
    if start and cluster_size > GRANULARITY:
        # A cluster that was cut in two comes back whole, but the bits of its far part do not.
        start = (start - 1) // cluster_size * cluster_size
    return [*dirty, Extent(start, volume.size - start)] if start < volume.size else dirty


def _proven_end(volume: NbdVolume, dirty: list[Extent]) -> int:
    """Where the last data ends that is neither dirty nor zeros.

    What grows back is zeros until it is written, and then it is dirty. So no cut went below this
    data. It has to be read, since what grows back may be allocated.
    """
    buffer, step = allocate(_LARGEST_READ), GRANULARITY
    for extent in _clean_data_backwards(volume, dirty):
        end = extent.end
        while end > extent.offset:
            start = max(extent.offset, end - step)
            volume.read_into(view := buffer[: end - start], start)
            if not is_zero(view):
                # Ends at the very byte, for a cut may have zeroed the rest of its cluster.
                return start + len(bytes(view).rstrip(b"\0"))
            end, step = start, min(2 * step, _LARGEST_READ)
    return 0


def _clean_data_backwards(volume: NbdVolume, dirty: list[Extent]) -> Iterator[Extent]:
    end, window = volume.size, 64 * MIB
    while end:
        start = max(0, end - window)
        for data in reversed(list(volume.extents(start, end - start))):
            yield from _without(data, dirty)
        end, window = start, min(2 * window, 4 * GIB)


def _without(extent: Extent, dirty: list[Extent]) -> Iterator[Extent]:
    """From the last part to the first."""
    end = extent.end
    position = bisect.bisect_left(dirty, end, key=lambda each: each.offset)
    while end > extent.offset:
        position -= 1
        gap = dirty[position] if position >= 0 else Extent(0, 0)
        if (start := max(gap.end, extent.offset)) < end:
            yield Extent(start, end - start)
        end = gap.offset
