"""Faults as real processes meet them."""

import json
import os
import random
import signal
import subprocess
from pathlib import Path

import pytest

from blockhaul.repository.sealing import enclose
from tests.cli.harness import CONTENT, MIB, REPO, command, holds, spawn
from tests.support.devices import tmpfs

OTHER = random.Random(1).randbytes(3 * MIB)


def signalling(number, function, call):
    """Makes the process signal itself just before a call of a function in `os`."""
    return f"""
import itertools, os
def wrapped(*args, real=os.{function}, calls=itertools.count(1), **kwargs):
    if next(calls) == {call}:
        os.kill(os.getpid(), {int(number)})
    return real(*args, **kwargs)
os.{function} = wrapped
"""


def assert_usable(run, name="db"):
    """The first snapshot is whole, and the next backup works with no repair."""
    assert run("restore", name, "earlier").status == 0
    assert holds("earlier", CONTENT)
    assert run("verify", "--read-data").status == 0
    assert run("backup", "disk", "--name", "db").status == 0
    assert run("restore", "db", "later").status == 0
    assert holds("later", Path("disk").read_bytes())


@pytest.mark.slow
def test_the_process_exits_with_the_status_of_each_refusal(bare, cli, monkeypatch):
    cli("key", "add", "--new-password-command", "echo right")
    monkeypatch.setenv("BLOCKHAUL_PASSWORD", "wrong")
    assert spawn("backup", "disk", "-r", "repo").failed(12, "password")
    assert spawn("backup", "disk", "-r", "absent").failed(10, "no repository")
    assert spawn("backup", "absent", *REPO).failed(1, "No such file")
    Path("repo/config").write_bytes(enclose({"version": 2}))
    assert spawn("backup", "disk", "-r", "repo").failed(1, "upgrade blockhaul")


@pytest.mark.slow
def test_a_full_repository_fails_the_backup_and_works_again_with_room(bare, tmp_path):
    with tmpfs(tmp_path / "small", "6M") as directory:
        where = ("-r", str(directory), "--key-file", "key")
        bare("init", *where)
        bare("backup", "disk", "--name", "db", *where)
        (directory / "filler").write_bytes(bytes(4 * MIB))
        Path("disk").write_bytes(OTHER)
        assert spawn("backup", "disk", "--name", "db", *where).failed(1, "free some space")
        (directory / "filler").unlink()
        assert_usable(lambda *argv: bare(*argv, *where))


@pytest.mark.slow
def test_a_full_target_fails_the_restore_and_leaves_no_file(saved, tmp_path):
    with tmpfs(tmp_path / "small", "256K") as directory:
        assert spawn("restore", "db", "small/out", *REPO).failed(1, "free some space")
        assert os.listdir(directory) == []
        (directory / "out").write_bytes(b"old")
        outcome = spawn("restore", "db", "small/out", "--overwrite", *REPO)
        assert outcome.failed(1, "may be partly restored")


def test_a_limit_on_file_sizes_is_explained(saved):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))"
    assert spawn("restore", "db", "out", *REPO, prelude=limit).failed(1, "ulimit")
    assert not Path("out").exists()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT], ids=lambda n: n.name)
@pytest.mark.parametrize(
    ("function", "call"), [("link", 1), ("preadv", 2), ("link", 3), ("link", 5)]
)
@pytest.mark.slow
def test_a_backup_that_is_stopped_leaves_the_repository_usable(cli, saved, number, function, call):
    Path("disk").write_bytes(OTHER)
    prelude = signalling(number, function, call)
    outcome = spawn("backup", "disk", "--name", "db", *REPO, prelude=prelude)
    status, message = (-9, "") if number == signal.SIGKILL else (130, "interrupted")
    assert outcome.failed(status, message), outcome
    assert_usable(cli, saved["snapshot"])


@pytest.mark.parametrize(
    ("number", "status", "function"),
    [
        (signal.SIGKILL, -9, "pwrite"),
        (signal.SIGKILL, -9, "link"),
        (signal.SIGINT, 130, "pwrite"),
        (signal.SIGTERM, 130, "link"),
    ],
)
def test_a_restore_that_is_stopped_leaves_no_target(saved, number, status, function):
    outcome = spawn("restore", "db", "out", *REPO, prelude=signalling(number, function, 1))
    assert outcome.status == status
    assert sorted(os.listdir()) == ["disk", "key", "repo"]


@pytest.mark.slow
def test_an_interrupt_does_not_wait_for_a_stalled_write(saved):
    prelude = (
        "import os, time, blockhaul.cli.interrupts as m; m._SECONDS_TO_CLEAN_UP = 1\n"
        "os.pwrite = lambda *_: (os.kill(os.getpid(), 2), time.sleep(600))"
    )
    outcome = spawn("restore", "db", "out", *REPO, prelude=prelude, timeout=120)
    assert outcome.failed(130, "interrupted")


@pytest.mark.slow
def test_eight_first_backups_at_once_share_one_repository(bare):
    contents = [CONTENT + random.Random(number).randbytes(MIB) for number in range(8)]
    for number, content in enumerate(contents):
        Path(str(number)).write_bytes(content)
    # Each waits, with its imports done, until all are ready.
    prelude = "import os, blockhaul.cli.commands.backup; os.write(1, b' '); os.read(0, 1)"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    processes = [
        subprocess.Popen(command("backup", str(number), "--json", prelude=prelude), **pipes)
        for number in range(8)
    ]
    for process in processes:
        os.read(process.stdout.fileno(), 1)
    for process in processes:
        os.write(process.stdin.fileno(), b"x")
    documents = [json.loads(process.communicate()[0]) for process in processes]
    assert [document.get("error") for document in documents] == [None] * 8
    for document, content in zip(documents, contents, strict=True):
        assert bare("restore", document["snapshot"], "out", "--overwrite").status == 0
        assert holds("out", content)
    assert bare("verify", "--read-data", "--json").json["snapshots"] == 8
