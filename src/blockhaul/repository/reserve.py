"""Room for the records of a forget or a prune, which must be written before anything is freed."""

import contextlib
import os
from collections.abc import Callable
from typing import TypeVar

from blockhaul.repository.index_files import list_index
from blockhaul.repository.repo import Repo
from blockhaul.runtime.buffers import KIB
from blockhaul.runtime.errors import DeniedError, StoreFullError

_Result = TypeVar("_Result")

_PREFIX = "reserve/"
_SIZE = 256 * KIB


def keep_reserve(repo: Repo) -> None:
    with contextlib.suppress(StoreFullError, DeniedError):
        if not any(repo.store.list(_PREFIX)):
            repo.write_new(_PREFIX + os.urandom(8).hex(), os.urandom(_SIZE))  # does not compress


def with_room(repo: Repo, write: Callable[[], _Result]) -> _Result:
    """While the store is full, give up the reserve and then the index, which no snapshot needs."""
    while True:
        try:
            return write()
        except StoreFullError:
            if not _make_room(repo):
                raise


def _make_room(repo: Repo) -> bool:
    spare = [found.name for found in repo.store.list(_PREFIX)]
    if not spare and (largest := max(list_index(repo), key=lambda each: each[1], default=None)):
        spare = [largest[0].name]
        repo.job.warn(
            "the store is full, so index files are deleted to make room; until `blockhaul repair` "
            "rebuilds them, some blocks may be stored twice"
        )
    for name in spare:
        repo.store.delete(name)
    return bool(spare)
