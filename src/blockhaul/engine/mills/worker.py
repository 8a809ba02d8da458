"""A worker that reads and dedupes, and has a mill do the rest, a piece at a time."""

from blockhaul.engine.backup_worker import Unit, Worker
from blockhaul.engine.mills.messages import Hash, Hashed, Seal, Sealed, Spent
from blockhaul.engine.mills.parent import Line
from blockhaul.engine.scan import Pieces
from blockhaul.repository.blobs import BLOB_OVERHEAD, BlobId

_Block = tuple[BlobId, int, int]  # its id, its place and its length


class MillWorker(Worker):
    def _store_pieces(self, unit: Unit, pieces: Pieces) -> None:
        mills, size = self.run.mills(), self._block_size
        with mills.line() as line:
            for run, data in pieces:
                unit.tally.other_seconds += unit.watch.skip()
                place = mills.memory.offset_of(data)
                line.send(Hash(self._hash_key, place, len(data), size))
                hashed = line.receive(Hashed)
                unit.watch.skip()
                missing: dict[BlobId, list[int]] = {}
                blocks: list[_Block] = []
                zeros = 0
                for number, block_id in zip(run, hashed.ids, strict=True):
                    start = (number - run.start) * size
                    length = min(size, len(data) - start)
                    if block_id is None:
                        zeros += length
                    elif block_id in missing:
                        missing[block_id].append(number)
                    elif not unit.reuse(number, block_id):
                        missing[block_id] = [number]
                        blocks.append((block_id, place + start, length))
                unit.watch.lap("dedupe", len(data) - zeros)
                self._account(unit, "hash", hashed.hashing, len(data) - zeros)
                self.run.repo.job.count(zero=zeros)
                while blocks:
                    del blocks[: self._seal(unit, line, blocks, missing)]
                if unit.watch.is_due:
                    unit.report()

    def _seal(
        self, unit: Unit, line: Line, blocks: list[_Block], numbers: dict[BlobId, list[int]]
    ) -> int:
        """Returns how many of the blocks went into the lane's pack."""
        pack = unit.lane.pack_for(blocks[0][2] + BLOB_OVERHEAD)
        unit.watch.lap("seal")
        count, room = pack.room_for(len(blocks))
        place = self.run.mills().memory.offset_of(pack.buffer) + pack.used
        first = pack.key, pack.nonce_prefix, len(pack.refs), place
        line.send(Seal(*first, room, unit.level, blocks[:count]))
        sealed, plain = line.receive(Sealed), 0
        unit.watch.skip()
        for (block_id, _, size), length in zip(blocks, sealed.lengths, strict=False):
            ref = pack.next_ref(block_id, length)
            pack.append(ref)
            self.dedupe.run.setdefault(block_id, ref)
            unit.note_stored(numbers[block_id][0], block_id, size, length - BLOB_OVERHEAD)
            plain += size
            for number in numbers[block_id]:
                unit.place(number, ref)
        payload = sum(sealed.lengths) - BLOB_OVERHEAD * len(sealed.lengths)
        self._account(unit, "compress", sealed.compressing, plain)
        self._account(unit, "seal", sealed.sealing, payload)
        return len(sealed.lengths)

    def _account(self, unit: Unit, stage: str, spent: Spent, size: int) -> None:
        unit.watch.add(stage, spent.seconds, spent.cpu, size)
        self.run.repo.job.pace("cpus", spent.cpu)
