"""The `checks/proofs/` objects: a numbered log of what verifies proved. No data depends on it.

Every few records one repeats all that still matters, so a reader needs only the head of the log,
however long it is.
"""

import re
from collections.abc import Callable, Container
from typing import NamedTuple

import msgspec

from blockhaul.repository.repo import Repo
from blockhaul.repository.snapshots import snapshot_keys
from blockhaul.runtime.errors import DamageError, ObjectMissingError, StoreError

_PREFIX = "checks/proofs/"
_NAME = re.compile(_PREFIX + "([0-9]{10})")
_LAST_NUMBER = 10**10 - 1
_LONGEST_HEAD = 8
_MOST_TRIES = 20


class Round(msgspec.Struct, frozen=True, array_like=True):
    """The parts of `N/M` that have been read so far."""

    began: int
    done: bytes  # a bit for each part


class Proof(msgspec.Struct, frozen=True, array_like=True):
    time: int = 0
    data_time: int = 0
    damaged: bool = False
    rounds: dict[int, Round] = {}  # by their M


Proofs = dict[str, Proof]  # by the snapshot's id


class _ProofRecord(msgspec.Struct, frozen=True):
    proofs: Proofs
    whole: bool  # no older record is needed


class Head(NamedTuple):
    proofs: Proofs
    numbers: list[int]  # of the records that were read, newest first


def read_head(repo: Repo) -> Head:
    """What lies behind an unreadable record is not believed: that one may have told of damage."""
    for _ in range(_MOST_TRIES):
        head = Head({}, [])
        try:
            for found in repo.store.list_sorted(_PREFIX):
                if match := _NAME.fullmatch(found.name):
                    head.numbers.append(_LAST_NUMBER - int(match[1]))
                    record = repo.read_record(found.name, _ProofRecord)
                    head.proofs.update(record.proofs | head.proofs)
                    if record.whole:
                        break
        except ObjectMissingError:  # a prune has tidied up
            continue
        except DamageError as error:
            repo.job.warn(f"{error}, so earlier verifies are not shown; a new verify mends that")
        return head
    raise StoreError(f"the store keeps listing {_PREFIX} and then not finding it; try again later")


def append(repo: Repo, changes: Callable[[Proofs], Proofs]) -> None:
    for _ in range(_MOST_TRIES):
        head = read_head(repo)
        proofs = changes(head.proofs)
        is_large = 2 * len(proofs) >= len(head.proofs)
        whole = is_large or not proofs or len(head.numbers) >= _LONGEST_HEAD
        if whole and head.proofs.keys() - proofs.keys():
            existing = {key.id for key in snapshot_keys(repo)}
            proofs = {each: old for each, old in head.proofs.items() if each in existing} | proofs
        if repo.claim(_name(max(head.numbers, default=0) + 1), _ProofRecord(proofs, whole)):
            return
    raise StoreError(f"other runs took the next name under {_PREFIX} {_MOST_TRIES} times")


def tidy_proofs(repo: Repo, snapshot_ids: Container[str]) -> None:
    head = read_head(repo)
    if not all(each in snapshot_ids for each in head.proofs):
        append(repo, lambda _: {})  # it lists the snapshots afresh, since there may be new ones
        head = read_head(repo)
    for found in list(repo.store.list(_PREFIX)) if head.numbers else ():
        if _NAME.fullmatch(found.name) and found.name > _name(head.numbers[-1]):
            repo.store.delete(found.name)


def _name(number: int) -> str:
    return f"{_PREFIX}{_LAST_NUMBER - number:010}"  # the newest lists first
