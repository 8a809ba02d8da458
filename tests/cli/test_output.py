import os
import re
import shutil
import subprocess
from types import SimpleNamespace

import pytest

from blockhaul import Progress
from blockhaul.cli import progress
from tests.cli.harness import CONTENT, MIB, REPO, command, on_terminal, spawn

HOSTILE = "a\x1b[2Jb\x07\x9b\u202e\nc"
NO_DELAY = "import blockhaul.cli.progress as p; p._BAR_DELAY = 0"


@pytest.mark.parametrize("columns", [100, 0], ids=["sized", "serial console"])
def test_a_terminal_gets_a_bar_with_rate_and_time_left(cli, columns):
    shutil.copy("disk", HOSTILE)
    screen = on_terminal("backup", HOSTILE, *REPO, prelude=NO_DELAY, columns=columns).out
    assert re.search(r"\r[^\r]*%\|.*\| .* of .*/s, .* left.*is saved", screen, re.S)
    assert not set(screen) & set("\x1b\x07\x9b\u202e")


@pytest.mark.parametrize("quiet", [False, True])
def test_a_log_gets_a_plain_line_every_ten_seconds(capsys, monkeypatch, quiet):
    clock = SimpleNamespace(monotonic=lambda: second)
    monkeypatch.setattr(progress, "time", clock)
    second = 0
    with progress.Reporter(quiet=quiet) as reporter:
        for second in range(25):
            reporter.progress(Progress("disk", second * MIB, 100 * MIB))
        reporter.warning("look")
    lines = [
        "disk: 10%, 10.0 MiB of 100.0 MiB, 1.0 MiB/s, 1 min 30 s left\n",
        "disk: 20%, 20.0 MiB of 100.0 MiB, 1.0 MiB/s, 1 min 20 s left\n",
    ]
    assert capsys.readouterr() == ("", "".join([] if quiet else lines) + "warning: look\n")


def test_control_characters_in_names_are_always_spelled_out(cli):
    shutil.copy("disk", HOSTILE)
    cli("key", "add", "--new-key-file", "other", "--label", HOSTILE)
    for argv in [
        ("backup", HOSTILE, "--name", HOSTILE, "--tag", HOSTILE),
        ("snapshots",),
        ("snapshots", "--json"),
        ("restore", HOSTILE, HOSTILE + "2"),
        ("restore", HOSTILE, HOSTILE),
        ("diff", HOSTILE, HOSTILE),
        ("verify", HOSTILE, "--against", "key"),
        ("backup", "disk", "--name", HOSTILE),
        ("key", "list"),
        (HOSTILE,),
    ]:
        _, out, err = cli(*argv)
        assert "[2Jb" in out + err
        assert (out + err).replace("\n", "").isprintable()
        assert not re.search(r"\nc(?!hecked|[0-9a-f]{7})", out + err)  # an id may start with c
    assert cli("snapshots", "--json").json[0]["name"] == HOSTILE


def test_names_that_are_not_utf8_stay_apart(cli):
    for name in map(os.fsdecode, (b"\x80", b"\x81")):
        shutil.copy("disk", name)
        assert cli("backup", name).status == 0
    assert [each["name"][-4:] for each in cli("snapshots", "--json").json] == [r"\x80", r"\x81"]


def test_stdout_carries_the_volume_and_nothing_else(saved):
    done = subprocess.run(command("restore", "db", "-", *REPO), capture_output=True)
    assert (done.returncode, done.stdout) == (0, CONTENT)
    assert b"restored snapshot" in done.stderr


def test_a_volume_is_not_poured_onto_a_terminal(saved):
    assert on_terminal("restore", "db", "-", *REPO).failed(2, "stdout is a terminal")


def test_a_closed_pipe_fails_a_restore_aloud_and_a_listing_quietly(saved):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        assert spawn("restore", "db", "-", *REPO, stdout=pipe).failed(1, "Broken pipe")
        assert spawn("snapshots", *REPO, stdout=pipe) == (1, None, "")


@pytest.mark.slow
def test_a_full_log_does_not_fail_a_backup_and_a_lost_result_is_explained(cli, saved):
    with open("/dev/full", "w") as full:
        assert spawn("backup", "key", "--name", "db", *REPO, stderr=full).status == 0
        assert spawn("stats", "--json", *REPO, stdout=full).failed(1, "the job is done")


def closing(redirection, *argv, prelude=""):
    shell = ["sh", "-c", f'exec "$@" {redirection}', "sh"]
    return subprocess.run(shell + command(*argv, *REPO, prelude=prelude), capture_output=True)


@pytest.mark.slow
def test_a_closed_stdout_fails_only_a_restore_to_it(saved):
    assert closing(">&-", "backup", "disk").returncode == 0
    assert b"stdout is closed" in closing(">&-", "restore", "db", "-").stderr


def test_a_target_never_takes_the_place_of_a_closed_stderr(saved):
    prelude = (
        "import os; sync = os.fsync\n"
        "os.fsync = lambda fd: (print(os.readlink('/proc/self/fd/2'), flush=True), sync(fd))"
    )
    done = closing("2>&-", "restore", "db", "out", prelude=prelude)
    assert done.stdout.splitlines()[0] == b"/dev/null"
