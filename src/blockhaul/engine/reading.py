"""Telling damage from a prune. Readers take no lease, so a snapshot may go while they read it."""

import contextlib
from collections.abc import Iterator

from blockhaul.repository.block_reader import SnapshotVolume
from blockhaul.repository.map_reader import MapReader, NodeReader
from blockhaul.repository.prunes import look
from blockhaul.repository.repo import Repo
from blockhaul.repository.snapshots import Member, StoredSnapshot
from blockhaul.runtime.errors import DamageError, NoSnapshotError, StoreError
from blockhaul.runtime.job import Job
from blockhaul.stores.base import ArchivedError
from blockhaul.volumes.base import Extent


class PrunedError(NoSnapshotError):
    """The snapshot went while it was read."""


def refuse_if_pruned(repo: Repo, snapshot: StoredSnapshot) -> None:
    """A prune records its verdict before it deletes, so ask this after finding something gone."""
    key = snapshot.key
    if not look(repo).counts(key.id, key.number):
        raise PrunedError(
            f"snapshot {key.id} was forgotten and pruned while it was read; nothing is damaged. "
            "Choose another, and `blockhaul pin` one that must stay"
        ) from None


@contextlib.contextmanager
def minding_prunes(repo: Repo, snapshot: StoredSnapshot) -> Iterator[None]:
    try:
        yield
    except DamageError:
        with contextlib.suppress(StoreError):
            refuse_if_pruned(repo.for_job(Job()), snapshot)  # the reader's job has stopped
        raise


class ExplainedVolume(SnapshotVolume):
    """For a caller who reads for as long as it likes, and has thawed nothing."""

    def __init__(self, repo: Repo, snapshot: StoredSnapshot, member: Member) -> None:
        super().__init__(repo, MapReader(NodeReader(repo), member))
        self._repo = repo
        self._snapshot = snapshot

    def read_into(self, buffer: memoryview, offset: int) -> None:
        try:
            with minding_prunes(self._repo, self._snapshot):
                super().read_into(buffer, offset)
        except ArchivedError as error:
            raise ArchivedError(
                f"the data at byte {offset} is frozen in an archive class, and cannot be read in "
                "place; restore the snapshot, which thaws it, or copy it to another repository"
            ) from error

    def extents(self, offset: int, length: int) -> Iterator[Extent]:
        with minding_prunes(self._repo, self._snapshot):
            yield from super().extents(offset, length)
