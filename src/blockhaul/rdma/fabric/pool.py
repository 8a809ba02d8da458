"""Endpoints kept between transfers, since opening and connecting one takes milliseconds."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator

from blockhaul.rdma.errors import RdmaError, RequestError
from blockhaul.rdma.fabric.endpoint import MOST_PEERS, Endpoint

_Idle = list[tuple[Hashable, Endpoint]]


class Pool:
    """At most `size` are open. Each only ever serves one party, and so is connected to no other.

    A party uses at most `share` at once, so that one which stalls does not hold up the rest.
    A borrower waits for at most `patience` seconds.
    """

    def __init__(self, size: int, share: int, patience: float | None = None) -> None:
        self._size = size
        self._share = share
        self._patience = patience
        self._waiting = 0
        self._changed = threading.Condition()
        self._idle: _Idle = []  # the longest idle first
        self._users: list[Hashable] = []
        self._closings = 0
        weakref.finalize(self, _close_all, self._idle)  # shm would leave its files behind

    @contextlib.contextmanager
    def borrow(
        self,
        make: Callable[[], Endpoint],
        party: Hashable = None,
        peer: bytes | None = None,
        most_waiting: int | None = None,
    ) -> Iterator[Endpoint]:
        """One that is connected to `peer`, if there is one. Refused if `most_waiting` wait."""
        with self._changed:
            self._wait_for_room(party, most_waiting)
            closings, endpoint = self._closings, self._take(party, peer)
            self._users.append(party)
            is_over = len(self._users) + len(self._idle) > self._size
            unwanted = [self._idle.pop(0)] if is_over else []
        try:
            _close_all(unwanted)
            endpoint = endpoint or make()
            yield endpoint
        finally:
            with self._changed:
                self._users.remove(party)
                self._changed.notify_all()
                is_fit = endpoint and endpoint.is_open and len(endpoint.peers) < MOST_PEERS
                if endpoint and is_fit and closings == self._closings:
                    self._idle.append((party, endpoint))
                    endpoint = None
            if endpoint:
                endpoint.close()

    def close(self) -> None:
        """Those in use are closed when they come back."""
        with self._changed:
            self._closings += 1
            _close_all(self._idle)

    def _wait_for_room(self, party: Hashable, most_waiting: int | None) -> None:
        def has_room() -> bool:
            return len(self._users) < self._size and self._users.count(party) < self._share

        if not has_room() and most_waiting is not None and self._waiting >= most_waiting:
            raise RequestError(503, "SlowDown", "too many RDMA transfers are waiting")
        self._waiting += 1
        try:
            if not self._changed.wait_for(has_room, self._patience):
                raise RdmaError(f"no endpoint came free in {self._patience:g} s")
        finally:
            self._waiting -= 1

    def _take(self, party: Hashable, peer: bytes | None) -> Endpoint | None:
        places = [place for place, (owner, _) in enumerate(self._idle) if owner == party]
        if not places:
            return None
        best = max(places, key=lambda place: (peer in self._idle[place][1].peers, place))
        return self._idle.pop(best)[1]


def _close_all(idle: _Idle) -> None:
    while idle:
        idle.pop()[1].close()
