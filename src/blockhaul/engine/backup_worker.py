"""Storing the blocks of a unit: the hot path.

A worker carries each read through hash, dedupe, compress and seal, in calls that release the GIL.
Each stage takes all the blocks of the read in turn. A call on a block pushes the interpreter out of
the CPU's cache, so code that runs between two such calls is several times slower.
"""

from blockhaul.engine.backup_run import Run
from blockhaul.engine.leaves import Leaf
from blockhaul.engine.levels import Tally
from blockhaul.engine.scan import Pieces, blocks_in
from blockhaul.engine.second_parents import SecondParents
from blockhaul.repository.blobs import RAW, BlobId, Ref, hash_blob
from blockhaul.repository.compression import Compressor
from blockhaul.repository.map_reader import MapReader
from blockhaul.repository.maps import FANOUT_BITS, SLOT_MASK, Children
from blockhaul.repository.pack_writer import Blob, Lane
from blockhaul.repository.snapshots import Member
from blockhaul.runtime.stopwatch import Stopwatch

_BUSY_STAGES = ("hash", "dedupe", "seal")


class Worker:
    """For one member. `store` is called from many threads."""

    def __init__(self, run: Run, like: Member, parent: MapReader | None, *, inherit: bool) -> None:
        self.run = run
        self.dedupe = run.dedupe
        self.inherit = inherit
        self._block_size = like.block_size
        first = parent.member if parent else None
        self._others = SecondParents(run.repo, run.lease, run.dedupe, like, first)
        self._trusts_parent = not run.options.rescan  # or else each of its packs is looked at
        self._hash_key = run.repo.keyring.hash_key("block")
        self._compressor = Compressor(run.options.compression)

    def store(self, leaves: list[Leaf], pieces: Pieces) -> list[tuple[Leaf, Children]]:
        if not self._trusts_parent:
            olds = (ref for leaf in leaves for ref in leaf.old_children.values())
            self.dedupe.check_packs({ref.pack for ref in olds})
        with self.run.data.lane() as lane:
            unit = Unit(self, leaves, lane)
            self._store_pieces(unit, pieces)
            unit.report()
        return [(leaf, unit.news[leaf.number]) for leaf in leaves]

    def _store_pieces(self, unit: "Unit", pieces: Pieces) -> None:
        job, watch, key = self.run.repo.job, unit.watch, self._hash_key
        for run, data in pieces:
            blocks = blocks_in(job, run, data, self._block_size)
            size = sum([len(block) for _, block in blocks])
            unit.tally.other_seconds += watch.skip()
            hashed = [(number, hash_blob(key, block), block) for number, block in blocks]
            watch.lap("hash", size)
            missing = [each for each in hashed if not unit.reuse(each[0], each[1])]
            watch.lap("dedupe", size)
            self._store_missing(unit, missing)
            if watch.is_due:
                unit.report()

    def _store_missing(self, unit: "Unit", blocks: list[tuple[int, BlobId, memoryview]]) -> None:
        """A block that shrinks took long enough by itself, and is sealed at once."""
        places: list[tuple[int, int]] = []
        blobs: list[Blob] = []
        for number, block_id, block in blocks:
            codec, payload = self._compressor.compress(block, unit.level)
            places.append((number, len(block)))
            blobs.append((block_id, codec, payload))
            if codec != RAW:
                unit.seal(places, blobs)
                places, blobs = [], []
        if blobs:
            unit.seal(places, blobs)

    def find(self, number: int, block_id: BlobId, old: Ref | None) -> Ref | None:
        dedupe = self.dedupe
        is_same = old and old.id == block_id and old not in self.run.damage
        if old and is_same and (self._trusts_parent or dedupe.is_sound(old)):
            return old
        if ref := dedupe.run.get(block_id) or self._others.find(number, block_id):
            return ref
        if hit := dedupe.find_indexed(block_id):
            ref, origin = hit
            self._others.note_hit(origin)
        return ref


class Account:
    """One thread's account of its work, and the pack that it fills."""

    def __init__(self, run: Run, lane: Lane) -> None:
        self.run = run
        self._new_bytes = self._renewed_bytes = 0
        self.lane = lane
        self.watch = Stopwatch(run.repo.job)
        self.level, self.tally = run.level.current, Tally()

    def note_new(self, size: int, payload_size: int) -> None:
        self.tally.note_blob(size, payload_size)
        self._new_bytes += size

    def report(self) -> None:
        job, watch, tally = self.run.repo.job, self.watch, self.tally
        waited, self.lane.waited = self.lane.waited, 0.0
        watch.add("seal", -waited)
        watch.add("upload", waited)
        tally.compress_seconds = watch.seconds["compress"]
        tally.other_seconds += sum(watch.seconds[stage] for stage in _BUSY_STAGES)
        self.run.level.note(self.level, tally)
        self.level, self.tally = self.run.level.current, Tally()
        job.count(new=self._new_bytes, renewed=self._renewed_bytes)
        self._new_bytes = self._renewed_bytes = 0
        watch.report()
        job.check()
        job.pace_cpu()
        watch.skip()


class Unit(Account):
    """One thread's leaves as they fill."""

    def __init__(self, worker: Worker, leaves: list[Leaf], lane: Lane) -> None:
        super().__init__(worker.run, lane)
        self._worker = worker
        self._olds = {leaf.number: leaf.old_children for leaf in leaves}
        self._to_renew = {number for leaf in leaves for number in leaf.renewed}
        self.news = {leaf.number: leaf.kept() if worker.inherit else {} for leaf in leaves}

    def reuse(self, number: int, block_id: BlobId) -> bool:
        """Place a block that is stored already. False if it is not, or is to be stored again."""
        if number in self._to_renew and self._is_unchanged(number, block_id):
            return False
        old = self._olds[number >> FANOUT_BITS].get(number & SLOT_MASK)
        if ref := self._worker.find(number, block_id, old):
            self.place(number, ref)
        return ref is not None

    def seal(self, places: list[tuple[int, int]], blobs: list[Blob]) -> None:
        """Store blobs that were just compressed. `places` are their numbers and plain sizes."""
        self.watch.lap("compress", sum([size for _, size in places]))
        added = self.lane.add_all(blobs, self._worker.dedupe.run.setdefault)
        for (number, size), (ref, is_stored) in zip(places, added, strict=True):
            self.place(number, ref)
            if is_stored:
                self.note_stored(number, ref.id, size, ref.payload_size)
        self.watch.lap("seal", sum([len(payload) for _, _, payload in blobs]))
        if self.watch.is_due:
            self.report()

    def place(self, number: int, ref: Ref) -> None:
        self.news[number >> FANOUT_BITS][number & SLOT_MASK] = ref

    def note_stored(self, number: int, block_id: BlobId, size: int, payload_size: int) -> None:
        if number in self._to_renew and self._is_unchanged(number, block_id):
            self.tally.note_blob(size, payload_size)
            self._renewed_bytes += size
        else:
            self.note_new(size, payload_size)
            self._worker.dedupe.note_new(size)

    def _is_unchanged(self, number: int, block_id: BlobId) -> bool:
        old = self._olds[number >> FANOUT_BITS].get(number & SLOT_MASK)
        return old is not None and old.id == block_id
