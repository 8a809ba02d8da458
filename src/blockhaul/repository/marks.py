"""The `marks/` objects: whether a snapshot is forgotten or pinned. Its highest mark holds."""

import re
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

import msgspec

from blockhaul.repository.repo import Repo
from blockhaul.runtime.errors import DamageError, ObjectMissingError
from blockhaul.runtime.pool import side_by_side

State = Literal["forgotten", "kept", "pinned"]

_NAME = re.compile(r"marks/([0-9a-f]{32})/([1-9][0-9]{0,9})")


class _MarkRecord(msgspec.Struct, frozen=True):
    state: State
    number: int = 0  # the prune number in the snapshot's name


class MarkObject(NamedTuple):
    snapshot: str
    number: int
    name: str
    time: float  # by the store's clock


class Mark(NamedTuple):
    """The default is that of a snapshot with no mark."""

    number: int = 0
    state: State = "kept"
    time: float = 0.0
    snapshot_number: int = 0  # or less. With it, a look tells if a missing snapshot was pruned


def list_marks(repo: Repo, snapshot: str | None = None) -> Iterator[MarkObject]:
    for found in repo.store.list(f"marks/{snapshot}/" if snapshot else "marks/"):
        if match := _NAME.fullmatch(found.name):
            yield MarkObject(match[1], int(match[2]), found.name, found.time)


def read_marks(repo: Repo, listed: Iterable[MarkObject]) -> dict[str, Mark]:
    """The mark that holds for each snapshot. One that is unreadable keeps its snapshot."""
    highest = {each.snapshot: each for each in sorted(listed)}

    def read(found: MarkObject) -> Mark:
        try:
            record = repo.read_record(found.name, _MarkRecord)
            return Mark(found.number, record.state, found.time, record.number)
        except ObjectMissingError:  # a prune swept it, so its snapshot no longer counts
            return Mark(found.number)
        except DamageError as error:
            repo.job.warn(f"{error}, so its snapshot is taken as pinned; unpin it to mend that")
            return Mark(found.number, "pinned", found.time)

    return dict(zip(highest, side_by_side(repo.job, "marks", read, highest.values()), strict=True))


def read_mark(repo: Repo, snapshot: str) -> Mark:
    return read_marks(repo, list_marks(repo, snapshot)).get(snapshot, Mark())


def put_mark(
    repo: Repo, snapshot: str, after: Mark, state: State, snapshot_number: int = 0
) -> bool:
    """False if another mark came first. Then read the marks again."""
    return repo.claim(f"marks/{snapshot}/{after.number + 1}", _MarkRecord(state, snapshot_number))
