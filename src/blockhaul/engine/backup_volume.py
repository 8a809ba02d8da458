"""Backing up one volume: the hot path.

A worker carries each block through hash, dedupe, compress and seal while it is in its cache, in
calls that release the GIL.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter

from blockhaul.engine.dedupe import Dedupe
from blockhaul.engine.leaves import Leaf, plan_leaves
from blockhaul.engine.scan import Blocks, scan
from blockhaul.engine.second_parents import SecondParents
from blockhaul.repository.blobs import BlobId, Ref, hash_blob
from blockhaul.repository.checks import Damage
from blockhaul.repository.compression import Compression, Compressor
from blockhaul.repository.leases import Lease
from blockhaul.repository.map_reader import MapReader
from blockhaul.repository.map_writer import MapWriter
from blockhaul.repository.maps import (
    FANOUT_BITS,
    SLOT_MASK,
    Children,
    block_count,
    root_id,
    top_level,
)
from blockhaul.repository.pack_writer import PackWriter
from blockhaul.repository.repo import Repo
from blockhaul.repository.snapshots import VOLUME, Member
from blockhaul.volumes.source import CapturedVolume


@dataclass(frozen=True)
class Run:
    """What the members of one backup share."""

    repo: Repo
    lease: Lease
    damage: Damage
    dedupe: Dedupe
    data: PackWriter
    meta: PackWriter
    compression: Compression
    trusts_parent: bool  # or else each of its packs is looked at before it is reused


def backup_volume(
    run: Run,
    captured: CapturedVolume,
    origin: str,
    block_size: int,
    parent: MapReader | None,
    dirty: Sequence[range] | None,
) -> Member:
    """Read the `dirty` blocks and take the rest from `parent`. If `dirty` is None, read all."""
    repo, volume = run.repo, captured.volume
    member = _member(repo, captured, origin, block_size, 0, None)
    inherited = parent.member if parent and dirty is not None else None
    blocks = inherited.blocks if inherited else 0
    if dirty is None:
        repo.job.begin(captured.name, volume.data_size())
        dirty = [range(block_count(volume.size, block_size))]
    else:
        repo.job.begin(captured.name, min(sum(map(len, dirty)) * block_size, volume.data_size()))
    if parent is None:
        run.dedupe.expect(volume.data_size())
    others = SecondParents(repo, run.lease, run.dedupe, member, parent.member if parent else None)
    worker = _Worker(run, others, inherit=inherited is not None)
    leaves = plan_leaves(volume, block_size, dirty, parent)
    level = top_level(volume.size, block_size)
    with run.meta.lane() as lane, scan(repo.job, volume, block_size, leaves, worker.store) as units:
        writer = MapWriter(repo, lane, level, parent, inherit=bool(inherited), unusable=run.damage)
        for unit in units:
            for leaf, children in unit:
                blocks += len(children) - (len(leaf.old_children) if inherited else 0)
                writer.set_leaf(leaf.number, children, leaf.old)
        return _member(repo, captured, origin, block_size, blocks, writer.finish())


def _member(
    repo: Repo, captured: CapturedVolume, origin: str, block_size: int, blocks: int, top: Ref | None
) -> Member:
    size = captured.volume.size
    root = root_id(repo.keyring, size, block_size, top)
    return Member(
        captured.name, VOLUME, size, block_size, blocks, root, top, captured.token, origin
    )


class _Worker:
    def __init__(self, run: Run, others: SecondParents, *, inherit: bool) -> None:
        self._run = run
        self._others = others
        self._inherit = inherit
        self._hash_key = run.repo.keyring.hash_key("block")
        self._compressor = Compressor(run.compression)

    def store(self, unit: list[Leaf], blocks: Blocks) -> list[tuple[Leaf, Children]]:
        run = self._run
        olds = {leaf.number: leaf.old_children for leaf in unit}
        news = {leaf.number: leaf.kept() if self._inherit else {} for leaf in unit}
        hashing = finding = compressing = sealing = 0.0
        new_bytes = 0
        if not run.trusts_parent:
            run.dedupe.check_packs({ref.pack for old in olds.values() for ref in old.values()})
        with run.data.lane() as lane:
            lane.waited = 0.0
            for number, block in blocks:
                leaf_number, slot = number >> FANOUT_BITS, number & SLOT_MASK
                start = perf_counter()
                block_id = hash_blob(self._hash_key, block)
                hashed = perf_counter()
                ref = self._find(number, block_id, olds[leaf_number].get(slot))
                found = perf_counter()
                hashing += hashed - start
                finding += found - hashed
                if ref is None:
                    codec, payload = self._compressor.compress(block)
                    compressed = perf_counter()
                    ref, stored = lane.add(block_id, codec, payload, run.dedupe.run.setdefault)
                    compressing += compressed - found
                    sealing += perf_counter() - compressed
                    if stored:
                        new_bytes += len(block)
                        run.dedupe.note_new(len(block))
                news[leaf_number][slot] = ref
            waited = lane.waited
        run.repo.job.count(new=new_bytes)
        run.repo.job.spend(
            {
                "hash": hashing,
                "dedupe": finding,
                "compress": compressing,
                "seal": sealing - waited,
                "upload": waited,
            }
        )
        return [(leaf, news[leaf.number]) for leaf in unit]

    def _find(self, number: int, block_id: BlobId, old: Ref | None) -> Ref | None:
        run = self._run
        is_same = old and old.id == block_id and old not in run.damage
        if old and is_same and (run.trusts_parent or run.dedupe.is_sound(old)):
            return old
        if ref := run.dedupe.run.get(block_id) or self._others.find(number, block_id):
            return ref
        if hit := run.dedupe.find_indexed(block_id):
            ref, origin = hit
            self._others.note_hit(origin)
        return ref
