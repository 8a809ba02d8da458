"""Importing and restoring what restic, Kopia and Cinder themselves wrote."""

import json
import os
import random
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from blockhaul.stores.location import open_store
from tests.importers import restic_repositories as real
from tests.importers.importing import changes, digest, unpack
from tests.importers.kopia_writer import Writer
from tests.support.programs import require

pytestmark = pytest.mark.slow
MIB = 1 << 20


@pytest.mark.parametrize("version", ["1", "2"])
def test_restic_snapshots_come_back_exactly_and_shared_content_is_read_once(
    cli, bare, monkeypatch, version
):
    require("restic")
    monkeypatch.setenv("BLOCKHAUL_IMPORT_PASSWORD", real.PASSWORD)
    source, old, trees = Path("source").absolute(), Path("old").absolute(), []
    real.make_tree(source)
    (source / "dump").write_bytes(dump := random.Random(1).randbytes(32 * MIB))
    real.init(old, version)
    for day in (1, 2):
        options = ("--host", "box", "--tag", "a,b", "--time", f"2020-01-0{day} 05:45:00")
        real.restic(old, "backup", *options, ".", cwd=source)
        trees.append(real.on_disk(source))
        (source / "dump").write_bytes(dump + b"one more row")
    before = changes(old)

    first, second = cli("import", "restic", "old", "--json").json["snapshots"]
    assert second["bytes_read"] < first["bytes_read"] / 2
    listed = cli("snapshots", "--json").json
    assert [(each["name"], each["host"], each["tags"], each["time"][:19]) for each in listed] == [
        (f"box:{source}", "box", ["a", "b"], f"2020-01-0{day}T00:00:00") for day in (1, 2)
    ]
    assert [each["original"][:8] for each in listed] == [first["id"][:8], second["id"][:8]]
    for number, (each, tree) in enumerate(zip((first, second), trees, strict=True)):
        assert cli("restore", each["snapshot"], f"out{number}").status == 0
        assert real.on_disk(f"out{number}") == tree
    assert bare("import", "restic", "old", "--restore", second["id"][:8], "straight").status == 0
    assert real.on_disk("straight") == trees[1]
    assert all(os.path.samefile(f"{out}/hard", f"{out}/d1/file") for out in ("out1", "straight"))
    assert changes(old) == before


def test_a_restic_snapshot_of_absolute_paths_may_hold_a_disk(cli, monkeypatch):
    require("restic")
    monkeypatch.setenv("BLOCKHAUL_IMPORT_PASSWORD", real.PASSWORD)
    real.init("old")
    real.restic("old", "backup", os.path.abspath("disk"))
    assert cli("import", "restic", "old", "--as-volume", "di*").status == 0
    assert cli("restore", "latest", "copy", "--member", "disk").status == 0
    assert digest("copy") == digest("disk")
    assert cli("restore", "latest", "out", "--member", "files").status == 0
    assert os.stat("out").st_mode & 0o777 == 0o700


def test_a_restic_snapshot_leaves_the_targets_own_metadata_alone(cli, bare, monkeypatch):
    def metadata():
        status = os.stat("out")
        xattrs = {name: os.getxattr("out", name) for name in os.listxattr("out")}
        return status.st_mode, status.st_uid, status.st_gid, xattrs

    require("restic")
    require("setfacl")
    monkeypatch.setenv("BLOCKHAUL_IMPORT_PASSWORD", real.PASSWORD)
    real.init("old")
    real.restic("old", "backup", "disk")
    (old,) = cli("import", "restic", "old", "--json").json["snapshots"]
    os.mkdir("out")
    if os.geteuid() == 0:
        os.chown("out", 12, 34)
    os.chmod("out", 0o3775)
    subprocess.run(["setfacl", "-m", "u:55:rx,d:g:66:rx", "out"], check=True)
    before = metadata()
    assert cli("restore", "latest", "out").status == 0
    assert (metadata(), os.listxattr("out/disk")) == (before, [])
    assert bare("import", "restic", "old", "--restore", old["id"], "out", "--overwrite").status == 0
    assert (metadata(), os.listxattr("out/disk")) == (before, [])
    assert cli("verify", "latest", "--against", "out").status == 0


def test_a_block_volume_of_velero_becomes_a_volume(cli, monkeypatch):
    monkeypatch.setenv("BLOCKHAUL_IMPORT_PASSWORD", "sample")
    writer = Writer()
    device = writer.file("bdev", b"disk and padding")
    writer.snapshot(writer.directory("", [device]), tags={"bdev-source-size": "4"})
    writer.open()
    monkeypatch.setattr("blockhaul.api.importing.open_store", lambda *_: writer.store)
    assert cli("import", "kopia", "old").status == 0
    assert cli("snapshots", "--json").json[0]["members"][0]["kind"] == "volume"
    assert cli("restore", "latest", "-").out == "disk"


def check_kopia(cli, bare, name, location):
    imported = cli("import", "kopia", location, "--json").json["snapshots"]
    assert [each["name"] for each in imported] == ["samplehost:/data/tree"] * 2
    for number, each in enumerate(imported, 1):
        out, straight = Path(f"out{number}"), f"straight{number}"
        assert cli("restore", each["snapshot"], str(out)).status == 0
        assert bare("import", "kopia", location, "--restore", each["id"], straight).status == 0
        files = (path for path in out.rglob("*") if path.is_file() and not path.is_symlink())
        listed = Path(name, f"snapshot-{number}.sha256").read_text("utf-8").splitlines()
        assert {f"{digest(path)}  {path.relative_to(out)}" for path in files} == set(listed)
        assert real.on_disk(straight) == real.on_disk(out)


@pytest.mark.parametrize("name", ["default", "zstd", "s2-chacha20", "legacy-v1", "epochs"])
def test_a_kopia_sample_comes_back_and_is_left_untouched(cli, bare, monkeypatch, name):
    monkeypatch.setenv("BLOCKHAUL_IMPORT_PASSWORD", "sample")
    unpack(f"kopia/{name}")
    before = changes(name)
    check_kopia(cli, bare, name, f"{name}/repo")
    assert changes(name) == before


def test_a_kopia_sample_comes_back_from_s3(cli, bare, monkeypatch, s3_location):
    monkeypatch.setenv("BLOCKHAUL_IMPORT_PASSWORD", "sample")
    unpack("kopia/zstd")
    with closing(open_store(s3_location)) as store:
        for path in Path("zstd/repo").rglob("*.f"):
            store.put("".join(path.parts[2:])[:-2], path.read_bytes())
        before = sorted(store.list(""))
        check_kopia(cli, bare, "zstd", s3_location)
        assert sorted(store.list("")) == before


@pytest.mark.parametrize("compression", ["none", "zlib", "zstd"])
def test_a_cinder_chain_comes_back_and_is_left_untouched(cli, bare, compression):
    unpack("cinder/chunked", "old")
    index, location = json.loads(Path("old/index.json").read_text()), f"old/{compression}/store"
    before = changes("old")
    imported = cli("import", "cinder", location, "--json").json["snapshots"]
    for kind, each in zip(("full", "incremental"), imported, strict=True):
        assert each["name"] == f"cinder:{each['paths'][0]}"
        assert cli("restore", each["snapshot"], kind).status == 0
        straight = ("--restore", each["id"], "disk", "--overwrite")
        assert bare("import", "cinder", location, *straight).status == 0
        assert digest(kind) == digest("disk") == index["sha256"][kind]
    assert changes("old") == before


def test_the_old_password_comes_from_a_file_a_command_or_the_environment(bare, monkeypatch):
    unpack("kopia/zstd")
    listing = ("import", "kopia", "zstd/repo", "--list")
    Path("secret").write_bytes(b"\xef\xbb\xbfsample\r\n")
    assert bare(*listing).failed(2, "BLOCKHAUL_IMPORT_PASSWORD")
    assert "samplehost:/data/tree" in bare(*listing, "--import-password-file", "secret").out
    assert bare(*listing, "--import-password-command", "cat secret").status == 0
    monkeypatch.setenv("BLOCKHAUL_IMPORT_PASSWORD", "wrong")
    assert bare(*listing).status == 12
    assert bare("import", "restic", "zstd/repo", "--list").status == 10
