"""`--each`, runs that overlap, and the post-command of a run that is killed."""

import os
import shlex
import signal
import time
from pathlib import Path

import pytest

from tests.cli.harness import CONTENT, REPO, command, holds, spawn


@pytest.fixture
def images(cli):
    for name in "abc":
        Path(f"{name}.img").write_bytes(name.encode() * 1000 + CONTENT)


@pytest.mark.parametrize(
    "each", [["*.img"], ["*.img", "--jobs", "3"], ["a.img", "b.img", "c.img", "?.img"]]
)
def test_each_match_gets_a_snapshot_of_its_own(cli, images, each):
    outcome = cli("backup", "--each", *each, "--tag", "t", "--json")
    assert (outcome.status, outcome.json["failed"]) == (0, [])
    assert [(b["members"][0]["name"], b["tags"]) for b in outcome.json["backups"]] == [
        (f"{name}.img", ["t"]) for name in "abc"
    ]
    assert cli("restore", "b.img", "out").status == 0
    assert holds("out", b"b" * 1000 + CONTENT)


def test_each_goes_on_past_failures_lists_them_and_exits_1(cli, images):
    os.mkfifo("0.img")
    hook = ("--pre-command", 'case "$BLOCKHAUL_SOURCE" in */b.img) exit 1;; esac')
    outcome = cli("backup", "--each", "*.img", "--jobs", "2", *hook)
    assert outcome.failed(1, "0.img is a pipe")
    assert outcome.out.endswith("backed up 2 of 4 sources\nfailed: 0.img\nfailed: b.img\n")
    assert len(cli("snapshots", "--json").json) == 2
    failed = cli("backup", "--each", "*.img", "--json").json["failed"]
    assert [(each["source"], each["status"]) for each in failed] == [("0.img", 1)]


def test_each_makes_the_default_repository_for_files(bare):
    assert bare("backup", "--each", "d*k").status == 0
    assert len(bare("snapshots", "--json").json) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--each", "*.none"], "nothing fits *.none"),
        (["--each", "*.img", "--name", "x"], "--each makes many"),
        (["--each", "*.img", "--jobs", "0"], "cannot be below 1"),
        (["--each", "*.img", "--jobs", "3", "--memory", "128M"], "more memory"),
        (["--each", "*.img", "--compression", "99"], "compression must be"),
        (["disk", "--jobs", "2"], "give both"),
        ([], "give a SOURCE"),
    ],
)
def test_wrong_usage_of_each_backs_nothing_up(cli, images, arguments, message):
    assert cli("backup", *arguments).failed(2, message)
    assert cli("snapshots", "--json").json == []


@pytest.mark.parametrize(("name", "status"), [("db", 11), ("other", 0)])
def test_a_run_that_overlaps_itself_exits_11(cli, name, status):
    second = shlex.join(command(*REPO, "backup", "disk", "--name", name))
    hook = f"{second}; echo $? > status"
    assert cli("backup", "disk", "--name", "db", "--pre-command", hook).status == 0
    assert int(Path("status").read_text()) == status


def test_the_post_command_runs_after_the_pre_command_though_the_run_is_killed(cli):
    pre = "kill -9 $(cat pid); sleep 0.2; echo pre >> log"
    hooks = ("--pre-command", pre, "--post-command", "echo post >> log; touch done")
    prelude = "import os, pathlib; pathlib.Path('pid').write_text(str(os.getpid()))"
    assert spawn(*REPO, "backup", "disk", *hooks, prelude=prelude).status == -signal.SIGKILL
    while not Path("done").exists():
        time.sleep(0.02)
    assert Path("log").read_text() == "pre\npost\n"
    assert cli("backup", "disk").status == 0  # the claim ended with its process


def test_what_a_command_prints_stays_out_of_the_json(cli):
    outcome = spawn(*REPO, "backup", "disk", "--json", "--pre-command", "echo noise")
    assert (outcome.json["consistency"], outcome.err) == ("hooked", "noise\n")


def test_a_file_has_nothing_to_untrack(cli, bare):
    assert cli("untrack", "disk", "--json").json == {"removed": [], "dry_run": False}
    assert bare("untrack", "disk").out == "there is nothing to remove\n"


def test_the_post_command_runs_though_nothing_reads_stderr_any_more(cli):
    reading, writing = os.pipe()
    os.close(reading)
    post = "echo one; sleep 0.1; echo two && touch thawed"
    assert spawn(*REPO, "backup", "disk", "--post-command", post, stderr=writing).status == 0
    os.close(writing)
    assert Path("thawed").exists()


def test_an_interrupt_ends_a_pre_command_that_hangs(cli):
    hooks = ("--pre-command", "kill $(cat pid); sleep 1000", "--post-command", "touch thawed")
    prelude = "import os, pathlib; pathlib.Path('pid').write_text(str(os.getpid()))"
    assert spawn(*REPO, "backup", "disk", *hooks, prelude=prelude).status == 130
    assert Path("thawed").exists()
