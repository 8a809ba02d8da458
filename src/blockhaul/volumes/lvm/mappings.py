"""Parsing the XML of `thin_dump` and `thin_delta` as it comes. Anything unexpected is refused."""

import bisect
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from xml.parsers import expat

from blockhaul.runtime.errors import VolumeError
from blockhaul.volumes.base import Extent

SECTOR = 512
_Attributes = dict[str, str]
# Whether the newer device has the range, and whether it differs. `left_only` was discarded.
_DELTAS = {
    "same": (True, False),
    "different": (True, True),
    "right_only": (True, True),
    "left_only": (False, True),
}


class MapError(VolumeError):
    """A map cannot be had, or not trusted. The message reads well after "because"."""


class Ranges:
    """Ranges of bytes, added in order. Neighbours merge, and each costs 16 bytes."""

    def __init__(self) -> None:
        self._edges = array("Q")  # start, end, start, end, ...
        self.total = 0

    def add(self, start: int, end: int) -> None:
        edges = self._edges
        if end <= start or (edges and start < edges[-1]):
            raise ValueError("a range is empty or out of order")
        if edges and start == edges[-1]:
            edges[-1] = end
        else:
            edges.extend((start, end))
        self.total += end - start

    def within(self, start: int, end: int) -> Iterator[Extent]:
        edges = self._edges
        position = bisect.bisect_right(edges, start) & ~1
        while position < len(edges) and (first := max(edges[position], start)) < end:
            yield Extent(first, min(edges[position + 1], end) - first)
            position += 2


@dataclass
class ThinMap:
    """Of one thin device. It reaches past the end of one that was shrunk."""

    mapped: Ranges = field(default_factory=Ranges)
    changed: Ranges = field(default_factory=Ranges)
    transaction: str = ""
    """The pool's, which moves on whenever a thin device is made or deleted."""


def parse_dump(pieces: Iterable[bytes], device: str, chunk_size: int) -> ThinMap:
    result = ThinMap()
    shared: dict[str, Ranges] = {}  # from version 1.0, parts of a map may come first, by name
    current: Ranges | None = None

    def element(tag: str, attributes: _Attributes) -> bool:
        nonlocal current
        if tag == "def":
            current = shared[attributes["name"]] = Ranges()
        elif tag == "device" and attributes["dev_id"] == device:
            current = result.mapped
        elif tag == "single_mapping" and current:
            start = int(attributes["origin_block"]) * chunk_size
            current.add(start, start + chunk_size)
        elif tag == "range_mapping" and current:
            start = int(attributes["origin_begin"]) * chunk_size
            current.add(start, start + int(attributes["length"]) * chunk_size)
        elif tag == "ref" and current:
            for extent in list(shared[attributes["name"]].within(0, 1 << 64)):
                current.add(extent.offset, extent.end)
        else:
            raise ValueError(f"<{tag:.40}> was not expected")
        return tag == "device"

    result.transaction = _parse("thin_dump", pieces, chunk_size, element)
    return result


def parse_delta(pieces: Iterable[bytes], base: str, device: str, chunk_size: int) -> ThinMap:
    result = ThinMap()

    def element(tag: str, attributes: _Attributes) -> bool:
        if tag == "diff" and (attributes["left"], attributes["right"]) == (base, device):
            return True
        if tag not in _DELTAS:
            raise ValueError(f"<{tag:.40}> was not expected")
        is_mapped, is_changed = _DELTAS[tag]
        start = int(attributes["begin"]) * chunk_size
        end = start + int(attributes["length"]) * chunk_size
        if is_mapped:
            result.mapped.add(start, end)
        if is_changed:
            result.changed.add(start, end)
        return False

    result.transaction = _parse("thin_delta", pieces, chunk_size, element)
    return result


def _parse(
    program: str,
    pieces: Iterable[bytes],
    chunk_size: int,
    element: Callable[[str, _Attributes], bool],
) -> str:
    """`element` says whether it is the one that was asked for. Returns the transaction."""
    transaction, answers = None, 0

    def start(tag: str, attributes: _Attributes) -> None:
        nonlocal transaction, answers
        if transaction is not None:
            answers += element(tag, attributes)
        elif tag == "superblock" and int(attributes["data_block_size"]) * SECTOR == chunk_size:
            transaction = attributes["transaction"]
        else:
            raise ValueError("it is not of this pool")

    parser = expat.ParserCreate()
    parser.StartElementHandler = start
    try:
        for piece in pieces:
            parser.Parse(piece)
        parser.Parse(b"", True)
    except (expat.ExpatError, LookupError, OverflowError, ValueError) as error:
        detail = f"{error} is missing" if isinstance(error, KeyError) else error
        raise MapError(f"the output of {program} is not understood ({detail})") from None
    if transaction is None or answers != 1:
        raise MapError(f"the output of {program} lacks the volume")
    return transaction
