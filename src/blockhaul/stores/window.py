"""How many requests of one kind are in flight: more until the link is full, fewer on SlowDown."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

from blockhaul.runtime.errors import ThrottledError, TransientStoreError

MOST_IN_FLIGHT = 512
_GAIN = 1.1  # a wider window must move this much more to be kept
_ROUNDS_BETWEEN_TRIALS = 4
_LEAST_ROUND = 4  # requests
_TOO_LONG = 30.0  # seconds for one request; with fewer beside it, less is lost when one breaks
_HALF_LIFE = 4.0  # seconds of traffic, in which an old rate loses half its weight


class Window:
    """Safe to call from many threads. Those who wait go in the order that they came.

    It works in rounds of about a window of requests. It doubles while each round moves more than
    the last, and after that tries half as many again now and then. Once the store has pushed back,
    it grows by one a round.
    """

    def __init__(self, size: int, clock: Callable[[], float] = time.monotonic) -> None:
        self.size = size
        self.rate: float | None = None
        """Bytes a second while any request is in flight."""
        self._clock = clock
        self._lock = threading.Lock()
        self._waiting: deque[threading.Event] = deque()
        self._in_flight = 0
        # Each request in flight is owed an equal part of every second. This adds those parts up.
        self._share, self._shared_at = 0.0, clock()
        self._weighted_bytes = self._weighted_seconds = 0.0
        self._cuts = 0
        self._step = 2.0
        self._on_trial: tuple[int, float] | None = None  # the size before, and its rate
        self._rest = 0
        self._start_round()

    @contextlib.contextmanager
    def slot(self, size: int, check: Callable[[], None]) -> Iterator[None]:
        """For one request that moves `size` bytes. `check` may end the wait by raising."""
        self._enter(check)
        with self._lock:
            start, share, cuts, size_then = self._clock(), self._share_now(), self._cuts, self.size
        try:
            yield
        except TransientStoreError as error:
            with self._lock:
                is_stalled = self._clock() - start > _TOO_LONG / 4
                if cuts == self._cuts and (isinstance(error, ThrottledError) or is_stalled):
                    self._cut()  # once for all that were in flight together
            raise
        else:
            with self._lock:
                seconds = self._share_now() - share
                self._note_rate(size, seconds)
                if self._clock() - start > _TOO_LONG and self.size > 2:
                    self._resize(self.size - 1)
                elif size_then == self.size:
                    self._note_in_round(size, seconds)
        finally:
            with self._lock:
                self._leave()

    def _enter(self, check: Callable[[], None]) -> None:
        with self._lock:
            if not self._waiting and self._in_flight < self.size:
                self._add_in_flight(1)
                return
            self._waiting.append(turn := threading.Event())
        try:
            while not turn.wait(0.2):
                check()
        except BaseException:
            with self._lock:
                if turn.is_set():
                    self._leave()
                else:
                    self._waiting.remove(turn)
            raise

    def _leave(self) -> None:
        self._add_in_flight(-1)
        while self._waiting and self._in_flight < self.size:
            self._add_in_flight(1)
            self._waiting.popleft().set()

    def _add_in_flight(self, count: int) -> None:
        self._share_now()
        self._in_flight += count
        self._was_full |= self._in_flight >= self.size

    def _share_now(self) -> float:
        now = self._clock()
        self._share += (now - self._shared_at) / max(1, self._in_flight)
        self._shared_at = now
        return self._share

    def _note_rate(self, size: int, seconds: float) -> None:
        kept = 0.5 ** (seconds / _HALF_LIFE)
        self._weighted_bytes = self._weighted_bytes * kept + size
        self._weighted_seconds = self._weighted_seconds * kept + seconds
        if self._weighted_seconds:
            self.rate = self._weighted_bytes / self._weighted_seconds

    def _note_in_round(self, size: int, seconds: float) -> None:
        self._round_requests += 1
        self._round_bytes += size
        self._round_seconds += seconds
        if self._round_requests < max(self.size, _LEAST_ROUND) or not self._round_seconds:
            return
        rate, trial, size = self._round_bytes / self._round_seconds, self._on_trial, self.size
        self._on_trial = None
        if not self._was_full:
            pass  # the window held nothing back, so the round says nothing about it
        elif self._cuts:
            size += 1
        elif trial and rate < trial[1] * _GAIN:
            # The first doubling too many is kept, so that the link is full between requests too.
            size = size if self._step == 2 else trial[0]
            self._step, self._rest = 1.5, _ROUNDS_BETWEEN_TRIALS
        elif self._rest:
            self._rest -= 1
        else:
            self._on_trial, size = (size, rate), max(size + 1, int(size * self._step))
        self._resize(size)

    def _cut(self) -> None:
        self._cuts += 1
        self._resize(min(self.size, self._in_flight) // 2)

    def _resize(self, size: int) -> None:
        self.size = max(1, min(size, MOST_IN_FLIGHT))
        self._start_round()

    def _start_round(self) -> None:
        self._round_requests = self._round_bytes = 0
        self._round_seconds = 0.0
        self._was_full = False
