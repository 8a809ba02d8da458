"""A bounded mapping for values that are fetched in batches, which `functools` cannot cache."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class Lru(Generic[_Key, _Value]):
    """Safe to call from many threads."""

    def __init__(self, capacity: int, weigh: Callable[[_Value], int] = lambda value: 1) -> None:
        self._room = capacity
        self._weigh = weigh
        self._entries: OrderedDict[_Key, _Value] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: _Key) -> _Value | None:
        with self._lock:
            value = self._entries.get(key)
            if value is not None:
                self._entries.move_to_end(key)
            return value

    def put(self, key: _Key, value: _Value) -> None:
        with self._lock:
            if (old := self._entries.get(key)) is not None:
                self._room += self._weigh(old)
            self._entries[key] = value
            self._room -= self._weigh(value)
            while self._room < 0:
                self._room += self._weigh(self._entries.popitem(last=False)[1])
