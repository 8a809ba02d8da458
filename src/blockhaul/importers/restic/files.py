"""The objects of a repository, in the default layout or the one that restic once used on S3."""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from blockhaul.importers.base import UnsupportedError, read_range
from blockhaul.importers.restic.encoding import Key, damaged, decompress
from blockhaul.runtime.buffers import MIB
from blockhaul.runtime.errors import ObjectMissingError
from blockhaul.runtime.pool import Threads, batched
from blockhaul.stores.base import ObjectInfo, Store

_MAX_DOCUMENT_SIZE = 256 * MIB
_AT_ONCE = 8
_NAME = re.compile(r"[a-z]+/([0-9a-f]{2}/)?[0-9a-f]{64}")

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Layout(NamedTuple):
    keys: str
    snapshots: str
    nests_packs: bool


LAYOUTS = (Layout("keys/", "snapshots/", True), Layout("key/", "snapshot/", False))


def list_objects(store: Store, prefix: str) -> list[ObjectInfo]:
    """Without what an interrupted upload or another program left there."""
    return sorted(info for info in store.list(prefix) if _NAME.fullmatch(info.name))


def id_of(name: str) -> str:
    return name.rpartition("/")[2]


def get(store: Store, name: str) -> bytes:
    try:
        return store.get(name)
    except ObjectMissingError:
        raise damaged(name, "is missing") from None


def check_name(name: str, data: bytes) -> None:
    if hashlib.sha256(data).hexdigest() != id_of(name):
        raise damaged(name, "does not match the hash in its name")


def overlapped(
    fetch: Callable[[_Item], _Result], items: Iterable[_Item]
) -> Iterator[tuple[_Item, Future[_Result]]]:
    """A few at a time: there can be thousands of small objects, each a round trip away."""
    with Threads(_AT_ONCE, "fetch") as threads:
        for batch in batched(items, _AT_ONCE):
            yield from [(item, threads.submit(fetch, item)) for item in batch]


@dataclass(frozen=True)
class Files:
    store: Store
    layout: Layout
    key: Key
    repository_id: str

    def document(self, name: str) -> bytes:
        """The JSON of an index file or a snapshot."""
        sealed = get(self.store, name)
        check_name(name, sealed)
        plain = self.key.decrypt(sealed, name)
        if not plain or plain[0] in b"[{":
            return plain
        if plain[0] != 2:
            raise UnsupportedError(
                f"restic's {name} has encoding {plain[0]}; look for a newer blockhaul"
            )
        return decompress(plain[1:], _MAX_DOCUMENT_SIZE, name)

    def pack_name(self, pack: str) -> str:
        return f"data/{pack[:2]}/{pack}" if self.layout.nests_packs else f"data/{pack}"

    def pack_range(self, pack: str, offset: int, length: int) -> memoryview:
        """Short where the pack ends."""
        name = self.pack_name(pack)
        try:
            return read_range(self.store, name, offset, length)
        except ObjectMissingError:
            raise damaged(name, "is missing") from None
