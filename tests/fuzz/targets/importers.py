"""Other tools' repositories. Each input is sealed as its tool would, and then all is read."""

import base64
import contextlib
import functools
import gzip
import hashlib
import json
import stat
import struct
from itertools import islice
from unittest import mock

import msgspec
import zstandard
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

from blockhaul.importers.catalog import Catalog
from blockhaul.importers.cinder import open_cinder
from blockhaul.importers.kopia import config as kopia_config
from blockhaul.importers.kopia.archive import KopiaArchive
from blockhaul.importers.kopia.blobs import Blobs, find_repository
from blockhaul.importers.kopia.compression import decompress
from blockhaul.importers.kopia.contents import Contents
from blockhaul.importers.kopia.ecc import Ecc
from blockhaul.importers.kopia.index import Index
from blockhaul.importers.kopia.index_blobs import choose_by_epoch, choose_legacy
from blockhaul.importers.kopia.keys import Keys, derive
from blockhaul.importers.restic import keys as restic_keys
from blockhaul.importers.restic.archive import ResticArchive
from blockhaul.importers.restic.encoding import Key
from blockhaul.importers.restic.files import LAYOUTS, Files
from blockhaul.importers.walk import walk
from blockhaul.runtime.buffers import MIB
from blockhaul.runtime.errors import DamageError
from tests.fuzz.registry import target
from tests.importers import cinder_backups, kopia_writer
from tests.importers.kopia_writer import AES, MASTER, SALT, SECRET, TIME, Writer
from tests.importers.restic_repositories import add, seal
from tests.support.stores import MemoryStore

# A request is for at most 32 MiB, unless the store has shown that the object is longer.
archive_target = functools.partial(target, memory=48 * MIB, slow=True, rounds=40)
CONTENT = b"words " * 20


def text(data):
    return base64.b64encode(data).decode()


def read_all(tool, archive):
    catalog = Catalog(tool, archive)
    catalog.listing(None)
    for snapshot in catalog.snapshots:
        for _, node in islice(walk(archive, archive.root(snapshot), lambda *_: None), 100):
            for piece in islice(archive.pieces(node), 100) if stat.S_ISREG(node.mode) else ():
                assert 0 <= piece.offset <= node.size - piece.length
                assert [len(part) for part in archive.read([piece])] == [piece.length]
    if catalog.damage or not catalog.snapshots:
        raise DamageError(f"a snapshot is unreadable: {catalog.damage}")


# restic

KEY, PACK = Key(b"c" * 32, b"k" * 16, b"r" * 16), "ab" * 32


def id_of(data):
    return hashlib.sha256(data).hexdigest()


FILE = {
    "name": r"caf\xe9\u00e9\101\n",
    "type": "file",
    "mode": 420,
    "mtime": TIME,
    "uid": 1,
    "gid": 2,
}
FILE |= {"inode": 5, "device_id": 6, "size": 120, "links": 2, "content": [id_of(CONTENT)]}
FILE |= {"extended_attributes": [{"name": "user.a", "value": "Yg=="}]}
LINK = {"name": "link", "type": "symlink", "linktarget": "a", "linktarget_raw": "/w=="}
EMPTY = b'{"nodes":[]}'
TREE = {"nodes": [FILE, LINK, {"name": "d", "type": "dir", "subtree": id_of(EMPTY)}]}


def restic_parts(tree=None):
    """The documents of a repository, and its blobs as they are stored."""
    tree = json.dumps(TREE).encode() if tree is None else tree
    pack, header, blobs = b"", b"", []
    for plain in CONTENT, EMPTY, tree:
        sealed = seal(KEY, zstandard.compress(plain))
        place = {"offset": len(pack), "length": len(sealed), "uncompressed_length": len(plain)}
        blobs.append({"id": id_of(plain), "type": "data", **place})
        header += struct.pack("<BII32s", 2, len(sealed), len(plain), bytes.fromhex(id_of(plain)))
        pack += sealed
    snapshot = {"time": TIME, "tree": id_of(tree), "paths": ["/a"], "hostname": "h", "tags": ["t"]}
    snapshot |= {"summary": {"total_bytes_processed": 120}}
    index = {"packs": [{"id": PACK, "blobs": blobs}]}
    documents = {"snapshot": json.dumps(snapshot).encode(), "index": json.dumps(index).encode()}
    return documents | {"tree": tree, "header": header, "pack": pack}


def restic_target(part):
    def run(data):
        parts, store = restic_parts(data if part == "tree" else None) | {part: data}, MemoryStore()
        header = seal(KEY, parts["header"])
        store.put(f"data/ab/{PACK}", parts["pack"] + header + len(header).to_bytes(4, "little"))
        add(store, "snapshots/", seal(KEY, parts["snapshot"]))
        if part != "header":  # which is read only for what no index lists
            add(store, "index/", seal(KEY, parts["index"]))
        read_all("restic", ResticArchive(Files(store, LAYOUTS[0], KEY, "id")))

    archive_target(lambda: [restic_parts()[part]], name=f"restic-{part}")(run)


for each in "snapshot", "index", "tree", "header":
    restic_target(each)

KEY_FILE = {"kdf": "scrypt", "N": 2, "r": 1, "p": 1, "salt": text(SALT)}
MASTER_KEY = {"mac": {"k": text(KEY.mac_k), "r": text(KEY.mac_r)}, "encrypt": text(KEY.cipher)}


def parts_in(data):
    """The three documents of an input that is a JSON list."""
    try:
        first, second, third = map(bytes, msgspec.json.decode(data, type=list[msgspec.Raw]))
    except (ValueError, RecursionError):
        return data, data, data
    return first, second, third


@target(json.dumps([KEY_FILE, MASTER_KEY, {"version": 2, "id": PACK}]))
def restic_key(data):
    (file, master, config), store = parts_in(data), MemoryStore()
    derived = Scrypt(SALT, 64, 2, 1, 1).derive(b"password")
    sealed = seal(Key(derived[:32], derived[32:48], derived[48:]), master)
    add(store, "keys/", file[:-1] + b', "data": "%b"}' % text(sealed).encode())
    store.put("config", seal(KEY, config))
    with mock.patch.object(restic_keys, "_MAX_WORK", 1 << 10):  # the real limit takes seconds
        restic_keys.unlock(store, lambda: "password")


# Kopia

KOPIA_KEYS = Keys("BLAKE2B-256-128", SECRET, AES, MASTER, None)


def kopia_parts(**given):
    """Its store and its documents. Those that are `given` take the place of its own."""
    writer, parts = Writer(), {}

    def part(name, document):
        parts[name] = given.get(name, json.dumps(document).encode())
        return parts[name]

    leaf = writer.content(CONTENT)
    packed = "Z" + writer.content((0x1000).to_bytes(4) + gzip.compress(CONTENT, mtime=0))
    entries = [{"s": 0, "l": 120, "o": leaf}, {"s": 120, "l": 120, "o": packed}]
    table = writer.content(part("table", {"stream": "kopia:indirect", "entries": entries}), "x")
    file = {"name": "/a", "type": "f", "mode": "0644", "size": 240, "mtime": TIME, "uid": 1}
    entries = [file | {"obj": f"I{table}"}, {"name": "b", "type": "s", "obj": leaf}]
    listing = part("directory", {"stream": "kopia:directory", "entries": entries})
    root = {"name": "/a", "type": "d", "obj": writer.content(listing, "k"), "summ": {"size": 240}}
    data = {"source": {"host": "h", "path": "/p"}, "startTime": TIME, "rootEntry": root}
    record = {"id": "one", "modified": TIME, "labels": {"type": "snapshot"}}
    record["data"] = data | {"tags": {"tag:a": "b", "bdev-source-size": "200"}}
    writer.content(gzip.compress(part("manifest", {"entries": [record]}), mtime=0), "m")
    parts["index"] = given.get("index", writer.flush())
    return writer.memory, parts


def kopia_target(part):
    def run(data):
        store, parts = kopia_parts(**{part: data})
        (index := Index(16)).add(parts["index"], "the index")
        read_all("kopia", KopiaArchive("id", Contents(Blobs(store, None), KOPIA_KEYS, index)))

    def seeds():
        yield (seed := kopia_parts()[1][part])
        if part == "directory":  # with the file alone, it is a volume of Velero's
            listing = json.loads(seed)
            yield json.dumps(listing | {"entries": listing["entries"][:1]})

    archive_target(seeds, name=f"kopia-{part}")(run)


for each in "manifest", "directory", "table", "index":
    kopia_target(each)


def version_1_index():
    record = struct.pack(">HIxBIII", 0, 5, 2, 45, 9, 120)
    return [struct.pack(">BBHI", 1, 17, 20, 1) + b"m" * 17 + record + b"q1"]


@target(lambda: [*version_1_index(), kopia_parts()[1]["index"]], rounds=200)
def kopia_index_records(data):
    (index := Index(16)).add(data, "the index")
    assert all("/" not in index.find(key).pack for key in index.manifests())


DESCRIPTION = {"uniqueID": text(SALT), "keyAlgo": "plain", "encryption": "AES256_GCM"}
FORMAT = Writer(ecc="REED-SOLOMON-CRC32", eccOverheadPercent=2).format
FORMAT |= {"requiredFeatures": [{"feature": "index-v2", "ifNotUnderstood": {"warn": False}}]}
SHARDS = {
    "default": [1, 3],
    "maxNonShardedLength": 20,
    "overrides": [{"prefix": "q", "shards": [2]}],
}


@target(json.dumps([DESCRIPTION, {"format": FORMAT}, SHARDS]), rounds=60)
def kopia_repository(data):
    (description, secrets, shards), store = parts_in(data), MemoryStore()
    cipher = AESGCM(derive(MASTER, SALT, b"AES"))
    sealed = bytes(12) + cipher.encrypt(bytes(12), secrets, derive(MASTER, SALT, b"CHECKSUM"))
    description = description[:-1] + b', "encryptedBlockFormat": "%b"}' % text(sealed).encode()
    store.put(".shards", shards)
    store.put("kopia.repository.f", description)
    blobs, description = find_repository(store)
    assert blobs.name("q" * 33).replace("/", "") == "q" * 33 + ".f"
    with mock.patch.dict(kopia_config._DERIVATIONS, {"plain": lambda *_: MASTER}, clear=True):
        keys = kopia_config.unlock(description, lambda: "password").keys
    with contextlib.suppress(DamageError):
        keys.decrypt(memoryview(bytes(4000)), keys.hash(b""), "a content")


# Literals, a copy with each width of distance, and repeats with two widths of length.
S2_BLOCK = (
    b"\xa2\x02\x04ab\x01\x02\x0e\x02\x00\x0f\x02\x00\x00\x00\x09\x00\x15\x00\x02\x19\x00\x00\x00"
)


@target(
    *(kind.to_bytes(4) + pack(CONTENT) for kind, pack in kopia_writer.COMPRESSORS.items()),
    (0x1200).to_bytes(4) + b"\0" + (len(S2_BLOCK) + 4).to_bytes(3, "little") + bytes(4) + S2_BLOCK,
    rounds=100,
    memory=16 * MIB,  # a block of S2 or LZ4 may have 4 MiB
)
def kopia_compression(data):
    assert len(decompress(data, 300, "a content")) <= 300


@target(*(kopia_writer.add_parity(CONTENT * count, 10) for count in (1, 20)))
def kopia_parity(data):
    assert len(Ecc("REED-SOLOMON-CRC32", 10).strip(memoryview(data))) <= len(data)


HASH = "ab" * 16
NAMES = [
    "xe7",
    f"xr0_1_{HASH}-s1-c1",
    f"xs4_{HASH}-s1-c1",
    f"xn5_{HASH}-s1-c1",
    f"n{HASH}",
    f"m{HASH}",
]
LOG = {"inputMetadata": [{"id": f"n{HASH}"}], "outputMetadata": []}


@target(" ".join(NAMES) + "\n" + json.dumps(LOG), rounds=60)
def kopia_index_names(data):
    line, _, log = data.partition(b"\n")
    names = line.decode(errors="replace").split()
    assert {*choose_by_epoch(names), *choose_legacy(names, lambda name: log)} <= set(names)


# Cinder


def cinder_store(compression="zlib"):
    store = MemoryStore()
    cinder_backups.write_backup(store, 0, {0: CONTENT, 120: CONTENT})
    runs = {10: CONTENT, 230: CONTENT}
    return store, cinder_backups.write_backup(store, 1, runs, parent=0, compression=compression)


@archive_target(lambda: [(made := cinder_store())[0].get(f"{made[1]}_metadata")])
def cinder_metadata(data):
    store, prefix = cinder_store()
    store.put(f"{prefix}_metadata", data)
    read_all("cinder", open_cinder(store))


KINDS = "none", "zlib", "bz2", "zstd"


@archive_target(
    *(bytes([n]) + cinder_backups.COMPRESSORS[kind](CONTENT) for n, kind in enumerate(KINDS))
)
def cinder_chunk(data):
    store, prefix = cinder_store(KINDS[sum(data[:1]) % len(KINDS)])
    store.put(f"{prefix}-00001", data[1:])
    read_all("cinder", open_cinder(store))
