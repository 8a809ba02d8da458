"""Writing one member of a snapshot to a volume or a stream. Only checked bytes are written."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import BinaryIO

from blockhaul.engine.compare import Difference, compare
from blockhaul.engine.fetch import fetch_blocks, stream_volume
from blockhaul.engine.rollback import suspect_runs
from blockhaul.engine.runs import extents_of
from blockhaul.engine.salvage import Salvage, SalvagedMap
from blockhaul.engine.tracking import TRACKING_USED
from blockhaul.repository.blobs import Ref
from blockhaul.repository.keyring import PackId
from blockhaul.repository.map_reader import MapReader, NodeReader
from blockhaul.repository.repo import Repo
from blockhaul.repository.snapshots import Member, StoredSnapshot
from blockhaul.volumes.backend import Target, TargetRules
from blockhaul.volumes.base import Extent, WritableVolume
from blockhaul.volumes.destination import Output
from blockhaul.volumes.source import UntrackedError
from blockhaul.volumes.throttled import ThrottledTarget


@dataclass(frozen=True)
class RestoreRun:
    """What the members of one restore share, and what they leave for its result."""

    repo: Repo
    snapshot: StoredSnapshot
    rules: TargetRules
    salvage: Salvage | None
    needed: set[PackId] | None = None  # if given, a dry run adds the packs that it would read
    tracking: dict[str, str] = field(default_factory=dict)
    lost: dict[str, tuple[Extent, ...]] = field(default_factory=dict)
    paths: Sequence[str | bytes] = ()  # of a tree, if not all of it is wanted
    lost_paths: dict[str, dict[str, None]] = field(default_factory=dict)
    delete: bool = False  # what a tree's directory holds and the tree does not


class MemberRestore:
    def __init__(self, run: RestoreRun, member: Member) -> None:
        self._run = run
        self._job = run.repo.job
        self._salvaged = run.salvage and SalvagedMap(run.salvage, member)
        self._on_lost = self._salvaged.lose if self._salvaged else None
        self.member = member
        self.map = self._salvaged or MapReader(NodeReader(run.repo), member)

    def to_target(self, target: Target) -> None:
        run, job, member = self._run, self._job, self.member
        if target.is_new or target.volume is None:
            job.begin(member.name, member.data_size)
            self._write_blocks(self._all_blocks(), target.volume, advance=True)
            self._list_lost()
            return
        if target.keeps_tail:
            job.count(tail=target.volume.size - member.size)
        try:
            within, tracking = suspect_runs(run.repo, run.snapshot, self.map, target), TRACKING_USED
            job.begin(member.name, min(sum(map(len, within)) * member.block_size, member.size))
        except UntrackedError as error:
            within, tracking = None, str(error)
            job.begin(member.name, min(member.size, target.volume.data_size()))
        run.tracking[member.name] = tracking
        try:
            self._update(target.volume, within)
        except BaseException:
            if not run.rules.dry_run:
                job.warn("the target may be partly restored; do not use it before a restore ends")
            raise

    def to_stream(self, stream: BinaryIO | None) -> None:
        """With no stream, only count."""
        job, member = self._job, self.member
        job.count(written=member.size)
        if stream is not None:
            job.begin(member.name, member.size)
            self._write_stream(stream)
        elif self._salvaged or self._run.needed is not None:
            for _ in self._planned(self._all_blocks()):
                pass
        self._list_lost()

    def _all_blocks(self) -> Iterator[tuple[int, Ref]]:
        return self.map.walk(0, 0, self.map.block_count)

    def _list_lost(self) -> Sequence[Extent]:
        if lost := self._salvaged.lost_extents() if self._salvaged else ():
            self._run.lost[self.member.name] = lost
        return lost

    def _update(self, volume: WritableVolume, within: Sequence[range] | None) -> None:
        """Change only what differs. The progress follows the comparison, which sets the pace."""
        member, salvaged = self.member, self._salvaged
        output = None if self._run.rules.dry_run else volume

        def with_data(differences: Iterable[Difference]) -> Iterator[tuple[int, Ref]]:
            if salvaged:
                differences = (each for each in differences if not salvaged.is_unknown(each[0]))
            for is_zero, group in groupby(differences, lambda difference: difference[1] is None):
                if not is_zero:
                    yield from ((number, ref) for number, ref in group if ref)
                    continue
                runs = (range(number, number + 1) for number, _ in group)
                for extent in extents_of(runs, member.block_size, member.size):
                    if output is not None:
                        self._job.pace("iops", 1)
                        output.zero(*extent)
                    self._job.count(zeroed=extent.length)

        with compare(self._run.repo, volume, self.map, within) as found:
            self._write_blocks(with_data(found), output, advance=False)
        if salvaged:
            salvaged.spare_what_is_right(volume)
            for extent in self._list_lost():
                if output is not None:
                    output.zero(*extent)  # what it held before would pass for the snapshot's

    def _planned(self, blocks: Iterable[tuple[int, Ref]]) -> Iterator[range]:
        needed = self._run.needed
        for number, ref in blocks:
            if needed is not None:
                needed.add(ref.pack)
            yield range(number, number + 1)

    def _write_blocks(
        self, blocks: Iterable[tuple[int, Ref]], volume: WritableVolume | None, *, advance: bool
    ) -> None:
        """With no volume, only count."""
        job, member = self._job, self.member
        if volume is None:
            extents = extents_of(self._planned(blocks), member.block_size, member.size)
            job.count(written=sum(extent.length for extent in extents))
            return

        output = ThrottledTarget(volume, job)

        def write(data: memoryview, offset: int) -> None:
            with job.measure("write", len(data)):
                output.write(data, offset)
            job.count(written=len(data))
            job.advance(len(data) if advance else 0)

        fetch_blocks(self._run.repo, member, blocks, write, self._on_lost)

    def _write_stream(self, stream: BinaryIO) -> None:
        output = Output(self._job, stream)

        def write(data: memoryview) -> None:
            self._job.advance(len(data))
            output.write(data)

        stream_volume(self._run.repo, self.map, write, self._on_lost)
        output.flush()
