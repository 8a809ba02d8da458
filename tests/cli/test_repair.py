import contextlib
import shutil
from pathlib import Path

import pytest

from blockhaul.runtime.job import Job
from blockhaul.stores.location import open_store
from tests.cli.harness import BLOCK, CONTENT, flip_a_bit, holds

OTHER = ("-r", "other", "--key-file", "other.key")


def test_repair_says_what_remains_and_then_heals_it_from_the_source(cli, saved):
    flip_a_bit("data")
    assert "blockhaul repair" in cli("verify", "--read-data").out
    alone = cli("repair")
    assert alone.status == 4
    assert "at byte 0, 256" in alone.out
    assert "--from a copy or --source a source" in alone.out
    (damaged,) = cli("repair", "--json").json["damaged"]
    assert damaged["extents"] == [{"offset": 0, "length": BLOCK}]
    assert "would heal 1 snapshot" in cli("repair", "--source", "disk", "--dry-run").out
    healed = cli("repair", "--source", "disk", "--json")
    assert (healed.status, healed.json["blobs_healed"], healed.json["found"]) == (0, 1, [damaged])
    assert cli("restore", saved["snapshot"], "out").status == 0
    assert holds("out", CONTENT)


def test_repair_rebuilds_a_snapshot_from_a_copy_with_another_key(bare, cli, saved):
    assert bare("init", *OTHER).status == 0
    assert cli("copy", "--to", "other", "--to-key-file", "other.key").status == 0
    shutil.rmtree(Path("repo", "meta"))
    assert cli("repair", "--from", "other").failed(12, "--from-key-file")
    result = cli("repair", "--from", "other", "--from-key-file", "other.key")
    assert result.status == 0
    assert f"rebuilt snapshot {saved['snapshot'][:8]} of db" in result.out
    assert cli("restore", "db", "out").status == 0
    assert holds("out", CONTENT)


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        (("--source", "nothing"), 1, "nothing"),
        (("--from", "nowhere"), 10, "no repository"),
        (("--from-key-file", "key"), 2, "--from REPO"),
    ],
)
def test_repair_refuses_a_donor_that_is_not_there(cli, options, status, message):
    assert cli("repair", *options).failed(status, message)


@pytest.mark.slow
@pytest.mark.parametrize(("server", "kind"), [("minio", "STANDARD"), ("moto", "GLACIER")])
def test_a_lost_pack_in_a_bucket_is_found_and_healed(
    request, monkeypatch, isolated_environment, bare, server, kind
):
    s3 = request.getfixturevalue(server)
    s3.configure(monkeypatch)
    monkeypatch.setattr(Job, "sleep", lambda job, seconds: None)  # moto thaws at once
    location = f"s3://{s3.make_bucket()}/prefix"
    repo = ("-r", location, "--key-file", "key")
    assert bare("init", *repo, "--storage-class", kind).status == 0
    assert bare("backup", "disk", *repo).status == 0
    assert bare("verify", "--read-data", *repo).status == 0
    with contextlib.closing(open_store(location, 30)) as store:
        store.delete(next(store.list("data/")).name)
    assert bare("verify", *repo).status == 4
    assert bare("repair", "--source", "disk", *repo).status == 0
    assert bare("verify", *repo).status == 0
    assert bare("restore", "latest", "out", *repo).status == 0
    assert holds("out", CONTENT)
