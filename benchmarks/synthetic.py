"""A repository with the metadata of millions of blocks, made without hashing their data."""

import os
import random
import time
from pathlib import Path

from benchmarks.tools import PASSWORD
from blockhaul import Password, RetryPolicy
from blockhaul.repository.blobs import BLOB_OVERHEAD, Ref
from blockhaul.repository.index_files import write_index
from blockhaul.repository.leases import take_lease
from blockhaul.repository.map_writer import MapWriter
from blockhaul.repository.maps import FANOUT, root_id, top_level
from blockhaul.repository.marks import Mark, put_mark
from blockhaul.repository.pack_writer import PackWriter
from blockhaul.repository.packs import pack_name
from blockhaul.repository.repo import open_repo
from blockhaul.repository.snapshots import Member, SnapshotRecord
from blockhaul.runtime.buffers import MIB, BufferPool
from blockhaul.runtime.job import Job
from blockhaul.runtime.pool import Pool
from blockhaul.stores.directory import DirectoryStore

VOLUMES = 10


def fill(directory: Path, blocks: int, snapshots_each: int) -> None:
    """Ten volumes share the blocks out. The snapshots of the first are forgotten."""
    secret = Password(PASSWORD)
    repo = open_repo(DirectoryStore(directory), RetryPolicy(), Job(), lambda: secret)
    for number in range(VOLUMES if blocks else 0):
        name = f"volume {number}"
        member = _volume(repo, directory, name, blocks // VOLUMES // FANOUT)
        for _ in range(snapshots_each):
            with take_lease(repo, name, time.time_ns(), None) as lease:
                lease.commit(SnapshotRecord(name, "host", name, [], None, [member], {}, b""))
            if number == 0:
                put_mark(repo, lease.key.id, Mark(), "forgotten")


def _volume(repo, directory: Path, name: str, leaves: int) -> Member:
    block_size, rng = repo.config.block_size, random.Random(name)
    size, length = leaves * FANOUT * block_size, block_size + BLOB_OVERHEAD
    with Pool(repo.job, 2, "upload") as uploads:
        packs = PackWriter(repo, "meta", BufferPool(2 * MIB, 2), uploads)
        writer = MapWriter(
            repo, packs, top_level(size, block_size), None, inherit=False, unusable=()
        )
        unindexed = []
        for leaf in range(leaves):
            pack = rng.randbytes(32)
            refs = [Ref(rng.randbytes(32), pack, n, n * length, length) for n in range(FANOUT)]
            path = directory / pack_name("data", pack)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            os.truncate(path, FANOUT * length)
            writer.set_leaf(leaf, dict(enumerate(refs)), None)
            unindexed += refs
            if len(unindexed) >= 1 << 15 or leaf == leaves - 1:
                write_index(repo, 0, repo.name_tag(name), unindexed)
                unindexed = []
        top = writer.finish()
        packs.finish()
    root = root_id(repo.keyring, size, block_size, top)
    return Member("disk", "volume", size, block_size, leaves * FANOUT, root, top, None)
