"""Where lost bytes may be found again: at the same offsets of a copy, or of a source.

In a tree, that is in the file of the same path.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from blockhaul.engine.catalog import match_member
from blockhaul.engine.instant import origin_of
from blockhaul.engine.repair.files import SourceFile, StoredFile, StoredFiles
from blockhaul.engine.runs import runs_of
from blockhaul.engine.thaw import Thawing, needs_thawing, thaw
from blockhaul.repository.block_reader import SnapshotVolume
from blockhaul.repository.keyring import PackId
from blockhaul.repository.map_reader import MapReader, NodeReader
from blockhaul.repository.repo import Repo
from blockhaul.repository.snapshots import (
    TREE,
    VOLUME,
    Member,
    SnapshotKey,
    StoredSnapshot,
    original_of,
    read_counting,
    snapshot_keys,
)
from blockhaul.runtime.errors import DamageError, VolumeError
from blockhaul.stores.base import ArchivedError
from blockhaul.trees.base import Tree
from blockhaul.volumes.base import Extent, ResizedVolume, Volume
from blockhaul.volumes.source import Source, look_at
from blockhaul.volumes.throttled import ThrottledVolume

MOST_OFFERS = 8  # snapshots that are tried for one range
_TICK = 1000  # a copy keeps the time to the microsecond

_Content = TypeVar("_Content", Volume, Tree)


class Offer(NamedTuple):
    """A volume that may hold the bytes. If it is a snapshot's, it has a repository and a map."""

    volume: Volume
    label: bytes | str  # equal for equal content
    stored: tuple[Repo, MapReader] | None = None


def offer_of(nodes: NodeReader, member: Member, size: int) -> Offer:
    volume_map = MapReader(nodes, member)
    volume = ResizedVolume(SnapshotVolume(nodes.repo, volume_map), size)
    return Offer(volume, member.root, (nodes.repo, volume_map))


def nearest(
    others: Iterable[StoredSnapshot], snapshot: StoredSnapshot, member: Member, until: int = 0
) -> Iterator[tuple[StoredSnapshot, Member]]:
    """The same volume in other snapshots: in its twin, then in those nearest to its time."""

    def distance(other: StoredSnapshot) -> tuple[bool, int]:
        first, time = snapshot.key.time, other.key.time
        return original_of(other) != original_of(snapshot), max(
            0, first - time, time - max(first, until)
        )

    alone = len(snapshot.record.members) == 1
    for other in sorted(others, key=distance)[:MOST_OFFERS]:
        if match := match_member(other, member.name, member.origin, alone=alone, kind=member.kind):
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
        self._files: dict[bytes, StoredFiles] = {}  # by root
        self._first_failure = ""
        self.are_given = bool(copy or sources)
        self.mirror = copy if copy and copy.config.repository == repo.config.repository else None
        """The copy, if it was made file by file and so has the same packs."""

    def offers(
        self, snapshot: StoredSnapshot, member: Member, until: int = 0, path: bytes = b""
    ) -> list[Offer]:
        """The likeliest first. The bytes stayed in the volume or file until the time `until`."""
        offers = []
        if nodes := self._copy:
            for _, match in nearest(self._copies(snapshot.record.name), snapshot, member, until):
                with self.trying():
                    if member.kind == VOLUME:
                        offers.append(offer_of(nodes, match, member.size))
                    else:
                        files = self._files.get(match.root) or StoredFiles(nodes, match)
                        self._files[match.root] = files
                        offers.append(Offer(StoredFile(files, path), match.root))
        if member.kind == TREE:
            trees = self.trees_for(member)
            return offers + [Offer(SourceFile(each, path, self._repo.job), path) for each in trees]
        volumes = _likely(self._captured[0], member).items()  # a file may hold a stream too
        return offers + [Offer(ResizedVolume(each, member.size), name) for name, each in volumes]

    def trees_for(self, member: Member) -> list[Tree]:
        return list(_likely(self._captured[1], member).values()) if member.kind == TREE else []

    def twins_of(
        self, snapshot: StoredSnapshot, member: Member
    ) -> Iterator[tuple[NodeReader, Member]]:
        """The same member of the same snapshot in the copy."""
        if nodes := self._copy:
            for other in self._copies(snapshot.record.name):
                members = (
                    other.record.members if original_of(other) == original_of(snapshot) else []
                )
                yield from ((nodes, m) for m in members if outline(m) == outline(member))

    def twin(self, key: SnapshotKey) -> tuple[StoredSnapshot, NodeReader] | None:
        """The copy of a snapshot of which only the object's name is left, and its reader."""
        for other in self._copies(None) if self._copy else ():
            is_named = self._repo.name_tag(other.record.name) == key.tag
            if self._copy and is_named and is_twin(other, key):
                return other, self._copy
        return None

    def thaw(self, reads: Iterable[tuple[Offer, Iterable[Extent]]]) -> None:
        packs: defaultdict[Repo, set[PackId]] = defaultdict(set)
        for offer, extents in reads:
            if isinstance(file := offer.volume, StoredFile) and needs_thawing(file.repo):
                with self.trying():
                    packs[file.repo].update(p.ref.pack for e in extents for p in file.pieces(*e))
            elif offer.stored and needs_thawing(offer.stored[0]):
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
    def _captured(self) -> tuple[dict[str, Volume], dict[str, Tree]]:
        job, location = self._repo.job, self._repo.backend.location
        trees: dict[str, Tree] = {}
        volumes: dict[str, Volume] = {}
        for source in self._sources:
            capture = self.enter_context(look_at(source, job, location))
            for captured in capture.volumes:
                volumes[origin_of(source, captured)] = ThrottledVolume(captured.volume, job)
            trees |= {origin_of(source, t): t.tree for t in capture.trees if not t.tree.is_stream}
        return volumes, trees


def _likely(by_origin: Mapping[str, _Content], member: Member) -> Mapping[str, _Content]:
    """The member's own source, or else all, since it may have moved."""
    return {member.origin: by_origin[member.origin]} if member.origin in by_origin else by_origin


def outline(member: Member) -> tuple[str, str, int, int]:
    """What twins share, wherever their files are cut."""
    return member.name, member.kind, member.size, member.entries


def is_twin(snapshot: StoredSnapshot, key: SnapshotKey) -> bool:
    """For a snapshot of the same name."""
    return original_of(snapshot) == key.id or snapshot.key.time // _TICK == key.time // _TICK
