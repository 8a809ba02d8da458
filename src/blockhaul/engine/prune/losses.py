"""Records that are gone although others say that they must exist. A prune would take the data of a
lost snapshot for garbage, so it refuses until the record is back or the snapshot is forgotten.

A listing proves a loss only between two looks: the first says what existed before it began, and
the second that no prune has dropped that since.
"""

from collections.abc import Container, Iterable, Mapping
from itertools import chain

from blockhaul.repository.index_files import list_index
from blockhaul.repository.leases import list_leases
from blockhaul.repository.marks import Mark, list_marks, read_marks
from blockhaul.repository.prunes import Look, look
from blockhaul.repository.repo import Repo
from blockhaul.repository.snapshots import snapshot_keys
from blockhaul.runtime.errors import DamageError


class RefusalError(DamageError):
    """Damage that stops a prune. The message has the next step in it."""


def losses(repo: Repo) -> list[str]:
    """As sentences, each with its next step."""
    if repo.store.read_only:  # a view of the past lacks what was pruned since
        return []
    if number := lost_prune(repo):  # an older verdict may name what was rightly pruned since
        return [
            f"records under prunes/ are lost, up to prune {number} at least; put them back from a "
            "copy, or run `blockhaul repair` with a full key"
        ]
    return describe_lost(lost_snapshots(repo))


def describe_lost(snapshots: Iterable[str]) -> list[str]:
    return [
        f"snapshot {each} is lost: its record is missing, and it was not forgotten; put the "
        f"record back under snapshots/, or give it up with `blockhaul forget {each}`"
        for each in sorted(snapshots)
    ]


def refusal_of(problems: list[str]) -> RefusalError | None:
    if not problems:
        return None
    more = f" (`blockhaul verify` names {len(problems) - 1} more)" * (len(problems) > 1)
    return RefusalError(f"{problems[0]}{more}. Until then, a prune deletes no data")


def lost_prune(repo: Repo) -> int | None:
    """The highest prune number in use, if it is above the newest plan's."""
    numbers = chain(
        (key.number for key in snapshot_keys(repo)),
        (lease.number for lease in list_leases(repo)),
        (file.number for file, _ in list_index(repo)),
    )
    highest = max(numbers, default=0)
    return highest if highest > look(repo).number else None


def lost_snapshots(repo: Repo) -> dict[str, Mark]:
    before, marked = look(repo), list(list_marks(repo))
    listed = {key.id for key in snapshot_keys(repo)}
    marks = read_marks(repo, (each for each in marked if each.snapshot not in listed))
    return lost_between(before, marks, listed, look(repo, before))


def lost_between(
    before: Look, marks: Mapping[str, Mark], listed: Container[str], after: Look
) -> dict[str, Mark]:
    """The arguments must have been read in their order."""
    numbers = {snapshot: mark.snapshot_number for snapshot, mark in marks.items()}
    # What is named counts until the next verdict, as a snapshot with the last one's number does.
    numbers |= dict.fromkeys(before.named(), before.verdict_number)
    absent = {each: marks.get(each, Mark()) for each in numbers if each not in listed}
    return {
        snapshot: mark
        for snapshot, mark in absent.items()
        if mark.state != "forgotten" and after.counts(snapshot, numbers[snapshot])
    }
