"""Salvage, copies and tiers at the command line."""

import os
import subprocess
from pathlib import Path

import pytest

from blockhaul.stores.s3.store import S3Store
from tests.cli.harness import BLOCK, CONTENT, REPO, command, flip_a_bit, holds, patch

OTHER = ("-r", "other", "--key-file", "other.key")
TO = ("--to", "other", "--to-key-file", "other.key")


def salvaged_content(lost):
    content = bytearray(CONTENT)
    for extent in lost["extents"]:
        content[extent["offset"] : extent["offset"] + extent["length"]] = bytes(extent["length"])
    return content


def test_a_salvage_lists_what_is_lost_and_exits_4(cli, saved):
    assert cli("restore", "db", "whole", "--salvage", "--json").json["lost"] == []
    flip_a_bit("data")
    assert cli("restore", "db", "out").failed(4, "restore --salvage")
    done = cli("restore", "db", "out", "--salvage", "--json")
    assert (done.status, done.json["bytes_lost"]) == (4, BLOCK)
    [lost] = done.json["lost"]
    assert lost == {"member": "disk", "extents": [{"offset": 0, "length": BLOCK}]}
    assert holds("out", salvaged_content(lost))
    text = cli("restore", "db", "out", "--salvage", "--overwrite")
    assert text.status == 4
    assert "of disk are lost, and hold zeros:\n  at byte 0, 256.0 KiB" in text.out


@pytest.mark.slow
def test_a_salvage_to_stdout_lists_on_stderr(cli, saved):
    flip_a_bit("data")
    done = subprocess.run(command(*REPO, "restore", "db", "-", "--salvage"), capture_output=True)
    assert (done.returncode, done.stdout) == (4, bytes(BLOCK) + CONTENT[BLOCK:])
    assert b"at byte 0" in done.stderr


def test_a_dry_run_does_not_open_a_pipe(cli, saved):
    os.mkfifo("pipe")  # with no reader, opening it would never return
    assert cli("restore", "db", "pipe", "--dry-run").status == 0


def test_a_copy_under_another_key_restores_and_is_not_made_twice(bare, cli, saved):
    bare("init", *OTHER)
    assert cli("copy", "--to", "other").failed(12, "--to-key-file")
    assert "would copy 1 snapshot to other" in cli("copy", *TO, "--dry-run").out
    [outcome] = cli("copy", *TO, "--json").json["snapshots"]
    assert (outcome["snapshot"], outcome["state"]) == (saved["snapshot"], "copied")
    assert bare(*OTHER, "restore", outcome["copy"], "out").status == 0
    assert holds("out", CONTENT)
    assert "skipped 1 snapshot that it has" in cli("copy", *TO).out
    assert "is there already" in cli("copy", "db", *TO).out


def test_a_copy_refuses_what_is_no_other_repository(cli, saved):
    assert cli("copy", "--to", "repo").failed(2, "that is copied from")
    assert cli("copy", "--to", "nowhere").failed(10, "blockhaul init")
    assert not Path("nowhere").exists()


def test_a_copy_that_meets_damage_exits_4(bare, cli, saved):
    bare("init", *OTHER)
    flip_a_bit("data")
    patch("disk", 0, b"other")
    cli("backup", "disk", "--name", "db")
    done = cli("copy", *TO)
    assert done.status == 4
    assert "is damaged, and not copied" in done.out
    assert "copied 1 snapshot to other" in done.out


@pytest.mark.slow
@pytest.mark.parametrize("storage_class", ["GLACIER", "DEEP_ARCHIVE"])
def test_a_snapshot_goes_to_an_archive_and_comes_back(
    bare, cli, saved, moto_location, storage_class, monkeypatch
):
    cold = ("-r", moto_location, "--key-file", "key")
    assert bare("init", *cold, "--storage-class", storage_class).status == 0
    assert cli("copy", "--to", moto_location).status == 0
    assert bare(*cold, "verify").status == 0

    def frozen():
        return bare(*cold, "restore", "db", "out", "--dry-run", "--json").json["thaw"]

    assert frozen() == frozen()
    assert (frozen()["packs_frozen"], frozen()["storage_class"]) == (1, storage_class)
    assert "would thaw 512." in bare(*cold, "restore", "db", "out", "--dry-run").out
    assert bare(*cold, "restore", "db", "out", "--thaw-tier", "slow").failed(2, "standard or bulk")
    with monkeypatch.context() as slowed:  # moto is ready at once, and AWS is not
        slowed.setattr(S3Store, "thaw", lambda *_: False)
        assert bare(*cold, "restore", "db", "out", "--no-wait").failed(1, "run this again at")
    assert not Path("out").exists()
    monkeypatch.setattr("blockhaul.engine.thaw._FIRST_PAUSE", 0)
    done = bare(*cold, "restore", "db", "out", "--thaw-tier", "Bulk")
    assert (done.status, "at the bulk tier" in done.err) == (0, True)
    assert holds("out", CONTENT)
    Path("out").unlink()
    assert frozen()["packs_frozen"] == 0
    patch("disk", 0, b"newer")
    bare(*cold, "backup", "disk", "--name", "db")
    bare("init", *OTHER)
    assert bare(*cold, "copy", *TO, "--json").json["thaw"]["packs_frozen"] == 1
    assert bare(*OTHER, "restore", "db", "again").status == 0
    assert holds("again", Path("disk").read_bytes())
