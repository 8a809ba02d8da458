"""What a tree or a stream can be made of again, when a node of its listing is lost."""

from collections.abc import Iterator
from typing import NamedTuple

from blockhaul.engine.files.copy_reads import pieces_to_read
from blockhaul.engine.files.stored import SnapshotTree
from blockhaul.engine.repair.donors import Donors
from blockhaul.engine.thaw import needs_thawing
from blockhaul.repository.map_reader import NodeReader
from blockhaul.repository.snapshots import Member, StoredSnapshot
from blockhaul.runtime.job import Job
from blockhaul.runtime.pool import Pool
from blockhaul.trees.base import Tree
from blockhaul.volumes.source import CapturedTree


class StoredTree(NamedTuple):
    """Trusted for its root, or as a twin: another repository cuts files elsewhere."""

    nodes: NodeReader
    member: Member

    def captured(self, model: Member, donors: Donors, pool: Pool) -> CapturedTree:
        if needs_thawing(repo := self.nodes.repo):
            pieces = pieces_to_read(self.nodes, self.member, None)
            donors.thaw_packs(repo, {piece.ref.pack for piece in pieces})
        return CapturedTree(model.name, SnapshotTree(self.nodes, self.member, pool), model.token)


class SourceTree(NamedTuple):
    """Trusted only if its backup comes out with the same root."""

    tree: Tree

    def captured(self, model: Member, donors: Donors, pool: Pool) -> CapturedTree:
        return CapturedTree(model.name, self.tree, model.token, root=model.root)


Stock = StoredTree | SourceTree


def stocks(donors: Donors, snapshot: StoredSnapshot, member: Member, job: Job) -> Iterator[Stock]:
    """The likeliest first."""
    for nodes, twin in donors.twins_of(snapshot, member):
        yield StoredTree(nodes, twin)
    for tree in donors.trees_for(member):
        with donors.trying():
            if _may_fit(tree, member, job):
                yield SourceTree(tree)


def _may_fit(tree: Tree, member: Member, job: Job) -> bool:
    """It opens no file."""
    entries = size = 0
    for item in tree.walk(job, lambda path, cause: None):
        entries, size = entries + 1, size + item.size
    return (entries, size) == (member.entries, member.size)
