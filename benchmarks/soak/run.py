"""What the threads of one soak share: its clock, its seed, its counts and its failures."""

import random
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable

PATIENCE = 600
"""Seconds after which anything that was waited for is stuck."""


class SoakError(Exception):
    pass


class Run:
    def __init__(self, seconds: float, seed: int) -> None:
        self.seconds, self.seed = seconds, seed
        self.over = threading.Event()
        """No more faults, changes or reads of exports."""
        self.counts: Counter[str] = Counter()
        self.failures: list[str] = []
        self._began = time.monotonic()
        self._lock = threading.Lock()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._began

    def chance(self, purpose: str) -> random.Random:
        """Each purpose has its own sequence, whatever the order of the threads."""
        return random.Random(f"{self.seed} {purpose}")

    def count(self, event: str, times: int = 1) -> None:
        with self._lock:
            self.counts[event] += times

    def say(self, message: str) -> None:
        with self._lock:
            print(f"{time.strftime('%H:%M:%S')} {message}", flush=True)

    def fail(self, message: str) -> None:
        self.failures.append(message)
        self.say(f"FAILED: {message}")

    def spawn(self, work: Callable[..., None], *arguments: object) -> threading.Thread:
        """An error in the thread fails the soak, and ends it."""

        def guarded() -> None:
            try:
                work(*arguments)
            except Exception as error:
                self.fail(str(error) if isinstance(error, SoakError) else traceback.format_exc())
                self.over.set()

        thread = threading.Thread(target=guarded, daemon=True)
        thread.start()
        return thread


def wait_for(what: str, condition: Callable[[], object], pause: float = 0.2) -> object:
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        if time.monotonic() > deadline:
            raise SoakError(f"waited {PATIENCE} s for {what}")
        time.sleep(pause)
    return found
