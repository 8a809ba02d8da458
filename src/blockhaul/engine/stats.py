"""What a repository holds, from its listing and its snapshots. No map or pack is read."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from blockhaul.engine.catalog import list_snapshots
from blockhaul.repository.repo import Repo


@dataclass(frozen=True)
class Stats:
    repository: str
    format_version: int
    block_size: int
    snapshots: int
    names: int
    bytes_protected: int
    """The sizes of all snapshots, added up."""
    bytes_data: int
    """The same without blocks of zeros."""
    bytes_stored: int
    objects: int
    bytes_by_kind: Mapping[str, int]
    """By the first part of the objects' names: `data`, `meta`, `index` and so on."""


def stats(repo: Repo) -> Stats:
    snapshots = list_snapshots(
        repo, None, lambda _, error: repo.job.warn(f"{error}; run `blockhaul verify`")
    )
    members = [member for snapshot in snapshots for member in snapshot.record.members]
    sizes: Counter[str] = Counter()
    objects = 0
    for found in repo.store.list(""):
        sizes[found.name.partition("/")[0]] += found.size
        objects += 1
    return Stats(
        repository=repo.config.repository.hex(),
        format_version=repo.config.version,
        block_size=repo.config.block_size,
        snapshots=len(snapshots),
        names=len({snapshot.key.tag for snapshot in snapshots}),
        bytes_protected=sum(member.size for member in members),
        bytes_data=sum(member.data_size for member in members),
        bytes_stored=sizes.total(),
        objects=objects,
        bytes_by_kind=dict(sorted(sizes.items())),
    )
