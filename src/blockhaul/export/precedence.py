"""Letting a client's downloads go before those of a background copy."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from blockhaul.stores.base import Store
from blockhaul.stores.wrapper import Reply, StoreWrapper

_LINGER = 0.1  # seconds; a guest that has its answer is about to ask again


class Precedence:
    """While a client waits for the store, the copy keeps to one request. So it still ends."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._urgent = self._background = 0
        self._quiet_from = 0.0

    def urgent(self, store: Store) -> Store:
        return _Taking(store, self._urgent_turn)

    def background(self, store: Store) -> Store:
        return _Taking(store, self._background_turn)

    @contextlib.contextmanager
    def _urgent_turn(self) -> Iterator[None]:
        with self._changed:
            self._urgent += 1
        try:
            yield
        finally:
            with self._changed:
                self._urgent -= 1
                self._quiet_from = time.monotonic() + _LINGER

    @contextlib.contextmanager
    def _background_turn(self) -> Iterator[None]:
        with self._changed:
            while self._background and (self._urgent or time.monotonic() < self._quiet_from):
                self._changed.wait(_LINGER)
            self._background += 1
        try:
            yield
        finally:
            with self._changed:
                self._background -= 1
                self._changed.notify()


class _Taking(StoreWrapper):
    def __init__(self, inner: Store, turn: Callable[[], AbstractContextManager[None]]) -> None:
        super().__init__(inner)
        self._turn = turn

    def _send(self, verb: str, name: str, request: Callable[[], Reply]) -> Reply:
        with self._turn():
            return request()
