"""Checking snapshots. What is found bad is recorded, so that no later backup builds on it."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from blockhaul.engine.catalog import find_member, find_snapshot, list_snapshots, match_member
from blockhaul.engine.compare import compare
from blockhaul.engine.damage import DamageTracer
from blockhaul.engine.instant import origin_of
from blockhaul.engine.keys import list_keys
from blockhaul.engine.runs import cut, extents_of
from blockhaul.engine.verify_packs import Needs, Share, check_packs
from blockhaul.repository.blobs import Ref
from blockhaul.repository.checks import Damage, read_damage, record_damage
from blockhaul.repository.index_files import IndexFile, list_index
from blockhaul.repository.keyring import DATA, META, PackId
from blockhaul.repository.keys import KEYS
from blockhaul.repository.map_reader import NODES_AT_ONCE, MapReader, NodeReader
from blockhaul.repository.maps import LEAF
from blockhaul.repository.prunes import look
from blockhaul.repository.repo import Repo
from blockhaul.repository.snapshots import SnapshotKey, StoredSnapshot
from blockhaul.runtime.errors import DamageError, ObjectMissingError, StoreError
from blockhaul.runtime.job import Requests
from blockhaul.runtime.pool import Pool, batched
from blockhaul.volumes.base import Extent
from blockhaul.volumes.source import Request, Source

MAX_PROBLEMS = 1000
_INDEX_PAGES_AT_ONCE = 32


@dataclass(frozen=True)
class Affected:
    """Ranges of a member. For a snapshot that is itself unreadable, only its id is known."""

    snapshot: str
    name: str | None
    member: str | None
    extents: tuple[Extent, ...]


@dataclass(frozen=True)
class VerifyResult:
    snapshots: int
    packs: int
    packs_read: int
    problems: tuple[str, ...]
    """At most 1,000 of them."""
    damaged: tuple[Affected, ...]
    """What lies in damaged blobs or packs, and may not restore."""
    differing: tuple[Affected, ...]
    """What differs from the source that it was compared with."""
    bytes_downloaded: int
    seconds: float
    requests: Requests
    warnings: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return not self.problems


class _Findings:
    def __init__(self) -> None:
        self.problems: dict[str, None] = {}
        self.locations = Damage()
        self.unreadable: list[Affected] = []

    def report(self, problem: DamageError | str) -> None:
        if len(self.problems) < MAX_PROBLEMS:
            self.problems[str(problem)] = None

    def bad_node(self, ref: Ref, error: DamageError) -> None:
        self.locations.add(ref.pack, 1 << ref.ordinal)
        self.report(error)

    def bad_snapshot(self, key: SnapshotKey, error: DamageError) -> None:
        self.unreadable.append(Affected(key.id, None, None, ()))
        self.report(error)


def verify(
    repo: Repo, wanted: str | None, share: Share | None, against: Source | None, member: str | None
) -> VerifyResult:
    job, findings = repo.job, _Findings()
    if share:
        repo.keyring.require_reading("read data back")
    if wanted is None and against:
        wanted = against.identity
    if wanted is None:
        snapshots = list_snapshots(repo, None, findings.bad_snapshot)
        if not (snapshots or findings.unreadable) and any(repo.store.list(f"{DATA}/")):
            job.warn("there is data but no snapshot; unless every backup failed, they were deleted")
        _check_keys_and_index(repo, findings, read=share is not None)
    else:
        snapshots = [find_snapshot(repo, wanted)]
    known = read_damage(repo, findings.report)
    nodes = NodeReader(repo, findings.bad_node)
    needs = _find_needs(nodes, snapshots)
    packs_read = 0
    for area in (META, DATA):
        to_read = share.choose(needs[area].ordinals) if share else set()
        # A check that reads less than an earlier one must not pass for a clean bill of health.
        suspects = _suspects(needs[area], known) if area == DATA else set()  # nodes are always read
        if not repo.keyring.write_only:
            to_read |= suspects
        elif suspects:
            findings.report("damage was found earlier; verify with a full key to see its extent")
        check_packs(repo, area, needs[area], to_read, known, findings.locations, findings.report)
        packs_read += len(to_read)
    if findings.locations and _any_pruned(repo, snapshots):
        return verify(repo, wanted, share, against, member)  # what it alone needed is rightly gone
    try:
        record_damage(repo, findings.locations, known)
    except StoreError as error:
        job.warn(f"the damage is not recorded, so new backups may still build on it: {error}")
    differing = list(_compare(nodes, snapshots[0], against, member, findings)) if against else []
    return VerifyResult(
        snapshots=len(snapshots) + len(findings.unreadable),
        packs=sum(len(each.ordinals) for each in needs.values()),
        packs_read=packs_read,
        problems=tuple(sorted(findings.problems)),
        damaged=(*findings.unreadable, *_affected(repo, snapshots, findings.locations)),
        differing=tuple(differing),
        bytes_downloaded=job.counts["downloaded"],
        seconds=job.seconds,
        requests=job.requests,
        warnings=job.warnings,
    )


def _any_pruned(repo: Repo, snapshots: Iterable[StoredSnapshot]) -> bool:
    now = look(repo)
    return not all(now.counts(each.key.id, each.key.number) for each in snapshots)


def _suspects(needs: Needs, known: Damage) -> set[PackId]:
    """Packs with needed blobs that were found bad before. They may have been put back since."""
    return {pack for pack, needed in needs.ordinals.items() if needed & known.of(pack)}


def _find_needs(nodes: NodeReader, snapshots: Iterable[StoredSnapshot]) -> dict[str, Needs]:
    """Each node is read once, however many snapshots share it."""
    meta, data = Needs(), Needs()

    def mark(level: int, refs: Iterable[Ref]) -> None:
        for batch in batched(filter(meta.add, refs), NODES_AT_ONCE):
            read = nodes.read(level, batch)
            children = (ref for node in read.values() for ref in node.values())
            if level == LEAF:
                for ref in children:
                    data.add(ref)
            else:
                mark(level - 1, children)

    for snapshot in snapshots:
        for member in snapshot.record.members:
            mark(MapReader(nodes, member).top_level, [member.top] if member.top else [])
    return {META: meta, DATA: data}


def _affected(repo: Repo, snapshots: Iterable[StoredSnapshot], bad: Damage) -> Iterator[Affected]:
    tracer = DamageTracer(repo, bad)
    for snapshot in snapshots if bad else ():
        for member in snapshot.record.members:
            if extents := tuple(tracer.extents(member)):
                yield Affected(snapshot.key.id, snapshot.record.name, member.name, extents)


def _compare(
    nodes: NodeReader,
    snapshot: StoredSnapshot,
    source: Source,
    name: str | None,
    findings: _Findings,
) -> Iterator[Affected]:
    repo = nodes.repo
    request = Request(None, repo.job.warn, sleep=repo.job.sleep)
    with source.claim(request), source.capture(request) as capture:
        for captured in capture.volumes:
            origin, alone = origin_of(source, captured), len(capture.volumes) == 1
            match = None if name else match_member(snapshot, captured.name, origin, alone=alone)
            member = match or find_member(snapshot, name or (None if alone else captured.name))
            volume = captured.volume
            repo.job.begin(member.name, volume.data_size())
            with compare(repo, volume, MapReader(nodes, member)) as differences:
                runs = (range(number, number + 1) for number, _ in differences)
                extents = list(extents_of(runs, member.block_size, min(member.size, volume.size)))
            if size := sum(extent.length for extent in extents):
                findings.report(f"{member.name} differs from the source in {size} bytes")
            if volume.size != member.size:
                findings.report(
                    f"{member.name} has {member.size} bytes and the source has {volume.size}"
                    + ("" if size else "; up to the smaller size they are equal")
                )
                extents.append(
                    Extent(min(member.size, volume.size), abs(volume.size - member.size))
                )
            if extents:
                yield Affected(snapshot.key.id, snapshot.record.name, member.name, tuple(extents))


def _check_keys_and_index(repo: Repo, findings: _Findings, *, read: bool) -> None:
    for key in list_keys(repo):
        if key.kind == "damaged":
            findings.report(f"{KEYS}{key.id} is damaged; add a key in its place, and remove it")

    def check(listed: tuple[IndexFile, int]) -> None:
        file, size = listed
        try:
            if size != file.size:
                raise DamageError(f"{file.name} has the wrong size")
            with contextlib.suppress(ObjectMissingError):  # a prune merged it
                for pages in _page_runs(file.hint_pages if read else 0):
                    file.read_hints(repo, pages)
                for pages in _page_runs(file.table_pages if read else 0):
                    list(file.read_tables(repo, pages))
        except DamageError:
            findings.report(f"{file.name} is damaged; no snapshot needs it, so delete it")

    with Pool(repo.job, repo.job.budget.fetchers, "index") as pool:
        pool.run(check, list_index(repo))


def _page_runs(count: int) -> Iterator[range]:
    return cut([range(count)], _INDEX_PAGES_AT_ONCE)
