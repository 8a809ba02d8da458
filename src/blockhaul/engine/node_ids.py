"""The ids that a backup of a volume would give the nodes of its map.

A node's id hashes all that lies under it, so it can vouch for a range even if the node is lost.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby

from blockhaul.engine.leaves import Leaf, plan_leaves
from blockhaul.engine.scan import Blocks, scan
from blockhaul.repository.blobs import BLOB_OVERHEAD, BlobId, Ref, hash_blob
from blockhaul.repository.keyring import PackId
from blockhaul.repository.maps import FANOUT_BITS, LEAF, SLOT_MASK, encode_node
from blockhaul.repository.repo import Repo
from blockhaul.volumes.base import Volume

_NOWHERE = (PackId(bytes(32)), 0, 0, BLOB_OVERHEAD)  # an id leaves locations out

_Ids = Iterable[tuple[int, BlobId]]


def node_ids(
    repo: Repo,
    volume: Volume,
    block_size: int,
    level: int,
    runs: Sequence[range],
    *,
    skip_holes: bool,
) -> dict[int, BlobId]:
    """By number, of the nodes of a level that cover `runs` of blocks. It reads all of those."""
    block_key, node_key = repo.keyring.hash_key("block"), repo.keyring.hash_key("node")

    def raised(level: int, ids: _Ids) -> Iterator[tuple[int, BlobId]]:
        for parent, group in groupby(ids, lambda each: each[0] >> FANOUT_BITS):
            children = {number & SLOT_MASK: Ref(each, *_NOWHERE) for number, each in group}
            yield parent, encode_node(node_key, level, children)[0]

    def work(_: list[Leaf], blocks: Blocks) -> _Ids:
        return list(raised(LEAF, ((n, hash_blob(block_key, block)) for n, block in blocks)))

    leaves = plan_leaves(volume, block_size, runs, None, skip_holes=skip_holes)
    with scan(repo.job, volume, block_size, leaves, work) as units:
        ids: _Ids = chain.from_iterable(units)
        for each in range(LEAF + 1, level + 1):
            ids = raised(each, ids)
        return dict(ids)
