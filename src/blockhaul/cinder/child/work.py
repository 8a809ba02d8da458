"""What each order does."""

import contextlib
import functools

from blockhaul.api import (
    Budget,
    CancelledError,
    DamageError,
    NoRepositoryError,
    NoSnapshotError,
    Observer,
    Repository,
    Snapshot,
)
from blockhaul.cinder.child.repositories import Repositories
from blockhaul.cinder.child.sources import CinderSource
from blockhaul.cinder.child.sweeper import Sweeper
from blockhaul.cinder.child.targets import open_target
from blockhaul.cinder.messages import (
    METADATA,
    BackUp,
    Check,
    Describe,
    Discard,
    Done,
    Order,
    Place,
    Restore,
    Settings,
)
from blockhaul.runtime.units import counted, duration_text, size_text


class Work:
    def __init__(
        self, settings: Settings, repositories: Repositories, budget: Budget, sweeper: Sweeper
    ) -> None:
        self._compression = settings.compression
        self._repositories = repositories
        self._budget = budget
        self._sweeper = sweeper

    def run(self, order: Order, descriptor: int | None, observer: Observer) -> Done:
        match order:
            case Check():
                self._repositories.check(observer, may_create=order.may_create)
                return Done()
            case BackUp():
                return self._back_up(order, descriptor, observer)
            case Describe():
                return self._describe(order.place, observer)
            case Restore():
                return self._restore(order, descriptor, observer)
            case Discard():
                return self._discard(order, observer)

    def _back_up(self, order: BackUp, descriptor: int | None, observer: Observer) -> Done:
        source = CinderSource(order, descriptor)
        with self._repositories.open_or_create(order.place.repository, observer) as repository:
            back_up = functools.partial(
                repository.backup,
                source,
                name=order.place.name,
                tags=order.tags,
                compression=self._compression,
                budget=self._budget,
            )
            try:
                result = back_up(parent=_usable(repository, order.parent, observer))
            except NoSnapshotError:  # the parent was deleted just now
                result = back_up()
            if order.verify:
                checked = repository.verify(
                    result.snapshot, read_data=True, against=source, budget=self._budget
                )
                if not checked.ok:
                    raise DamageError(
                        "the new copy does not read back as it was written; "
                        f"run `blockhaul verify --read-data` on {repository.location}"
                    )
        tracking = result.tracking[order.volume_id]
        summary = (
            f"read {size_text(result.bytes_read)} and uploaded {size_text(result.bytes_uploaded)} "
            f"in {duration_text(result.seconds)}; change tracking: {tracking}"
        )
        return Done(summary, result.snapshot.id)

    def _describe(self, place: Place, observer: Observer) -> Done:
        with self._repositories.open(place.repository, observer) as repository:
            snapshot = _find(repository, place)
            metadata = repository.attachments(snapshot).get(METADATA)
        return Done(snapshot=snapshot.id, metadata=metadata.decode() if metadata else None)

    def _restore(self, order: Restore, descriptor: int | None, observer: Observer) -> Done:
        def check() -> None:
            if observer.cancellation and observer.cancellation.is_cancelled:
                raise CancelledError("the restore was cancelled")

        with self._repositories.open(order.place.repository, observer) as repository:
            snapshot = _find(repository, order.place)
            with open_target(order, descriptor, snapshot.size, observer.warning, check) as target:
                result = repository.restore(
                    snapshot,
                    target,
                    member=snapshot.members[0].name,
                    overwrite=True,
                    budget=self._budget,
                )
        return Done(f"wrote {size_text(result.bytes_written)} in {duration_text(result.seconds)}")

    def _discard(self, order: Discard, observer: Observer) -> Done:
        """It may be repeated, and a backup of that name may still be running somewhere."""
        place, count = order.place, 0
        try:
            repository = self._repositories.open(place.repository, observer)
        except NoRepositoryError:
            return Done("its repository does not exist")
        with repository:
            if not order.spare_others:
                repository.abandon(place.name)
            for each in _ids_of(repository, place):
                if each == place.snapshot or not order.spare_others:
                    with contextlib.suppress(NoSnapshotError):  # another delete was quicker
                        count += repository.forget(each)[0].changed
        self._sweeper.note(place.repository)
        return Done(f"forgot {counted(count, 'snapshot')}")


def _usable(repository: Repository, name: str | None, observer: Observer) -> str | None:
    """No fault of an earlier backup may stop this one."""
    found = name and repository.snapshots(name, on_damage=lambda it: observer.warning(str(it)))
    return name if found else None


def _ids_of(repository: Repository, place: Place) -> list[str]:
    """Also of its snapshot if that is unreadable or lost, since either stops every prune."""
    damage: list[DamageError] = []
    ids = [each.id for each in repository.snapshots(place.name, on_damage=damage.append)]
    own = place.snapshot
    if own is None or own in ids:
        return ids
    is_ours = any(own in str(each) for each in damage) or _is_missing(repository, own)
    return [*ids, own] if is_ours else ids  # an altered record may name another backup's


def _is_missing(repository: Repository, snapshot: str) -> bool:
    try:
        repository.find(snapshot)
    except (NoSnapshotError, DamageError) as error:
        return isinstance(error, NoSnapshotError)
    return False


def _find(repository: Repository, place: Place) -> Snapshot:
    for snapshot in repository.snapshots(place.name):
        if snapshot.id == place.snapshot:
            return snapshot
    raise NoSnapshotError(
        f"{repository.location} has no snapshot {place.snapshot}, so the backup was deleted or "
        "belongs to another store; check [blockhaul] location"
    )
