"""A worker that has mills read, hash and seal small files, once there have been many.

Each costs a few short calls, and threads would spend their time handing the GIL over.
"""

import threading
from collections.abc import Sequence

from blockhaul.engine.backup_run import Run
from blockhaul.engine.backup_worker import Account
from blockhaul.engine.files.milling import MANY_FILES, Cut
from blockhaul.engine.files.worker import Block, FileWorker
from blockhaul.engine.mills.messages import Gather, Gathered
from blockhaul.engine.mills.worker import charge, seal_some
from blockhaul.repository.blobs import Ref
from blockhaul.trees.base import Item, Reading
from blockhaul.trees.local import LocalTree


class MillFileWorker(FileWorker):
    def __init__(self, run: Run, tree: LocalTree) -> None:
        super().__init__(run, tree)
        self._root = tree.root
        self._files = 0
        self._starting = threading.Lock()

    def _gather(
        self, account: Account, items: Sequence[Item], buffer: memoryview
    ) -> tuple[list[Reading], list[list[Cut]]]:
        self._files += len(items)
        limits = self._job.budget.limits
        if self._files < MANY_FILES or limits.read or limits.iops:
            return super()._gather(account, items, buffer)
        with self._starting:
            mills = self._run.mills()
        with mills.line() as line:
            place = mills.memory.offset_of(buffer)
            line.send(Gather(self._key, self._seed, place, list(items)), self._root)
            reply, size = line.receive(Gathered), sum([item.size for item in items])
        account.watch.skip()
        charge(account, "read", reply.reading, size)
        charge(account, "hash", reply.hashing, size)
        return reply.readings, reply.cuts

    def _seal(self, account: Account, data: memoryview, blocks: list[Block]) -> list[Ref]:
        if self._files < MANY_FILES or not blocks:
            return super()._seal(account, data, blocks)
        with self._starting:
            mills = self._run.mills()
        start, refs = mills.memory.offset_of(data), list[Ref]()
        placed = [(chunk_id, start + place, size) for chunk_id, place, size in blocks]
        with mills.line() as line:
            while len(refs) < len(placed):
                for ref, size in seal_some(account, line, placed[len(refs) :]):
                    account.note_new(size, ref.payload_size)
                    refs.append(ref)
        return refs
