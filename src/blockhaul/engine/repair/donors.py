"""Where lost bytes may be found again: at the same offsets of a copy, or of a source."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from blockhaul.engine.catalog import match_member
from blockhaul.engine.instant import origin_of
from blockhaul.engine.runs import runs_of
from blockhaul.engine.thaw import Thawing, needs_thawing, thaw
from blockhaul.repository.block_reader import SnapshotVolume
from blockhaul.repository.keyring import PackId
from blockhaul.repository.map_reader import MapReader, NodeReader
from blockhaul.repository.repo import Repo
from blockhaul.repository.snapshots import (
    Member,
    SnapshotKey,
    StoredSnapshot,
    read_counting,
    snapshot_keys,
)
from blockhaul.runtime.errors import DamageError, VolumeError
from blockhaul.stores.base import ArchivedError
from blockhaul.volumes.base import Extent, ResizedVolume, Volume
from blockhaul.volumes.source import Request, Source
from blockhaul.volumes.throttled import ThrottledVolume

MOST_OFFERS = 8  # snapshots that are tried for one range
_TICK = 1000  # a copy keeps the time to the microsecond


class Offer(NamedTuple):
    """A volume that may hold the bytes. If it is a snapshot's, it has a repository and a map."""

    volume: Volume
    label: bytes | str  # equal for equal content
    stored: tuple[Repo, MapReader] | None = None


def offer_of(nodes: NodeReader, member: Member, size: int) -> Offer:
    volume_map = MapReader(nodes, member)
    volume = ResizedVolume(SnapshotVolume(nodes.repo, volume_map), size)
    return Offer(volume, member.root, (nodes.repo, volume_map))


def lineage(snapshot: StoredSnapshot) -> str:
    return snapshot.record.original or snapshot.key.id


def nearest(
    others: Iterable[StoredSnapshot], snapshot: StoredSnapshot, member: Member, until: int = 0
) -> Iterator[tuple[StoredSnapshot, Member]]:
    """The same volume in other snapshots: in its twin, then in those nearest to its time."""

    def distance(other: StoredSnapshot) -> tuple[bool, int]:
        first, time = snapshot.key.time, other.key.time
        return lineage(other) != lineage(snapshot), max(0, first - time, time - max(first, until))

    alone = len(snapshot.record.members) == 1
    for other in sorted(others, key=distance)[:MOST_OFFERS]:
        if match := match_member(other, member.name, member.origin, alone=alone):
            yield other, match


class Donors(contextlib.ExitStack):
    """For one thread, though its offers are for many. A source is opened only if it is needed."""

    def __init__(
        self, repo: Repo, copy: Repo | None, sources: Sequence[Source], thawing: Thawing | None
    ) -> None:
        """Without `thawing`, nothing is thawed."""
        super().__init__()
        self._repo = repo
        self._copy = copy and NodeReader(copy)
        self._sources = sources
        self._thawing = thawing
        self._by_name: dict[str | None, list[StoredSnapshot]] = {}
        self._first_failure = ""
        self.are_given = bool(copy or sources)
        self.mirror = copy if copy and copy.config.repository == repo.config.repository else None
        """The copy, if it was made file by file and so has the same packs."""

    def offers(self, snapshot: StoredSnapshot, member: Member, until: int = 0) -> list[Offer]:
        """The likeliest first. The bytes stayed in the volume until the time `until`."""
        offers = []
        if nodes := self._copy:
            for _, match in nearest(self._copies(snapshot.record.name), snapshot, member, until):
                with self.trying():
                    offers.append(offer_of(nodes, match, member.size))
        volumes = self._captured
        origins = [member.origin] if member.origin in volumes else volumes  # it may have moved
        return offers + [Offer(ResizedVolume(volumes[each], member.size), each) for each in origins]

    def twin(self, key: SnapshotKey) -> tuple[StoredSnapshot, list[Offer]] | None:
        """The copy of a snapshot of which only the object's name is left, and its members."""
        for other in self._copies(None) if self._copy else ():
            is_named = self._repo.name_tag(other.record.name) == key.tag
            if self._copy and is_named and is_twin(other, key):
                members = other.record.members
                return other, [offer_of(self._copy, each, each.size) for each in members]
        return None

    def thaw(self, reads: Iterable[tuple[Offer, Iterable[Extent]]]) -> None:
        packs: defaultdict[Repo, set[PackId]] = defaultdict(set)
        for offer, extents in reads:
            if offer.stored and needs_thawing(offer.stored[0]):
                repo, volume_map = offer.stored
                with self.trying():
                    for run in runs_of(extents, volume_map.block_size):
                        packs[repo].update(
                            r.pack for _, r in volume_map.walk(0, run.start, run.stop)
                        )
        for repo, needed in packs.items():
            self.thaw_packs(repo, needed)

    def thaw_packs(self, repo: Repo, packs: Iterable[PackId]) -> None:
        if self._thawing:
            thaw(repo, packs, self._thawing)

    @contextlib.contextmanager
    def trying(self) -> Iterator[None]:
        """A donor that is damaged too, or frozen, is passed over."""
        try:
            yield
        except (DamageError, VolumeError) as error:
            self._first_failure = self._first_failure or str(error)
            self._repo.job.warn(f"not all that could heal is usable: {self._first_failure}")
        except ArchivedError:
            step = "run this again" if self._thawing else "a dry run does not thaw them"
            self._repo.job.warn(f"packs that might heal more are archived; {step}")

    def _copies(self, name: str | None) -> list[StoredSnapshot]:
        """Forgotten ones too, since they are as good."""
        if self._copy and name not in self._by_name:
            copy = self._copy.repo
            keys = snapshot_keys(copy, None if name is None else copy.name_tag(name))
            self._by_name[name] = read_counting(copy, keys, lambda key, error: None)
        return self._by_name[name]

    @functools.cached_property
    def _captured(self) -> dict[str, Volume]:
        request = Request(None, self._repo.job.warn, sleep=self._repo.job.sleep)  # it only looks
        volumes: dict[str, Volume] = {}
        for source in self._sources:
            self.enter_context(source.claim(request))
            for captured in self.enter_context(source.capture(request)).volumes:
                volumes[origin_of(source, captured)] = ThrottledVolume(
                    captured.volume, self._repo.job
                )
        return volumes


def is_twin(snapshot: StoredSnapshot, key: SnapshotKey) -> bool:
    """For a snapshot of the same name."""
    return lineage(snapshot) == key.id or snapshot.key.time // _TICK == key.time // _TICK
