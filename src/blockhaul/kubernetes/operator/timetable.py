"""When a Schedule is due. There is no I/O here."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from blockhaul.runtime.errors import UsageError

_NAMED = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}


class Timetable:
    """As Debian's cron: a fixed time comes once on the days when the clocks change."""

    def __init__(self, expression: str, zone: str) -> None:
        self._expression = _NAMED.get(expression, expression)
        try:
            self._zone = ZoneInfo(zone)
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise UsageError(f"{zone!r} is no time zone; write it as Europe/Oslo or UTC") from None
        try:
            self.after(datetime.now(UTC))
        except (CronSimError, StopIteration) as error:
            cause = str(error).lower() or "it never comes"
            raise UsageError(f"the schedule is wrong: {cause}; write it as `30 2 * * *`") from None

    def after(self, moment: datetime) -> datetime:
        return next(CronSim(self._expression, moment.astimezone(self._zone))).astimezone(UTC)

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
