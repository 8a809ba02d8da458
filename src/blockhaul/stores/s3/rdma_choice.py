"""Which transport serves one direction of a store: found by a probe, and then remembered."""

import math
import threading
import time
from collections.abc import Callable, Iterator

from blockhaul.rdma.client import Transport, open_transport
from blockhaul.rdma.errors import DeclinedError, RdmaError, UnavailableError
from blockhaul.rdma.transports import HARDWARE, TRANSPORTS
from blockhaul.runtime.backoff import pauses
from blockhaul.runtime.errors import StoreError, ThrottledError, TransientStoreError
from blockhaul.runtime.machine import has_rdma_device
from blockhaul.stores.rdma import Rdma
from blockhaul.stores.throttled import requesting_job

FIRST_REST = 30.0
_LONGEST_REST = 3600.0
LONGEST_BUSY = 30.0


class Candidates:
    """The transports to try, in order. Each is opened at its first use."""

    def __init__(self, rdma: Rdma, own_address: Callable[[], str]) -> None:
        # One in software must not hide that a device is out of order.
        unnamed = HARDWARE if has_rdma_device() else TRANSPORTS
        self.names = (rdma.transport,) if rdma.transport else unnamed
        self._address = rdma.address
        self._own_address = own_address
        self._lock = threading.Lock()
        self._opened: dict[str, Transport] = {}

    def open(self, name: str) -> Transport:
        with self._lock:
            if name not in self._opened:
                address = self._address or self._own_address()
                self._opened[name] = open_transport(name, address, or_any=not self._address)
            return self._opened[name]

    def close(self) -> None:
        for transport in tuple(self._opened.values()):
            transport.close()


class Choice:
    """A refusal holds for good. After a failure, RDMA rests, for about twice as long each time."""

    def __init__(self, candidates: Candidates, rdma: Rdma, what: str) -> None:
        self._candidates = candidates
        self._is_required = rdma.mode == "require"
        self._is_named = bool(rdma.transport or rdma.address)
        self._what = what
        self._probing = threading.Lock()
        self._chosen: Transport | None = None
        self._reasons = ""
        self._rests: Iterator[float] | None = None  # since the first failure in a row
        self._next_probe = 0.0
        self._busy_since: float | None = None

    def transport(self, probe: Callable[[Transport], None]) -> Transport | None:
        """None means HTTP. `probe` raises RdmaError for a transport that does not work."""
        if chosen := self._chosen:
            return chosen
        # Others wait for the first probe. A later one may well time out, so they go on without.
        if self._probing.acquire(blocking=self._is_required or self._rests is None):
            try:
                if self._chosen is None and time.monotonic() >= self._next_probe:
                    self._choose(probe)
                if self._chosen is None and self._is_required:
                    raise self._missing()
                return self._chosen
            finally:
                self._probing.release()
        return None

    def worked(self) -> None:
        self._rests = self._busy_since = None

    def is_only_busy(self, error: Exception) -> bool:
        """Whether to retry by RDMA. A SlowDown that lasts may be a limit that HTTP is free of."""
        if not isinstance(error, ThrottledError):
            return False
        now = time.monotonic()
        since = self._busy_since = self._busy_since or now
        return self._is_required or now - since < LONGEST_BUSY

    def failed(self, transport: Transport, cause: Exception) -> None:
        """A payload has gone by HTTP after all."""
        if self._chosen is transport:  # once for all the transfers that failed together
            self._start_rest()
            self._chosen = None
            _warn(f"RDMA failed for {self._what}, which go on over HTTP: {transport.name}: {cause}")
        if job := requesting_job():
            job.count(rdma_fallbacks=1)

    def _choose(self, probe: Callable[[Transport], None]) -> None:
        reasons, may_pass = [], False
        for name in self._candidates.names:
            try:
                transport = self._candidates.open(name)
                probe(transport)
            except (RdmaError, ThrottledError) as error:
                if self.is_only_busy(error):
                    raise
                reasons.append(f"{name}: {error}")
                may_pass |= not isinstance(error, DeclinedError | UnavailableError)
            else:
                self._chosen = transport
                return
        self._reasons = "; ".join(reasons)
        if may_pass:
            self._start_rest()
        else:
            self._next_probe = math.inf
            self._candidates.close()
        if (may_pass or self._is_named) and not self._is_required:
            _warn(f"{self._what} go over HTTP, and not by RDMA ({self._reasons})")

    def _start_rest(self) -> None:
        if not self._is_required:  # there the retries do the waiting
            rests = self._rests = self._rests or pauses(FIRST_REST, _LONGEST_REST)
            self._next_probe = time.monotonic() + next(rests)

    def _missing(self) -> StoreError:
        cause = f"{self._what} cannot go by RDMA ({self._reasons})"
        if self._next_probe < math.inf:
            return TransientStoreError(cause)
        return StoreError(f"{cause}; set it up on both ends, or give --rdma auto")


def _warn(message: str) -> None:
    if job := requesting_job():
        job.warn(message)
