"""The zstd level that a backup uses now.

`auto` takes the highest at which the workers still outrun the link, by a margin that narrows as
packs queue up. That margin also finds a link that has become faster: more gets through, the
measured rate rises, and the level falls.
"""

import threading
from dataclasses import dataclass, fields
from typing import NamedTuple

from blockhaul.repository.compression import AUTO_LEVEL, Compression, Level, starting_level
from blockhaul.repository.pack_pace import PackPace
from blockhaul.runtime.job import Job


class _Rung(NamedTuple):
    cost: float
    size: float


# CPU time and stored size against level 1, on an OS image in blocks of 256 KiB. Only their rough
# spacing matters, since both are measured again at the level in use. Other levels buy little.
_LADDER: dict[Level, _Rung] = {
    AUTO_LEVEL: _Rung(1.0, 1.0),
    3: _Rung(1.5, 0.95),
    7: _Rung(5.2, 0.91),
    9: _Rung(7.6, 0.90),
    14: _Rung(45.0, 0.865),
    16: _Rung(56.0, 0.855),
}
_LEAST_SHARE, _MOST_SHARE = 0.5, 1.0  # of the workers' time, as the queue goes from empty to full
_HALF_LIFE = 1.0  # seconds of each worker's time


@dataclass
class Tally:
    """What a worker did at one level."""

    shrunk_from: float = 0.0
    shrunk_to: float = 0.0
    stored_raw: float = 0.0
    compress_seconds: float = 0.0
    other_seconds: float = 0.0
    """All the rest, but for the wait for uploads."""

    def note_blob(self, plain: int, payload: int) -> None:
        if payload < plain:
            self.shrunk_from += plain
            self.shrunk_to += payload
        else:
            self.stored_raw += plain


class LevelChooser:
    """Safe to call from many threads."""

    def __init__(self, setting: Compression, job: Job, pace: PackPace) -> None:
        self.current: Level = starting_level(setting)
        self.used: dict[int, int] = {}  # the bytes that shrank at each level
        self._is_auto = setting == "auto"
        self._job = job
        self._pace = pace
        self._lock = threading.Lock()
        self._recent = Tally()  # as it would have been at level 1

    def note(self, level: Level, tally: Tally) -> None:
        if level != "off" and tally.shrunk_from:
            with self._lock:
                self.used[level] = self.used.get(level, 0) + int(tally.shrunk_from)
        if not self._is_auto:
            return
        seconds = tally.compress_seconds + tally.other_seconds
        kept = 0.5 ** (seconds / self._job.budget.workers / _HALF_LIFE)
        tally.compress_seconds /= _LADDER[level].cost
        tally.shrunk_to /= _LADDER[level].size
        with self._lock:
            for name in (field.name for field in fields(Tally)):
                value = getattr(self._recent, name) * kept + getattr(tally, name)
                setattr(self._recent, name, value)
            self.current = self._choose()

    def _choose(self) -> Level:
        recent, rate = self._recent, self._pace.rate
        if not rate or not recent.shrunk_to:
            return AUTO_LEVEL
        share = _LEAST_SHARE + (_MOST_SHARE - _LEAST_SHARE) * self._pace.fullness
        seconds_per_byte = share * min(self._job.cpus, self._job.budget.workers) / rate
        # What did not shrink pays for the other stages, but buys no compression: the next blocks
        # may all be compressible.
        other = max(0.0, recent.other_seconds - recent.stored_raw * seconds_per_byte)
        affordable = (
            level
            for level, (cost, size) in reversed(_LADDER.items())
            if other + recent.compress_seconds * cost <= recent.shrunk_to * size * seconds_per_byte
        )
        return next(affordable, AUTO_LEVEL)
