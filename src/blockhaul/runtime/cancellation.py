"""Stopping jobs from outside, also while they wait and so report no progress."""

import threading
from collections.abc import Callable
from weakref import WeakMethod

from blockhaul.runtime.errors import CancelledError

_Stop = Callable[[BaseException], object]


class Cancellation:
    """As an observer's `cancellation`, it reaches every job that the observer hears of."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._stops: list[WeakMethod[_Stop]] = []
        self.is_cancelled = False

    def cancel(self) -> None:
        """From any thread. Those jobs raise CancelledError soon, and so do later ones."""
        with self._lock:
            self.is_cancelled = True
            stops, self._stops = self._stops, []
        for each in stops:
            if stop := each():
                stop(CancelledError("the job was cancelled"))

    def attach(self, stop: _Stop) -> None:
        """`stop` is a job's method, which does not keep the job alive."""
        with self._lock:
            self._stops = [each for each in self._stops if each()] + [WeakMethod(stop)]
        if self.is_cancelled:
            self.cancel()
