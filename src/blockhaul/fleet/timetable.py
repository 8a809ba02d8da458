"""When a cron schedule is due, for a hub's policies and a cluster's Schedules. There is no I/O.

DBOS fires the hub's ticks by croniter, so no other library may decide this. A time that the clocks
skip comes as they jump. One that they repeat comes once, unless the hour is a wildcard.
"""

import re
from datetime import UTC, datetime, timedelta

from croniter import croniter

from blockhaul.runtime.errors import UsageError
from blockhaul.runtime.units import parse_zone

_ALIASES = ("@hourly", "@daily", "@weekly", "@monthly", "@yearly")


class Timetable:
    """Five fields, or six with the seconds first. Raises UsageError."""

    def __init__(self, schedule: str, zone: str) -> None:
        self._schedule, self._zone = schedule, parse_zone(zone)
        fields = schedule.split()
        # `R` is a random time, on which replicas would disagree.
        is_plain = len(fields) in (5, 6) and not re.search(r"(?i)\br\b", schedule)
        self._is_hourly = schedule == "@hourly" or (is_plain and fields[-4].startswith("*"))
        try:
            if (is_plain and schedule.isascii()) or schedule in _ALIASES:
                self.after(datetime.now(UTC))
                return
        except (ValueError, LookupError, ArithmeticError, TypeError):
            pass
        raise UsageError(
            f"'{schedule}' is not a cron schedule that ever comes; "
            "write it as '30 2 * * *', for 02:30 each day"
        )

    def is_repeat(self, time: datetime) -> bool:
        """Whether one of croniter's times is to be passed over."""
        return bool(time.astimezone(UTC).astimezone(self._zone).fold) and not self._is_hourly

    def after(self, moment: datetime) -> datetime:
        times = croniter(self._schedule, moment.astimezone(self._zone), second_at_beginning=True)
        while self.is_repeat(following := datetime.fromtimestamp(times.get_next(float), UTC)):
            pass
        return following

    def due(self, last: datetime, now: datetime) -> datetime | None:
        """The latest time after `last` that has come. Those before it are not made up for."""
        if (due := self.after(last)) > now:
            return None
        reach = timedelta(minutes=1)
        while now - reach > due and self.after(now - reach) > now:
            reach *= 2
        due = max(due, self.after(max(last, now - reach)))
        while (following := self.after(due)) <= now:
            due = following
        return due
