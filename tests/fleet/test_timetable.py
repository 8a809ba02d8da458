from datetime import UTC, datetime, timedelta

import pytest

from blockhaul import UsageError
from blockhaul.fleet.timetable import Timetable


def at(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


@pytest.mark.parametrize(
    ("last", "now", "due"),
    [
        ("2026-06-01T00:30", "2026-06-02T00:29:59", None),
        ("2026-06-01T00:30", "2026-06-02T00:30", "2026-06-02T00:30"),
        ("2020-01-01T00:00", "2026-06-02T12:00", "2026-06-02T00:30"),
        ("2026-10-25T00:30", "2026-10-25T01:31", None),  # 02:30 comes twice that night
        ("2026-03-28T01:30", "2026-03-29T01:00", "2026-03-29T01:00"),  # and here not at all
        ("2026-06-03T00:30", "2026-06-02T12:00", None),  # the clock was set back
    ],
)
def test_a_schedule_is_due_once_for_all_that_it_missed(last, now, due):
    assert Timetable("30 2 * * *", "Europe/Oslo").due(at(last), at(now)) == (due and at(due))


def test_a_schedule_does_not_walk_through_years_of_missed_minutes():
    now = at("2026-06-02T12:00:30")
    assert Timetable("* * * * *", "UTC").due(at("1990-01-01"), now) == now - timedelta(seconds=30)


@pytest.mark.parametrize(
    ("schedule", "zone"),
    [("61 * * * *", "UTC"), ("0 0 30 2 *", "UTC"), ("@daily", "Mars"), ("@daily", "../passwd")],
)
def test_a_wrong_schedule_says_how_to_write_one(schedule, zone):
    with pytest.raises(UsageError, match="write it as"):
        Timetable(schedule, zone)


@pytest.mark.parametrize(
    ("schedule", "day", "times"),
    [
        ("0 * * * *", "2026-10-25", "00:00 01:00 02:00"),
        ("@hourly", "2026-03-29", "00:00 01:00 02:00"),
        ("0,30 2 * * *", "2026-10-25", "00:00 00:30 01:00"),  # the last is the next day's
        ("0,30 2 * * *", "2026-03-29", "01:00 00:00 00:30"),
    ],
)
def test_when_the_clocks_change_only_an_hourly_schedule_follows_real_time(schedule, day, times):
    timetable, found = Timetable(schedule, "Europe/Oslo"), [at(day) - timedelta(seconds=1)]
    for _ in range(3):
        found.append(timetable.after(found[-1]))
    assert " ".join(f"{each:%H:%M}" for each in found[1:]) == times
    assert (found[3] - found[1] > timedelta(hours=12)) == schedule.startswith("0,30")
