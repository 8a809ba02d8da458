"""Backing up one volume: the planned leaves go to the workers, and theirs into the map."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain

from blockhaul.engine.ageing import Ageing
from blockhaul.engine.backup_run import Run
from blockhaul.engine.backup_worker import Worker
from blockhaul.engine.leaves import Leaf, plan_leaves
from blockhaul.engine.runs import runs_from
from blockhaul.engine.scan import scan_pieces
from blockhaul.repository.blobs import Ref
from blockhaul.repository.map_reader import MapReader
from blockhaul.repository.map_writer import MapWriter
from blockhaul.repository.maps import (
    FANOUT_BITS,
    block_count,
    root_id,
    top_level,
)
from blockhaul.repository.repo import Repo
from blockhaul.repository.snapshots import VOLUME, Member
from blockhaul.runtime.buffers import GIB
from blockhaul.volumes.source import CapturedVolume

_LEAST_FOR_MILLS = GIB  # less is done before they have started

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
    kind = _kind_of_worker(run, expected)
    worker, position = kind(run, member(0, None), parent, inherit=inherit), 0
    while True:
        planned = plan_leaves(volume, block_size, runs_from(dirty, position), parent)
        leg = _Leg(run, count if may_pause else 0)
        leaves = leg.until_due(ageing.apply(planned) if parent and share else planned)
        with scan_pieces(job, volume, block_size, leaves, worker.store, run.rings) as units:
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
            worker = kind(run, member(0, None), parent, inherit=inherit)


def _kind_of_worker(run: Run, expected: int) -> type[Worker]:
    budget = run.repo.job.budget
    if budget.child_processes and (budget.processes or expected >= _LEAST_FOR_MILLS):
        from blockhaul.engine.mills.worker import MillWorker  # seldom needed

        run.mills()
        return MillWorker
    return Worker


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
