"""Stores for tests: one in memory, and one that injects faults into another."""

import random
import threading
import time

from blockhaul.runtime.errors import (
    ObjectExistsError,
    ObjectMissingError,
    StoreFullError,
    TransientStoreError,
)
from blockhaul.stores.base import ObjectInfo, Page, Store, check_size
from blockhaul.stores.wrapper import StoreWrapper


class MemoryStore(Store):
    """Its listings are paged and in no useful order, the worst that a store may do.

    With `in_order` they are sorted, as those of S3 are. Its clock is `skew` seconds ahead, and it
    holds at most `quota` bytes.
    """

    location = "memory"

    def __init__(self, page_size=100, *, in_order=False):
        self.lists_in_order = in_order
        self.objects = {}
        self.times = {}
        self.skew = 0
        self.quota = None
        self._page_size = page_size
        self._lock = threading.Lock()

    def put(self, name, data, *, if_absent=False):
        with self._lock:
            if if_absent and name in self.objects:
                raise ObjectExistsError(f"{name} exists")
            if self.quota is not None and self.size() + len(data) > self.quota:
                raise StoreFullError("the quota is used up")
            self.objects[name] = bytes(data)
            self.times[name] = time.time() + self.skew

    def get(self, name):
        data = self._object(name)
        check_size(name, len(data))
        return data

    def get_into(self, name, offset, buffer):
        part = self._object(name)[offset : offset + len(buffer)]
        buffer[: len(part)] = part
        return len(part)

    def list_page(self, prefix, token):
        step = 1 if self.lists_in_order else -1
        with self._lock:
            found = sorted(
                (name[::step], ObjectInfo(name, len(data), self.times.get(name, 0)))
                for name, data in self.objects.items()
                if name.startswith(prefix) and name[::step] > (token or "")
            )
        page = found[: self._page_size]
        return Page([info for _, info in page], page[-1][0] if len(found) > len(page) else None)

    def delete(self, name):
        with self._lock:
            self.objects.pop(name, None)

    def names(self, prefix):
        return sorted(name for name in self.objects if name.startswith(prefix))

    def size(self, prefix=""):
        return sum(len(data) for name, data in self.objects.items() if name.startswith(prefix))

    def flip(self, name, offset):
        data = bytearray(self.objects[name])
        data[offset] ^= 0x10
        self.objects[name] = bytes(data)

    def _object(self, name):
        try:
            return self.objects[name]
        except KeyError:
            raise ObjectMissingError(f"{name} is missing") from None


class FaultyStore(StoreWrapper):
    """Logs requests, fails a seeded share of them, and calls hooks around each.

    Half of the random faults come after the request has landed, as when a reply is lost.
    """

    def __init__(self, inner, *, rate=0.0, seed=0):
        super().__init__(inner)
        self.rate = rate
        self.log = []
        self.before = self.after = lambda verb, name: None
        self._random = random.Random(seed)

    def once(self, when, verb, prefix, action):
        """Call `action(name)` before or after the first request that matches."""
        earlier, armed = getattr(self, when), [True]

        def hook(seen_verb, name):
            earlier(seen_verb, name)
            if armed and seen_verb == verb and name.startswith(prefix):
                armed.clear()
                action(name)

        setattr(self, when, hook)

    def requests(self, verb, prefix=""):
        return [name for seen, name in self.log if seen == verb and name.startswith(prefix)]

    def _send(self, verb, name, request):
        self.log.append((verb, name))
        self.before(verb, name)
        draw = self._random.random()
        if draw < self.rate / 2:
            raise TransientStoreError("the request was lost")
        reply = request()
        self.after(verb, name)
        if draw < self.rate:
            raise TransientStoreError("the reply was lost")
        return reply
