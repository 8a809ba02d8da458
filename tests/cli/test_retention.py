"""`forget`, `pin`, `unpin`, `snapshots` and `stats --cost`, as people and scripts see them."""

import re
from pathlib import Path

import pytest

from blockhaul.engine.prices import BUILT_IN
from tests.cli.harness import CONTENT, flip_a_bit, holds, patch
from tests.support.dates import dated, local_zone

DOCS = Path(__file__).parents[2] / "docs"
MOMENTS = ["2020-03-01 14:00", "2020-03-01 16:00", "2020-03-02 14:00"]


@pytest.fixture
def ids(cli):
    def backup(moment):
        with dated(moment):
            return cli("backup", "disk", "--name", "db", "--json").json["snapshot"]

    with local_zone("UTC"):
        yield [backup(moment) for moment in MOMENTS]


def listed(cli, *options):
    return [each["snapshot"] for each in cli("snapshots", "--json", *options).json]


def column(table, heading):
    first, *rows = table.splitlines()
    start = first.index(heading)
    return [row[start:].split("  ")[0] for row in rows]


def keys_in(document):
    if isinstance(document, list):
        return set().union(*map(keys_in, document))
    return set(document) | keys_in(list(document.values())) if isinstance(document, dict) else set()


def documented(page):
    return set(re.findall(r"`(\w+)`", (DOCS / page).read_text().partition("## JSON")[2]))


def test_rules_show_why_each_snapshot_stays(cli, ids):
    rules = ("forget", "--all", "--keep-last", "1", "--keep-daily", "2")
    assert cli(*rules, "--dry-run").out.splitlines() == [
        "ID        TIME                 NAME  ACTION  WHY",
        f"{ids[0][:8]}  2020-03-01 14:00:00  db    forget",
        f"{ids[1][:8]}  2020-03-01 16:00:00  db    keep    daily",
        f"{ids[2][:8]}  2020-03-02 14:00:00  db    keep    last, daily",
        "the rules go by local time: UTC (UTC+0000)",
        "would forget 1 of 3 snapshots",
    ]
    done = cli(*rules)
    assert (done.out.splitlines()[-1], "--undo" in done.err) == ("forgot 1 of 3 snapshots", True)
    assert (listed(cli), listed(cli, "--forgotten")) == (ids[1:], ids[:1])


@pytest.mark.parametrize(("zone", "offset"), [("Asia/Tokyo", "+0900"), ("Asia/Tokio", "+0000")])
def test_rules_name_the_offset_that_they_went_by(cli, saved, zone, offset):
    with local_zone(zone):
        assert f"(UTC{offset})" in cli("forget", "--all", "--keep-daily", "1", "--dry-run").out


def test_snapshots_warns_of_damage_that_no_verify_has_placed(cli, saved):
    flip_a_bit("data")
    assert cli("snapshots").err == ""
    assert cli("restore", "db", "out", "--salvage").status == 4
    assert "damage was found" in cli("snapshots").err
    cli("verify")
    assert cli("snapshots").err == ""


def test_rules_go_by_the_users_zone_and_json_by_utc(cli, ids):
    with local_zone("Asia/Tokyo"):
        result = cli("forget", "--name", "d*", "--keep-daily", "9", "--json").json
    time = "2020-03-01T16:00:00.000000+00:00"
    assert result["forgotten"] == [
        {"snapshot": ids[1], "time": time, "name": "db", "tags": [], "reasons": []}
    ]
    assert [each["reasons"] for each in result["kept"]] == [["daily"]] * 2
    assert keys_in(result) <= documented("retention.md")


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("", "give the ids to forget"),
        ("--all", "would keep nothing"),
        ("--all --keep-last 0 --keep-within 0", "would keep nothing"),
        ("--all --keep-last 1 --keep-daily -1", "--keep-daily must be"),
        ("--all --keep-within 1M", "is unclear"),
        ("--keep-last 1", "say which snapshots"),
        ("--all --tag t --keep-last 1", "one or the other"),
        ("abcd --keep-last 1", "never both"),
        ("--name vm1 vm2 --keep-last 1", "quote its glob"),
        ("--undo", "takes ids alone"),
        ("--undo abcd --all", "takes ids alone"),
    ],
)
def test_wrong_usage_is_refused_before_the_repository_is_opened(bare, argv, message):
    assert bare("forget", "-r", "nowhere", *argv.split()).failed(2, message)


@pytest.mark.slow
def test_forget_and_undo_by_id(cli, ids):
    short = ids[0][:8]
    snapshot = f"{short} (db, 2020-03-01 14:00:00)"
    assert cli("forget", short, "--dry-run").out == f"would forget {snapshot}\n"
    assert cli("forget", short).out == f"forgot {snapshot}\n"
    assert cli("forget", short).out == f"{snapshot} was forgotten already\n"
    assert len(column(cli("snapshots", "--forgotten").out, "FORGOTTEN")) == 1
    assert cli("restore", short, "out").failed(1, "is forgotten")
    assert cli("forget", "--undo", short).out == f"brought back {snapshot}\n"
    assert (cli("restore", short, "out").status, holds("out", CONTENT)) == (0, True)


def test_a_pin_shows_and_stops_a_forget(cli, ids):
    result = cli("pin", "db@2020-03-01", "--json").json
    [pinned] = result["snapshots"]
    assert (pinned["snapshot"], pinned["state"], pinned["changed"]) == (ids[1], "pinned", True)
    assert keys_in(result) <= documented("retention.md")
    assert column(cli("snapshots").out, "PINNED") == ["", "pinned", ""]
    assert cli("forget", *ids).failed(1, "`blockhaul unpin` frees it")
    assert cli("unpin", ids[1]).out.startswith(f"unpinned {ids[1][:8]}")
    assert [each["pinned"] for each in cli("snapshots", "--json").json] == [False] * 3


@pytest.mark.parametrize("argv", ["forget --all --keep-last 1", "snapshots", "stats --cost"])
def test_an_unreadable_snapshot_is_exit_4_with_a_whole_document(cli, saved, argv):
    [record] = Path("repo/snapshots").glob("*/*")
    patch(record, 40, b"garbage")
    done = cli(*argv.split(), "--json")
    assert (done.failed(4, saved["snapshot"]), type(done.json) in (list, dict)) == (True, True)


@pytest.mark.slow
def test_snapshots_shows_how_each_was_last_verified(cli, ids):
    def shown():
        return set(column(cli("snapshots").out, "VERIFIED"))

    assert "VERIFIED" not in cli("snapshots").out
    for day, argv, expected in [
        ("2021-01-01", ["db"], {"", "2021-01-01 structure"}),
        ("2021-01-02", ["--read-data"], {"2021-01-02 data"}),
        ("2021-01-03", [], {"2021-01-03 structure, data 2021-01-02"}),
    ]:
        with dated(day):
            assert cli("verify", *argv).status == 0
        assert shown() == expected
    flip_a_bit("data")
    with dated("2021-01-04"):
        assert cli("verify", "db", "--read-data").status == 4
    assert shown() == {
        "2021-01-04 DAMAGED",
        "2021-01-03 structure, data 2021-01-02 (damage found since)",
    }
    verified = cli("snapshots", "--json").json[0]["verified"]
    assert verified == {
        "time": "2021-01-03T00:00:00.000000+00:00",
        "data_time": "2021-01-02T00:00:00.000000+00:00",
        "depth": "data",
        "damaged": False,
        "suspect": True,
    }
    assert set(verified) <= documented("retention.md")


def test_stats_adds_the_costs_and_the_date_of_their_prices(cli, saved):
    plain, costs = cli("stats").out, cli("stats", "--cost").out
    assert costs.startswith(plain)
    assert "Prices in USD, as of 2026-05-01" in costs
    stats = cli("stats", "--cost", "--json").json
    month = stats["bytes_stored"] / 2**30 * 0.023
    assert stats["cost"]["month"] == pytest.approx(month)
    assert f"A month of storage: {month:.6f}\n" in costs
    assert keys_in(stats["cost"]) <= documented("cost.md")


def test_another_table_replaces_the_prices(cli, saved):
    table = BUILT_IN.read_text().replace("USD", "EUR").replace("0.023", str(1 << 30))
    Path("prices.toml").write_text(table, "utf-8-sig", newline="\r\n")
    out, stored = cli("stats", "--prices", "prices.toml").out, cli("stats", "--json").json
    assert "Prices in EUR" in out
    assert f"A month of storage: {stored['bytes_stored']:,}.00\n" in out
    Path("prices.toml").write_text(table.replace("currency", "curency"))
    assert cli("stats", "--prices", "prices.toml").failed(2, "unknown key `curency`")


def test_the_table_in_the_manual_can_be_used(cli, saved):
    [table] = re.findall(r"```toml\n(.*?)```", (DOCS / "cost.md").read_text(), re.DOTALL)
    Path("prices.toml").write_text(table)
    assert cli("stats", "--prices", "prices.toml", "--json").json["cost"]["currency"] == "EUR"
