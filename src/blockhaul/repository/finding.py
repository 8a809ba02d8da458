"""Finding the repositories in a store by the names of their objects, which takes no secret."""

import re

from blockhaul.repository.repo import reach_store
from blockhaul.runtime.job import Job
from blockhaul.stores.base import Store
from blockhaul.stores.retrying import RetryPolicy

# A key tells more than a `config`, which restic has too, and outlasts the loss of that.
_KEY = re.compile(r"((?:.*/)?)keys/[0-9a-f]{16}", re.DOTALL)
_PACK = re.compile(r"((?:.*/)?(?:data|meta))/[0-9a-f]{2}/[0-9a-f]{64}\.\d+", re.DOTALL)


def find_repos(backend: Store, retry: RetryPolicy, job: Job, as_of: float | None) -> list[str]:
    """Their locations, sorted. Where the store can, it passes over each one's packs."""
    backend, store = reach_store(backend, retry, job, as_of)
    prefixes, token = set[str](), None
    while True:
        objects, token = store.list_page("", token)
        name = ""
        for name, _, _ in objects:
            if key := _KEY.fullmatch(name):
                prefixes.add(key[1])
        if token is None:
            return sorted(f"{store.location}/{prefix}".rstrip("/") for prefix in prefixes)
        if pack := _PACK.fullmatch(name):
            token = backend.token_after(f"{pack[1]}/fg") or token
