"""A volume whose map has lost nodes, pieced together from what is left and from donors.

A node's id covers all the blocks below it, so a donor is taken for a whole node or not at all.
"""

import bisect
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from blockhaul.engine.damage import Bad
from blockhaul.engine.node_ids import node_ids
from blockhaul.engine.repair.donors import Offer
from blockhaul.repository.blobs import BlobId
from blockhaul.repository.maps import block_count
from blockhaul.repository.repo import Repo
from blockhaul.runtime.job import Observer
from blockhaul.volumes.base import Extent, Volume


class Patch(NamedTuple):
    node: Bad
    extent: Extent
    offer: Offer


class Patchwork(Volume):
    def __init__(self, rest: Offer, patches: Sequence[Patch]) -> None:
        """`patches` are in order."""
        self.rest = rest
        self.patches = patches
        self.size = rest.volume.size

    def pieces(self, offset: int, length: int) -> Iterator[tuple[Offer, Extent]]:
        end = offset + length
        position = bisect.bisect_right(self.patches, offset, key=lambda patch: patch.extent.end)
        while offset < end:
            patch = self.patches[position] if position < len(self.patches) else None
            if patch and patch.extent.offset <= offset:
                offer, stop = patch.offer, min(end, patch.extent.end)
                position += 1
            else:
                offer, stop = self.rest, min(end, patch.extent.offset) if patch else end
            yield offer, Extent(offset, stop - offset)
            offset = stop

    def read_into(self, buffer: memoryview, offset: int) -> None:
        for offer, piece in self.pieces(offset, len(buffer)):
            offer.volume.read_into(buffer[piece.offset - offset :][: piece.length], piece.offset)

    def extents(self, offset: int, length: int) -> Iterator[Extent]:
        for offer, piece in self.pieces(offset, length):
            for start, size in offer.volume.extents(*piece):  # perhaps in whole clusters
                start, end = max(start, piece.offset), min(start + size, piece.end)
                if start < end:
                    yield Extent(start, end - start)

    def data_size(self) -> int:
        return self.rest.volume.data_size()


def id_at(repo: Repo, volume: Volume, block_size: int, node: Bad) -> BlobId | None:
    """The id that the volume's bytes give a node in that place. It reads all of them."""
    run = range(node.blocks.start, min(node.blocks.stop, block_count(volume.size, block_size)))
    with repo.job.part(repo.job.budget, Observer()) as job:  # a donor that fails stops no repair
        ids = node_ids(repo.for_job(job), volume, block_size, node.level, [run], skip_holes=True)
    return ids.get(node.number)
