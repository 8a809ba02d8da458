import os
import shlex
import sys
from pathlib import Path
from unittest.mock import ANY, MagicMock

import pytest

from blockhaul import Budget, Rdma, Repository, RetryPolicy
from blockhaul.cli.arguments import parse
from blockhaul.runtime.units import duration_text, parse_duration, parse_size, size_text
from tests.cli.harness import CONTENT, KIB, MIB, REPO, holds, spawn
from tests.support.devices import loop_device


@pytest.mark.parametrize(
    "line",
    [
        "-r key -q --name restore backup a b",
        "-qr key backup a --name=restore b",
        "--repository=key backup a b -q --name restore",
        "-rkey --name restore --quiet -- backup a b",
        "backup a -qr key --name restore -- b",
    ],
)
def test_options_may_stand_anywhere(line):
    assert parse(line.split()) == parse(["backup", "a", "b", "-q", "-r", "key", "--name=restore"])


def test_limits_reach_the_repository(bare, monkeypatch):
    monkeypatch.setattr(Repository, "open", opening := MagicMock())
    bare("verify", *REPO, "--timeout", "5s", "--retry-for", "2m", "--cpus", "3", "--memory", "1G")
    opening.assert_called_once_with(
        "repo",
        ANY,
        observer=ANY,
        timeout=5,
        rdma=Rdma(),
        retry=RetryPolicy(faults=120, throttling=120),
    )
    assert opening.return_value.verify.call_args.kwargs["budget"] == Budget(
        cpus=3, memory=1024 * MIB
    )


def test_words_after_two_dashes_are_not_options():
    assert parse(["backup", "a", "-q", "--", "--json", "--"]).sources == ["a", "--json", "--"]
    assert parse(["limit", "--", "12"]).pid == 12


def test_help_imports_nothing_heavy():
    prelude = (
        "import argparse, atexit, sys; argparse.ArgumentParser().format_help()\n"
        "before = set(sys.modules)\n"
        "atexit.register(lambda: print(*set(sys.modules) - before, file=sys.stderr))"
    )
    modules = set(spawn("--help", prelude=prelude).err.split())
    assert {name.partition(".")[0] for name in modules} - sys.stdlib_module_names == {"blockhaul"}
    assert not modules & {"blockhaul.api", "asyncio", "ctypes", "dataclasses", "subprocess"}


BAD_INPUT = [
    ("", 2, "give a command"),
    ("bakup disk", 2, "no command 'bakup' (did you mean backup?)"),
    ("key", 2, "add, list, passwd, remove"),
    ("backup", 2, "SOURCE"),
    ("backup disk --nam x", 2, "unrecognized"),
    ("stats -- -x", 2, "arguments: -x;"),
    ("backup disk --password hunter2", 2, "never an argument"),
    ("backup disk --password-file p", 2, "not allowed with"),
    ("backup disk disk", 2, "twice"),
    ("backup disk --name latest", 2, "another name"),
    ("backup disk --name \udcff", 2, "UTF-8"),
    ("backup disk --cpus 0", 2, "CPUs"),
    ("backup disk --cpus two", 2, "--cpus"),
    ("backup disk --memory 1M", 2, "128 MiB"),
    ("backup disk --memory 1,5G", 2, "not a size"),
    ("backup disk --block-size 100K", 2, "power of two"),
    ("backup disk --compression 99", 2, "-7 to 19"),
    ("backup disk --timeout 0", 2, "--timeout"),
    ("backup disk --retry-for 5", 2, "not a duration"),
    ("backup RBD:pool/image", 2, "kinds are in lower case"),
    ("backup ''", 2, "empty"),
    ("init --repository=~/backups", 2, "was not expanded"),
    ("backup absent", 1, "No such file"),
    ("backup disk --parent absent", 1, "no snapshot fits"),
    ("restore db - --json", 2, "--json"),
    ("restore db@noon out", 2, "not a time"),
    ("restore db absent/out", 1, "No such file"),
    ("restore db disk/out", 1, "Not a directory"),
    ("restore db disk/", 1, "a final /"),
    ("restore db out --member absent", 2, "one of: disk"),
    ("snapshots '' --stale 1h", 2, "empty"),
    ("snapshots --stale 1M", 2, "30d"),
    ("verify --read-data=200%", 2, "not a share"),
    ("verify --member disk", 2, "--against"),
    ("key add --new-key-file ''", 2, "empty"),
    ("key add", 2, "BLOCKHAUL_NEW_PASSWORD"),
    ("stats -r ''", 2, "empty"),
    ("stats -r ftp://host/repo", 2, "s3://bucket/prefix"),
    ("backup disk -r absent", 10, "blockhaul init"),
    ("copy --to repo --rdma require", 2, "RDMA is for S3"),
    ("init -r . --key-file /dev/null", 1, "not empty"),
]


@pytest.mark.slow
def test_bad_input_ends_in_one_clear_line_and_changes_nothing(cli, saved):
    before = set(Path().rglob("*"))
    for line, status, message in BAD_INPUT:
        outcome = cli(*shlex.split(line))
        assert outcome.failed(status, message), (line, outcome)
        assert outcome.err.count("\n") == 1
        assert "hunter2" not in outcome.err
        assert set(Path().rglob("*")) == before, line


def test_with_json_an_error_is_a_document_too(cli):
    outcome = cli("stats", "-r", "absent", "--json")
    assert outcome.json == {"status": 10, "error": outcome.err.removeprefix("error: ").strip()}


def test_a_bug_shows_its_traceback_only_on_request(bare, monkeypatch):
    monkeypatch.setattr("blockhaul.cli.commands.stats.stats", lambda _: 1 / 0)
    status, _, err = bare("stats")
    assert (status, err.count("\n")) == (1, 1)
    monkeypatch.setenv("BLOCKHAUL_DEBUG", "1")
    with pytest.raises(ZeroDivisionError):
        bare("stats")


def test_sizes_and_durations_are_read_and_shown_as_people_write_them():
    sizes = {"256K": 256 * KIB, "256KiB": 256 * KIB, "1.5G": 1536 * MIB, "4 mb": 4 * MIB, "7": 7}
    assert {text: parse_size(text) for text in sizes} == sizes
    durations = {"0": 0, "500ms": 0.5, "5m": 300, "26H": 93_600, "1d 12h": 129_600, "1w": 604_800}
    assert {text: parse_duration(text) for text in durations} == durations
    assert [size_text(n) for n in (1023, 1536, 64 << 40)] == ["1023 B", "1.5 KiB", "64.0 TiB"]
    assert [duration_text(n) for n in (2, 61, 3660)] == ["2.0 s", "1 min 1 s", "1 h 1 min"]


def test_the_option_wins_over_the_variable_which_may_not_be_empty(bare, cli, monkeypatch):
    monkeypatch.setenv("BLOCKHAUL_REPOSITORY", "repo")
    assert bare("stats", "--key-file", "key").status == 0
    monkeypatch.setenv("BLOCKHAUL_REPOSITORY", "")
    assert bare("backup", "disk").failed(2, "empty")
    assert bare("stats", *REPO).status == 0


def test_the_first_backup_makes_the_default_repository_and_every_run_says_where(bare):
    repository = Path(os.environ["XDG_DATA_HOME"], "blockhaul/repository")
    key = Path(os.environ["XDG_CONFIG_HOME"], "blockhaul/default.key")
    assert bare("snapshots").failed(10, "none yet")
    assert bare("backup", "absent").status == 1
    assert not repository.exists()
    for outcome in (bare("backup", "disk"), bare("restore", "disk", "out")):
        assert f"{repository} with the key file {key}" in outcome.err
    assert holds("out", CONTENT)
    assert key.stat().st_mode & 0o777 == 0o600
    key.rename("moved")
    assert bare("backup", "disk").failed(2, "no secret")
    assert bare("backup", "disk", "--key-file", "moved").status == 0


def test_a_device_does_not_go_to_the_default_repository(bare):
    with loop_device("disk") as device:
        assert bare("backup", device).failed(2, "give -r")


def test_nothing_overwrites_the_repository_or_its_key(bare):
    own = "-r", "safe", "--key-file", "safe.key"
    assert bare("init", *own).status == bare("backup", "disk", *own).status == 0
    Path("alias").symlink_to("safe")
    for target in "safe", "safe/config", "alias/config", "./safe.key":
        for words in ["restore", "disk"], ["export", "disk", "--nbd", "0", "--restore-to"]:
            assert bare(*words, target, "--overwrite", *own).failed(2, "choose another target")
    assert bare("restore", "disk", "safe.img", "--overwrite", *own).status == 0


def test_a_key_file_is_not_put_in_its_repository(bare):
    Path("safe").mkdir()
    assert bare("init", "-r", "safe", "--key-file", "safe/key").failed(2, "keep it elsewhere")
    assert not any(Path("safe").iterdir())


def test_a_damaged_config_does_not_send_the_user_to_verify(cli):
    Path("repo/config").write_bytes(b"other")
    outcome = cli("snapshots")
    assert outcome.failed(4, "put that object back from a copy")
    assert "verify" not in outcome.err
