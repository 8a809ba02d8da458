"""One pass of a live restore's copy. It writes only where the client has not."""

import threading
import time
from collections.abc import Iterator
from dataclasses import replace

from blockhaul.engine.fetch import fetch_blocks
from blockhaul.engine.runs import cut, runs_of
from blockhaul.export.layers import LayeredDisk
from blockhaul.export.on_demand import explaining_losses
from blockhaul.export.precedence import Precedence
from blockhaul.repository.blobs import Ref
from blockhaul.repository.map_reader import MapReader, NodeReader
from blockhaul.repository.maps import FANOUT
from blockhaul.repository.repo import Repo
from blockhaul.repository.snapshots import Member, StoredSnapshot
from blockhaul.runtime.budget import Budget
from blockhaul.runtime.buffers import MIB
from blockhaul.runtime.errors import DamageError, UsageError
from blockhaul.runtime.job import Observer
from blockhaul.volumes.throttled import pace_operations

_WINDOW = 32 * FANOUT  # blocks planned together
_ZEROED_AT_ONCE = 64 * MIB  # a client's request for them waits meanwhile
_SAVE_EVERY = 5.0


class Attempts:
    """Each copies what is still missing, and goes on past damage.

    `is_clean` if the target has held only zeros, but for the grains that are set.
    """

    def __init__(
        self,
        repo: Repo,
        snapshot: StoredSnapshot,
        member: Member,
        disk: LayeredDisk,
        precedence: Precedence,
        observer: Observer,
        *,
        is_clean: bool,
    ) -> None:
        self.repo = repo
        self._snapshot = snapshot
        self._member = member
        self._disk = disk
        self._precedence = precedence
        self._observer = observer
        self._is_clean = is_clean
        self._saving = threading.Lock()
        self._saved = time.monotonic()

    def run(self) -> None:
        # A job ends with its first error, so each attempt is one of its own.
        with self.repo.job.part(_half_of(self.repo.job.budget), self._observer) as job:
            repo, damage = self.repo.for_job(job), list[DamageError]()
            repo.store = self._precedence.background(repo.store)
            missing = self._disk.grains.count_missing(self._disk.size)
            job.begin(self._member.name, min(missing, self._member.data_size))

            def write(data: memoryview, offset: int) -> None:
                pace_operations(job, len(data))
                with job.measure("write", len(data)):
                    self._disk.fill(data, offset)
                job.count(written=len(data))
                job.advance(len(data))
                self._save_if_due()

            def lose(ref: Ref, numbers: list[int]) -> None:
                if not damage:
                    start = numbers[0] * self._member.block_size
                    damage.append(DamageError(f"the block at byte {start} is damaged"))
                    damage[0].pack = ref.pack

            with explaining_losses(self.repo, self._snapshot):
                volume_map = MapReader(NodeReader(repo), self._member)
                blocks = (
                    block
                    for window in cut([range(volume_map.block_count)], _WINDOW)
                    for block in self._plan(repo, volume_map, window, damage)
                )
                fetch_blocks(repo, self._member, blocks, write, lose)
                # Asked first, so that the flush covers a client's write over the last damage.
                lacks_some = damage and self._disk.grains.count_missing(self._disk.size)
                self._disk.flush()
                if lacks_some:
                    raise damage[0]

    def _plan(
        self, repo: Repo, volume_map: MapReader, window: range, damage: list[DamageError]
    ) -> Iterator[tuple[int, Ref]]:
        """The blocks of a window that are still to be copied. Its holes are filled meanwhile."""
        repo.job.check()
        block_size = volume_map.block_size
        position, end = window.start * block_size, min(window.stop * block_size, self._disk.size)
        if not (missing := self._disk.grains.missing(position, end - position)):
            return
        try:
            refs = dict(volume_map.walk(0, window.start, window.stop))
        except DamageError as error:
            if len(window) > FANOUT:
                for leaf in cut([window], FANOUT):
                    yield from self._plan(repo, volume_map, leaf, damage)
            elif not damage:
                damage.append(error)
            return
        for number in refs:
            self._fill_hole(repo, position, number * block_size)
            position = (number + 1) * block_size
        self._fill_hole(repo, position, end)
        for run in runs_of(missing, block_size) if refs else ():
            yield from ((number, refs[number]) for number in run if number in refs)

    def _fill_hole(self, repo: Repo, start: int, end: int) -> None:
        step = max(1, end - start) if self._is_clean else _ZEROED_AT_ONCE
        for offset in range(start, end, step):
            repo.job.check()
            if not self._is_clean:
                repo.job.pace("iops", 1)
            self._disk.fill_hole(offset, min(step, end - offset), is_clean=self._is_clean)
            self._save_if_due()

    def _save_if_due(self) -> None:
        if time.monotonic() - self._saved >= _SAVE_EVERY and self._saving.acquire(blocking=False):
            try:
                self._disk.flush()
                self._saved = time.monotonic()
            finally:
                self._saving.release()


def _half_of(budget: Budget) -> Budget:
    """The other half is for the client's reads."""
    try:
        return replace(budget, shared_by=2 * budget.shared_by, processes=1)
    except UsageError:  # it is the least already
        return budget
