"""Directories and streams on the command line."""

import contextlib
import io
import os
import re
import signal
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import psutil
import pytest

from blockhaul.trees.local import LocalTree
from blockhaul.volumes.source import Request
from blockhaul.volumes.tree_sources import CommandSource
from tests.cli.harness import REPO, command, flip_a_bit, holds, on_terminal
from tests.files.trees import fill, state
from tests.support.programs import require


@pytest.fixture
def tree(cli):
    fill(tree := Path("tree").absolute(), {"a/b": b"12345", "a/c/d": b"6", "e.log": b"7"})
    (tree / "link").symlink_to("a/b")
    return tree


@pytest.fixture
def saved(cli, tree):
    return cli("backup", "tree", "--name", "t", "--json").json


def listed(cli, *argv):
    return cli("ls", *argv).out.splitlines()


def test_a_directory_is_backed_up_and_restored_by_its_path(cli, tree):
    assert re.search(r"entries +7", cli("backup", "tree/").out)
    assert "would restore" in cli("restore", "./tree", "out", "--dry-run").out
    assert not Path("out").exists()
    assert cli("restore", "./tree", "out").status == 0
    assert state(Path("out")) == state(tree)
    assert cli("restore", "./tree", "out").failed(1, "--overwrite")
    assert cli("restore", "./tree", "out", "--overwrite").status == 0


def test_restore_takes_several_paths_of_a_tree_only(cli, saved):
    assert cli("restore", "t", "out", "--path", "a/c", "--path", "e.log").status == 0
    assert sorted(state(Path("out"))) == [".", "a", "a/c", "a/c/d", "e.log"]
    assert cli("restore", "t", "new", "--path", "nothing").failed(2, "blockhaul ls")
    cli("backup", "disk", "--name", "db")
    assert cli("restore", "db", "new", "--path", "a").failed(2, "no filesystem")
    assert cli("ls", "db").failed(2, "is a volume")


def test_ls_lists_a_directory_a_file_or_everything(cli, saved):
    assert listed(cli, "t") == ["a/", "e.log", "link"]
    assert listed(cli, "t", "/a/") == ["a/b", "a/c/"]
    assert listed(cli, "t", "a/b") == ["a/b"]
    assert listed(cli, "t", "a", "--recursive") == ["a/b", "a/c/", "a/c/d"]
    assert re.fullmatch(r"-rw\S+ +\d+ +\d+ +5 [-\d]+ [:\d]+ a/b", *listed(cli, "t", "a/b", "-l"))
    assert listed(cli, "t", "--long")[-1].endswith(" link -> a/b")
    assert cli("ls", "t", "nothing").failed(2, "has no nothing")


def test_ls_gives_json(cli, tree, saved):
    folder, _, link = cli("ls", "t", "--json").json
    assert (folder["path"], folder["kind"]) == ("a", "directory")
    assert folder["mtime_ns"] == (tree / "a").stat().st_mtime_ns
    assert (link["kind"], link["target"], link["mode"]) == ("symlink", "a/b", 0o777)


def test_ls_needs_a_member_if_there_are_several(cli, tree):
    cli("backup", "tree", "disk", "--name", "both")
    assert cli("ls", "both").failed(2, "--member")
    assert listed(cli, "both", "--member", "tree") == ["a/", "e.log", "link"]


@pytest.mark.parametrize("options", [[], ["--long"]])
def test_ls_prints_no_control_characters(cli, options):
    fill(Path("odd"), dict.fromkeys(["\x1b[2J", "a\nb", "\u009b", b"\x9b"], b""))
    Path("odd/link").symlink_to("\x1b]0;title\x07")
    cli("backup", "odd", "--name", "odd")
    lines = cli("ls", "odd", *options).out.split("\n")[:-1]
    assert len(lines) == 5
    assert all(line.isprintable() for line in lines)


@pytest.mark.parametrize("text", [b"*.log\nc/\n", b"\xef\xbb\xbf*.log\r\n# note\r\n\r\nc/"])
def test_excludes_come_from_files_and_options(cli, tree, text):
    Path("rules").write_bytes(text)
    argv = "--exclude-file", "rules", "--exclude", "link", "--one-file-system"
    assert cli("backup", "tree", "--name", "t", *argv).status == 0
    assert listed(cli, "t", "--recursive") == ["a/", "a/b"]


def test_a_file_of_excludes_that_is_missing_or_not_utf8_is_refused(cli, tree):
    assert cli("backup", "tree", "--exclude-file", "rules").failed(2, "cannot read rules")
    Path("rules").write_text("*.log", "utf-16")
    assert cli("backup", "tree", "--exclude-file", "rules").failed(2, "not UTF-8")


def test_a_repository_inside_the_tree_is_left_empty(cli):
    assert cli("backup", ".", "--name", "t").status == 0
    assert [line for line in listed(cli, "t", "--recursive") if "repo" in line] == ["repo/"]


def test_a_file_that_vanishes_is_named_and_the_status_is_3(cli, tree, monkeypatch):
    def meddling(*arguments, walk=LocalTree.walk):
        for item in walk(*arguments):
            if b"gone" in item.path:
                os.unlink(tree / os.fsdecode(item.path))
            yield item

    monkeypatch.setattr(LocalTree, "walk", meddling)
    fill(tree, {"a/gone\x1b": b"x"})
    outcome = cli("backup", "tree", "--name", "t", "--json")
    assert outcome.failed(3, "a/gone\\x1b: it vanished")
    assert outcome.json["problems"] == [
        {"member": "tree", "path": "a/gone\x1b", "cause": "it vanished"}
    ]
    assert listed(cli, "t", "a") == ["a/b", "a/c/"]


def test_a_salvage_names_the_files_that_suffered(cli):
    fill(Path("tree"), {"file": os.urandom(1000)})
    cli("backup", "tree", "--name", "t")
    flip_a_bit("data")
    outcome = cli("restore", "t", "out", "--salvage")
    assert (outcome.status, "  file" in outcome.out.splitlines()) == (4, True)


def test_metrics_are_written_for_a_tree(cli, tree):
    assert cli("backup", "tree", "--metrics-file", "m.prom").status == 0
    assert re.search(r"^blockhaul_.*read.* 7(\.0)?$", Path("m.prom").read_text(), re.MULTILINE)


def test_stdin_is_saved_with_a_note_on_what_cannot_be_seen(cli, monkeypatch):
    with open("disk") as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        outcome = cli("backup", "-", "--name", "s")
    assert (outcome.status, "--command" in outcome.err) == (0, True)
    assert cli("restore", "s", "copy").status == 0
    assert holds("copy", Path("disk").read_bytes())


@pytest.mark.slow
def test_streams_and_tar_go_through_pipes(cli, saved):
    def piped(*argv, data=b""):
        return subprocess.run(command(*REPO, *argv), input=data, capture_output=True, check=True)

    piped("backup", "-", "--name", "s", data=(data := os.urandom(3 << 20)))
    assert piped("restore", "s", "-").stdout == data
    tar = io.BytesIO(piped("restore", "t", "-", "--path", "a/c").stdout)
    with tarfile.open(fileobj=tar) as archive:
        assert archive.getnames() == ["a/c", "a/c/d"]
    assert on_terminal(*REPO, "backup", "-").failed(2, "terminal")


def test_a_commands_output_is_saved_and_its_text_is_not(cli):
    outcome = cli("backup", "--command", "printf dump # hunter2", "--name", "s", "--json")
    assert "hunter2" not in outcome.out + outcome.err
    cli("restore", "s", "copy")
    assert holds("copy", b"dump")


@pytest.mark.parametrize(
    ("text", "how"),
    [
        ("echo half; exit 7", "status 7"),
        ("(echo half; exit 7) | cat", "status 7"),
        ("echo half; kill -9 $$", "signal 9"),
        ("./missing", "status 127"),
    ],
)
def test_a_command_that_fails_makes_no_snapshot(cli, text, how):
    require("bash")
    assert cli("backup", "--command", text).failed(1, how)
    assert cli("snapshots", "--json").json == []


@pytest.mark.slow
@pytest.mark.parametrize("output", ["", "exec >&-;"], ids=["open", "closed"])
def test_an_interrupt_ends_the_command_and_makes_no_snapshot(cli, output):
    text = f"echo half; {output} echo $$ > new; mv new pid; exec sleep 120"
    with subprocess.Popen(command(*REPO, "backup", "--command", text)) as process:
        while not Path("pid").exists() and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    assert not psutil.pid_exists(int(Path("pid").read_text()))
    assert cli("snapshots", "--json").json == []


def test_an_interrupt_while_a_command_is_being_started_keeps_it_from_running(cli, monkeypatch):
    started = []

    def interrupted(process):
        started.append(process)
        raise KeyboardInterrupt

    monkeypatch.setattr(subprocess.Popen, "__enter__", interrupted)
    with pytest.raises(KeyboardInterrupt):
        CommandSource("touch ran").capture(Request(None, print)).__enter__()
    started[0].communicate(timeout=60)  # closes its stdin, as our exit would
    assert not Path("ran").exists()


def test_an_interrupted_command_is_reaped_even_if_popen_has_no_patience_left(monkeypatch):
    started = []
    monkeypatch.setattr(subprocess.Popen, "__enter__", lambda it: started.append(it) or it)
    capture = CommandSource("exec sleep 120").capture(Request(None, print))
    with contextlib.suppress(KeyboardInterrupt), capture:
        started[0]._sigint_wait_secs = 0  # as after an interrupt within `wait`
        raise KeyboardInterrupt
    assert started[0].returncode == -signal.SIGKILL


def test_a_command_has_an_empty_stdin(cli):
    assert cli("backup", "--command", "wc -c", "--name", "count", "--json").json["bytes_read"] == 2


@pytest.mark.parametrize("option", ["--command", "--pre-command", "--post-command"])
def test_a_second_command_does_not_silently_replace_the_first(cli, option):
    assert cli("backup", "disk", option, "echo a", f"{option}=echo b").failed(2, "given twice")


def test_a_named_pipe_is_refused_with_the_way_to_back_it_up(cli):
    os.mkfifo("pipe")
    assert cli("backup", "pipe").failed(1, "`backup -`")


@pytest.mark.parametrize(("data", "status"), [("dump", 0), ("dumb", 4), ("dump2", 4)])
def test_a_stream_is_verified_against_stdin(cli, monkeypatch, data, status):
    cli("backup", "--command", "printf dump", "--name", "s")
    Path("data").write_text(data)
    with open("data") as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        assert cli("verify", "s", "--against", "-").status == status


def test_a_directory_or_a_stream_that_has_become_empty_gets_one_warning(cli, tree):
    Path("unmounted").mkdir()
    for name, full, empty in [
        ("t", "tree", "unmounted"),
        ("s", "--command=echo", "--command=true"),
    ]:
        first, second, third = (
            cli("backup", source, "--name", name, "--json").json["warnings"]
            for source in (full, empty, empty)
        )
        assert (first, third) == ([], [])
        assert "is empty, though" in second[-1]
