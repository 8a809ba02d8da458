"""What the samples lack, in repositories that the tests write."""

import functools
import hashlib
import random
import stat

import pytest

from blockhaul.importers.base import UnsupportedError
from blockhaul.runtime.errors import DamageError
from tests.importers.kopia_reading import fail, only_root, read_file, walk
from tests.importers.kopia_writer import AES, CHACHA, COMPRESSORS, HASHES, Writer

DATA = b"some text " * 3000
_remembered = functools.cache(hashlib.pbkdf2_hmac)


@pytest.fixture(autouse=True)
def _derive_the_key_once(monkeypatch):
    monkeypatch.setattr(hashlib, "pbkdf2_hmac", _remembered)


@pytest.mark.parametrize(
    "settings",
    [
        *({"hash": name, "encryption": cipher} for name in HASHES for cipher in (AES, CHACHA)),
        *({"compressor": compressor} for compressor in COMPRESSORS),
        *({"ecc": "REED-SOLOMON-CRC32", "eccOverheadPercent": n} for n in (1, 2, 5, 10)),
        {"requiredFeatures": [{"feature": "new", "ifNotUnderstood": {"warn": True}}]},
    ],
    ids=str,
)
def test_a_snapshot_of_one_file_reads_with_every_setting(settings):
    writer = Writer(**settings)
    writer.snapshot(writer.file("f", DATA))
    archive = writer.open()
    assert read_file(archive, only_root(archive)) == DATA


@pytest.mark.parametrize("compressor", COMPRESSORS)
def test_compressed_objects_read_inside_nested_tables(compressor):
    writer = Writer()
    leaf = "Z" + writer.content(compressor.to_bytes(4) + COMPRESSORS[compressor](DATA))
    inner = writer.table([(leaf, len(DATA))] * 2)
    outer = writer.table([(inner, 2 * len(DATA)), ("D" + writer.content(b"end"), 3)])
    writer.snapshot({"type": "f", "obj": outer, "size": 2 * len(DATA) + 3})
    archive = writer.open()
    assert read_file(archive, only_root(archive)) == DATA * 2 + b"end"


def test_a_directory_reads_through_a_table_that_is_itself_in_parts():
    writer = Writer()

    def halved(data):
        return writer.table(
            [(writer.content(part, "x"), len(part)) for part in (data[:9], data[9:])]
        )

    listing = b'{"stream":"kopia:directory","entries":[{"name":"a","type":"f"}]}'
    part = writer.content(listing, "k").encode()
    table = b'{"stream":"kopia:indirect","entries":[{"l":%d,"o":"%s"}]}' % (len(listing), part)
    writer.snapshot({"type": "d", "obj": "I" + halved(table)})
    archive = writer.open()
    assert [node.name for node in archive.children(only_root(archive))] == [b"a"]


def test_times_owners_modes_and_tags_are_kept():
    writer = Writer()
    mtime = "1970-01-01T01:00:01.000000002+01:00"
    file = writer.file("f", b"x", mode="040000751", uid=7, gid=8, mtime=mtime)
    writer.snapshot(file, tags={"tag:env": "prod"})
    archive = writer.open()
    (snapshot,) = archive.snapshots(fail)
    assert (snapshot.time, snapshot.tags, snapshot.size) == (1704164645500000000, ("env:prod",), 1)
    node = archive.root(snapshot)
    assert (node.mode, node.uid, node.gid, node.mtime) == (stat.S_IFREG | 0o4751, 7, 8, 10**9 + 2)


def test_deleted_and_incomplete_snapshots_are_left_out_but_deleted_data_reads():
    writer = Writer()
    file = writer.file("f", DATA)
    for name in ("kept", "forgotten", "compacted"):
        writer.snapshot(file, name)
    writer.snapshot(file, "checkpoint", incomplete="checkpoint")
    writer.flush()
    writer.manifest({"id": "forgotten", "modified": "2024-01-02T03:04:05.51Z", "deleted": True})
    writer.snapshot(file, "compacted", deleted=True)
    writer.content(DATA, deleted=True)
    archive = writer.open()
    assert [snapshot.id for snapshot in archive.snapshots(fail)] == ["kept"]
    assert read_file(archive, only_root(archive)) == DATA


def test_a_damaged_snapshot_does_not_hide_the_others():
    writer = Writer()
    writer.snapshot(writer.file("f", b""), "good")
    writer.snapshot(writer.file("f", b""), "bad", startTime="noon")
    writer.content(b"not gzip", "m")
    errors = []
    assert [snapshot.id for snapshot in writer.open().snapshots(errors.append)] == ["good"]
    assert len(errors) == 2


@pytest.mark.parametrize(
    ("directory", "file", "tags", "expected"),
    [
        ("/dev/pvc", "/dev/pvc", {}, DATA),
        ("", "pvc", {"snapshot-uploader": "velero-block"}, DATA),
        ("", "pvc", {"bdev-source-size": "512"}, DATA[:512]),
        ("/dumps", "stdin.sql", {}, None),
        ("pvc", "pvc", {"snapshot-uploader": "kopia"}, None),
    ],
    ids=["streamed", "tracked", "padded", "standard input", "files"],
)
def test_only_the_block_volumes_of_velero_are_volumes(directory, file, tags, expected):
    writer = Writer()
    device = writer.file(file, DATA, mtime="1754-08-30T22:43:41.128654848Z")
    writer.snapshot(writer.directory(directory, [device]), tags=tags)
    archive = writer.open()
    (snapshot,) = archive.snapshots(fail)
    assert snapshot.is_volume == bool(expected)
    if expected:
        root = archive.root(snapshot)
        assert (read_file(archive, root), snapshot.size, root.mtime) == (expected, len(expected), 0)


def test_requests_follow_bytes_and_not_files():
    writer = Writer()
    data = {f"{n}/f": random.Random(n).randbytes(2000) for n in range(300)}
    directories = [
        writer.directory(
            path[:-2], [writer.file("f", body), writer.file("l", path.encode(), type="s")]
        )
        for path, body in data.items()
    ]
    writer.snapshot(writer.directory("top", directories))
    archive = writer.open()
    writer.store.log.clear()
    nodes = dict(walk(archive, only_root(archive)))
    paths = [*reversed(data), "7/f"]
    pieces = [piece for path in paths for piece in archive.pieces(nodes[path])]
    assert archive.read(pieces) == [data[path] for path in paths]
    assert len(writer.store.log) <= 8


@pytest.mark.parametrize(
    ("settings", "fields", "name"),
    [
        ({"version": 4}, {}, "version 4"),
        ({"hash": "MD5"}, {}, "MD5"),
        ({"encryption": "SALSA20"}, {}, "SALSA20"),
        ({"upgradeLock": {}}, {}, "upgrade"),
        ({"requiredFeatures": [{"feature": "teleport"}]}, {}, "teleport"),
        ({"ecc": "HAMMING", "eccOverheadPercent": 1}, {}, "HAMMING"),
        ({}, {"keyAlgo": "scrypt-1073741824-8-1"}, "1073741824"),
        ({}, {"encryption": "NONE"}, "NONE"),
    ],
)
def test_what_is_unknown_is_refused_by_name(settings, fields, name):
    with pytest.raises(UnsupportedError, match=name):
        Writer(**settings).open(**fields)


def _nested(writer):
    object_id = writer.content(b"x")
    for _ in range(20):
        object_id = writer.table([(object_id, 1)])
    return {"obj": object_id}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (lambda w: {"obj": "00" * 16}, "no index lists it"),
        (lambda w: {"obj": "Z"}, "not an id"),
        (lambda w: {"obj": w.content(b"y", stored=b"z")}, "hash"),
        (lambda w: {"size": 2}, "instead of 2"),
        (lambda w: {"size": 1 << 40}, "allowed"),
        (lambda w: {"size": -1}, "size"),
        (lambda w: {"mode": "rwx"}, "mode"),
        (lambda w: {"name": "\ud800"}, "directory"),
        (lambda w: {"mtime": "2024-13-01T00:00:00Z"}, "not a time"),
        (lambda w: {"obj": w.table([(w.content(b"xy"), 2)])}, "instead of 1"),
        (lambda w: {"obj": "I" + w.content(b'{"a":' + b"[" * 100_000)}, "object I"),
        (lambda w: {"type": "s", "obj": w.content(bytes(200_000))}, "allowed"),
        (_nested, "too deep"),
    ],
)
def test_a_malformed_entry_is_damage(fields, cause):
    writer = Writer()
    writer.snapshot(writer.directory("d", [writer.file("f", b"x") | fields(writer)]))
    archive = writer.open()
    with pytest.raises(DamageError, match=cause):
        [read_file(archive, node) for node in archive.children(only_root(archive))]


def test_a_missing_pack_is_named():
    writer = Writer()
    writer.snapshot(writer.file("f", DATA))
    archive = writer.open()
    (pack,) = writer.memory.names("p")
    writer.memory.delete(pack)
    with pytest.raises(DamageError, match=pack):
        read_file(archive, only_root(archive))
