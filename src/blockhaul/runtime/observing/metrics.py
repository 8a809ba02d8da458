"""`Metrics`: what any number of jobs did, for Prometheus. Its labels are bounded."""

import bisect
import contextlib
import os
import socket
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

from blockhaul.runtime.errors import UsageError
from blockhaul.runtime.job import Observer
from blockhaul.runtime.meter import Attempt, Meter
from blockhaul.runtime.observing.series import (
    BUCKETS,
    DROPPED,
    EVENTS,
    MAX_NAMES,
    Key,
    families,
    stamp,
)
from blockhaul.runtime.observing.textfile import Textfile
from blockhaul.runtime.rdma_use import moved_by_rdma

if TYPE_CHECKING:
    from prometheus_client import Metric

_KINDS = ("read", "zero", "new", "renewed", "uploaded", "downloaded", "written", "zeroed")
_VERBS = ("put", "get", "list", "delete")
_OUTCOMES = ("ok", "throttled", "failed", "cancelled")
_REASONS = ("throttled", "unreachable", "fault")
_FALLBACKS: Key = ("rdma_fallbacks_total", ())
_LONGEST_LABEL = 4096  # as long as a name may be


class Metrics(Observer, Meter):
    """Give it as a repository's or a job's `observer`, or list it in an observer's `meters`.

    It is also a collector, which a `prometheus_client` registry of your own can register.
    """

    def __init__(self) -> None:
        self.meters = (self,)
        self._lock = threading.Lock()
        self._bytes = dict.fromkeys(_KINDS, 0)
        self._stages: defaultdict[str, list[float]] = defaultdict(lambda: [0.0, 0.0, 0.0])
        self._latencies = {verb: [0] * (len(BUCKETS) + 1) for verb in _VERBS}
        self._series: dict[Key, float] = {(DROPPED, ()): 0, _FALLBACKS: 0}
        for verb in _VERBS:  # a rate misses the first rise of a series that did not begin at 0
            self._series |= dict.fromkeys((_requests(verb, each) for each in _OUTCOMES), 0)
            self._series |= dict.fromkeys((_retries(verb, each) for each in _REASONS), 0)
            self._series[_latency("sum", verb)] = 0
        self._running: Counter[Key] = Counter()
        self._known: set[Key] = set()
        self._files: list[Textfile] = []

    def collect(self) -> Iterator["Metric"]:
        return families(self._snapshot())

    @contextlib.contextmanager
    def serve(self, port: int, host: str = "127.0.0.1") -> Iterator[int]:
        """Serve /metrics while this lasts. Gives the port, which is a free one if `port` is 0."""
        from prometheus_client import CollectorRegistry, start_http_server  # slow to import

        registry = CollectorRegistry()
        registry.register(self)
        try:
            server, _ = start_http_server(port, host, registry)
        except (OSError, ValueError, OverflowError) as error:
            raise UsageError(
                f"cannot serve metrics on port {port} of {host}: "
                f"{getattr(error, 'strerror', None) or error}; choose another address"
            ) from None
        try:
            yield server.server_port
        finally:
            stopping = threading.Thread(target=server.shutdown, daemon=True)
            stopping.start()
            with contextlib.suppress(OSError):  # wakes the server, which polls twice a second
                server.socket.shutdown(socket.SHUT_RDWR)
            stopping.join()
            server.server_close()

    @contextlib.contextmanager
    def textfile(
        self,
        path: str | os.PathLike[str],
        *,
        every: float = 15.0,
        warn: Callable[[str], None] | None = None,
    ) -> Iterator[None]:
        """Add to a file for node_exporter now, `every` so many seconds, and when this ends.

        A path that cannot be written is refused. A later fault only goes to `warn`.
        """
        with Textfile(path, self._snapshot, every, warn or self.warning) as file:
            self._files.append(file)
            try:
                yield
            finally:
                self._files.remove(file)

    def spent(
        self, seconds: Mapping[str, float], cpu: Mapping[str, float], sizes: Mapping[str, int]
    ) -> None:
        with self._lock:
            for stage in {*seconds, *cpu, *sizes}:
                used, totals = max(0.0, cpu.get(stage, 0.0)), self._stages[stage]
                totals[0] += sizes.get(stage, 0)
                totals[1] += used
                totals[2] += max(0.0, seconds.get(stage, 0.0) - used)

    def counted(self, amounts: Mapping[str, int]) -> None:
        with self._lock:
            for kind in amounts.keys() & self._bytes.keys():
                self._bytes[kind] += amounts[kind]
            self._series[_FALLBACKS] += amounts.get("rdma_fallbacks", 0)
            for kind, transport, size in moved_by_rdma(amounts):
                key = "rdma_bytes_total", (("kind", kind), ("transport", transport))
                self._series[key] = self._series.get(key, 0) + size

    def requested(self, attempt: Attempt) -> None:
        verb = attempt.verb
        self.spent({verb: attempt.seconds}, {verb: attempt.cpu}, {verb: attempt.size})
        with self._lock:
            self._series[_requests(verb, attempt.outcome)] += 1
            self._series[_latency("sum", verb)] += attempt.seconds
            self._latencies[verb][bisect.bisect_left(BUCKETS, attempt.seconds)] += 1

    def retried(self, verb: str, reason: str) -> None:
        with self._lock:
            self._series[_retries(verb, reason)] += 1

    def backup(self, name: str, event: str) -> None:
        self._mark("backup", event, name=name)

    def command(self, command: str, profile: str, event: str) -> None:
        """As `backup`, for a whole command. It shows a failure that came before any name."""
        self._mark("command", event, command=command, profile=profile)

    def failed_early(self, name: str) -> None:
        """Count a failure for the name, unless some backup got far enough to speak for itself."""
        with self._lock:
            began = any(subject == "backup" for subject, _ in self._known)
        for event in () if began else ("start", "failure"):
            self.backup(name, event)

    def interrupted(self) -> None:
        with self._lock:
            for subject, labels in self._running:
                self._series[stamp(subject, "failure"), labels] = time.time()
        for file in list(self._files):
            file.try_to_write()

    def _mark(self, subject: str, event: str, **given: str) -> None:
        labels = tuple((name, _label(text)) for name, text in given.items())
        key = subject, labels
        with self._lock:
            if key not in self._known:
                if len(self._known) >= MAX_NAMES:
                    self._series[DROPPED, ()] += event == "start"
                    return
                self._known.add(key)
                self._series |= {(stamp(subject, each), labels): 0 for each in EVENTS}
            now = time.time()
            self._series[stamp(subject, event), labels] = now
            self._series[stamp(subject, "alive"), labels] = now
            self._running[key] += 1 if event == "start" else -1
            if self._running[key] <= 0:
                del self._running[key]

    def _snapshot(self) -> dict[Key, float]:
        with self._lock:
            for subject, labels in self._running:
                self._series[stamp(subject, "alive"), labels] = time.time()
            series = dict(self._series)
            series |= {("bytes_total", (("kind", kind),)): n for kind, n in self._bytes.items()}
            for stage, totals in self._stages.items():
                for unit, total in zip(
                    ("bytes", "cpu_seconds", "wait_seconds"), totals, strict=True
                ):
                    series[f"stage_{unit}_total", (("stage", stage),)] = total
            for verb, counts in self._latencies.items():
                so_far = 0
                for bound, count in zip((*map(str, BUCKETS), "+Inf"), counts, strict=True):
                    so_far += count
                    series[_latency("bucket", verb, ("le", bound))] = so_far
                series[_latency("count", verb)] = so_far
        return series


def _requests(verb: str, outcome: str) -> Key:
    return "store_requests_total", (("outcome", outcome), ("verb", verb))


def _retries(verb: str, reason: str) -> Key:
    return "store_retries_total", (("reason", reason), ("verb", verb))


def _latency(part: str, verb: str, *bound: tuple[str, str]) -> Key:
    return f"store_request_duration_seconds_{part}", (*bound, ("verb", verb))


def _label(text: str) -> str:
    """Only a name that no backup accepts is changed."""
    return text.encode(errors="backslashreplace").decode()[:_LONGEST_LABEL]
