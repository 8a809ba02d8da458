"""The guides that need no large server. Each of the others is beside its server's tests."""

import contextlib
import ctypes.util
import hashlib
import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from blockhaul import KeyFile, Repository
from tests.manual.pages import ROOT
from tests.manual.reader import following, on_s3, recover
from tests.support.archives import extract
from tests.support.ebs import BLOCK, FakeEbs
from tests.support.minio import free_port
from tests.support.postgres import USER, running_postgres
from tests.support.programs import require, unavailable
from tests.support.volumes import noise

pytestmark = pytest.mark.slow

MIB = 1 << 20


@pytest.fixture
def bucket(minio, monkeypatch, isolated_environment):
    """For pages that take the AWS settings as given."""
    minio.configure(monkeypatch)
    return {"s3://backups": f"s3://{minio.make_bucket()}"}


def files_in(folder):
    found = (each for each in folder.rglob("*") if each.is_file() and not each.is_symlink())
    return {str(each.relative_to(folder)): each.read_bytes() for each in found}


def test_the_quick_start(minio, tmp_path):
    with following("quick-start.md", tmp_path, on_s3(minio)) as reader:
        reader.run("Make a repository", "Back up", "Restore", "Use S3", "Do it each night")
    disk = (tmp_path / "disk.img").read_bytes()
    assert disk.startswith(b"changed")
    assert (tmp_path / "restored.img").read_bytes() == disk


def test_files_and_a_database(bucket, tmp_path, monkeypatch):
    (www := tmp_path / "srv/www").mkdir(parents=True)
    for name in ("index.html", "video", "upload.tmp"):
        (www / name).write_bytes(noise(MIB if name == "video" else 100, len(name)))
    with running_postgres(tmp_path) as postgres:
        require("pg_dump", "createdb", "psql")
        for name, value in {"HOST": "127.0.0.1", "PORT": postgres.port, "USER": USER}.items():
            monkeypatch.setenv(f"PG{name}", str(value))
        with postgres.connect() as server:
            server.execute("CREATE DATABASE shop")
        with postgres.connect(postgres.url_of("shop")) as shop:
            shop.execute("CREATE TABLE orders AS SELECT generate_series(1, 1000) AS number")
        with following("guides/files.md", tmp_path, bucket | {"/srv": www.parent}) as reader:
            reader.run("Back up a directory")
            (www / "index.html").write_text("new")
            assert "index.html" in reader.run("Back up again")
            reader.run("Restore", "Back up a database")
        with postgres.connect(postgres.url_of("shop_restored")) as shop:
            assert shop.execute("SELECT sum(number) FROM orders").fetchone() == (500500,)
    (www / "upload.tmp").unlink()
    assert files_in(tmp_path / "all") == files_in(www.parent)
    assert files_in(tmp_path / "one") == {"www/index.html": b"new"}


def test_ebs(moto, tmp_path, monkeypatch):
    volume, blocks = "vol-0a1b2c3d4e5f60718", {n: noise(BLOCK, n) for n in (0, 1, 40)}
    with contextlib.closing(FakeEbs()) as aws:
        for name, value in (aws.environment | {"AWS_ENDPOINT_URL_S3": moto.endpoint}).items():
            monkeypatch.setenv(name, value)
        bucket = {"s3://backups": f"s3://{moto.make_bucket()}"}
        with following("guides/ebs.md", tmp_path, bucket) as reader:
            aws.add(blocks, volume)
            reader.run("Set up", "Back up")
            newest = aws.add(blocks | {1: noise(BLOCK, 99)}, volume)
            reader.run("Back up again")
            [restored] = re.findall(r"snap-\w+", reader.run("Restore"))
            reader.replacements["snap-0123456789abcdef0"] = restored
            reader.run("Check it")
    assert aws.calls["ListChangedBlocks"]
    assert restored != newest.id
    assert aws.snapshots[restored].blocks == newest.blocks


def test_the_fleet(minio, tmp_path):
    address = {"127.0.0.1:8420": f"127.0.0.1:{free_port()}"}
    with following("guides/fleet.md", tmp_path, address) as reader:
        reader.run("Start a hub")
        reader.await_output("the hub and its console are at")
        reader.run("Enrol a spoke")
        reader.type("until blockhaul fleet volumes 2>&1 | grep db.img; do sleep 0.5; done")
        assert "unprotected" in reader.run("Apply a policy")
        reader.run("Restore")
    disk = tmp_path / "disks/db.img"
    assert (tmp_path / "restored/db.img").read_bytes() == disk.read_bytes()
    location = upload(tmp_path / "repo", minio)
    found = recover(tmp_path / "new", minio, location, tmp_path / "site-a.key", f"site-a:{disk}")
    assert list(files_in(found).values()) == [disk.read_bytes()]


def upload(repository, minio):
    """A repository is its objects, wherever they lie."""
    bucket = minio.make_bucket()
    for name, content in files_in(repository).items():
        assert minio.request("PUT", f"/{bucket}/site/{name}", content)[0] == 200
    return f"s3://{bucket}/site"


def test_rdma_through_the_gateway(minio, tmp_path):
    if not ctypes.util.find_library("fabric"):
        unavailable("libfabric is not installed")
    address = {"127.0.0.1:9000": f"127.0.0.1:{free_port()}"}
    with following("guides/rdma.md", tmp_path, address) as reader:
        reader.run("Start the gateway")
        reader.await_output("http://127.0.0.1")
        assert re.search(r"uploaded 1\d\.\d MiB by RDMA \(ofi-tcp\)", reader.run("Back up"))
        assert "by RDMA (ofi-tcp)" in reader.run("Restore")
    disk = (tmp_path / "disk.img").read_bytes()
    assert (tmp_path / "restored.img").read_bytes() == disk
    location = upload(tmp_path / "store/site-a", minio)
    found = recover(tmp_path / "new", minio, location, tmp_path / "site.key", "db")
    assert files_in(found) == {"disk.img": disk}


def test_instant_recovery(tmp_path, monkeypatch):
    require("qemu-io")
    (disk := tmp_path / "disk.img").write_bytes(content := noise(4 * MIB))
    with Repository.create(tmp_path / "repo", KeyFile.generate(tmp_path / "key")) as repository:
        repository.backup(disk, name="db")
    monkeypatch.setenv("BLOCKHAUL_REPOSITORY", str(tmp_path / "repo"))
    monkeypatch.setenv("BLOCKHAUL_KEY_FILE", str(tmp_path / "key"))
    as_the_machine = "qemu-io -f raw 'nbd+unix:///?socket=db.sock' -c 'write -P {} {} 4096'"
    with following("guides/instant-recovery.md", tmp_path) as reader:
        reader.run("Serve the backup")
        reader.await_output("serving nbd")
        reader.type(as_the_machine.format(1, 0))
        reader.run("Keep what was written", "Run while it is restored")
        reader.await_output("serving nbd", 2)
        reader.type(as_the_machine.format(2, 4096))
        reader.await_output("is restored")
        reader.run("Move to the restored disk")
    assert (tmp_path / "db.img").read_bytes() == b"\1" * 4096 + b"\2" * 4096 + content[8192:]


def test_moving_from_restic_and_kopia(bucket, tmp_path):
    require("restic")
    (www := tmp_path / "www").mkdir()
    (www / "video").write_bytes(noise(2 * MIB))
    (tmp_path / "restic.password").write_text("the old one\n")
    restic = ["restic", "--no-cache", "-r", "restic", "--password-file", "restic.password"]
    host = os.uname().nodename
    for command in (["init"], ["backup", www]):
        subprocess.run([*restic, *command], cwd=tmp_path, check=True)
    extract(ROOT / "tests/importers/samples/kopia/default.tar.gz", tmp_path)
    (tmp_path / "kopia.password").write_text("sample\n")
    replacements = bucket | {
        "/mnt/restic": "restic",
        "web1": host,
        "/srv/www": www,
        "/mnt/kopia": "default/repo",
        "db1:/data": "samplehost:/data/tree",
    }
    with following("guides/moving.md", tmp_path, replacements) as reader:
        reader.run("Make the new repository", "Import from restic", "Import from Kopia")
        reader.run("Switch over")
        reader.type(f"blockhaul snapshots {host}:{www} --json > listed")
    assert len(json.loads((tmp_path / "listed").read_text())) == 2
    assert files_in(tmp_path / "by-blockhaul" / www.relative_to("/")) == files_in(www)
    sums = (tmp_path / "default/snapshot-2.sha256").read_text().splitlines()
    assert {
        Path(name): hashlib.sha256(content).hexdigest()
        for name, content in files_in(tmp_path / "from-kopia").items()
    } == {Path(line[66:]): line[:64] for line in sums}
