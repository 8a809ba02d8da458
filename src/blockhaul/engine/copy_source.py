"""A snapshot as the source of a backup, whose changes are a diff of maps."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from blockhaul.engine.catalog import match_member
from blockhaul.engine.diff import differing_runs
from blockhaul.engine.files.stored import SnapshotTree
from blockhaul.engine.read_ahead import Fetcher, ReadAheadVolume
from blockhaul.engine.runs import extents_of
from blockhaul.repository.blobs import Ref
from blockhaul.repository.map_reader import MapReader, NodeReader
from blockhaul.repository.pack_reader import SPAN_SIZE
from blockhaul.repository.repo import Repo
from blockhaul.repository.snapshots import VOLUME, Member, StoredSnapshot, original_of
from blockhaul.runtime.budget import FETCH_SIZE, MIN_MEMORY, Budget
from blockhaul.runtime.errors import DamageError
from blockhaul.runtime.pool import Pool, batched
from blockhaul.volumes.base import Extent
from blockhaul.volumes.source import (
    Capture,
    CapturedTree,
    CapturedVolume,
    Request,
    Source,
    UntrackedError,
)

_BLOCKS_AT_ONCE = 1024

Known = Mapping[str, StoredSnapshot]
"""The snapshots of the source repository, by `original_of`."""


def token_of(snapshot: StoredSnapshot, member: Member) -> str:
    """It means the same in every repository that has the snapshot."""
    return f"copy:{original_of(snapshot)}:{member.name}"


@dataclass(frozen=True)
class Shares:
    """How a copy's memory is shared between its backup and its reading."""

    backup: Budget
    fetchers: int
    window_size: int

    @classmethod
    def of(cls, budget: Budget) -> "Shares":
        reading, backup = budget.total * 3 // 8, budget
        if budget.memory is not None:  # by default a backup keeps its own, and so its pack size
            memory = max(MIN_MEMORY * budget.shared_by, budget.memory - reading)
            backup = replace(budget, memory=min(memory, budget.memory), index_memory=None)
        half = reading // 2 // budget.shared_by
        is_roomy = half >= 3 * backup.workers * 2 * FETCH_SIZE
        fetchers = max(2, min(half // SPAN_SIZE, backup.fetchers))
        return cls(backup, fetchers, FETCH_SIZE * (1 + is_roomy))


class SnapshotSource(Source):
    def __init__(self, repo: Repo, snapshot: StoredSnapshot, known: Known, shares: Shares) -> None:
        self.identity = snapshot.record.source
        self._repo = repo
        self._snapshot = snapshot
        self._known = known
        self._shares = shares

    @contextlib.contextmanager
    def capture(self, request: Request) -> Iterator[Capture]:
        repo, record = self._repo, self._snapshot.record
        nodes = NodeReader(repo)
        with Pool(repo.job, self._shares.fetchers, "fetch") as pool:
            fetcher = Fetcher(repo, pool, self._shares.window_size)
            volumes, trees = [], []
            for member in record.members:
                token = token_of(self._snapshot, member)
                if member.kind != VOLUME:
                    tree = SnapshotTree(nodes, member, pool, self._member_of)
                    trees.append(CapturedTree(member.name, tree, token))
                    continue
                volume = ReadAheadVolume(repo, MapReader(nodes, member), fetcher)
                changes = functools.partial(self._changes, nodes, member, volume)
                volumes.append(
                    CapturedVolume(member.name, volume, token=token, changes_since=changes)
                )
            yield Capture(volumes, attachments=record.attachments, held=True, trees=trees)

    def changes_from(self, base: StoredSnapshot) -> list[Extent] | None:
        """Of a snapshot's only member. None if they are not known."""
        [member], nodes = self._snapshot.record.members, NodeReader(self._repo)
        with contextlib.suppress(UntrackedError):
            if member.kind == VOLUME and (old := counterpart(base, self._snapshot, member)):
                return _differences(nodes, old, member)
        return None

    def _changes(
        self, nodes: NodeReader, member: Member, volume: ReadAheadVolume, token: str
    ) -> list[Extent]:
        if (old := self._member_of(token)) is None:
            raise UntrackedError("the snapshot before it there is no copy of one that is here")
        changes = _differences(nodes, old, member)
        volume.expect(changes)
        return changes

    def _member_of(self, token: str) -> Member | None:
        found = self._known.get(token.removeprefix("copy:").partition(":")[0])
        for member in found.record.members if found else ():
            if found and token_of(found, member) == token:
                return member
        return None


def counterpart(base: StoredSnapshot, snapshot: StoredSnapshot, member: Member) -> Member | None:
    """The member of `base` that a backup would build on."""
    alone = len(snapshot.record.members) == 1
    old = match_member(base, member.name, member.origin, alone=alone, kind=member.kind)
    return old if old and old.block_size == member.block_size else None


def _differences(nodes: NodeReader, old: Member, new: Member) -> list[Extent]:
    if old.block_size != new.block_size:
        raise UntrackedError("the block size has changed")
    try:
        runs = differing_runs(MapReader(nodes, old), MapReader(nodes, new))
        return list(extents_of(runs, old.block_size, max(old.size, new.size)))
    except DamageError as error:
        raise UntrackedError(f"a map cannot be read ({error})") from error


def blocks_to_read(
    nodes: NodeReader, member: Member, base: Member | None
) -> Iterator[tuple[int, Ref]]:
    """What a backup reads of `member` if its parent is a copy of `base`."""
    new = MapReader(nodes, member)
    if base is None:
        yield from new.walk(0)
        return
    numbers = (run.start for run in differing_runs(MapReader(nodes, base), new))
    for batch in batched(numbers, _BLOCKS_AT_ONCE):
        yield from new.refs(0, batch).items()
