"""Progress on stderr: a bar on a terminal, a line now and then in a log."""

import os
import sys
import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn, Self

from blockhaul.api import Meter, Observer, Progress
from blockhaul.cli.output import say
from blockhaul.runtime.text import printable
from blockhaul.runtime.units import duration_text, size_text

if TYPE_CHECKING:
    from tqdm import tqdm

_BAR_DELAY = 0.3  # a job that is over sooner needs no bar
_LINE_INTERVAL = 10.0


class Reporter(Observer):
    def __init__(self, *, quiet: bool, meters: Sequence[Meter] = ()) -> None:
        self.meters = meters
        self._quiet = quiet
        self._on_terminal = bool(sys.stderr and sys.stderr.isatty())
        # A serial console reports no size, and tqdm would draw nothing on it.
        self._has_size = self._on_terminal and all(os.get_terminal_size(sys.stderr.fileno()))
        self._lock = threading.Lock()
        self._bar: tqdm[NoReturn] | None = None
        self._last = Progress("", 0, 0)
        self._began = self._shown = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._close_bar()

    def warning(self, message: str) -> None:
        self.note(f"warning: {message}")

    def note(self, message: str) -> None:
        with self._lock:
            if self._bar is not None:
                self._bar.clear()
            say(message)

    def progress(self, progress: Progress) -> None:
        if self._quiet:
            return
        with self._lock:
            now = time.monotonic()
            if progress.phase != self._last.phase or progress.done == 0 < self._last.done:
                self._close_bar()
                self._began = now
            self._last = progress
            if self._on_terminal and now - self._began >= _BAR_DELAY:
                self._draw(progress)
            elif not self._on_terminal and now - self._shown >= _LINE_INTERVAL and progress.done:
                self._shown = now
                say(_line(progress, now - self._began))

    def _draw(self, progress: Progress) -> None:
        if self._bar is None:
            from tqdm import tqdm  # slow to import, and not needed under a timer

            self._bar = tqdm(
                desc=printable(progress.phase),
                total=progress.total,
                initial=progress.done,
                unit="iB",
                unit_scale=True,
                unit_divisor=1024,
                leave=False,
                dynamic_ncols=self._has_size,
                ncols=None if self._has_size else 79,
                nrows=None if self._has_size else 24,
                smoothing=0.1,
                bar_format="{l_bar}{bar}| {n_fmt}iB of {total_fmt}iB, {rate_fmt}, {remaining} left",
            )
        self._bar.total = progress.total
        self._bar.update(max(0, progress.done - self._bar.n))

    def _close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


def _line(progress: Progress, seconds: float) -> str:
    rate = progress.done / max(seconds, 1e-6)
    return (
        f"{progress.phase}: {100 * progress.done // progress.total}%, "
        f"{size_text(progress.done)} of {size_text(progress.total)}, {size_text(rate)}/s, "
        f"{duration_text((progress.total - progress.done) / rate)} left"
    )
