"""Finding objects that were hidden or overwritten in a versioned bucket. blockhaul does neither."""

from collections.abc import Iterable
from datetime import datetime

from blockhaul.repository.repo import Repo
from blockhaul.stores.base import History

_RETRY_SECONDS = 300  # within which a second version of the same size is an upload sent twice


def first_tampering(repo: Repo, areas: Iterable[str]) -> str | None:
    for area in areas:
        for history in repo.store.histories(f"{area}/"):
            if found := _tampering(history):
                return f"{history.name} was {found}, which blockhaul never does"
    return None


def _tampering(history: History) -> str | None:
    current = history.versions[0]
    first = next((each for each in reversed(history.versions) if not each.is_marker), None)
    if first is None or current.etag == first.etag:
        return None
    if current.is_marker:
        return f"hidden by a delete marker at {local_time(current.time)}"
    if current.size == first.size and current.time - first.time < _RETRY_SECONDS:
        return None  # under some kinds of encryption, equal content has another ETag
    return f"overwritten at {local_time(current.time)}"


def local_time(moment: float) -> str:
    return datetime.fromtimestamp(moment).isoformat(timespec="seconds")
