"""A volume whose map has lost nodes, pieced together from what is left and from donors.

A node's id covers all the blocks below it, so a donor is taken for a whole node or not at all.
"""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from blockhaul.engine.damage import Bad
from blockhaul.engine.leaves import Leaf, plan_leaves
from blockhaul.engine.repair.donors import Offer
from blockhaul.engine.scan import Blocks, scan
from blockhaul.repository.blobs import BLOB_OVERHEAD, BlobId, Ref, hash_blob
from blockhaul.repository.keyring import PackId
from blockhaul.repository.maps import FANOUT_BITS, LEAF, SLOT_MASK, block_count, encode_node
from blockhaul.repository.repo import Repo
from blockhaul.runtime.job import Observer
from blockhaul.volumes.base import Extent, Volume

_NOWHERE = (PackId(bytes(32)), 0, 0, BLOB_OVERHEAD)  # a node's id leaves locations out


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
    block_key, node_key = repo.keyring.hash_key("block"), repo.keyring.hash_key("node")

    def raised(level: int, ids: Iterable[tuple[int, BlobId]]) -> list[tuple[int, BlobId]]:
        nodes: defaultdict[int, dict[int, Ref]] = defaultdict(dict)
        for number, child in ids:
            nodes[number >> FANOUT_BITS][number & SLOT_MASK] = Ref(child, *_NOWHERE)
        return [(n, encode_node(node_key, level, children)[0]) for n, children in nodes.items()]

    def work(_: list[Leaf], blocks: Blocks) -> list[tuple[int, BlobId]]:
        return raised(LEAF, ((number, hash_blob(block_key, block)) for number, block in blocks))

    run = range(node.blocks.start, min(node.blocks.stop, block_count(volume.size, block_size)))
    leaves = plan_leaves(volume, block_size, [run], None)
    with (  # a part, so that a donor that fails does not stop the repair
        repo.job.part(repo.job.budget, Observer()) as job,
        scan(job, volume, block_size, leaves, work) as units,
    ):
        ids = [each for unit in units for each in unit]
    for level in range(LEAF + 1, node.level + 1):
        ids = raised(level, ids)
    return dict(ids).get(node.number)
