"""Backing up one tree: the workers' results go into its listing, in order."""

import functools
from collections.abc import Callable, Iterator
from typing import cast

from msgspec.structs import replace

from blockhaul.engine.backup_run import Run
from blockhaul.engine.files.mill_worker import MillFileWorker
from blockhaul.engine.files.plan import Planner, Turns
from blockhaul.engine.files.problems import MAX_PROBLEMS, FileProblem
from blockhaul.engine.files.tasks import Batch, Begin, End, Part, Task, entry_of
from blockhaul.engine.files.worker import FileWorker
from blockhaul.repository.blobs import Ref
from blockhaul.repository.chunker import USUAL_CHUNK
from blockhaul.repository.listing_reader import ListingReader
from blockhaul.repository.listing_writer import ChunkList, ListingWriter, NodeStore
from blockhaul.repository.listings import MAX_XATTR_BYTES, Child, Entry, listing_root_id
from blockhaul.repository.map_reader import NodeReader
from blockhaul.repository.snapshots import Member
from blockhaul.runtime.errors import DamageError, VolumeError
from blockhaul.runtime.pool import Pool
from blockhaul.trees.base import FIRST_MTIME, LAST_MTIME, Item, Reading, shown
from blockhaul.trees.local import LocalTree
from blockhaul.volumes.source import CapturedTree


class TreeBackup:
    """`checkpoint` commits a member that is new up to some path, and as before from there."""

    def __init__(
        self, run: Run, captured: CapturedTree, origin: str, checkpoint: Callable[[Member], None]
    ) -> None:
        self.problems: list[FileProblem] = []
        self._run = run
        self._job = run.repo.job
        self._captured = captured
        self._origin = origin
        self._checkpoint = checkpoint
        self._nodes = NodeStore(run.repo, run.meta)
        self._writer = ListingWriter(self._nodes)
        self._size = self._zeros = self._entries = self._problem_count = 0
        self._last: bytes | None = None  # the path that the listing has reached
        self._open: tuple[Begin, ChunkList] | None = None

    def run(self, old: Member | None) -> Member:
        run, job, tree = self._run, self._job, self._captured.tree
        parent = latest = self._reader(old) if old else None
        if old and old.token:
            tree.build_on(old.token)
        job.begin(self._captured.name, 0)
        in_flight = len(run.file_buffers) - 1
        planner = Planner(run, tree, parent, Turns(run.file_buffers))
        is_milled = isinstance(tree, LocalTree) and job.budget.child_processes
        work = (
            MillFileWorker(run, cast(LocalTree, tree)) if is_milled else FileWorker(run, tree)
        ).work
        with Pool(job, job.budget.workers, "work") as pool:
            tasks = planner.tasks(tree.walk(job, self._note_problem))
            try:
                while self._leg(pool, work, tasks, in_flight):
                    self._checkpoint(member := self._so_far(latest))
                    self._nodes.forget()  # only the checkpoint's own are protected now
                    latest = self._reader(member)
            finally:
                tasks.close()
        if not self._entries:
            raise VolumeError(f"{self._captured.name} cannot be read: {self.problems[0].cause}")
        job.count(files=self._entries)
        return self._member(*self._writer.finish())

    def _leg(
        self, pool: Pool, work: Callable[[Task], Task], tasks: Iterator[Task], in_flight: int
    ) -> bool:
        """Returns whether it stopped for a checkpoint."""
        is_due = False

        def until_due() -> Iterator[Task]:
            nonlocal is_due
            for task in tasks:
                yield task
                is_progress = isinstance(task, Part) or (isinstance(task, Batch) and task.files)
                if is_progress and (is_due := self._run.is_checkpoint_due()):
                    return

        for task in pool.map(work, until_due(), ahead=in_flight):
            self._take(task)
        return is_due

    def _take(self, task: Task) -> None:
        if isinstance(task, Batch):
            files = zip(task.files, task.stored, strict=True)
            for entry in task.entries:
                if entry is None:
                    item, (reading, chunks) = next(files)
                    self._add_read(item, reading, entry_of(item, reading.length or 0, chunks))
                else:
                    self._add(entry)
        elif isinstance(task, Begin):
            self._open = task, ChunkList(self._nodes, task.item.path)
        elif isinstance(task, Part) and self._open:
            for chunk in task.chunks:
                self._open[1].add(chunk)
                self._zeros += 0 if chunk.ref else chunk.size
        elif isinstance(task, End) and self._open:
            (begin, listed), self._open = self._open, None
            entry = entry_of(begin.item, listed.size)
            entry.chunks, entry.lists = listed.finish()
            self._add_read(begin.item, task.reading, entry)

    def _add_read(self, item: Item, reading: Reading, entry: Entry) -> None:
        if reading.problem:
            self._note_problem(item.path, reading.problem)
            entry.stamp = b""
        if reading.length is not None:
            entry.xattrs = reading.xattrs or entry.xattrs
            self._add(entry)

    def _add(self, entry: Entry) -> None:
        if (
            entry.xattrs
            and sum(map(len, (*entry.xattrs, *entry.xattrs.values()))) > MAX_XATTR_BYTES
        ):
            self._note_problem(entry.path, "its xattrs take over 1 MiB, and were left out")
            entry.xattrs, entry.stamp = {}, b""
        if not FIRST_MTIME < entry.mtime < LAST_MTIME:
            cause = "its mtime is outside the years 1677 to 2554, so the nearest was saved"
            self._note_problem(entry.path, cause)
        self._writer.add(entry)
        self._size += entry.size
        self._entries += 1
        self._last = entry.path

    def _note_problem(self, path: bytes, cause: str) -> None:
        self._problem_count += 1
        if len(self.problems) < MAX_PROBLEMS:
            self.problems.append(FileProblem(self._captured.name, shown(path), cause))

    def _so_far(self, before: ListingReader | None) -> Member:
        """It keeps alive all that the rest of the backup may take from the parent."""
        writer, last = self._writer.copy(), self._last
        if self._open:
            writer.add(_half_read(*self._open))
            last = self._open[0].item.path
        for later in before.after(last) if before and last is not None else ():
            if isinstance(later, Entry):
                writer.add(later)
            else:
                writer.add_node(*later)
        return replace(self._member(*writer.finish()), token=None)

    def _member(self, level: int, top: Ref) -> Member:
        kind, captured = self._captured.kind, self._captured
        root = listing_root_id(self._run.repo.keyring, kind, top)
        blocks = -(-max(0, self._size - self._zeros) // USUAL_CHUNK)
        sizes = functools.partial(Member, captured.name, kind, self._size, USUAL_CHUNK, blocks)
        counts = level, self._entries, self._problem_count
        return sizes(root, top, captured.token, self._origin, *counts)

    def _reader(self, member: Member) -> ListingReader:
        def on_lost(child: Child, error: DamageError) -> None:
            if not lost:
                self._job.warn(f"{error}. This snapshot does not need it; run `blockhaul verify`")
            lost.append(child)

        def on_read(ref: Ref, level: int, fingerprint: bytes) -> None:
            if ref not in self._run.damage:
                self._nodes.remember(ref, level, fingerprint)

        lost: list[Child] = []
        return ListingReader(NodeReader(self._run.repo), member, on_lost, on_read)


def _half_read(begin: Begin, chunks: ChunkList) -> Entry:
    """What was read, then the parent's chunks from there on, and last those before."""
    old = begin.old
    olds, passed = [*old.lists, *chunks.stored(old.chunks)] if old else [], 0
    position = chunks.size
    while passed < len(olds) and (position := position - olds[passed].size) >= 0:
        passed += 1
    lists = (*chunks.so_far(), *olds[passed:], *olds[:passed])
    entry = entry_of(begin.item, sum(child.size for child in lists))
    entry.stamp, entry.xattrs, entry.lists = b"", {}, lists
    return entry
