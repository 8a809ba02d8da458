"""The `checks/damage/` objects: locations that were found bad, which no backup reuses."""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator

import msgspec
from blake3 import blake3

from blockhaul.repository.blobs import Ref
from blockhaul.repository.keyring import PackId
from blockhaul.repository.repo import Repo
from blockhaul.runtime.errors import DamageError, ObjectMissingError, StoreError
from blockhaul.runtime.job import Job
from blockhaul.stores.retrying import ONE_ATTEMPT

_PREFIX = "checks/damage/"
_NAME = re.compile(_PREFIX + "[0-9a-f]{32}")


class _DamageRecord(msgspec.Struct, frozen=True):
    packs: list[PackId]
    blobs: list[tuple[PackId, int]]


class Damage:
    """A set of bad locations: whole packs, and single blobs."""

    def __init__(self) -> None:
        self.packs: set[PackId] = set()
        self.blobs: defaultdict[PackId, set[int]] = defaultdict(set)
        self.digest = b""  # of the records that it was read from

    def __bool__(self) -> bool:
        return bool(self.packs or self.blobs)

    def __contains__(self, ref: object) -> bool:
        return isinstance(ref, Ref) and (
            ref.pack in self.packs or ref.ordinal in self.blobs.get(ref.pack, ())
        )


def read_damage(repo: Repo, on_unreadable: Callable[[DamageError], None]) -> Damage:
    damage, names = Damage(), []
    for found in repo.store.list_sorted(_PREFIX):
        if not _NAME.fullmatch(found.name):
            continue
        try:
            record = repo.read_record(found.name, _DamageRecord)
        except ObjectMissingError:
            continue
        except DamageError as error:
            on_unreadable(error)
            continue
        names.append(found.name)
        damage.packs.update(record.packs)
        for pack, ordinal in record.blobs:
            damage.blobs[pack].add(ordinal)
    if names:
        damage.digest = blake3("".join(names).encode()).digest()
    return damage


@contextlib.contextmanager
def recording_damage(repo: Repo) -> Iterator[None]:
    """Keeps later backups off a pack that a reader stumbles on, if the store takes the record."""
    try:
        yield
    except DamageError as error:
        if error.pack is not None:
            found = Damage()
            found.packs.add(PackId(error.pack))
            with contextlib.suppress(StoreError):
                afresh = repo.for_job(Job(), ONE_ATTEMPT)  # the reader's job has stopped
                record_damage(afresh, found, read_damage(afresh, lambda _: None))
        raise


def record_damage(repo: Repo, found: Damage, known: Damage) -> None:
    """Store what `found` adds to `known`."""
    blobs = [
        (pack, ordinal)
        for pack, ordinals in found.blobs.items()
        if pack not in known.packs
        for ordinal in sorted(ordinals - known.blobs.get(pack, set()))
    ]
    record = _DamageRecord(sorted(found.packs - known.packs), blobs)
    if record.packs or record.blobs:
        repo.write_record(_PREFIX + os.urandom(16).hex(), record)
