"""Turning a walk into tasks: what is unchanged is not opened, and small files go in batches.

A large file is read and cut here, since each cut depends on the last. Workers do the rest.
"""

import stat
from collections.abc import Callable, Generator, Iterator
from itertools import islice

from blockhaul.engine.backup_run import Run
from blockhaul.engine.files.old_chunks import OldChunks
from blockhaul.engine.files.pairs import paired
from blockhaul.engine.files.tasks import Batch, Begin, End, Part, Task, entry_of
from blockhaul.repository.blobs import Ref
from blockhaul.repository.chunker import Chunker, seed_of
from blockhaul.repository.listing_reader import ListingReader
from blockhaul.repository.listings import Chunk, Entry
from blockhaul.runtime.budget import READ_SIZE
from blockhaul.runtime.buffers import part_of
from blockhaul.runtime.stopwatch import Stopwatch
from blockhaul.trees.base import Content, Item, Reading, Tree, UnreadableError
from blockhaul.volumes.throttled import ThrottledContent

_MOST_FILES = 256
_MOST_ENTRIES = 1024
_MOST_CARRIED = 4096


class Planner:
    def __init__(
        self, run: Run, tree: Tree, parent: ListingReader | None, buffers: "Turns"
    ) -> None:
        self._run = run
        self._job = run.repo.job
        self._tree = tree
        self._parent = parent
        self._buffers = buffers
        self._chunker = Chunker(seed_of(run.repo.keyring))
        self._is_wary = bool(run.damage) or run.options.rescan

    def tasks(self, items: Iterator[Item]) -> Generator[Task]:
        batch = Batch()
        olds = self._parent.entries() if self._parent else ()
        for old, item in paired(olds, items, to_the_end=False):
            if item is None:
                continue
            if not stat.S_ISREG(item.mode):
                batch.entries.append(entry_of(item))
            elif old and (same := self._unchanged(item, old)):
                batch.entries.append(same)
            elif item.size > READ_SIZE or item.is_sparse:
                yield self._closed(batch)
                batch = Batch()
                yield from self._large(item, old)
            else:
                if batch.size + item.size > READ_SIZE or len(batch.files) == _MOST_FILES:
                    yield self._closed(batch)
                    batch = Batch()
                batch.entries.append(None)
                batch.files.append(item)
                batch.size += item.size
                if old:
                    refs = (chunk.ref for chunk in old.chunks if chunk.ref)
                    batch.known.update((ref.id, ref) for ref in refs if self._is_usable(ref))
            if len(batch.entries) == _MOST_ENTRIES:
                yield self._closed(batch)
                batch = Batch()
        yield self._closed(batch)

    def _closed(self, batch: Batch) -> Batch:
        if batch.files:
            batch.buffer = self._buffers.current
            self._buffers.advance()
            self._job.expect(batch.size)
        return batch

    def _unchanged(self, item: Item, old: Entry) -> Entry | None:
        is_untouched = old.mtime == item.mtime or self._tree.stamps_are_hashes
        is_same = is_untouched and old.stamp == item.stamp and old.size == item.size
        if not (is_same and item.stamp and old.is_whole) or self._run.options.rescan:
            return None
        if self._is_wary and not self._is_sound(old):
            return None
        entry = entry_of(item, old.size, old.chunks)
        entry.lists = old.lists
        if item.xattrs is None:
            entry.xattrs = old.xattrs
        return entry

    def _is_sound(self, old: Entry) -> bool:
        assert self._parent
        damage, read = self._run.damage, self._parent.read
        for child in old.lists:  # `chunks` would take a lost one for a hole
            node = None if child.ref in damage else read(1, [child]).get(child.ref)
            if node is None or any(ref in damage for ref in node.refs()):
                return False
        return not any(chunk.ref in damage for chunk in old.chunks)

    def _is_usable(self, ref: Ref) -> bool:
        if self._run.options.rescan:
            return self._run.dedupe.is_sound(ref)
        return not (self._is_wary and ref in self._run.damage)

    def _large(self, item: Item, old: Entry | None) -> Iterator[Task]:
        parent = self._parent
        olds = OldChunks(parent, old, self._is_usable) if parent and old else None
        may_carry = old and old.is_whole and not self._run.options.rescan
        self._job.expect(item.size)
        yield Begin(item, old)
        try:
            with self._tree.open(item, old.stamp if old and may_carry else b"") as content:
                yield from self._parts(ThrottledContent(content, self._job), olds)
                reading = content.finish()
        except UnreadableError as error:
            reading = Reading(None, None, str(error))
        yield End(reading)

    def _parts(self, content: Content, olds: OldChunks | None) -> Iterator[Part]:
        job, buffers = self._job, self._buffers
        position = held = 0  # where the buffer starts in the file, and how much is in it
        while True:
            carried = olds.carried(content.unchanged, position) if olds else iter(())
            if chunks := list(islice(carried, _MOST_CARRIED)):
                size = sum(chunk.size for chunk in chunks)
                position, held = position + size, 0
                content.seek(position)
                job.expect(-size)
                yield Part(chunks)
                continue
            buffer, watch, before = buffers.current, Stopwatch(job), held
            while held < len(buffer) and (count := content.read_into(buffer[held:])):
                held += count
            watch.lap("read", held - before)
            job.count(read=held - before)
            is_at_edge = held < len(buffer)
            sizes = self._chunker.sizes(buffer[:held])[: None if is_at_edge else -1]
            watch.lap("hash")
            watch.report()
            if olds and content.unchanged:
                sizes = _until_carried(
                    sizes, position, lambda at: olds.carried(content.unchanged, at)
                )
            if size := sum(sizes):
                if olds:
                    olds.move_to(position)
                buffers.advance()
                yield Part([], part_of(buffer, 0, size), sizes, olds.known if olds else {})
                buffers.current[: held - size] = buffer[size:held]
                position, held = position + size, held - size
            if is_at_edge and not held:
                if not (hole := content.skip_hole()):
                    return
                position += hole
                job.expect(-hole)
                yield Part([Chunk(hole, None)])


def _until_carried(
    sizes: list[int], position: int, carried: Callable[[int], Iterator[Chunk]]
) -> list[int]:
    """Stop at the first cut from which the parent's chunks can be taken."""
    for count, size in enumerate(sizes, 1):
        position += size
        if next(carried(position), None):
            return sizes[:count]
    return sizes


class Turns:
    """Buffers in rotation. With one more of them than tasks in flight, the current one is free."""

    def __init__(self, buffers: list[memoryview]) -> None:
        self._buffers = buffers
        self._turn = 0

    @property
    def current(self) -> memoryview:
        return self._buffers[self._turn]

    def advance(self) -> None:
        self._turn = (self._turn + 1) % len(self._buffers)
