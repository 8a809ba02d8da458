"""The servers' clock. It stands still, so that a busy machine makes no client late."""

import contextlib
import time

import pytest

from blockhaul.export import sockets
from blockhaul.export.nbd import stream, tls
from blockhaul.export.nvme import admin_queue, controllers, io_queue, link, queue_pair, target

_SPEED = 20


class Clock:
    time = staticmethod(time.time)

    def __init__(self):
        self._state = 1000.0, None  # the time shown, and the real time since which it runs

    def monotonic(self):
        shown, since = self._state
        return shown if since is None else shown + _SPEED * (time.monotonic() - since)

    @contextlib.contextmanager
    def running(self):
        self._state = self.monotonic(), time.monotonic()
        try:
            yield
        finally:
            self._state = self.monotonic(), None


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = Clock()
    nvme = admin_queue, controllers, io_queue, link, queue_pair, target
    for module in (sockets, stream, tls, *nvme):
        monkeypatch.setattr(module, "time", clock)
    return clock
