"""A worker that reads and dedupes, and has a mill do the rest, a piece at a time."""

from blockhaul.engine.backup_worker import Account, Unit, Worker
from blockhaul.engine.mills.messages import Hash, Hashed, Seal, Sealed, Spent
from blockhaul.engine.mills.parent import Line
from blockhaul.engine.scan import Pieces
from blockhaul.repository.blobs import BLOB_OVERHEAD, BlobId, Ref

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
                charge(unit, "hash", hashed.hashing, len(data) - zeros)
                self.run.repo.job.count(zero=zeros)
                while blocks:
                    for ref, length in (sealed := seal_some(unit, line, blocks)):
                        unit.note_stored(missing[ref.id][0], ref.id, length, ref.payload_size)
                        for number in missing[ref.id]:
                            unit.place(number, ref)
                    del blocks[: len(sealed)]
                if unit.watch.is_due:
                    unit.report()


def seal_some(account: Account, line: Line, blocks: list[_Block]) -> list[tuple[Ref, int]]:
    """Those of the first blocks that went into the lane's pack, each with its plain length."""
    run, pack = account.run, account.lane.pack_for(blocks[0][2] + BLOB_OVERHEAD)
    account.watch.lap("seal")
    count, room = pack.room_for(len(blocks))
    place = run.mills().memory.offset_of(pack.buffer) + pack.used
    first = pack.key, pack.nonce_prefix, len(pack.refs), place
    line.send(Seal(*first, room, account.level, blocks[:count]))
    sealed, stored = line.receive(Sealed), []
    account.watch.skip()
    for (block_id, _, size), length in zip(blocks, sealed.lengths, strict=False):
        ref = pack.next_ref(block_id, length)
        pack.append(ref)
        run.dedupe.run.setdefault(block_id, ref)
        stored.append((ref, size))
    payload = sum(sealed.lengths) - BLOB_OVERHEAD * len(sealed.lengths)
    charge(account, "compress", sealed.compressing, sum([size for _, size in stored]))
    charge(account, "seal", sealed.sealing, payload)
    return stored


def charge(account: Account, stage: str, spent: Spent, size: int) -> None:
    account.watch.add(stage, spent.seconds, spent.cpu, size)
    account.run.repo.job.pace("cpus", spent.cpu)
