"""Keep-rules: which of one name's snapshots they keep, and why. There is no I/O here."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, fields
from datetime import datetime, tzinfo

from blockhaul.runtime.errors import UsageError

_PERIODS: dict[str, Callable[[datetime], Hashable]] = {
    # With the offset, the hour that comes twice at the end of summer time is two hours.
    "hourly": lambda time: (time.date(), time.hour, time.utcoffset()),
    "daily": lambda time: time.date(),
    "weekly": lambda time: time.isocalendar()[:2],
    "monthly": lambda time: (time.year, time.month),
    "yearly": lambda time: time.year,
}


@dataclass(frozen=True, kw_only=True)
class Keep:
    """What any rule keeps stays. 0 turns a rule off, and one at least must be on.

    From `hourly` on, a rule keeps the newest snapshot of each of the last N periods that have one.
    """

    last: int = 0
    within: float = 0
    """Seconds before the newest snapshot."""
    hourly: int = 0
    daily: int = 0
    weekly: int = 0
    monthly: int = 0
    yearly: int = 0

    def __post_init__(self) -> None:
        rules = {each.name: getattr(self, each.name) for each in fields(self)}
        for rule, value in rules.items():
            kinds = (int, float) if rule == "within" else (int,)
            if type(value) not in kinds or not 0 <= value < math.inf:
                what = "a number of seconds" if rule == "within" else "a whole number"
                raise UsageError(
                    f"--keep-{rule} must be {what}, 0 or more, not {value!r:.40}; "
                    "to keep all, give a large one"
                )
        if not any(rules.values()):
            raise UsageError(
                "these rules would keep nothing; give one above 0, such as --keep-last 1, "
                "or forget snapshots by id"
            )

    def reasons(self, times: Mapping[str, datetime], zone: tzinfo | None) -> dict[str, list[str]]:
        """The rules that keep each id, if any do. `times` are in UTC, oldest first."""
        kept: defaultdict[str, list[str]] = defaultdict(list)
        periods: dict[str, set[Hashable]] = {rule: set() for rule in _PERIODS}
        newest = max(times.values(), default=datetime.min)
        for position, (snapshot, time) in enumerate(reversed(list(times.items()))):
            if position < self.last:
                kept[snapshot].append("last")
            if self.within and (newest - time).total_seconds() <= self.within:
                kept[snapshot].append("within")
            local = time.astimezone(zone)
            for rule, seen in periods.items():
                if (
                    len(seen) < getattr(self, rule)
                    and (period := _PERIODS[rule](local)) not in seen
                ):
                    seen.add(period)
                    kept[snapshot].append(rule)
        return dict(kept)
