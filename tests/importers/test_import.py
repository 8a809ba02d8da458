"""`blockhaul import`, on archives of shapes that no sample has."""

import os
import random
import stat
from pathlib import Path

import pytest

from blockhaul.importers import cinder, walk
from blockhaul.importers.base import Node, UnsupportedError
from blockhaul.importers.opening import ReadOnlyStore
from blockhaul.runtime.errors import DeniedError
from blockhaul.stores.directory import DirectoryStore
from blockhaul.trees.base import sort_key
from tests.importers.cinder_backups import write_backup
from tests.importers.importing import Made, folder
from tests.support.stores import MemoryStore

slow = pytest.mark.slow
MIB = 1 << 20
IMPORT = ("import", "cinder", "old")
A, B, C, D = (random.Random(seed).randbytes(MIB) for seed in range(4))


@pytest.fixture
def made(monkeypatch):
    archive = Made()
    monkeypatch.setattr(cinder, "open_cinder", lambda store: archive)
    return archive


def states(outcome):
    return [each["state"] for each in outcome.json["snapshots"]]


def contents(directory):
    files = (path for path in Path(directory).rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in files}


@slow
def test_what_was_imported_is_skipped_even_once_it_is_pruned(cli, made):
    for data in (b"one", b"two"):
        made.add(folder(b"", made.file(b"f", data)))
    assert states(cli(*IMPORT, "--dry-run", "--json")) == ["imported"] * 2
    assert (cli("snapshots", "--json").json, made.fetched) == ([], [])
    first = cli(*IMPORT, "--json").json["snapshots"][0]
    assert cli("forget", first["snapshot"]).status == 0
    assert states(cli(*IMPORT, "--json")) == ["forgotten", "present"]
    assert cli("prune", "--grace", "0").status == 0
    assert "to import one again, give its id" in cli(*IMPORT).out
    assert states(cli(*IMPORT, "id1", "--json")) == ["imported"]
    assert cli(*IMPORT, "id").failed(1, "give more of the id")
    assert cli(*IMPORT, "other").failed(1, "--list")


@slow
def test_a_later_snapshot_reads_only_its_changes_even_below_a_newer_backup(cli, made):
    assert cli("backup", "disk", "--name", "cinder:/data").status == 0
    same = made.file(b"same", b"unchanged")
    made.add(folder(b"", same, made.file(b"other", b"old")))
    made.add(folder(b"", same, made.file(b"other", b"new")))  # with the same size and time
    second = cli(*IMPORT, "--json").json["snapshots"][1]
    assert sorted(made.fetched) == [b"new", b"old", b"unchanged"]
    assert made.reads == 2
    assert cli("restore", second["snapshot"], "out").status == 0
    assert contents("out") == {"same": b"unchanged", "other": b"new"}


@slow
def test_a_volume_reads_repeated_pieces_once_and_then_only_changes(cli, bare, made):
    zeros = bytes(MIB)
    shapes = [(A, zeros, zeros, B, zeros, C), (D, zeros, zeros, MIB, zeros, C, b"end"), (D, 5)]
    for parts in shapes:
        made.add(made.file(b"", *parts), is_volume=True)
    imported = cli(*IMPORT, "--json").json["snapshots"]
    assert sorted(made.fetched) == sorted([A, B, C, D, zeros, b"end"])
    for parts, each in zip(shapes, imported, strict=True):
        assert cli("restore", each["snapshot"], each["id"]).status == 0
        assert bare(*IMPORT, "--restore", each["id"], "disk", "--overwrite").status == 0
        expected = b"".join(map(bytes, parts))
        assert Path(each["id"]).read_bytes() == Path("disk").read_bytes() == expected


@slow
def test_files_that_fit_become_volumes_beside_the_tree(cli, made):
    for last in (B, C):
        one = folder(b"one", made.file(b"disk.img", A, last), made.file(b"notes", b"text"))
        made.add(folder(b"", one, folder(b"two", made.file(b"disk.img", D))))
    assert cli(*IMPORT, "--as-volume", "*.img").status == 0
    assert sorted(made.fetched) == sorted([A, B, C, D, b"text"])
    assert cli("restore", "latest", "out").status == 0
    assert contents("out") == {"disk.img": A + C, "two-disk.img": D, "data/one/notes": b"text"}


@slow
def test_a_snapshot_of_one_file_is_a_stream(cli, bare, made):
    made.add(made.file(b"data", b"dump"))
    assert cli(*IMPORT).status == 0
    assert cli("snapshots", "--json").json[0]["members"][0]["kind"] == "stream"
    assert cli("restore", "latest", "-").out == "dump"
    assert bare(*IMPORT, "--restore", "id1", "-").out == "dump"
    assert bare(*IMPORT, "--restore", "id1", "out/").status == 0
    assert contents("out") == {"data": b"dump"}


@slow
def test_a_damaged_or_unsupported_snapshot_stops_no_other(cli, bare, made):
    made.add(folder(b"", made.file(b"f", b"lost")))
    made.add(folder(b"", folder(b"d", UnsupportedError("it has a door"))))
    made.add(folder(b"", made.file(b"f", b"whole")), tags=("", "x" * 300))
    made.lose(b"lost")
    outcome = cli(*IMPORT, "--json")
    assert (outcome.status, states(outcome)) == (4, ["damaged", "unsupported", "imported"])
    assert "is missing" in outcome.json["snapshots"][0]["error"]
    assert "tags of id3 are cut" in outcome.err
    outcome = cli(*IMPORT, "id2")
    assert (outcome.status, "it has a door" in outcome.out) == (1, True)
    assert bare(*IMPORT, "--restore", "id1", "out").failed(4, "is missing")
    assert contents("out") == {}


@slow
def test_an_unreadable_record_is_named_and_the_rest_imported(cli, bare):
    os.mkdir("old")
    store = DirectoryStore("old")
    write_backup(store, 1, {0: b"whole"})
    store.put(name := f"{write_backup(store, 2, {0: b'x'})}_metadata", b"{")
    assert bare(*IMPORT, "--list").failed(4, name)
    outcome = cli(*IMPORT, "--json", "--metrics-file", "metrics", "--limit-download", "1G/s")
    assert outcome.failed(4, name)
    assert states(outcome) == ["imported"]
    assert 'command="import"' in Path("metrics").read_text()
    assert bare(*IMPORT, "--restore", "id1", "old/new").failed(2, "never written to")


@slow
def test_equal_and_invalid_names_are_reported_and_lose_nothing(cli, bare, made):
    names = [b"a", b"a", b"a~2", b"..", b"../up", b"", b"n\0l"]
    made.add(folder(b"", *(made.file(name, b"%d" % n) for n, name in enumerate(names))))
    assert cli(*IMPORT).failed(3, "a~3: it was renamed from 'a'")
    assert cli("restore", "latest", "out").status == 0
    assert bare(*IMPORT, "--restore", "id1", "straight").failed(3, "renamed from '../up'")
    kept = ["a", "a~3", "a~2", "%2E%2E", "..%2Fup", "%", "n%00l"]
    assert contents("out") == contents("straight") == {k: b"%d" % n for n, k in enumerate(kept)}


def test_names_of_one_inode_are_linked_only_if_their_content_is_the_same(bare, made):
    files = {b"a": b"one", b"b": b"one", b"c": b"two"}
    made.add(folder(b"", *(made.file(name, data, inode=(1, 1)) for name, data in files.items())))
    assert bare(*IMPORT, "--restore", "id1", "out").status == 0
    assert os.path.samefile("out/a", "out/b")
    assert Path("out/c").read_bytes() == b"two"


def test_a_restore_needs_overwrite_and_follows_no_link_in_the_target(bare, made):
    made.add(folder(b"", folder(b"d", made.file(b"f", A, 4 * MIB, b"new"))))
    os.mkdir("elsewhere")
    os.mkdir("out")
    os.symlink("../elsewhere", "out/d")
    assert bare(*IMPORT, "--restore", "id1", "out").failed(1, "--overwrite")
    assert bare(*IMPORT, "--restore", "id1", "out", "--overwrite", "--dry-run").status == 0
    assert os.path.islink("out/d")
    assert bare(*IMPORT, "--restore", "id1", "out", "--overwrite").status == 0
    assert (contents("out"), contents("elsewhere")) == ({"d/f": A + bytes(4 * MIB) + b"new"}, {})


def test_a_raw_volume_does_not_overwrite_an_image(bare, made):
    made.add(made.file(b"", b"raw disk"), is_volume=True)
    Path("disk").write_bytes(b"QFI\xfb")
    assert bare(*IMPORT, "--restore", "id1", "disk", "--overwrite").failed(1, "qcow2 image")


def test_a_walk_is_in_order_and_ends_in_a_directory_that_holds_itself():
    archive, problems, inside = Made(), [], []
    inside.append(loop := Node(b"a", stat.S_IFDIR, handle=inside))
    root = folder(b"", archive.file(b"a.b"), loop, archive.file(b"B"))
    paths = [path for path, _ in walk.walk(archive, root, lambda _, why: problems.append(why))]
    assert paths == sorted(paths, key=sort_key)
    assert len(paths) == walk.MAX_DEPTH + 3
    assert problems == ["its path is too long or too deep, so it was left out"]


def test_the_old_store_cannot_be_written_to():
    store = ReadOnlyStore(MemoryStore())
    for write in (lambda: store.put("lock", b""), lambda: store.delete("lock")):
        with pytest.raises(DeniedError):
            write()


@pytest.mark.parametrize(
    "options", [("--overwrite",), ("--list", "--as-volume", "*"), ("--import-password", "secret")]
)
def test_options_that_do_not_fit_are_wrong_usage(bare, options):
    assert bare(*IMPORT, *options).status == 2


@slow
def test_a_volume_larger_than_the_cache_is_fetched_about_once(cli, made):
    made.add(
        made.file(b"", *(b"%03d" % n + A[: 700_000 + 9000 * n] for n in range(80))), is_volume=True
    )
    assert cli(*IMPORT).status == 0
    assert len(made.fetched) <= 84  # a piece between two workers' parts may come twice


def test_a_file_whose_time_alone_has_changed_is_not_read_again(cli, made):
    for mtime in 1, 2:
        made.add(folder(b"", made.file(b"touched", b"same", mtime=mtime)))
    assert cli(*IMPORT).status == 0
    assert made.fetched == [b"same"]
    assert cli("ls", "latest", "--json").json[0]["mtime_ns"] == 2


def test_a_pattern_for_volumes_that_fits_nothing_gets_a_warning(cli, made):
    made.add(folder(b"", made.file(b"disk.img", b"disk")))
    made.add(folder(b"", made.file(b"notes", b"text")))
    patterns = "--as-volume", "*.img", "--as-volume", "*.raw", "--json"
    (warning,) = cli(*IMPORT, *patterns).json["warnings"]
    assert "'*.raw'" in warning
    assert cli(*IMPORT, *patterns).json["warnings"] == []
