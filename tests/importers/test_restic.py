import json
import stat
from types import SimpleNamespace

import pytest
import zstandard

from blockhaul.importers.base import UnsupportedError
from blockhaul.importers.restic import blobs, golang, open_restic
from blockhaul.importers.restic.archive import ResticArchive
from blockhaul.importers.restic.encoding import decompress
from blockhaul.importers.restic.files import Files
from blockhaul.importers.restic.keys import unlock
from blockhaul.importers.restic.trees import parse_tree
from blockhaul.runtime.errors import (
    DamageError,
    NoRepositoryError,
    TransientStoreError,
    WrongSecretError,
)
from blockhaul.stores.directory import DirectoryStore
from blockhaul.stores.location import open_store
from tests.importers import restic_repositories as real
from tests.support.programs import require
from tests.support.stores import FaultyStore, MemoryStore

slow = pytest.mark.slow


def password():
    return real.PASSWORD


@pytest.fixture(scope="module", params=["1", "2"])
def made(request, tmp_path_factory):
    require("restic")
    folder = tmp_path_factory.mktemp("restic")
    source, path = folder / "source", folder / "repository"
    real.make_tree(source)
    real.init(path, request.param)
    options = ("--host", "box", "--tag", "a,b", "--time", "2020-01-01 05:45:00")
    real.restic(path, "backup", *options, ".", cwd=source)
    files = unlock(DirectoryStore(path), password)
    return SimpleNamespace(source=source, path=path, files=files, tree=real.on_disk(source))


@pytest.fixture
def store(made):
    return real.load(made.path)


def reopen(made, store):
    """Without paying for scrypt again."""
    return ResticArchive(Files(store, made.files.layout, made.files.key, ""))


def contents(archive):
    return real.in_archive(archive, archive.snapshots(pytest.fail)[0])


def packs(made):
    names = [info.name for info in made.files.store.list("index/")]
    return [pack for name in names for pack in json.loads(made.files.document(name))["packs"]]


def pack_of(made, kind):
    pack = next(pack for pack in packs(made) if pack["blobs"][0]["type"] == kind)
    return made.files.pack_name(pack["id"])


@slow
def test_every_kind_of_entry_reads_as_it_was_and_nothing_is_written(made):
    before = real.on_disk(made.path)
    archive = open_restic(DirectoryStore(made.path), password)
    [snapshot] = archive.snapshots(pytest.fail)
    assert (snapshot.host, snapshot.tags) == ("box", ("a", "b"))
    assert snapshot.paths == (str(made.source),)
    assert snapshot.time - 1_577_836_800 * 10**9 in (0, 20_700 * 10**9)  # UTC, without tzdata
    assert real.in_archive(archive, snapshot) == made.tree
    nodes = dict(real.walk(archive, archive.root(snapshot)))
    assert {path for path, node in nodes.items() if node.inode} == {b"hard", b"d1/file"}
    assert nodes[b"hard"].inode == nodes[b"d1/file"].inode
    assert nodes[b"hard"].content_id == nodes[b"d1/file"].content_id != nodes[b"large"].content_id
    assert real.on_disk(made.path) == before


@slow
def test_a_bucket_in_the_legacy_layout_is_read(made, store, s3_location):
    bucket = open_store(s3_location)
    for name, data in store.objects.items():
        kind, *rest = name.split("/")
        bucket.put("/".join([kind.removesuffix("s"), *rest[-1:]]), data)
    assert contents(open_restic(bucket, password)) == made.tree


@slow
def test_requests_follow_bytes(made, store):
    counted = FaultyStore(store)
    archive = reopen(made, counted)
    nodes = dict(real.walk(archive, archive.root(archive.snapshots(pytest.fail)[0])))
    assert len(counted.requests("get", "data/")) == 1
    files = [node for node in nodes.values() if stat.S_ISREG(node.mode)]
    archive.read([piece for file in files for piece in archive.pieces(file)])
    assert len(counted.requests("get", "data/")) == len(packs(made))
    assert not counted.requests("list", "data/")


@slow
def test_trees_may_straddle_or_exceed_a_cached_range(made, store, monkeypatch):
    monkeypatch.setattr(blobs, "_WINDOW", 700)
    counted = FaultyStore(store)
    assert contents(reopen(made, counted)) == made.tree
    assert not counted.requests("list", "data/")  # as a second try would


@slow
def test_every_key_is_tried(tmp_path):
    """The second is as restic makes it, with its own costs."""
    require("restic")
    real.init(path := tmp_path / "repository")
    other = tmp_path / "password"
    other.write_text("second")
    real.restic(path, "key", "add", "--new-password-file", other)
    store = real.load(path)
    store.put("keys/" + "0" * 64, b"rubbish")
    assert open_restic(store, password).id == open_restic(store, lambda: "second").id
    with pytest.raises(WrongSecretError, match="keys/0000"):
        open_restic(store, lambda: "third")


@slow
@pytest.mark.parametrize(
    ("edit", "error"),
    [
        ({"N": 1 << 40}, UnsupportedError),
        ({"p": 1 << 20}, UnsupportedError),
        ({"kdf": "argon2"}, UnsupportedError),
        ({"N": 1000}, DamageError),
        ({"N": 1 << 16, "r": 1, "p": 1}, UnsupportedError),  # RFC 7914 forbids it
        ({"r": 0}, DamageError),
        ({"salt": "!"}, DamageError),
    ],
)
def test_a_key_with_impossible_parameters_is_refused(store, edit, error):
    [name] = store.names("keys/")
    real.add(store, "keys/", json.dumps(json.loads(store.objects.pop(name)) | edit).encode())
    with pytest.raises(error):
        open_restic(store, password)


@slow
def test_a_damaged_or_newer_config_is_named(made, store):
    store.flip("config", 20)
    with pytest.raises(DamageError, match="config"):
        open_restic(store, password)
    store.put("config", real.seal(made.files.key, b'{"version": 3}'))
    with pytest.raises(UnsupportedError, match="version 3"):
        open_restic(store, password)


@slow
def test_a_damaged_snapshot_does_not_hide_the_others(made, store):
    names = [
        real.add(store, "snapshots/", b"short"),
        real.add_document(store, made.files.key, "snapshots/", {"time": "x", "tree": "0" * 64}),
        real.add_document(store, made.files.key, "snapshots/", []),
    ]
    damage = []
    assert len(reopen(made, store).snapshots(damage.append)) == 1
    assert all(name in str(error) for name, error in zip(sorted(names), damage, strict=True))


@slow
@pytest.mark.parametrize("kind", ["data", "tree"])
@pytest.mark.parametrize("harm", ["flip", "cut", "delete"])
def test_a_damaged_pack_is_named(made, store, kind, harm):
    name = pack_of(made, kind)
    {
        "flip": lambda: store.flip(name, 20),
        "cut": lambda: store.put(name, store.get(name)[:100]),
        "delete": lambda: store.delete(name),
    }[harm]()
    with pytest.raises(DamageError, match=name):
        contents(reopen(made, store))


@slow
@pytest.mark.parametrize("harm", ["flip", "delete", "partial"])
def test_what_the_index_lacks_is_found_in_the_packs(made, store, harm):
    for name in store.names("index/"):
        store.flip(name, 40) if harm == "flip" else store.delete(name)
    if harm == "partial":
        partial = [pack | {"blobs": pack["blobs"][1:]} for pack in packs(made)]
        real.add_document(store, made.files.key, "index/", {"packs": partial})
    assert contents(reopen(made, store)) == made.tree


@slow
def test_superseded_and_duplicate_entries_do_no_harm(made, store):
    for name in store.names("index/"):
        store.delete(name)
    gone = [pack | {"id": "0" * 64} for pack in packs(made)]
    old = real.add_document(store, made.files.key, "index/", gone + packs(made))
    newer = {"supersedes": [old.removeprefix("index/")], "packs": gone}
    real.add_document(store, made.files.key, "index/", newer)
    assert contents(reopen(made, store)) == made.tree


@slow
@pytest.mark.parametrize("prefix", ["snapshots/", "index/", "data/"])
def test_a_failed_request_is_not_damage_and_is_not_remembered(made, store, prefix):
    def lose(name):
        raise TransientStoreError("lost")

    faulty = FaultyStore(store)
    faulty.once("before", "get", prefix, lose)
    archive = reopen(made, faulty)
    with pytest.raises(TransientStoreError):
        contents(archive)
    assert contents(archive) == made.tree


def test_no_password_is_asked_for_where_there_is_no_repository():
    store = MemoryStore()
    store.put("config", b"another tool's")
    with pytest.raises(NoRepositoryError):
        open_restic(store, pytest.fail)


def test_decompression_is_bounded():
    with pytest.raises(DamageError, match="more than 100 bytes"):
        decompress(zstandard.compress(bytes(1 << 20)), 100, "blob")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1970-01-01T05:45:01.000000001+05:45", 10**9 + 1),
        ("1969-12-31T20:29:58.5-03:30", -1_500_000_000),
        ("0000-01-01T00:00:00Z", 1 - 2**63),
        ("0001-01-01T00:00:00+01:00", 1 - 2**63),
        ("9999-12-31T23:59:59-12:00", 2**63 - 1),
    ],
)
def test_times_are_exact_in_any_zone(text, expected):
    assert golang.nanoseconds(text) == expected


def entry(**fields):
    tree = {"nodes": [{"name": "n", "type": "file"} | fields]}
    return parse_tree(json.dumps(tree).encode(), "tree 1234", len)[0]


@pytest.mark.parametrize(
    ("kind", "mode"), [("socket", stat.S_IFSOCK), ("dev", stat.S_IFBLK), ("chardev", stat.S_IFCHR)]
)
def test_types_that_take_privileges_or_an_older_restic_are_read(kind, mode):
    node = entry(type=kind, mode=1 << 26 | 0o640, device=259)
    assert (node.mode, node.device) == (mode | 0o640, 259)


@pytest.mark.parametrize(
    "fields",
    [
        {"name": "a\\"},
        {"name": "\\q"},
        {"name": "\\ud800"},
        {"name": "\\U001fffff"},
        {"mtime": "2020-13-01T00:00:00Z"},
        {"content": ["zz"]},
        {"uid": -1},
        {"device": 1 << 70},
    ],
)
def test_a_malformed_entry_names_its_tree(fields):
    with pytest.raises(DamageError, match="tree 1234"):
        entry(**fields)


def test_an_unknown_type_is_named():
    with pytest.raises(UnsupportedError, match="irregular"):
        entry(type="irregular")
