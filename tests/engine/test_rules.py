"""Keep-rules on bare times: each rule, their union, calendars, and restic as a peer."""

import json
import math
import os
import random
import subprocess
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from blockhaul import Keep, UsageError
from tests.importers import restic_repositories
from tests.support.programs import require

BERLIN, TOKYO = ZoneInfo("Europe/Berlin"), ZoneInfo("Asia/Tokyo")
ZONES = [UTC, BERLIN, ZoneInfo("America/Havana"), ZoneInfo("Australia/Lord_Howe")]
FORMATS = {
    "hourly": "%Y-%m-%d %H %z",
    "daily": "%Y-%m-%d",
    "weekly": "%G-%V",
    "monthly": "%Y-%m",
    "yearly": "%Y",
}


def reasons(moments, zone=UTC, **rules):
    """`moments` are in UTC, and serve as their own ids."""
    times = {each: datetime.fromisoformat(each).replace(tzinfo=UTC) for each in sorted(moments)}
    return Keep(**rules).reasons(times, zone)


def kept(moments, zone=UTC, **rules):
    return sorted(reasons(moments, zone, **rules))


HISTORY = [
    "2024-06-01 12:00",
    "2025-12-31 12:00",
    "2026-02-27 12:00",
    "2026-03-01 12:00",  # a Sunday
    "2026-03-02 12:00",
    "2026-03-04 09:10",
    "2026-03-04 11:10",
    "2026-03-04 11:50",
]


@pytest.mark.parametrize(
    ("rule", "value", "positions"),
    [
        ("last", 2, [6, 7]),
        ("within", 2 * 3600 + 40 * 60, [5, 6, 7]),
        ("within", 2 * 3600 + 40 * 60 - 1, [6, 7]),
        ("hourly", 2, [5, 7]),
        ("daily", 3, [3, 4, 7]),
        ("weekly", 3, [1, 3, 7]),
        ("monthly", 3, [1, 2, 7]),
        ("yearly", 10**30, [0, 1, 7]),
    ],
)
def test_a_rule_keeps_the_newest_of_periods_that_have_a_snapshot(rule, value, positions):
    assert reasons(HISTORY, **{rule: value}) == {HISTORY[each]: [rule] for each in positions}


def test_rules_overlap_and_each_is_given_as_a_reason():
    assert reasons(HISTORY, last=2, daily=2, weekly=2, yearly=2) == {
        HISTORY[7]: ["last", "daily", "weekly", "yearly"],
        HISTORY[6]: ["last"],
        HISTORY[4]: ["daily"],
        HISTORY[3]: ["weekly"],
        HISTORY[1]: ["yearly"],
    }


def test_a_week_runs_from_monday_across_the_new_year():
    days = ["2026-12-27", "2026-12-28", "2026-12-31", "2027-01-03", "2027-01-04"]
    assert kept(days, weekly=9) == ["2026-12-27", "2027-01-03", "2027-01-04"]


@pytest.mark.parametrize("rule", ["daily", "weekly", "monthly", "yearly"])
def test_periods_are_those_of_the_zone(rule):
    moments = ["2023-12-31 14:59", "2023-12-31 15:00"]  # a Sunday
    assert kept(moments, UTC, **{rule: 2}) == moments[1:]
    assert kept(moments, TOKYO, **{rule: 2}) == moments


def test_an_hour_starts_on_the_zones_half_hour():
    moments = ["2026-01-01 10:20", "2026-01-01 10:40", "2026-01-01 11:20"]
    assert kept(moments, ZoneInfo("Asia/Kolkata"), hourly=9) == [moments[0], moments[2]]


def test_the_hour_that_comes_twice_is_two_hours_of_one_long_day():
    moments = ["2026-10-24 22:00", "2026-10-25 00:30", "2026-10-25 01:30", "2026-10-25 22:59"]
    assert kept(moments, BERLIN, hourly=9) == moments
    assert kept(moments, BERLIN, daily=9) == moments[-1:]


def test_a_short_day_ends_after_23_hours_and_within_counts_elapsed_time():
    moments = ["2026-03-28 23:00", "2026-03-29 21:59", "2026-03-29 22:00"]
    assert kept(moments, BERLIN, daily=9) == moments[1:]
    assert kept(moments, BERLIN, within=23 * 3600) == moments


@pytest.mark.parametrize("rules", [{}, {"last": 0}, {"within": 0.0, "daily": 0}])
def test_rules_that_would_keep_nothing_are_refused(rules):
    with pytest.raises(UsageError, match="would keep nothing"):
        Keep(**rules)


@pytest.mark.parametrize(
    ("rule", "value"),
    [("daily", each) for each in (-1, 1.5, True, "7", None)]
    + [("within", each) for each in (-1, math.nan, math.inf, timedelta(1))],
)
def test_a_bad_value_is_refused_even_beside_a_good_rule(rule, value):
    with pytest.raises(UsageError, match=f"--keep-{rule} must be"):
        Keep(last=1, **{rule: value})


def by_definition(times, zone, rule, value):
    if rule == "last":
        return set(list(times)[-value:])
    if rule == "within":
        start = max(times.values()) - timedelta(seconds=value)
        return {each for each, time in times.items() if time >= start}
    newest = {time.astimezone(zone).strftime(FORMATS[rule]): each for each, time in times.items()}
    return set(sorted(newest.values())[-value:])


@pytest.mark.slow
@settings(max_examples=300)
@given(
    gaps=st.lists(
        st.integers(0, 5400) | st.integers(0, 3 * 86400) | st.integers(0, 200 * 86400), min_size=1
    ),
    start=st.sampled_from(["2026-10-24 22:00", "2026-11-01 03:00", "2026-04-04 13:00"]),
    zone=st.sampled_from(ZONES),
    counts=st.dictionaries(st.sampled_from(["last", *FORMATS]), st.integers(1, 6), min_size=1),
    within=st.just(0) | st.integers(1, 5 * 86400),
)
def test_any_rules_keep_their_union_and_the_newest_and_keep_it_again(
    gaps, start, zone, counts, within
):
    first = datetime.fromisoformat(start).replace(tzinfo=UTC)  # just before clocks go back
    times = {f"{n:04}": first + timedelta(seconds=sum(gaps[: n + 1])) for n in range(len(gaps))}
    rules = counts | ({"within": within} if within else {})
    found = Keep(**rules).reasons(times, zone)
    assert {(each, rule) for each, why in found.items() for rule in why} == {
        (each, rule) for rule, n in rules.items() for each in by_definition(times, zone, rule, n)
    }
    assert max(times) in found
    assert Keep(**rules).reasons({each: times[each] for each in sorted(found)}, zone) == found


@pytest.mark.slow
def test_restic_keeps_the_same_snapshots_for_the_same_reasons(tmp_path):
    """But for the oldest, which restic also keeps while a rule has periods to spare."""
    require("restic")
    restic_repositories.init(repository := tmp_path / "repo")
    settings = {"RESTIC_REPOSITORY": str(repository), "TZ": BERLIN.key}
    settings["RESTIC_PASSWORD"] = restic_repositories.PASSWORD

    def restic(*argv):
        command = ["restic", "--no-cache", "--json", *argv]
        options = {"env": os.environ | settings, "cwd": tmp_path, "timeout": 60}
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, **options).stdout

    # Both sides of a change of clocks, and of a midnight that ends a week, a month and a year.
    edges = ["2023-12-31 22:59", "2023-12-31 23:01", "2025-03-30 00:59", "2025-03-30 01:01"]
    moments = [datetime.fromisoformat(each).replace(tzinfo=UTC) for each in edges]
    rng = random.Random(0)
    for most_hours in (1, 1, 1, 1, 30, 30, 30, 30, 200, 200, 1500, 1500):
        moments.append(moments[-1] + timedelta(seconds=rng.randrange(1, most_hours * 3600)))
    times = {moment.isoformat(): moment for moment in moments}
    (tmp_path / "file").write_text("content")
    for moment in moments:
        restic("backup", "file", "--time", f"{moment.astimezone(BERLIN):%Y-%m-%d %H:%M:%S}")

    policies = [dict.fromkeys(FORMATS, 99), {"daily": 7, "weekly": 4, "monthly": 12}]
    policies += [{rule: rng.randrange(1, 8) for rule in ("last", *FORMATS)} for _ in range(2)]
    policies += [{"within": hours * 3600} for hours in (1500, 3000)]
    for rules in policies:
        flags = [
            f"--keep-within={n // 3600}h" if rule == "within" else f"--keep-{rule}={n}"
            for rule, n in rules.items()
        ]
        [group] = json.loads(restic("forget", "--dry-run", "--no-lock", *flags))
        theirs = {
            (datetime.fromisoformat(each["snapshot"]["time"]), match.split()[0])
            for each in group["reasons"]
            for match in each["matches"]
            if not match.startswith("oldest")
        }
        ours = Keep(**rules).reasons(times, BERLIN)
        assert {(times[each], rule) for each, why in ours.items() for rule in why} == theirs
