"""What the command line says of trees and streams, and profiles that back them up."""

import os
from pathlib import Path

import pytest

from blockhaul.engine.files import backup
from tests.cli.harness import flip_a_bit
from tests.cli.test_profiles import write
from tests.files.upkeep_support import noise, plant


@pytest.fixture
def run(cli, bare):
    plant(Path("tree"), {"a": noise(1000), "b.log": b"", "c.tmp": b""})
    return lambda *flags: bare("run", "p", "--config", "p.toml", *flags)


def test_diff_and_verify_name_paths(run, cli):
    old = cli("backup", "tree", "--name", "t", "--json").json["snapshot"]
    Path("tree/c.tmp").chmod(0o400)
    assert cli("verify", "t", "--against", "tree").out.count("\n  c.tmp\n") == 1
    cli("backup", "tree", "--name", "t")
    assert cli("diff", old, "t").out.endswith("1 with other metadata only\n  m c.tmp\n")
    [member] = cli("diff", old, "t", "--json").json["members"]
    assert member["paths"] == [{"path": "c.tmp", "change": "metadata"}]
    cli("backup", "disk", "--name", "d")
    assert "changed from a tree to a volume" in cli("diff", "t", "d").out


def test_damage_is_shown_by_path_and_healed_from_a_directory(run, cli):
    cli("backup", "tree")
    flip_a_bit("data")
    assert cli("verify", "--read-data", "--json").json["damaged"][0]["paths"] == ["a"]
    assert "depends on damaged data\n  a\n" in cli("verify", "--read-data").out
    assert cli("repair", "--source", "tree").status == 0


@pytest.mark.slow
def test_a_profile_has_excludes_and_a_command_that_count_from_its_folder(
    run, cli, bare, monkeypatch
):
    Path("left-out").write_text("*.tmp\n")
    keys = 'exclude = ["*.log"]\nexclude-file = "left-out"\none-file-system = true'
    write(f'sources = "tree"\nname = "p"\ncommand = "cat left-out"\n{keys}')
    with monkeypatch.context() as patch:
        patch.chdir("tree")
        planned = bare("run", "p", "--config", "../p.toml", "--dry-run")
        assert (planned.status, "cat left" in planned.out) == (0, False)
        [made] = bare("run", "p", "--config", "../p.toml", "--json").json["backups"]
    assert [(m["kind"], m["size"]) for m in made["members"]] == [("tree", 1000), ("stream", 6)]
    assert made["members"][0]["entries"] == 2
    doctor = bare("doctor", "--profile", "p", "--config", "p.toml", "--duration", "0.1s", "--json")
    assert doctor.json["source"]["entries"] == 2


def test_a_command_alone_is_enough_and_its_failure_fails_the_run(run, cli):
    write('command = "echo secret; exit 7"')
    outcome = run()
    assert outcome.failed(1, "the command: the command ended with status 7")
    assert "secret" not in outcome.out + outcome.err
    assert cli("snapshots", "--json").json == []


def test_a_profile_that_others_can_write_runs_no_command(run):
    write('command = "echo dump"')
    Path("p.toml").chmod(0o666)
    assert run().failed(2, "the profile's command can run commands")


def test_problems_with_files_give_status_3_and_retention_still_runs(run, cli, monkeypatch):
    os.setxattr("tree/a", "user.long", b"too long")
    monkeypatch.setattr(backup, "MAX_XATTR_BYTES", 1)
    write('sources = "tree"\nkeep.last = 1')
    assert run().failed(3, "warning: a: its xattrs")
    assert run("--json").json["status"] == 3
    assert len(cli("snapshots", "--json").json) == 1
