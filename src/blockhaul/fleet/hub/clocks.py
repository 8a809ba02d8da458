"""Cron schedules and backup windows, in a policy's time zone."""

import re
from datetime import datetime, time, timedelta
from typing import Self
from zoneinfo import ZoneInfo

import msgspec
from croniter import croniter

from blockhaul.fleet.hub.refusals import InvalidError

_ALIASES = ("@hourly", "@daily", "@weekly", "@monthly", "@yearly")
_CLOCK = r"([01]?[0-9]|2[0-3]|24(?=:00)):([0-5][0-9])"


def check_zone(name: str) -> None:
    try:
        ZoneInfo(name)
    except (KeyError, ValueError, OSError, TypeError, ImportError, RecursionError):
        raise InvalidError(
            f"time-zone: there is no zone '{name}'; write it as UTC or Europe/Berlin"
        ) from None


def check_schedule(schedule: str, field: str, zone: str, now: float) -> None:
    fields = schedule.lower().split()
    # `R` is a random time, on which replicas would disagree.
    plain = len(fields) in (5, 6) and not any(re.search(r"\br\b", each) for each in fields)
    try:
        if (plain and schedule.isascii()) or schedule in _ALIASES:
            next_run(schedule, zone, now)
            return
    except (ValueError, LookupError, ArithmeticError, TypeError):
        pass
    raise InvalidError(
        f"{field}: '{schedule}' is not a cron schedule that ever comes; "
        "write it as '30 2 * * *', for 02:30 each day"
    )


def next_run(schedule: str, zone: str, after: float) -> float:
    start = datetime.fromtimestamp(after, ZoneInfo(zone))
    times = croniter(schedule, start, second_at_beginning=True)
    while is_repeat(schedule, zone, following := float(times.get_next(float))):
        pass
    return following


def is_repeat(schedule: str, zone: str, moment: float) -> bool:
    """When the clocks go back a time of day comes twice. As in cron, only hourly jobs run again."""
    fields = schedule.split()
    hourly = schedule == "@hourly" or (len(fields) > 1 and fields[-4].startswith("*"))
    return bool(datetime.fromtimestamp(moment, ZoneInfo(zone)).fold) and not hourly


class Window(msgspec.Struct, frozen=True):
    """Open each day by the wall clock, so it is an hour longer or shorter when that changes."""

    opens: time
    closes: time
    zone: str

    @classmethod
    def parse(cls, text: str, zone: str) -> Self:
        if match := re.fullmatch(f"{_CLOCK} ?[-\N{EN DASH}] ?{_CLOCK}", text.strip()):
            opens, closes = (time(int(match[n]) % 24, int(match[n + 1])) for n in (1, 3))
            if opens != closes:
                return cls(opens, closes, zone)
        raise InvalidError(f"window: '{text}' is not a part of a day; write it as 22:00-06:00")

    def span(self, moment: float) -> tuple[float, float]:
        """What is left of the window that `moment` lies in, or else all of the next."""
        zone = ZoneInfo(self.zone)
        day = datetime.fromtimestamp(moment, zone).date() - timedelta(days=1)
        while True:
            last_day = day + timedelta(days=self.closes < self.opens)
            start = max(moment, datetime.combine(day, self.opens, zone).timestamp())
            end = datetime.combine(last_day, self.closes, zone).timestamp()
            if start < end:
                return start, end
            day += timedelta(days=1)
