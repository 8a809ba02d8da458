"""The base of stores that apply one policy to every request of another store."""

from abc import abstractmethod
from collections.abc import Callable
from typing import TypeVar

from blockhaul.runtime.buffers import Bytes
from blockhaul.stores.base import HistoryPage, Page, Placement, Retention, Store

Reply = TypeVar("Reply")


class StoreWrapper(Store):
    def __init__(self, inner: Store) -> None:
        self._inner = inner
        self.location = inner.location
        self.lists_in_order = inner.lists_in_order
        self.read_only = inner.read_only
        self.may_have_versions = inner.may_have_versions

    @abstractmethod
    def _send(self, verb: str, name: str, request: Callable[[], Reply]) -> Reply:
        """Make the request. `verb` is put, get, list or delete."""

    def put(self, name: str, data: Bytes, *, if_absent: bool = False) -> None:
        self._send("put", name, lambda: self._inner.put(name, data, if_absent=if_absent))

    def get(self, name: str) -> bytes:
        return self._send("get", name, lambda: self._inner.get(name))

    def get_into(self, name: str, offset: int, buffer: memoryview) -> int:
        return self._send("get", name, lambda: self._inner.get_into(name, offset, buffer))

    def list_page(self, prefix: str, token: str | None) -> Page:
        return self._send("list", prefix, lambda: self._inner.list_page(prefix, token))

    def delete(self, name: str) -> None:
        self._send("delete", name, lambda: self._inner.delete(name))

    def close(self) -> None:
        self._inner.close()

    def now(self) -> float:
        return self._inner.now()

    def check_placement(self, placement: Placement) -> str | None:
        return self._send("put", "", lambda: self._inner.check_placement(placement))

    def place(self, rule: Callable[[str], Placement]) -> None:
        self._inner.place(rule)

    def thaw(self, name: str, days: int, tier: str) -> bool:
        return self._send("put", name, lambda: self._inner.thaw(name, days, tier))

    def is_thawed(self, name: str) -> bool:
        return self._send("get", name, lambda: self._inner.is_thawed(name))

    def is_versioned(self) -> bool:
        return self.may_have_versions and self._send("get", "", self._inner.is_versioned)

    def history_page(self, prefix: str, token: str | None) -> HistoryPage:
        return self._send("list", prefix, lambda: self._inner.history_page(prefix, token))

    def retention(self, name: str, version: str | None = None) -> Retention | None:
        return self._send("get", name, lambda: self._inner.retention(name, version))

    def retain(self, name: str, version: str | None, retention: Retention) -> None:
        self._send("put", name, lambda: self._inner.retain(name, version, retention))
