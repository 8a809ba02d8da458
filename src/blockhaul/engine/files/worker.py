"""Storing the chunks of a task: hash, dedupe, compress and seal."""

from collections.abc import Mapping, Sequence

from blockhaul.engine.backup_run import Run
from blockhaul.engine.backup_worker import Account
from blockhaul.engine.files.milling import Cut, cut_files, hashed
from blockhaul.engine.files.tasks import Batch, Part, Task
from blockhaul.repository.blobs import BlobId, Ref
from blockhaul.repository.chunker import seed_of
from blockhaul.repository.compression import Compressor
from blockhaul.repository.listings import Chunk
from blockhaul.runtime.buffers import part_of
from blockhaul.trees.base import Item, Reading, Tree
from blockhaul.volumes.throttled import paced_runs

Block = tuple[BlobId, int, int]


class FileWorker:
    """`work` is called from many threads."""

    def __init__(self, run: Run, tree: Tree) -> None:
        self._run = run
        self._job = run.repo.job
        self._tree = tree
        self._key = run.repo.keyring.hash_key("block")
        self._seed = seed_of(run.repo.keyring)
        self._compressor = Compressor(run.options.compression)

    def work(self, task: Task) -> Task:
        if isinstance(task, Batch) and task.buffer is not None:
            with self._run.data.lane() as lane, self._job.span("unit", files=len(task.files)):
                self._batch(Account(self._run, lane), task, task.buffer)
        elif isinstance(task, Part) and task.data is not None:
            with self._run.data.lane() as lane, self._job.span("unit", files=1):
                account = Account(self._run, lane)
                cuts = hashed(self._key, task.data, 0, task.sizes)
                account.watch.lap("hash", len(task.data))
                task.chunks = list(self._store(account, task.data, [cuts], task.known)[0])
            self._job.advance(len(task.data))
        return task

    def _batch(self, account: Account, batch: Batch, buffer: memoryview) -> None:
        readings, cuts = self._gather(account, batch.files, buffer)
        chunks = self._store(account, buffer, cuts, batch.known)
        batch.stored = list(zip(readings, chunks, strict=True))
        self._job.count(read=sum(reading.length or 0 for reading in readings))
        self._job.advance(batch.size)

    def _gather(
        self, account: Account, items: Sequence[Item], buffer: memoryview
    ) -> tuple[list[Reading], list[list[Cut]]]:
        readings, place = [], 0
        for run, size in paced_runs(self._job, items):
            readings += self._tree.read_small(run, part_of(buffer, place, size))
            place += size
        account.watch.lap("read", place)
        cuts = cut_files(self._key, self._seed, buffer, items, readings)
        account.watch.lap("hash", place)
        return readings, cuts

    def _store(
        self,
        account: Account,
        data: memoryview,
        files: list[list[Cut]],
        known: Mapping[BlobId, Ref],
    ) -> list[tuple[Chunk, ...]]:
        dedupe, zeros, total = self._run.dedupe, 0, 0
        refs: dict[BlobId | None, Ref | None] = {None: None}
        missing: list[Block] = []
        for cuts in files:
            for chunk_id, place, size in cuts:
                total += size
                if chunk_id is None:
                    zeros += size
                elif chunk_id not in refs:
                    ref = known.get(chunk_id) or dedupe.run.get(chunk_id)
                    if ref is None and (hit := dedupe.find_indexed(chunk_id)):
                        ref = hit[0]
                    refs[chunk_id] = ref
                    if ref is None:
                        missing.append((chunk_id, place, size))
                        dedupe.note_new(size)
        account.watch.lap("dedupe", total - zeros)
        refs.update((ref.id, ref) for ref in self._seal(account, data, missing))
        self._job.count(zero=zeros)
        account.report()
        return [tuple([Chunk(size, refs[each]) for each, _, size in cuts]) for cuts in files]

    def _seal(self, account: Account, data: memoryview, blocks: list[Block]) -> list[Ref]:
        watch, claim, refs = account.watch, self._run.dedupe.run.setdefault, []
        for chunk_id, place, size in blocks:
            codec, payload = self._compressor.compress(data[place : place + size], account.level)
            watch.lap("compress", size)
            ref, is_stored = account.lane.add(chunk_id, codec, payload, claim)
            refs.append(ref)
            if is_stored:
                account.note_new(size, len(payload))
            watch.lap("seal", len(payload))
            if watch.is_due:
                account.report()
        return refs
