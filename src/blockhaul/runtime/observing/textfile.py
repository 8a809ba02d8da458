"""The file for node_exporter. Each write adds to what is there, under a lock, and then renames."""

import contextlib
import fcntl
import math
import os
import stat
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Self

from blockhaul.runtime.errors import UsageError
from blockhaul.runtime.observing.series import (
    DROPPED,
    MAX_NAMES,
    PREFIX,
    SAMPLES,
    STAMPS,
    Key,
    families,
)
from blockhaul.runtime.repeating import repeating
from blockhaul.runtime.text import path_text

_HEAD = f"# HELP {PREFIX}".encode()
_LOCK_PATIENCE = 10.0
_CLOCK_SLACK = 60.0
_CPU_SHARE = 0.005  # with thousands of names, write less often
_LONGEST_PAUSE = 120.0


class Textfile:
    def __init__(
        self,
        path: str | os.PathLike[str],
        snapshot: Callable[[], dict[Key, float]],
        every: float,
        warn: Callable[[str], None],
    ) -> None:
        if not every > 0:
            raise UsageError("the seconds between writes of the metrics must be more than 0")
        self._path = Path(os.path.realpath(path))
        self._snapshot, self._every, self._warn = snapshot, every, warn
        self._added: dict[Key, float] = {}  # the snapshot that the file last took in
        self._last: tuple[bytes, dict[Key, float]] = b"", {}
        self._failing = False
        self._cost = 0.0
        self._lock = threading.Lock()
        self._writing = contextlib.ExitStack()

    def __enter__(self) -> Self:
        try:
            self._read()  # before a lock file is made beside a path that is refused
            self._write()
        except OSError as error:
            if not isinstance(error, FileNotFoundError | NotADirectoryError | PermissionError):
                self._report(error)  # such as a full disk, which is no reason not to back up
            else:
                raise UsageError(
                    f"cannot write metrics to {self._path}: {error.strerror}; "
                    "give a file in a directory that exists and may be written"
                ) from None
        self._writing.enter_context(repeating("metrics", self._take_turn, self._pause))
        return self

    def __exit__(self, *_: object) -> None:
        self._writing.close()
        self.try_to_write()

    def try_to_write(self) -> None:
        try:
            self._write()
            self._failing = False
        except Exception as error:  # metrics never fail a job
            self._report(error)

    def _report(self, error: Exception) -> None:
        if not self._failing:
            cause = getattr(error, "strerror", None) or error
            self._warn(f"the metrics in {self._path} are out of date: {cause}")
        self._failing = True

    def _pause(self) -> float:
        return max(self._every, min(self._cost / _CPU_SHARE, _LONGEST_PAUSE))

    def _take_turn(self) -> None:
        before = time.thread_time()
        self.try_to_write()
        self._cost = time.thread_time() - before

    def _write(self) -> None:
        from prometheus_client import generate_latest  # slow to import

        with self._lock, self._locked():
            content, ours = self._read(), self._snapshot()
            series = dict(self._last[1]) if content == self._last[0] else _parse(content)
            _merge(series, ours, self._added)
            # node_exporter refuses a series that two files hold.
            found = families(series, textfile=path_text(self._path.stem))
            content = generate_latest(SimpleNamespace(collect=lambda: found))
            self._replace(content)
            self._added, self._last = ours, (content, series)

    def _read(self) -> bytes:
        try:
            is_file = stat.S_ISREG(self._path.stat().st_mode)
        except FileNotFoundError:
            return b""
        if is_file:
            with self._path.open("rb") as file:
                head = file.read(64).removeprefix(b"\xef\xbb\xbf")
                if not head or head.startswith(_HEAD):
                    return head + file.read()
        raise UsageError(
            f"{self._path} is not a file of blockhaul's metrics; remove it, or give another path"
        )

    def _replace(self, content: bytes) -> None:
        draft = self._path.with_name(f".{self._path.name}.new")
        draft.unlink(missing_ok=True)
        try:
            with draft.open("xb") as file:
                os.fchmod(file.fileno(), 0o644)  # node_exporter runs as another user
                file.write(content)
                file.flush()
                os.fsync(file.fileno())  # or a crash could lose every name's last success
            draft.replace(self._path)
        except BaseException:
            draft.unlink(missing_ok=True)
            raise

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        path = self._path.with_name(f".{self._path.name}.lock")
        try:
            fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o644)
        except PermissionError:
            if not path.exists():
                raise
            fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)  # another user's
        try:
            with contextlib.suppress(OSError):
                if os.fstat(fd).st_nlink == 1:
                    os.fchmod(fd, 0o644)
            _take(fd)
            try:
                yield
            finally:
                fcntl.flock(fd, fcntl.LOCK_UN)  # a forked child may have the descriptor too
        finally:
            os.close(fd)


def _take(fd: int) -> None:
    deadline = time.monotonic() + _LOCK_PATIENCE
    while True:
        try:
            return fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= deadline:
                raise TimeoutError("another process holds their lock") from None
            time.sleep(0.01)


def _parse(content: bytes) -> dict[Key, float]:
    """Line by line, so that a damaged one loses no other."""
    from prometheus_client.parser import text_string_to_metric_families

    series = {}
    for line in content.split(b"\n"):
        with contextlib.suppress(ValueError, IndexError):
            found = [] if line.startswith(b"#") else text_string_to_metric_families(line.decode())
            for sample in (sample for family in found for sample in family.samples):
                name = sample.name.removeprefix(PREFIX)
                sample.labels.pop("textfile", None)
                float(sample.labels.get("le", 0))  # raises if a bucket's bound is damaged
                if name in SAMPLES and math.isfinite(sample.value):
                    series[name, tuple(sorted(sample.labels.items()))] = sample.value
    return series


def _merge(series: dict[Key, float], ours: dict[Key, float], added: dict[Key, float]) -> None:
    names = {labels for name, labels in series if name in STAMPS}
    dropped, future = set(), time.time() + _CLOCK_SLACK
    for key, value in ours.items():
        name, labels = key
        old = series.get(key)
        if name not in STAMPS:
            # A file that was removed starts again with all that this process has counted.
            series[key] = value if old is None else old + (value - added.get(key, 0))
        elif labels in names or len(names) < MAX_NAMES or name.startswith("command"):
            names.add(labels)
            series[key] = value if old is None or (value and old > future) else max(old, value)
        elif key not in added:
            dropped.add(labels)
    series[DROPPED, ()] += len(dropped)
