"""`Trace`: a timeline in the array form of Chrome's trace format, which Perfetto opens.

Events go to the file every half second, and each write leaves a whole JSON array there.
"""

import contextlib
import json
import os
import stat
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Self

from blockhaul.runtime.errors import UsageError
from blockhaul.runtime.job import Observer
from blockhaul.runtime.meter import Attempt, Meter
from blockhaul.runtime.repeating import repeating

_HEAD = b'[{"name":"process_name","ph":"M","pid":1,"tid":0,"args":{"name":"blockhaul"}}'
_TAIL = b"\n]\n"
_TICK = 0.5
_ROUND = 0.02  # a thread's stages are summed for at least this long
_MOST_PENDING = 2000
_RATES = ("read", "new", "uploaded", "downloaded", "written")
_encode = json.JSONEncoder(separators=(",", ":"), default=str).encode


@dataclass
class _Track:
    """A thread is shown as `number`, and the sums of its stages as the next number."""

    number: int
    name: str
    start: float = 0.0
    end: float = 0.0
    has_stages: bool = False
    stages: dict[str, list[float]] = field(default_factory=dict)


class Trace(Observer, Meter):
    """A context, and an observer like `Metrics`. It stops at `limit` bytes, and tells `warn`."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        limit: int = 512 << 20,
        warn: Callable[[str], None] | None = None,
    ) -> None:
        self.meters = (self,)
        self._path, self._limit, self._warn = os.fspath(path), limit, warn or self.warning
        self._fd: int | None = None
        self._size = len(_HEAD)
        self._pending: list[str] = []
        self._tracks: dict[threading.Thread, _Track] = {}
        self._next_number = 2
        self._moved: Counter[str] = Counter()
        self._origin = self._ticked = time.perf_counter()
        self._cpu = time.process_time()
        self._lock = threading.RLock()
        self._ticking = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self._fd = _open(self._path)
        self._flush(head=_HEAD)
        self._ticking.enter_context(repeating("trace", lambda: self._tick(_TICK), lambda: _TICK))
        return self

    def __exit__(self, *_: object) -> None:
        self._ticking.close()
        with self._lock:
            self._tick(idle=0)
            self._close()

    def spent(
        self, seconds: Mapping[str, float], cpu: Mapping[str, float], sizes: Mapping[str, int]
    ) -> None:
        with self._lock:
            track, now = self._track(), time.perf_counter()
            if track.end - track.start >= _ROUND and not track.stages.keys().isdisjoint(seconds):
                self._draw_stages(track)
            if not track.stages:
                track.start = max(track.end, self._origin)
            track.end = now
            for stage, spent in seconds.items():
                totals = track.stages.setdefault(stage, [0.0, 0.0, 0])
                totals[0] += max(0.0, spent)
                totals[1] += cpu.get(stage, 0.0)
                totals[2] += sizes.get(stage, 0)

    def counted(self, amounts: Mapping[str, int]) -> None:
        with self._lock:
            self._moved.update({kind: amounts[kind] for kind in _RATES if kind in amounts})

    def spanned(self, name: str, start: float, details: Mapping[str, object]) -> None:
        self._slice(name, "span", start, time.perf_counter(), details)

    def requested(self, attempt: Attempt) -> None:
        details = {"object": attempt.name, "outcome": attempt.outcome, "bytes": attempt.size}
        self._slice(attempt.verb, "store", attempt.start, attempt.start + attempt.seconds, details)

    def retried(self, verb: str, reason: str) -> None:
        with self._lock:
            now, details = self._micros(time.perf_counter()), {"verb": verb, "reason": reason}
            self._add("retry", "i", self._track().number, details, cat="store", ts=now, s="t")

    def interrupted(self) -> None:
        self._tick(idle=0)

    def _slice(
        self,
        name: str,
        category: str,
        start: float,
        end: float,
        details: Mapping[str, object],
        number: int | None = None,
    ) -> None:
        first, last = self._micros(start), self._micros(end)
        with self._lock:
            number = number or self._track().number
            self._add(name, "X", number, details, cat=category, ts=first, dur=last - first)

    def _draw_stages(self, track: _Track) -> None:
        """End to end, and shrunk to fit if the thread spoke for several."""
        if not track.has_stages:
            track.has_stages = True
            self._add("thread_name", "M", track.number + 1, {"name": f"{track.name} stages"})
        total = sum(seconds for seconds, _, _ in track.stages.values())
        start = max(track.start, track.end - total)
        scale = (track.end - start) / total if total else 0
        for stage, (seconds, cpu, size) in track.stages.items():
            if seconds:
                end = min(start + seconds * scale, track.end)
                details = {"seconds": round(seconds, 6), "cpu": round(cpu, 6), "bytes": size}
                self._slice(stage, "stage", start, end, details, track.number + 1)
                start = end
        track.stages.clear()

    def _track(self) -> _Track:
        thread = threading.current_thread()
        if (track := self._tracks.get(thread)) is None:
            track = _Track(self._next_number, thread.name.removeprefix("blockhaul-"))
            self._next_number += 2
            if self._fd is not None:  # or else nothing would ever drop it
                self._tracks[thread] = track
            self._add("thread_name", "M", track.number, {"name": track.name})
        return track

    def _micros(self, moment: float) -> int:
        return max(0, round((moment - self._origin) * 1e6))

    def _add(
        self, name: str, phase: str, number: int, details: Mapping[str, object], **more: object
    ) -> None:
        if self._fd is not None:
            event = {"name": name, "ph": phase, "pid": 1, "tid": number, **more, "args": details}
            self._pending.append(",\n" + _encode(event))
            if len(self._pending) >= _MOST_PENDING:
                self._flush()

    def _tick(self, idle: float) -> None:
        with self._lock:
            now, cpu = time.perf_counter(), time.process_time()
            for thread, track in list(self._tracks.items()):
                if track.stages and now - track.end >= idle:
                    self._draw_stages(track)
                if not track.stages and not thread.is_alive():
                    del self._tracks[thread]
            passed, since = max(now - self._ticked, 1e-6), self._micros(self._ticked)
            rates = {kind: round(size / passed / 2**20, 2) for kind, size in self._moved.items()}
            if rates:
                self._add("MiB/s", "C", 0, rates, ts=since)
            self._add("CPU", "C", 0, {"cores": round((cpu - self._cpu) / passed, 2)}, ts=since)
            self._ticked, self._cpu, self._moved = now, cpu, Counter(dict.fromkeys(self._moved, 0))
            self._flush()

    def _flush(self, head: bytes = b"") -> None:
        events, self._pending = "".join(self._pending).encode(), []
        if self._fd is None:
            return
        if self._size + len(events) + len(_TAIL) > self._limit and not head:
            self._give_up(f"it has reached its limit of {self._limit:,} bytes")
            return
        try:
            data, offset = head + events + _TAIL, self._size - len(head)
            while data:
                written = os.pwrite(self._fd, data, offset)
                data, offset = data[written:], offset + written
            self._size += len(events)
        except OSError as error:
            with contextlib.suppress(OSError):
                os.ftruncate(self._fd, 0 if head else self._size)
                os.pwrite(self._fd, b"" if head else _TAIL, self._size)
            self._give_up(error.strerror or str(error))

    def _give_up(self, cause: str) -> None:
        self._close()
        self._warn(f"the trace {self._path} ends early: {cause}")

    def _close(self) -> None:
        fd, self._fd = self._fd, None
        if fd is not None:
            with contextlib.suppress(OSError):
                os.close(fd)


def _open(path: str) -> int:
    """Replaces only a trace, since the path could be a slip for the volume to back up."""
    try:
        with contextlib.suppress(FileNotFoundError):
            if not stat.S_ISREG(os.stat(path).st_mode) or not _is_trace(path):
                raise UsageError(f"{path} exists and is no trace; remove it, or give another path")
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
    except OSError as error:
        raise UsageError(
            f"cannot write a trace to {path}: {error.strerror}; give another path"
        ) from None


def _is_trace(path: str) -> bool:
    with open(path, "rb") as file:
        return file.read(len(_HEAD)) in (b"", _HEAD)
