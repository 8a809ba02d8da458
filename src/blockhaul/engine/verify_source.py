"""Comparing a snapshot with a source, member by member."""

from collections.abc import Iterator

from blockhaul.engine.catalog import find_member, match_member
from blockhaul.engine.compare import compare
from blockhaul.engine.files.against import differing_paths, stream_differences
from blockhaul.engine.instant import origin_of
from blockhaul.engine.runs import extents_of
from blockhaul.engine.survey import Affected, affected_paths
from blockhaul.repository.listing_reader import ListingReader
from blockhaul.repository.map_reader import MapReader, NodeReader
from blockhaul.repository.snapshots import STREAM, TREE, VOLUME, Member, StoredSnapshot
from blockhaul.runtime.errors import UsageError
from blockhaul.trees.base import Tree
from blockhaul.volumes.base import Extent, Volume
from blockhaul.volumes.source import CapturedTree, CapturedVolume, Source, look_at


def compare_source(
    nodes: NodeReader,
    snapshot: StoredSnapshot,
    source: Source,
    name: str | None,
    problems: list[str],
) -> Iterator[Affected]:
    repo = nodes.repo
    with look_at(source, repo.job, repo.backend.location) as capture:
        members: list[CapturedVolume | CapturedTree] = [*capture.volumes, *capture.trees]
        for captured in members:
            origin, alone, kind = origin_of(source, captured), len(members) == 1, captured.kind
            match = match_member(snapshot, captured.name, origin, alone=alone, kind=kind)
            match = None if name else match
            member = match or find_member(snapshot, name or (None if alone else captured.name))
            if kind != member.kind and (kind, member.kind) != (VOLUME, STREAM):
                raise UsageError(
                    f"{member.name} is a {member.kind} and the source is a {kind}; give --against "
                    "what it is a backup of"
                )
            content = captured.tree if isinstance(captured, CapturedTree) else captured.volume
            if isinstance(content, Tree) and kind == TREE:
                repo.job.begin(member.name, member.size)
                paths = differing_paths(repo, ListingReader(nodes, member), content)
                if (found := affected_paths(snapshot, member, paths)).paths:
                    count = len(found.paths) + found.more_paths
                    where = f"{count:,} path{'s' * (count > 1)}"
                    problems.append(f"{member.name} differs from the source in {where}")
                    yield found
            elif extents := _compare_bytes(nodes, member, content, problems):
                yield Affected(snapshot.key.id, snapshot.record.name, member.name, tuple(extents))


def _compare_bytes(
    nodes: NodeReader, member: Member, source: Volume | Tree, problems: list[str]
) -> list[Extent]:
    repo = nodes.repo
    if isinstance(source, Volume) and member.kind == VOLUME:
        repo.job.begin(member.name, source.data_size())
        with compare(repo, source, MapReader(nodes, member)) as differences:
            runs = (range(number, number + 1) for number, _ in differences)
            extents = list(extents_of(runs, member.block_size, min(member.size, source.size)))
        size = source.size
    else:
        repo.job.begin(member.name, member.size)
        ranges, size = stream_differences(repo, ListingReader(nodes, member), source)
        extents = list(extents_of(ranges, 1, size))
    if differing := sum(extent.length for extent in extents):
        problems.append(f"{member.name} differs from the source in {differing} bytes")
    if size != member.size:
        problems.append(
            f"{member.name} has {member.size} bytes and the source has {size}"
            + ("" if differing else "; up to the smaller size they are equal")
        )
        extents.append(Extent(min(member.size, size), abs(size - member.size)))
    return extents
