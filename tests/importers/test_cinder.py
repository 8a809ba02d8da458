import hashlib
import json
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from blockhaul.importers.base import UnsupportedError
from blockhaul.importers.cinder import archive as cinder_archive
from blockhaul.importers.cinder import chunks, open_cinder
from blockhaul.runtime.buffers import MIB
from blockhaul.runtime.errors import DamageError, NoRepositoryError, TransientStoreError
from blockhaul.stores.directory import DirectoryStore
from blockhaul.stores.location import open_store
from tests.importers.cinder_backups import COMPRESSORS, edit_first_chunk, write_backup
from tests.support.archives import extract
from tests.support.stores import FaultyStore, MemoryStore

SAMPLE = Path(__file__).parent / "samples" / "cinder" / "chunked.tar.gz"
DATA = random.Random(0).randbytes(3000) * 4


def image(archive, snapshot):
    root = archive.root(snapshot)
    data, end = bytearray(root.size), 0
    pieces = list(archive.pieces(root))
    for piece, part in zip(pieces, archive.read(pieces), strict=True):
        assert end <= piece.offset < piece.offset + len(part) <= root.size
        assert len(part) == piece.length
        end = piece.offset + piece.length
        data[piece.offset : end] = part
    return bytes(data)


def images(store):
    archive = open_cinder(store)
    return [image(archive, snapshot) for snapshot in archive.snapshots(pytest.fail)]


def listing(store):
    damage = []
    ids = [snapshot.id for snapshot in open_cinder(store).snapshots(damage.append)]
    return ids, "\n".join(map(str, damage))


@pytest.mark.parametrize("compression", ["none", "zlib", "zstd"])
def test_backups_by_real_cinder_read_to_the_same_bytes(tmp_path, compression):
    extract(SAMPLE, tmp_path)
    index = json.loads((tmp_path / "index.json").read_text())
    store = FaultyStore(DirectoryStore(tmp_path / compression / "store"))
    archive = open_cinder(store)
    snapshots = archive.snapshots(pytest.fail)
    for kind, snapshot in zip(("full", "incremental"), snapshots, strict=True):
        assert snapshot.id == index["backups"][compression][kind]["id"]
        assert (snapshot.is_volume, snapshot.size) == (True, index["image_bytes"])
        assert hashlib.sha256(image(archive, snapshot)).hexdigest() == index["sha256"][kind]
    assert {verb for verb, _ in store.log} == {"get", "list"}


@pytest.mark.slow
@pytest.mark.parametrize("s3", [False, True])
@pytest.mark.parametrize("compression", COMPRESSORS)
def test_every_layout_and_compressor_is_read(compression, s3):
    store = MemoryStore()
    write_backup(store, 0, {0: DATA * 100, len(DATA) * 100: b"x"}, compression=compression, s3=s3)
    assert images(store) == [DATA * 100 + b"x"]


@pytest.mark.slow
def test_a_bucket_is_read_from_its_top_or_from_one_volume(s3_location):
    store = open_store(s3_location)
    write_backup(store, 0, {0: DATA}, s3=True)
    write_backup(store, 1, {5: b"new"}, parent=0, s3=True, compression="none")
    expected = [DATA, DATA[:5] + b"new" + DATA[8:]]
    assert images(store) == images(open_store(f"{s3_location}/volume_v")) == expected


@pytest.mark.slow
@given(st.lists(st.lists(st.integers(0, 60), unique=True, max_size=8), max_size=5))
def test_a_chain_reads_as_if_replayed_even_where_the_volume_grew(layers):
    store, disk = MemoryStore(), bytearray(DATA[:40])
    write_backup(store, 0, {0: DATA[:25], 25: DATA[25:40]})
    expected = [bytes(disk)]
    for number, cuts in enumerate(map(sorted, layers), 1):
        runs = {}
        for start, end in zip(cuts[::2], cuts[1::2], strict=False):
            disk = disk.ljust(end, b"\0")
            disk[start:end] = runs[start] = DATA[100 * number + start : 100 * number + end]
        write_backup(store, number, runs, parent=number - 1)
        expected.append(bytes(disk))
    assert images(store) == expected


def test_a_snapshot_keeps_its_time_volume_and_name():
    store = MemoryStore()
    write_backup(store, 0, {0: DATA}, created_at="1970-01-01 01:00:02.5+01:00", backup_name="n")
    [snapshot] = open_cinder(store).snapshots(pytest.fail)
    assert (snapshot.time, snapshot.paths, snapshot.tags) == (2_500_000_000, ("v",), ("n",))


@pytest.mark.parametrize("max_in_memory", [MIB, 64 * MIB])
def test_many_threads_fetch_a_large_chunk_once(monkeypatch, max_in_memory):
    monkeypatch.setattr(chunks, "MAX_IN_MEMORY", max_in_memory)
    store, data = FaultyStore(MemoryStore()), DATA * 500 + bytes(3 * MIB) + DATA + bytes(4 * MIB)
    prefix = write_backup(store, 0, {0: data}, compression="none")
    archive = open_cinder(store)
    pieces = list(archive.pieces(archive.root(archive.snapshots(pytest.fail)[0])))
    with ThreadPoolExecutor(4) as pool:
        assert b"".join(pool.map(lambda piece: archive.read([piece])[0], pieces)) == data
    assert len(pieces) > 1
    assert len(store.requests("get", f"{prefix}-")) == 1


@pytest.mark.parametrize("compression", ["none", "zlib", "bz2", "zstd"])
@pytest.mark.parametrize("harm", ["flip", "cut", "empty", "delete", "bomb"])
def test_a_damaged_chunk_is_named(compression, harm):
    store = MemoryStore()
    name = write_backup(store, 0, {0: DATA}, compression=compression) + "-00001"
    {
        "flip": lambda: store.flip(name, 100),
        "cut": lambda: store.put(name, store.get(name)[:500]),
        "empty": lambda: store.put(name, b""),
        "delete": lambda: store.delete(name),
        "bomb": lambda: store.put(name, COMPRESSORS[compression](bytes(2 * MIB))),
    }[harm]()
    with pytest.raises(DamageError, match=name):
        images(store)


@pytest.mark.parametrize("compression", ["none", "zlib", "bz2", "zstd"])
def test_a_failed_request_is_not_damage_and_is_not_remembered(monkeypatch, compression):
    monkeypatch.setattr("blockhaul.importers.cinder.streams._REQUEST_SIZE", 1000)
    store, data = FaultyStore(MemoryStore()), random.Random(1).randbytes(5000)
    name = write_backup(store, 0, {0: data}, compression=compression) + "-00001"
    archive = open_cinder(store)
    [snapshot] = archive.snapshots(pytest.fail)

    def fail_the_second(verb, seen):
        if len(store.requests("get", name)) == 2:
            raise TransientStoreError("lost")

    store.before = fail_the_second
    with pytest.raises(TransientStoreError):
        image(archive, snapshot)
    assert image(archive, snapshot) == data


@pytest.mark.parametrize(
    "edit",
    [{"offset": 1}, {"offset": -1}, {"length": 9}, {"length": "3"}, {"md5": ""}, {"name": "../x"}],
)
def test_malformed_metadata_loses_its_backup_and_the_children_only(edit):
    store = MemoryStore()
    prefix = write_backup(store, 0, {0: b"abc", 3: b"def"})
    write_backup(store, 1, {}, parent=0)
    write_backup(store, 2, {0: DATA})
    edit_first_chunk(store, prefix, **edit)
    ids, damage = listing(store)
    assert ids == ["id2"]
    assert f"{prefix}_metadata" in damage
    assert "id1 builds on id0" in damage


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"version": "2.0.0"}, "version '2.0.0'"),
        ({"created_at": "None"}, "impossible time"),
        ({"objects": []}, "no chunks"),
        ({"parent_id": "id0"}, "loop"),
    ],
)
def test_a_backup_that_cannot_be_read_says_why(fields, message):
    store = MemoryStore()
    write_backup(store, 0, {0: DATA}, **fields)
    ids, damage = listing(store)
    assert not ids
    assert message in damage


def test_a_chain_is_bounded(monkeypatch):
    monkeypatch.setattr(cinder_archive, "MAX_CHAIN_LENGTH", 2)
    store = MemoryStore()
    for number in range(3):
        write_backup(store, number, {0: DATA}, parent=number - 1 if number else None)
    assert listing(store)[0] == ["id0", "id1"]


@pytest.mark.parametrize(
    ("edit", "message"), [({"compression": "lz4"}, "lz4"), ({"length": 1 << 33}, "more than")]
)
def test_an_unsupported_chunk_names_the_feature(edit, message):
    store = MemoryStore()
    edit_first_chunk(store, write_backup(store, 0, {0: DATA}), **edit)
    archive = open_cinder(store)
    piece = next(archive.pieces(archive.root(archive.snapshots(pytest.fail)[0])))
    with pytest.raises(UnsupportedError, match=message):
        archive.read([piece])


def test_a_store_without_a_finished_backup_is_no_repository():
    store = MemoryStore()
    store.delete(write_backup(store, 0, {0: DATA}) + "_metadata")
    with pytest.raises(NoRepositoryError):
        open_cinder(store)
