"""Where a tracked volume may differ from a snapshot, found without reading the volume.

Its tracking says what changed since some backup, and the maps say where that backup differs from
the snapshot.
"""

import heapq
from collections.abc import Iterator

from blockhaul.engine.diff import differing_runs
from blockhaul.engine.runs import merged
from blockhaul.engine.tracking import check_spots, dirty_runs
from blockhaul.repository.leases import newest_parent
from blockhaul.repository.map_reader import MapReader, NodeReader
from blockhaul.repository.prunes import look
from blockhaul.repository.repo import Repo
from blockhaul.repository.snapshots import VOLUME, Member, StoredSnapshot
from blockhaul.runtime.errors import DamageError
from blockhaul.volumes.backend import Target
from blockhaul.volumes.base import Extent, ResizedVolume
from blockhaul.volumes.source import UntrackedError


def suspect_runs(
    repo: Repo, snapshot: StoredSnapshot, wanted: MapReader, target: Target
) -> list[range]:
    """The blocks of `wanted` that the target may not have. UntrackedError if any may not."""
    if target.changes_since is None or target.volume is None:
        raise UntrackedError("the target does not track changes")
    size = wanted.member.size
    reasons = []
    for base, token in _bases(repo, snapshot, wanted, target):
        try:
            changes = [
                Extent(offset, min(length, size - offset))
                for offset, length in target.changes_since(token)
                if offset < size
            ]
            base_map = MapReader(NodeReader(repo), base)
            volume = ResizedVolume(target.volume, size)
            dirty = dirty_runs(volume, base_map, changes)
            check_spots(repo, volume, base_map, dirty)
            runs = heapq.merge(dirty, differing_runs(base_map, wanted), key=lambda run: run.start)
            return list(merged(range(r.start, min(r.stop, wanted.block_count)) for r in runs))
        except (UntrackedError, DamageError) as error:
            reasons.append(str(error))
    raise UntrackedError(reasons[0] if reasons else "no backup of the target has change tracking")


def _bases(
    repo: Repo, snapshot: StoredSnapshot, wanted: MapReader, target: Target
) -> Iterator[tuple[Member, str]]:
    """Members that may be backups of the target, the likeliest first. The target will know."""
    now, tried = look(repo), set()
    tags = [snapshot.key.tag, *([repo.name_tag(target.identity)] if target.identity else [])]
    for each in [*(newest_parent(repo, tag, now) for tag in dict.fromkeys(tags)), snapshot]:
        members = each.record.members if each else []
        for member in sorted(members, key=lambda member: member.name != wanted.member.name):
            fits = (member.kind, member.block_size) == (VOLUME, wanted.block_size)
            if fits and member.token and member.token not in tried:
                tried.add(member.token)
                yield member, member.token
