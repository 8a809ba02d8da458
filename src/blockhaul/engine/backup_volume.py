"""Backing up one volume: the hot path.

A worker carries each block through hash, dedupe, compress and seal while it is in its cache, in
calls that release the GIL.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from time import perf_counter

from blockhaul.engine.ageing import Ageing
from blockhaul.engine.backup_run import Run
from blockhaul.engine.leaves import Leaf, plan_leaves
from blockhaul.engine.runs import runs_from
from blockhaul.engine.scan import Blocks, scan
from blockhaul.engine.second_parents import SecondParents
from blockhaul.repository.blobs import BlobId, Ref, hash_blob
from blockhaul.repository.compression import Compressor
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
from blockhaul.repository.repo import Repo
from blockhaul.repository.snapshots import VOLUME, Member
from blockhaul.volumes.source import CapturedVolume

Checkpoint = Callable[[Member, int], MapReader]
"""Commits a member that is new up to a block number and as before from there. Gives its map."""


def backup_volume(
    run: Run,
    captured: CapturedVolume,
    origin: str,
    block_size: int,
    parent: MapReader | None,
    dirty: Sequence[range] | None,
    checkpoint: Checkpoint,
) -> Member:
    """Read the `dirty` blocks and take the rest from `parent`. If `dirty` is None, read all."""
    repo, job, volume = run.repo, run.repo.job, captured.volume
    member = functools.partial(_member, repo, captured, origin, block_size)
    inherit, count = dirty is not None, block_count(volume.size, block_size)
    dirty = [range(count)] if dirty is None else dirty
    expected = min(sum(map(len, dirty)) * block_size, volume.data_size())
    job.begin(captured.name, expected)
    run.dedupe.pace_index(expected, block_size)
    if parent is None:
        run.dedupe.expect(expected)
    new_before = job.counts["new"]
    new_bytes = None if inherit else lambda: job.counts["new"] - new_before
    share = 0 if run.options.original else run.options.ageing
    ageing = Ageing(share, block_size, volume.size, expected, new_bytes)
    level = top_level(volume.size, block_size)
    # A map that loses a level has no place for the parent's blocks that are still to be dropped.
    may_pause = parent is None or parent.top_level <= level
    blocks, stored = parent.member.blocks if parent else 0, 0
    writer = MapWriter(repo, run.meta, level, parent, inherit=inherit, unusable=run.damage)
    worker, position = _Worker(run, member(0, None), parent, inherit=inherit), 0
    while True:
        planned = plan_leaves(volume, block_size, runs_from(dirty, position), parent)
        leg = _Leg(run, count if may_pause else 0)
        leaves = leg.until_due(ageing.apply(planned) if parent and share else planned)
        with scan(job, volume, block_size, leaves, worker.store) as units:
            for leaf, children in chain.from_iterable(units):
                stored += len(children)
                blocks += len(children) - len(leaf.old_children)
                writer.set_leaf(leaf.number, children, leaf.old)
        if leg.last_leaf is None:
            return member(blocks if inherit else stored, writer.finish())
        position = leg.last_leaf + 1 << FANOUT_BITS
        parent = checkpoint(member(blocks, writer.preview(leg.last_leaf)), position)
        writer.rebase(parent)
        if worker.dedupe is not run.dedupe:
            worker = _Worker(run, member(0, None), parent, inherit=inherit)


class _Leg:
    """The leaves between two checkpoints."""

    def __init__(self, run: Run, pause_before: int) -> None:
        self._run = run
        self._pause_before = pause_before  # a block number
        self.last_leaf: int | None = None  # if it ended before the volume did

    def until_due(self, leaves: Iterable[Leaf]) -> Iterator[Leaf]:
        last = None
        for leaf in leaves:
            may_pause = last is not None and leaf.number << FANOUT_BITS < self._pause_before
            if may_pause and self._run.is_checkpoint_due():
                self.last_leaf = last
                return
            yield leaf
            last = leaf.number


def _member(
    repo: Repo, captured: CapturedVolume, origin: str, block_size: int, blocks: int, top: Ref | None
) -> Member:
    size = captured.volume.size
    root = root_id(repo.keyring, size, block_size, top)
    return Member(
        captured.name, VOLUME, size, block_size, blocks, root, top, captured.token, origin
    )


class _Worker:
    def __init__(self, run: Run, like: Member, parent: MapReader | None, *, inherit: bool) -> None:
        self._run = run
        self.dedupe = run.dedupe
        first = parent.member if parent else None
        self._others = SecondParents(run.repo, run.lease, run.dedupe, like, first)
        self._trusts_parent = not run.options.rescan  # or else each of its packs is looked at
        self._inherit = inherit
        self._hash_key = run.repo.keyring.hash_key("block")
        self._compressor = Compressor(run.options.compression)

    def store(self, unit: list[Leaf], blocks: Blocks) -> list[tuple[Leaf, Children]]:
        run = self._run
        olds = {leaf.number: leaf.old_children for leaf in unit}
        news = {leaf.number: leaf.kept() if self._inherit else {} for leaf in unit}
        hashing = finding = compressing = sealing = 0.0
        renewed = {number for leaf in unit for number in leaf.renewed}
        new_bytes = renewed_bytes = 0
        if not self._trusts_parent:
            run.dedupe.check_packs({ref.pack for old in olds.values() for ref in old.values()})
        with run.data.lane() as lane:
            lane.waited = 0.0
            for number, block in blocks:
                leaf_number, slot = number >> FANOUT_BITS, number & SLOT_MASK
                start = perf_counter()
                block_id = hash_blob(self._hash_key, block)
                hashed = perf_counter()
                old = olds[leaf_number].get(slot)
                renews = number in renewed and old is not None and old.id == block_id
                ref = None if renews else self._find(number, block_id, old)
                found = perf_counter()
                hashing += hashed - start
                finding += found - hashed
                if ref is None:
                    codec, payload = self._compressor.compress(block)
                    compressed = perf_counter()
                    ref, stored = lane.add(block_id, codec, payload, run.dedupe.run.setdefault)
                    compressing += compressed - found
                    sealing += perf_counter() - compressed
                    if stored and renews:
                        renewed_bytes += len(block)
                    elif stored:
                        new_bytes += len(block)
                        run.dedupe.note_new(len(block))
                news[leaf_number][slot] = ref
            waited = lane.waited
        run.repo.job.count(new=new_bytes, renewed=renewed_bytes)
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
        if old and is_same and (self._trusts_parent or run.dedupe.is_sound(old)):
            return old
        if ref := run.dedupe.run.get(block_id) or self._others.find(number, block_id):
            return ref
        if hit := run.dedupe.find_indexed(block_id):
            ref, origin = hit
            self._others.note_hit(origin)
        return ref
