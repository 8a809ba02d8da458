import os
import shutil
import tempfile
import time
from datetime import datetime, timedelta
from pathlib import Path

import pytest

from tests.cli.harness import BLOCK, CONTENT, KIB, MIB, flip_a_bit, holds, patch
from tests.support.devices import loop_device

HOST = os.uname().nodename
VERBS = {"put", "get", "list", "delete"}


def has(document, **fields):
    return {name: document[name] for name in fields} == fields


def test_init_makes_a_repository_once_with_the_block_size_given(bare):
    where = ("-r", "new/repo", "--key-file", "key", "--json")
    made = bare("init", "--block-size", "64KiB", *where).json
    assert has(made, location=os.path.abspath("new/repo"), block_size=64 * KIB)
    assert bare("init", *where).failed(1, "already")
    assert has(bare("stats", *where).json, repository=made["repository"], block_size=64 * KIB)


def test_backup_and_snapshots_give_the_same_fields_of_a_snapshot(cli):
    made = cli("backup", "disk", "--tag", "a", "--tag", "b", "--json").json
    source = f"{HOST}:{os.path.abspath('disk')}"
    assert has(made, name=source, source=source, host=HOST, size=len(CONTENT), tags=["a", "b"])
    assert datetime.fromisoformat(made["time"]).utcoffset() == timedelta(0)
    [member] = made["members"]
    assert member.pop("tracking") == "there is no parent"
    assert has(member, name="disk", kind="volume", size=len(CONTENT), block_size=BLOCK)
    assert len(member["root"]) == 64
    [listed] = cli("snapshots", "--json").json
    standing = [listed.pop(each) for each in ("pinned", "forgotten", "verified", "protected_until")]
    assert standing == [False, None, None, None]
    assert has(made, **listed)
    assert {"snapshot", "name", "time", "host", "source", "size", "tags", "members"} <= set(listed)


def test_backup_accounts_for_its_work(cli, saved):
    assert has(saved, parent=None, bytes_read=len(CONTENT), bytes_zero=BLOCK, bytes_skipped=0)
    assert saved["bytes_new"] == len(CONTENT) - BLOCK
    assert 2 * BLOCK < saved["bytes_uploaded"] < 3 * BLOCK
    assert set(saved["requests"]) == VERBS
    assert saved["seconds"] > 0
    assert saved["bottleneck"] in saved["stages"]
    again = cli("backup", "disk", "--name", "db", "--json").json
    assert has(again, parent=saved["snapshot"], bytes_new=0)


def test_the_summary_says_what_was_read_and_what_set_the_pace(cli):
    status, out, err = cli("backup", "disk", "--cpus", "1", "--memory", "128M")
    assert (status, err) == (0, "")
    summary = " ".join(out.split())
    for part in ("read 769.0 KiB", "skipped 0 B", "new 513.0 KiB", "uploaded 51", "set the pace"):
        assert part in summary


@pytest.mark.parametrize("level", ["off", "auto", "-7", "19"])
def test_compression_can_be_chosen(cli, level):
    Path("disk").write_bytes(b"text " * 50_000)
    made = cli("backup", "disk", "--compression", level, "--block-size", "128K", "--json").json
    assert (made["bytes_uploaded"] > 250_000) == (level == "off")
    assert made["members"][0]["block_size"] == 128 * KIB


def test_a_name_that_moves_to_another_source_is_warned_of(cli, saved):
    shutil.copy("disk", "other")
    outcome = cli("backup", "other", "--name", "db", "--json")
    assert outcome.err == f"warning: {outcome.json['warnings'][0]}\n"
    assert "same volume" in outcome.err


def test_restore_reports_its_work_and_a_dry_run_does_none(cli, saved):
    written = len(CONTENT) - BLOCK
    trial = cli("restore", "db", "out", "--dry-run", "--json").json
    assert has(trial, dry_run=True, bytes_written=written)
    assert not Path("out").exists()
    done = cli("restore", "db", "out", "--json").json
    assert has(done, snapshot=saved["snapshot"], bytes_written=written, dry_run=False)
    assert done["bytes_downloaded"] > 2 * BLOCK
    assert done["seconds"] > 0
    assert set(done["requests"]) == VERBS
    assert holds("out", CONTENT)


def test_overwrite_is_needed_and_writes_only_what_differs(cli, saved):
    patch("disk", BLOCK, b"changed")
    assert cli("restore", "db", "disk").failed(1, "--overwrite")
    assert "256.0 KiB written" in cli("restore", "db", "disk", "--overwrite").out
    assert holds("disk", CONTENT)


def test_a_device_that_is_larger_is_said_to_keep_its_tail(cli, saved):
    Path("backing").write_bytes(b"\xff" * MIB)
    with loop_device("backing") as device:
        assert cli("restore", "db", "backing", "--overwrite").failed(1, "--force-in-use")
        forced = cli("restore", "db", "backing", "--overwrite", "--force-in-use", "--dry-run")
        assert "would restore" in forced.out
        assert "tail of 255.0 KiB is kept" in cli("restore", "db", device, "--overwrite").out
    assert holds("backing", CONTENT.ljust(MIB, b"\xff"))


def test_several_sources_are_members_of_one_snapshot(cli):
    Path("empty").touch()
    cli("backup", "disk", "--name", "vm", "empty")
    assert cli("restore", "vm", "all").status == 0
    assert holds("all/disk", CONTENT)
    assert holds("all/empty", b"")
    assert cli("restore", "vm", "all").failed(1, "not empty")
    assert cli("restore", "vm", "-").failed(2, "--member")
    cli("restore", "vm", "one", "--member", "disk")
    assert holds("one", CONTENT)
    [member] = cli("diff", "vm", "vm", "--member", "empty", "--json").json["members"]
    assert has(member, name="empty", change="same")
    assert cli("verify", "vm", "--against", "disk", "--member", "disk").status == 0


@pytest.fixture
def back_up_at(cli, monkeypatch):
    def back_up(moment, *argv):
        with monkeypatch.context() as clock:
            clock.setattr(time, "time_ns", lambda: int(moment.timestamp()) * 10**9)
            return cli("backup", "disk", "--json", *argv).json["snapshot"]

    return back_up


@pytest.mark.slow
def test_every_spelling_finds_its_snapshot(cli, back_up_at):
    old, late, new = (back_up_at(datetime(2020, 3, *t)) for t in [(1, 9), (1, 23), (2, 0)])
    name = f"{HOST}:{os.path.abspath('disk')}"
    spellings = {old: old, old[:4]: old, name: new, "disk": new, "./disk": new, "latest": new}
    spellings |= {"disk@2020-03-01": late, f"{name}@2020-03-01T09:00": old}
    for spelling, meant in spellings.items():
        assert cli("diff", spelling, new, "--json").json["old"] == meant
    assert [each["snapshot"] for each in cli("snapshots", "--json").json] == [old, late, new]
    for unknown in (old[:3], "disk@2020-02-29"):
        assert cli("restore", unknown, "out").failed(1, "no snapshot fits")
    assert cli("restore", "disk@2020-02-29", "out").failed(1, "is that old")
    cli("backup", "disk", "--name", "other")
    assert cli("restore", "latest", "out").failed(1, "several names")


def test_stale_lists_the_names_with_no_recent_snapshot(cli, back_up_at):
    for name, hours in [("late", 50), ("late", 27), ("fresh", 50), ("fresh", 25)]:
        back_up_at(datetime.now().astimezone() - timedelta(hours=hours), "--name", name)
    outcome = cli("snapshots", "--stale", "26h", "--json")
    assert (outcome.status, [each["name"] for each in outcome.json]) == (1, ["late"])
    assert cli("snapshots", "--stale", "1d4h") == (0, "", "")
    assert cli("snapshots", "fresh", "--stale", "26h").status == 0
    assert cli("snapshots", "never", "--stale", "26h").failed(1, "no snapshots named never")
    assert len(cli("snapshots", "late").out.splitlines()) == 3


def test_diff_shows_the_blocks_that_differ(cli, saved):
    patch("disk", BLOCK + 5, b"changed")
    cli("backup", "disk", "--name", "db")
    assert f"at byte {BLOCK}, 256.0 KiB" in cli("diff", saved["snapshot"], "db").out
    [member] = cli("diff", saved["snapshot"], "db", "--json").json["members"]
    extents = [{"offset": BLOCK, "length": BLOCK}]
    assert has(member, change="changed", bytes_changed=BLOCK, extents=extents, exact=True)


def test_stats_add_up_to_what_is_on_disk(cli, saved):
    sizes = [path.stat().st_size for path in Path("repo").rglob("*") if path.is_file()]
    stats = cli("stats", "--json").json
    assert has(stats, snapshots=1, names=1, bytes_protected=len(CONTENT), objects=len(sizes))
    assert stats["bytes_stored"] == sum(stats["bytes_by_kind"].values()) == sum(sizes)
    assert "1 of 1 name" in cli("stats").out


@pytest.mark.parametrize(
    "words", ["--read-data", "--read-data db", "db --read-data=100%", "--read-data 1/1 db"]
)
def test_reading_data_back_finds_a_flipped_bit(cli, saved, words):
    assert cli("verify", *words.split(), "--json").json["ok"]
    flip_a_bit("data")
    status, out, _ = cli("verify", *words.split())
    assert status == 4
    assert "disk depends on damaged data" in out


def test_damage_fails_a_restore_and_is_placed_by_verify(cli, saved):
    flip_a_bit("data")
    assert cli("restore", "db", "out").failed(4, "verify --read-data")
    assert not Path("out").exists()
    [damaged] = cli("verify", "--read-data", "--json").json["damaged"]
    assert has(damaged, snapshot=saved["snapshot"], name="db", member="disk")


def test_a_damaged_snapshot_does_not_hide_the_others(cli, saved):
    flip_a_bit("snapshots")
    cli("backup", "disk", "--name", "other")
    outcome = cli("snapshots", "--json")
    assert outcome.failed(4, "not listed")
    assert [each["name"] for each in outcome.json] == ["other"]
    assert "is unreadable" in cli("verify").out


def test_verify_against_a_source_says_where_it_differs(cli, saved):
    patch("disk", 2 * BLOCK, b"x")
    outcome = cli("verify", "db", "--against", "disk", "--json")
    assert outcome.status == 4
    assert outcome.json["differing"][0]["extents"] == [{"offset": 2 * BLOCK, "length": BLOCK}]


def test_a_write_only_key_backs_up_and_cannot_restore(bare, cli):
    added = cli("key", "add", "--write-only", "--new-key-file", "agent", "--label", "a", "--json")
    assert has(added.json, write_only=True, label="a", kind="key file", current=False)
    assert cli("key", "list", "--json").json[1] == added.json
    assert "write-only" in cli("key", "list").out
    assert bare("backup", "disk", "-r", "repo", "--key-file", "agent").status == 0
    assert bare("restore", "disk", "out", "-r", "repo", "--key-file", "agent").failed(1, "write-")
    assert cli("restore", "disk", "out").status == 0


def test_a_removed_key_opens_nothing_and_the_last_one_stays(bare, cli):
    [own] = cli("key", "list", "--json").json
    assert cli("key", "remove", own["key"]).failed(1, "last key")
    other = cli("key", "add", "--new-key-file", "other", "--json").json["key"]
    assert "would remove" in cli("key", "remove", other[:6], "--dry-run").out
    assert bare("stats", "-r", "repo", "--key-file", "other").status == 0
    assert "revokes nothing" in cli("key", "remove", other[:6]).err
    assert bare("stats", "-r", "repo", "--key-file", "other").status == 12


def test_passwd_replaces_the_secret(bare, cli):
    assert cli("key", "passwd", "--new-key-file", "new").status == 0
    assert cli("stats").status == 12
    assert bare("stats", "-r", "repo", "--key-file", "new").status == 0


def test_the_reference_lists_every_json_field_of_each_command(cli, saved):
    def fields(value):
        if isinstance(value, list):
            return set().union(*map(fields, value))
        if isinstance(value, dict):
            return set(value) | fields(value.get("members"))
        return set()

    page = (Path(__file__).parents[2] / "docs/cli.md").read_text("utf-8").partition("## JSON")[2]
    rows = {
        row.split("`")[1].removesuffix(" …"): row
        for row in page.splitlines()
        if row.startswith("| `")
    }
    rows["backup"] += rows["snapshots"]
    for line in [
        "init -r other",
        "backup disk",
        "restore db out",
        "snapshots",
        "diff db db",
        "stats",
        "verify",
        "untrack disk",
        "key list",
    ]:
        row = rows[line.split()[0]].replace("costs", "`seconds` `warnings` `requests`")
        found = fields(cli(*line.split(), "--json").json)
        assert {name for name in found if f"`{name}`" not in row} == set(), line


def test_a_name_that_is_dated_in_the_future_counts_as_stale(cli, monkeypatch):
    next_year = time.time_ns() + 365 * 86400 * 10**9
    with monkeypatch.context() as wrong_clock:
        wrong_clock.setattr(time, "time_ns", lambda: next_year)
        cli("backup", "disk")
    assert cli("snapshots", "--stale", "1d").failed(1, "dated in the future")


def test_a_restore_to_a_descriptor_reaches_its_holder(cli, saved):
    with tempfile.TemporaryFile(dir=".") as file:
        assert cli("restore", "db", f"/dev/fd/{file.fileno()}").status == 0
        assert file.read() == CONTENT


def test_a_backup_of_a_device_that_is_in_use_warns(cli):
    with loop_device(Path("disk").absolute()) as device:
        assert cli("backup", str(device)).err == ""
        with open(os.open(device, os.O_RDONLY | os.O_EXCL)):
            assert "is mounted or in use" in cli("backup", str(device)).err
