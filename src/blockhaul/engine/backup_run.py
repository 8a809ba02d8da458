"""What the members of one backup share: the lease, the packs being filled, and checkpoints."""

import contextlib
import time
from collections.abc import Iterator

from blockhaul.engine.backup_options import BackupOptions
from blockhaul.engine.dedupe import Dedupe
from blockhaul.engine.levels import LevelChooser
from blockhaul.repository.checks import read_damage
from blockhaul.repository.keyring import DATA, META
from blockhaul.repository.leases import Lease
from blockhaul.repository.pack_writer import PackWriter
from blockhaul.repository.repo import Repo
from blockhaul.repository.snapshots import SnapshotRecord
from blockhaul.runtime.buffers import MIB, BufferPool
from blockhaul.runtime.pool import Pool

_META_PACK_SIZE = 2 * MIB

# A crash loses a tenth of the time so far, within these bounds. Each checkpoint stops the workers
# until their packs are stored, so more of them would cost speed.
_LEAST_INTERVAL, _MOST_INTERVAL = 10.0, 300.0


class Run:
    def __init__(self, repo: Repo, lease: Lease, options: BackupOptions, uploads: Pool) -> None:
        job, budget = repo.job, repo.job.budget
        self.repo = repo
        self.lease = lease
        self.options = options
        self.damage = read_damage(repo, lambda error: job.warn(f"{error}; run `blockhaul verify`"))
        self.dedupe = Dedupe(repo, lease, self.damage)
        self.level = LevelChooser(options.compression)
        buffers = BufferPool(budget.pack_size, budget.pack_buffers)
        self.data = PackWriter(repo, DATA, buffers, uploads, lambda r: self.dedupe.note_durable(r))
        self.meta = PackWriter(repo, META, BufferPool(_META_PACK_SIZE, 2), uploads)
        self._started = self._due = time.monotonic()
        self._schedule()

    def is_checkpoint_due(self) -> bool:
        return time.monotonic() >= self._due

    def checkpoint(self, record: SnapshotRecord) -> None:
        """Only the checkpoint's own blobs are protected from here on, and `dedupe` may be new."""
        before = self.lease.look
        self.drain()
        self.lease.renew(record)
        if self.lease.look != before:  # or else the new lease allows all that the old one did
            self.dedupe = Dedupe(self.repo, self.lease, self.damage, self.dedupe)
        self._schedule()

    def drain(self) -> None:
        """Return once every pack is durable and indexed."""
        job, start = self.repo.job, time.perf_counter()
        self.meta.flush()
        self.data.finish()
        self.dedupe.write_index()
        self.meta.finish()
        job.spend({"upload": (time.perf_counter() - start) * job.budget.workers})  # all wait

    def _schedule(self) -> None:
        now, interval = time.monotonic(), self.options.checkpoint_every
        if interval is None:
            interval = min(max((now - self._started) / 10, _LEAST_INTERVAL), _MOST_INTERVAL)
        self._due = now + interval


@contextlib.contextmanager
def start_run(repo: Repo, lease: Lease, options: BackupOptions) -> Iterator[Run]:
    """If the context ends without an exception, every pack is durable and indexed."""
    with Pool(repo.job, repo.job.budget.pack_buffers + 2, "upload") as uploads:
        run = Run(repo, lease, options, uploads)
        yield run
        run.drain()
