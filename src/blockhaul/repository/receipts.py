"""The `copies/` objects: which snapshots the repository has held, even after they are pruned."""

from collections.abc import Sequence
from functools import partial
from itertools import compress

from blockhaul.repository.repo import Repo
from blockhaul.runtime.errors import DamageError, ObjectMissingError
from blockhaul.runtime.pool import side_by_side


def receipts_among(repo: Repo, originals: Sequence[str]) -> set[str]:
    found = side_by_side(repo.job, "receipts", partial(_has_receipt, repo), originals)
    return set(compress(originals, found))


def _has_receipt(repo: Repo, original: str) -> bool:
    """One that is unreadable must not keep a snapshot from being copied."""
    try:
        repo.read_record(_name(original), dict)
    except (ObjectMissingError, DamageError):
        return False
    return True


def put_receipt(repo: Repo, original: str) -> None:
    repo.write_record(_name(original), {})


def _name(original: str) -> str:
    return f"copies/{original}"
