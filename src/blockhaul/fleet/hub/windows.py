"""The part of each day in which backups may start, in a policy's time zone."""

import re
from datetime import datetime, time, timedelta
from typing import Self
from zoneinfo import ZoneInfo

import msgspec

from blockhaul.fleet.hub.refusals import InvalidError

_CLOCK = r"([01]?[0-9]|2[0-3]|24(?=:00)):([0-5][0-9])"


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
