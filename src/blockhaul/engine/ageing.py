"""Choosing old blocks to store again, so that years of changes do not scatter a volume.

A fragment is a run of blobs that one request restores. The shortest go first, since each saves a
request for the fewest bytes.
"""

from collections.abc import Callable, Iterable, Iterator

from blockhaul.engine.leaves import Leaf
from blockhaul.engine.runs import merged
from blockhaul.repository.map_reader import NODES_AT_ONCE
from blockhaul.repository.maps import FANOUT, FANOUT_BITS
from blockhaul.runtime.buffers import MIB
from blockhaul.runtime.pool import batched

DEFAULT_AGEING = 10.0
_SHORT = MIB
_LEAVES_OF_A_FULL_READ = 4  # its credit comes in as the work is done, so it looks less far ahead


class Ageing:
    """For one volume. It spends at most `percent` of the changed blocks.

    Those are the planned reads, or in a full read what `new_bytes` tells.
    """

    def __init__(
        self,
        percent: float,
        block_size: int,
        size: int,
        expected: int,
        new_bytes: Callable[[], int] | None,
    ) -> None:
        self._share = percent / 100
        self._block_size = block_size
        self._whole_blocks = size // block_size
        self._new_bytes = new_bytes
        self._most_changed = expected // block_size  # after a checkpoint, leaves are planned again
        self._changed = self._spent = 0
        # A fresh leaf has a fragment for each pack that it lies in.
        self._least_fragments = max(8, FANOUT * block_size // (2 * MIB))

    def apply(self, leaves: Iterable[Leaf]) -> Iterator[Leaf]:
        for batch in batched(leaves, _LEAVES_OF_A_FULL_READ if self._new_bytes else NODES_AT_ONCE):
            if self._new_bytes:
                self._changed = self._new_bytes() // self._block_size
            else:
                self._changed += sum(len(run) for leaf in batch for run in leaf.reads)
            earned = int(min(self._changed, self._most_changed) * self._share)
            if (credit := earned - self._spent) >= 2:
                self._spend(batch, credit)
            yield from batch

    def _spend(self, batch: list[Leaf], credit: int) -> None:
        candidates = []
        for leaf in batch:
            if len(fragments := self._fragments(leaf)) >= self._least_fragments:
                short = (each for each in fragments if len(each) * self._block_size < _SHORT)
                candidates += [(slots, len(fragments), leaf) for slots in short]
        candidates.sort(key=lambda each: (len(each[0]), -each[1], each[2].number))
        for slots, _, leaf in candidates:
            if len(slots) > credit:
                return
            credit -= len(slots)
            self._spent += len(slots)
            numbers = [leaf.number << FANOUT_BITS | slot for slot in slots]
            leaf.renewed += numbers
            leaf.dirty |= sum(1 << slot for slot in slots)
            reads = [*leaf.reads, *(range(number, number + 1) for number in numbers)]
            leaf.reads = list(merged(sorted(reads, key=lambda run: run.start)))

    def _fragments(self, leaf: Leaf) -> list[list[int]]:
        """The slots of each, among the blocks that the leaf is expected to keep."""
        kept = leaf.old_children if self._new_bytes else leaf.kept()
        end = self._whole_blocks - (leaf.number << FANOUT_BITS)
        fragments: list[list[int]] = []
        last_pack, last_ordinal = b"", 0
        for pack, ordinal, slot in sorted(
            (r.pack, r.ordinal, s) for s, r in kept.items() if s < end
        ):
            if pack != last_pack or ordinal > last_ordinal + 1:
                fragments.append([])
            fragments[-1].append(slot)
            last_pack, last_ordinal = pack, ordinal
        return fragments
