"""The repository's objects as a faulty writer would leave them: wrong, but properly sealed.

Each input takes its place in a copy of a frozen repository, and then the jobs that read it run.
"""

import contextlib
import functools
import io
import os
import tempfile
from datetime import UTC, datetime
from itertools import islice

import msgspec
import zstandard

from blockhaul import BlockhaulError, Budget, DamageError, KeyFile, Repository, StreamSource
from blockhaul.repository import blobs, listings, maps, packs
from blockhaul.repository.config import SealedConfig, decode_config
from blockhaul.repository.index_files import list_index
from blockhaul.repository.index_sample import IndexSample
from blockhaul.repository.keys import read_key
from blockhaul.repository.locks import recorded_date
from blockhaul.repository.map_reader import NodeReader
from blockhaul.repository.marks import read_mark
from blockhaul.repository.repo import open_repo
from blockhaul.repository.sealing import Sealer, decode, derive, enclose
from blockhaul.repository.snapshots import SnapshotRecord, read_snapshot, snapshot_keys
from blockhaul.runtime.buffers import KIB, MIB
from blockhaul.runtime.job import Job
from tests.fuzz.registry import HERE, each_of, scratch, target
from tests.support.rig import NO_RETRIES
from tests.support.stores import MemoryStore
from tests.support.volumes import PlainSource, SparseVolume

FROZEN = HERE.parent / "format/frozen"
VOLUMES, FILES, PRUNED = "1", "1-files", "1-pruned"
NEW_PACK = b"\xee" * 32
BUDGET = {"budget": Budget(cpus=1, memory=128 * MIB)}
# A blob may have 4 MiB, and a few are open at once.
job_target = functools.partial(target, slow=True, rounds=3, memory=32 * MIB)
encode = msgspec.msgpack.encode


@functools.cache
def _frozen(which):
    root = FROZEN / which / "repository"
    files = (path for path in root.rglob("*") if path.is_file())
    objects = {str(path.relative_to(root)): path.read_bytes() for path in files}
    return objects, KeyFile(FROZEN / which / "full.key")


class Copy:
    def __init__(self, which):
        objects, self.secret = _frozen(which)
        self.store = MemoryStore()
        self.store.objects.update(objects)
        self.inside = open_repo(self.store, NO_RETRIES, Job(), lambda: self.secret)
        self.keyring = self.inside.keyring

    def name(self, prefix):
        """Of the largest such object."""
        return max(self.store.names(prefix), key=lambda name: len(self.store.objects[name]))

    def plain(self, name):
        return self.inside.sealer.open(name, self.store.get(name))

    def seal(self, name, plain):
        self.store.put(name, self.inside.sealer.seal(name, plain))

    def open(self):
        return Repository.open(self.store, self.secret, retry=NO_RETRIES)

    def snapshot(self, kind):
        found = filter(None, (read_snapshot(self.inside, k) for k in snapshot_keys(self.inside)))
        kept = (each for each in found if read_mark(self.inside, each.key.id).state != "forgotten")
        return next(each for each in kept if each.record.members[0].kind == kind)

    def node(self, ref):
        nodes, found = NodeReader(self.inside), []
        nodes.packs.fetch([ref], lambda *blob: found.append(bytes(nodes.plain(*blob))))
        return found[0]

    def add_node(self, node_id, plain):
        sealed = memoryview(bytearray(len(plain) + blobs.BLOB_OVERHEAD))
        cipher = self.keyring.pack_cipher("meta", NEW_PACK)
        blobs.seal_blob(cipher, bytes(12), node_id, blobs.RAW, plain, sealed)
        entry = packs.TableEntry(0, packs.NODE, node_id, 0, len(sealed))
        packs.put_generation(self.inside, packs.pack_name("meta", NEW_PACK), [(entry, sealed)])
        return blobs.Ref(node_id, NEW_PACK, 0, 0, len(sealed))

    def put_snapshot(self, key, record):
        """With the roots that its members' fields call for."""

        def rooted(member):
            root = listings.listing_root_id(self.keyring, member.kind, member.top)
            if member.kind == "volume":
                root = maps.root_id(self.keyring, member.size, member.block_size, member.top)
            return msgspec.structs.replace(member, root=root)

        members = list(map(rooted, record.members))
        self.seal(key.object_name, encode(msgspec.structs.replace(record, members=members)))

    def put_member(self, snapshot, **fields):
        member = msgspec.structs.replace(snapshot.record.members[0], **fields)
        self.put_snapshot(snapshot.key, msgspec.structs.replace(snapshot.record, members=[member]))


class Short(io.BytesIO):
    """A sparse file of any size is sound, and must not be written out."""

    def write(self, data):
        if self.tell() + len(data) > MIB:
            raise BlockhaulError("that is enough")
        return super().write(data)


def verify(repo):
    if problems := repo.verify(read_data=True, **BUDGET).problems:
        raise DamageError(problems[0])


def back_up(repo, name="disk"):
    repo.backup(PlainSource(SparseVolume(64 * KIB, {0: b"new"}), name), name=name, **BUDGET)


def prune(repo):
    repo.prune(grace=0, max_unused=0, dead_after=0, exclusive=True, **BUDGET)


def use_volume(repo, snapshot):
    def restore():
        volume = repo.volume(snapshot.key.id)
        list(islice(volume.extents(0, volume.size), 1000))
        volume.read_into(memoryview(bytearray(min(volume.size, 40 * KIB))), 0)
        repo.restore(snapshot.key.id, SparseVolume(volume.size), overwrite=True, **BUDGET)

    each_of(restore, lambda: back_up(repo, snapshot.record.name), lambda: verify(repo))


def use_tree(repo, snapshot):
    def to_stream():
        with contextlib.suppress(BlockhaulError):
            repo.restore(snapshot.key.id, Short(), **BUDGET)

    def to_directory():
        with tempfile.TemporaryDirectory(dir=scratch()) as folder:
            repo.restore(snapshot.key.id, os.path.join(folder, "out"), **BUDGET)

    each_of(
        lambda: list(repo.files(snapshot.key.id, recursive=True)),
        to_stream,
        to_directory,
        lambda: verify(repo),
    )


# Objects that are not sealed


@target(lambda: [_frozen(VOLUMES)[0]["config"][10:-32]], slow=True)
def config_envelope(data):
    copy = Copy(VOLUMES)
    copy.store.put("config", enclose(msgspec.Raw(data)) if data else b"")
    open_repo(copy.store, NO_RETRIES, Job(), lambda: copy.secret)


@target(lambda: [_frozen(FILES)[0][Copy(FILES).name("keys/")][10:-32]], slow=True)
def key_envelope(data):
    copy = Copy(FILES)
    copy.store.put(copy.name("keys/"), enclose(msgspec.Raw(data)) if data else b"")
    copy.open().keys()


# Records


def config_seeds():
    outer = decode_config((copy := Copy(FILES)).store.get("config"))
    return [copy.inside.sealer.open("config", outer.sealed)]


@job_target(config_seeds)
def config(data):
    copy = Copy(FILES)
    sealed = copy.inside.sealer.seal("config", data)
    copy.store.put("config", enclose(SealedConfig(1, copy.inside.config.repository, sealed)))
    repo = copy.open()
    each_of(lambda: back_up(repo), repo.stats, lambda: verify(repo))


def key_seeds():
    key = read_key((copy := Copy(FILES)).store, copy.inside.key_id)
    info = copy.inside.sealer.open(copy.name("keys/"), key.info)
    return [encode([copy.keyring, msgspec.Raw(info)])]


@job_target(key_seeds)
def keyring(data):
    ring, info = decode("the input", data, tuple[msgspec.Raw, msgspec.Raw])
    name, key = (copy := Copy(FILES)).name("keys/"), read_key(copy.store, copy.inside.key_id)
    wrapping = derive("key file", key.salt + copy.secret.material)
    ring = Sealer(wrapping, copy.inside.config.repository).seal(name, bytes(ring))
    info = copy.inside.sealer.seal(name, bytes(info))
    copy.store.put(name, enclose(msgspec.structs.replace(key, keyring=ring, info=info)))
    repo = copy.open()
    each_of(repo.keys, lambda: back_up(repo))


def snapshot_seeds(which, kind):
    return lambda: [encode(Copy(which).snapshot(kind).record)]


def with_snapshot(which, kind, data):
    snapshot = (copy := Copy(which)).snapshot(kind)
    try:
        copy.put_snapshot(snapshot.key, decode("the input", data, SnapshotRecord))
    except DamageError:
        copy.seal(snapshot.key.object_name, data)
    return copy.open(), snapshot


@job_target(snapshot_seeds(PRUNED, "volume"))
def volume_snapshot(data):
    repo, snapshot = with_snapshot(PRUNED, "volume", data)
    each_of(repo.snapshots, repo.stats, lambda: use_volume(repo, snapshot), lambda: prune(repo))


@job_target(snapshot_seeds(FILES, "tree"))
def tree_snapshot(data):
    repo, snapshot = with_snapshot(FILES, "tree", data)
    stream = StreamSource(io.BytesIO(b"new"))
    each_of(
        repo.snapshots,
        lambda: use_tree(repo, snapshot),
        lambda: repo.backup(stream, name=snapshot.record.name, **BUDGET),
    )


def record_target(name, prefix, *steps, drop=(), seeds=None):
    """For a kind of record. With no `seeds`, the pruned repository has some."""

    def run(data):
        copy = Copy(PRUNED)
        for each in drop:
            copy.store.delete(copy.name(each))
        copy.seal(prefix if seeds else copy.name(prefix), data)
        repo = copy.open()
        each_of(repo.snapshots, *(functools.partial(step, repo) for step in steps))

    def own_seeds():
        return [(copy := Copy(PRUNED)).plain(copy.name(prefix))]

    job_target(seeds or own_seeds, name=name)(run)


def damage_seeds():
    pack = bytes.fromhex(Copy(PRUNED).name("data/")[8:72])
    record = {"packs": [pack], "blobs": [[pack, 0]], "spared": {pack: [1]}, "time": 1 << 60}
    return [encode(record | {"replaces": ["checks/damage/" + "b" * 32]})]


def verify_part(repo):
    repo.verify(read_data="1/3", **BUDGET)
    repo.snapshots()


def proof_seeds():
    snapshot = Copy(PRUNED).snapshot("volume").key.id
    proof = [1 << 60, 1 << 59, False, {3: [1 << 59, b"\2"]}]
    return [encode({"proofs": {snapshot: proof}, "whole": True})]


@target(encode({"until": 1 << 31}), slow=True)
def lock_record(data):
    (copy := Copy(PRUNED)).seal("locks/002147483648", data)
    if (until := recorded_date(copy.store, copy.inside.sealer)) is not None:
        datetime.fromtimestamp(until, UTC)  # as `snapshots` and `verify` show it


PRUNE = "prunes/9999999998/"
record_target("lease", "leases/", prune)
record_target("mark", "marks/", verify_part, prune)
record_target("prune-plan", PRUNE + "plan", back_up, prune, drop=[PRUNE + "done"])
record_target("prune-verdict", PRUNE + "verdict", back_up, prune, drop=[PRUNE + "done"])
record_target("proofs", "checks/proofs/9999999990", verify_part, prune, seeds=proof_seeds)
record_target(
    "damage", "checks/damage/" + "a" * 32, back_up, verify_part, prune, seeds=damage_seeds
)


@job_target(lambda: list({n[:3]: n for n in sorted(_frozen(PRUNED)[0]) if "/" in n}.values()))
def object_name(data):
    """A sound object under another name, whose numbers are then believed."""
    name, copy = data.decode(errors="replace"), Copy(PRUNED)
    for model in copy.store.names(name.partition("/")[0] + "/")[-1:]:
        if name not in copy.store.objects:
            copy.store.put(name, copy.store.get(model))
            with contextlib.suppress(DamageError):
                copy.seal(name, copy.plain(model))
    repo = copy.open()
    each_of(repo.snapshots, lambda: verify(repo), lambda: back_up(repo), lambda: prune(repo))


# Packs, and what is in them


def table_of(copy):
    stored = copy.store.get(name := copy.name("meta/"))
    start = len(stored) - 4 - int.from_bytes(stored[-4:])
    return name, stored[:start], copy.inside.sealer.open(name, stored[start:-4])


@job_target(lambda: [table_of(Copy(PRUNED))[2]])
def pack_table(data):
    name, content, _ = table_of(copy := Copy(PRUNED))
    sealed = copy.inside.sealer.seal(name, data)
    copy.store.put(name, content + sealed + len(sealed).to_bytes(4))
    repo = copy.open()
    each_of(lambda: verify(repo), lambda: repo.repair(**BUDGET), lambda: prune(repo))


@target(blobs.RAW + b"text", blobs.ZSTD + zstandard.compress(b"text " * 800))
def blob(data):
    codec, payload = data[:1] or blobs.RAW, data[1:]
    cipher, out = blobs.AESGCM(bytes(32)), memoryview(bytearray(4 * KIB))
    sealed = memoryview(bytearray(len(payload) + blobs.BLOB_OVERHEAD))
    blobs.seal_blob(cipher, bytes(12), NEW_PACK, codec, payload, sealed)
    length = blobs.BlobOpener().open(cipher, NEW_PACK, sealed, out)
    assert codec != blobs.RAW or out[:length] == payload


def top_seeds(which, kind):
    return lambda: [(copy := Copy(which)).node(copy.snapshot(kind).record.members[0].top)]


@job_target(top_seeds(PRUNED, "volume"), rounds=4)
def map_node(data):
    snapshot, node_id = (copy := Copy(PRUNED)).snapshot("volume"), NEW_PACK
    key = copy.keyring.hash_key("node")
    with contextlib.suppress(DamageError):
        node = decode("the input", data, maps._StoredNode)
        node_id, plain = maps.encode_node(key, node.level, node.children)
        assert maps.decode_node(key, node_id, plain) == (node.level, node.children)
    copy.put_member(snapshot, top=copy.add_node(node_id, data))
    repo = copy.open()
    each_of(lambda: use_volume(repo, snapshot), lambda: prune(repo))


def listing_seeds():
    """The top of a tree, and a leaf with each kind of entry."""
    member = (copy := Copy(FILES)).snapshot("tree").record.members[0]
    chunk = next(
        chunk
        for entry in listings_of(copy, member.top)
        for chunk in entry.chunks
        if chunk.ref and chunk.size < 16 * KIB
    )

    def entry(path, mode, size=0, target=b"", device=0, link=None, chunks=()):
        facts = os.getuid(), os.getgid(), 1 << 60, size, target, device
        return listings.Entry(path, mode, *facts, {b"user.a": b"b"}, link, chunks)

    chunks = chunk, listings.Chunk(9, None)
    entries = [
        entry(b"", 0o40755),
        entry(b"a", 0o40755),
        entry(b"a/file", 0o100644, chunk.size + 9, link=b"a/file", chunks=chunks),
        entry(b"a/same", 0o100644, chunk.size + 9, link=b"a/file", chunks=chunks),
        entry(b"link", 0o120777, target=b"a/file"),
        entry(b"null", 0o20600, device=os.makedev(1, 3)),
    ]
    return [copy.node(member.top), encode(listings.ListingNode(1, entries=entries))]


def listings_of(copy, ref):
    node = decode("", copy.node(ref), listings.ListingNode)
    return [*node.entries, *(e for child in node.children for e in listings_of(copy, child.ref))]


@job_target(listing_seeds, rounds=4)
def listing_node(data):
    snapshot, node_id, level = (copy := Copy(FILES)).snapshot("tree"), NEW_PACK, 1
    with contextlib.suppress(DamageError, msgspec.DecodeError):
        level = decode("the input", data, listings.ListingNode).level
        node_id = listings.listing_node_id(copy.keyring.hash_key("listing"), data)
    copy.put_member(snapshot, top=copy.add_node(node_id, data), level=level)
    use_tree(copy.open(), snapshot)


def largest_index(copy):
    return max((file for file, _ in list_index(copy.inside)), key=lambda file: file.count)


def index_seeds():
    file = largest_index(copy := Copy(PRUNED))
    [(origin, rows)] = file.read_rows(copy.inside, range(1))
    return [file.read_hints(copy.inside, range(1)) + origin + rows]


@job_target(index_seeds, rounds=4)
def index_file(data):
    file = largest_index(copy := Copy(PRUNED))
    cut, sealer = file.count * 8, copy.inside.sealer
    data = data.ljust(cut + 16 + file.count * 76, b"\0")[: cut + 16 + file.count * 76]
    hints = sealer.seal(f"{file.name}#hints0", data[:cut])
    copy.store.put(file.name, hints + sealer.seal(f"{file.name}#table0", data[cut:]))
    (sample := IndexSample(copy.inside, MIB)).load([file])
    for start in range(0, cut, 8):
        for ref, _ in sample.find(data[start : start + 6] + bytes(26)):
            msgspec.msgpack.decode(encode(ref), type=blobs.Ref)
    for start in range(cut + 16, len(data), 76):
        for ref, _ in sample.find(data[start : start + 32]):
            msgspec.msgpack.decode(encode(ref), type=blobs.Ref)  # a backup would put it in a map
    repo = copy.open()
    each_of(lambda: verify(repo), lambda: prune(repo))
