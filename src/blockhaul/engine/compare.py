"""Finding where a volume differs from a snapshot, by hashes alone: no block is downloaded."""

import contextlib
from collections.abc import Iterator, Sequence
from itertools import chain

from blockhaul.engine.leaves import Leaf, plan_leaves
from blockhaul.engine.scan import Blocks, scan
from blockhaul.repository.blobs import Ref, hash_blob
from blockhaul.repository.map_reader import MapReader
from blockhaul.repository.maps import FANOUT_BITS
from blockhaul.repository.repo import Repo
from blockhaul.volumes.base import ResizedVolume, Volume

Difference = tuple[int, Ref | None]
"""A block's number, and what the snapshot has there: None for zeros."""


@contextlib.contextmanager
def compare(
    repo: Repo, volume: Volume, volume_map: MapReader, within: Sequence[range] | None = None
) -> Iterator[Iterator[Difference]]:
    """In order. The volume is taken to have the snapshot's size."""
    hash_key = repo.keyring.hash_key("block")

    def work(unit: list[Leaf], blocks: Blocks) -> list[Difference]:
        found = {number: hash_blob(hash_key, block) for number, block in blocks}
        expected = {
            leaf.number << FANOUT_BITS | slot: ref
            for leaf in unit
            for slot, ref in leaf.old_children.items()
            if leaf.dirty >> slot & 1
        }
        return [
            (number, ref)
            for number in sorted(found.keys() | expected.keys())
            if (ref := expected.get(number)) is None or ref.id != found.get(number)
        ]

    volume = ResizedVolume(volume, volume_map.member.size)
    block_size = volume_map.block_size
    runs = [range(volume_map.block_count)] if within is None else within
    leaves = plan_leaves(volume, block_size, runs, volume_map, skip_holes=volume.holes_are_certain)
    with scan(repo.job, volume, block_size, leaves, work) as units:
        yield chain.from_iterable(units)
