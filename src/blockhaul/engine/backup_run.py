"""What the members of one backup share: the lease, the packs being filled, and checkpoints."""

import contextlib
import functools
import time
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING

from blockhaul.engine.backup_options import BackupOptions
from blockhaul.engine.dedupe import Dedupe
from blockhaul.engine.levels import LevelChooser
from blockhaul.engine.ring_reader import RING_SIZE
from blockhaul.repository.checks import read_damage
from blockhaul.repository.keyring import DATA, META
from blockhaul.repository.leases import Lease
from blockhaul.repository.pack_pace import PackPace
from blockhaul.repository.pack_writer import PackWriter
from blockhaul.repository.repo import Repo
from blockhaul.repository.snapshots import SnapshotRecord
from blockhaul.runtime.budget import READ_SIZE, READS_AHEAD
from blockhaul.runtime.buffers import MIB, BufferPool, allocate
from blockhaul.runtime.pool import Pool
from blockhaul.runtime.shared_memory import SharedRegion

if TYPE_CHECKING:
    from blockhaul.engine.mills.parent import Mills

_META_PACK_SIZE = 2 * MIB

# A crash loses a tenth of the time so far, within these bounds. Each checkpoint stops the workers
# until their packs are stored, so more of them would cost speed.
_LEAST_INTERVAL, _MOST_INTERVAL = 10.0, 300.0
_MOST_COST = 0.02  # the share of a slow link's time that it may stand idle for them


class Run:
    def __init__(
        self,
        repo: Repo,
        lease: Lease,
        options: BackupOptions,
        uploads: Pool,
        stack: contextlib.ExitStack,
    ) -> None:
        job, budget = repo.job, repo.job.budget
        self._stack = stack
        self.repo = repo
        self.lease = lease
        self.options = options
        self.damage = read_damage(repo, lambda error: job.warn(f"{error}; run `blockhaul verify`"))
        self.dedupe = Dedupe(repo, lease, self.damage)
        self._pace = PackPace(repo)
        self.level = LevelChooser(options.compression, job, self._pace)
        self._mills: Mills | None = None
        make = allocate
        if budget.child_processes:
            size = 2 * budget.workers * RING_SIZE + budget.pack_buffers * budget.pack_size
            self._shared = stack.enter_context(contextlib.closing(SharedRegion(size)))
            make = self._shared.allocate
        self.rings = BufferPool(RING_SIZE, budget.workers, make)
        self._make = make
        buffers = BufferPool(budget.pack_size, budget.pack_buffers, make)
        own = weakref.proxy(self)  # a cycle would keep the buffers after the backup has ended
        self.data = PackWriter(
            repo, DATA, buffers, uploads, lambda refs: own.dedupe.note_durable(refs), self._pace
        )
        self.meta = PackWriter(repo, META, BufferPool(_META_PACK_SIZE, 2), uploads)
        self._started = self._checkpointed = time.monotonic()

    @functools.cached_property
    def file_buffers(self) -> list[memoryview]:
        """What trees use in place of the rings."""
        return [self._make(READ_SIZE) for _ in range(self.repo.job.budget.workers * READS_AHEAD)]

    def mills(self) -> "Mills":
        """Only for a budget with child processes. The first call starts them."""
        if self._mills is None:
            from blockhaul.engine.mills.parent import Mills  # seldom needed

            budget = self.repo.job.budget
            self._mills = Mills(self._shared, budget.child_processes, budget.workers)
            self._stack.callback(self._mills.close)
        return self._mills

    def is_checkpoint_due(self) -> bool:
        interval = self.options.checkpoint_every
        if interval is None:
            usual = max((self._checkpointed - self._started) / 10, _LEAST_INTERVAL)
            interval = min(max(usual, self._pace.seconds_to_fill / _MOST_COST), _MOST_INTERVAL)
        return time.monotonic() >= self._checkpointed + interval

    def checkpoint(self, record: SnapshotRecord) -> None:
        """Only the checkpoint's own blobs are protected from here on, and `dedupe` may be new."""
        before = self.lease.look
        self.drain()
        self.lease.renew(record)
        if self.lease.look != before:  # or else the new lease allows all that the old one did
            self.dedupe = Dedupe(self.repo, self.lease, self.damage, self.dedupe)
        self._checkpointed = time.monotonic()

    def drain(self) -> None:
        """Return once every pack is durable and indexed."""
        job, start = self.repo.job, time.perf_counter()
        self.meta.flush()
        self.data.finish()
        self.dedupe.write_index()
        self.meta.finish()
        job.spend({"upload": (time.perf_counter() - start) * job.budget.workers})  # all wait


@contextlib.contextmanager
def start_run(repo: Repo, lease: Lease, options: BackupOptions) -> Iterator[Run]:
    """If the context ends without an exception, every pack is durable and indexed."""
    with contextlib.ExitStack() as stack:
        uploads = stack.enter_context(Pool(repo.job, repo.job.budget.pack_buffers + 2, "upload"))
        run = Run(repo, lease, options, uploads, stack)
        yield run
        run.drain()
