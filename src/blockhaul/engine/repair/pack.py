"""Healing one pack: its newest generation is put, healed, as the next, until the newest verifies.

Nothing is deleted here. Readers find the newest generation, and a prune removes the others.
"""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from blockhaul.engine.verify_packs import BlobChecker
from blockhaul.repository.blobs import BLOB_OVERHEAD, Ref, seal_blob
from blockhaul.repository.checks import ALL, bits_of
from blockhaul.repository.compression import Compressor
from blockhaul.repository.keyring import DATA, PackId
from blockhaul.repository.packs import (
    BLOCK,
    NODE,
    Generation,
    TableEntry,
    list_generations,
    pack_name,
    put_generation,
    read_table,
)
from blockhaul.repository.prunes import Plan, look, record_name
from blockhaul.repository.repo import Repo
from blockhaul.runtime.buffers import Bytes
from blockhaul.runtime.errors import DamageError, ObjectMissingError, StoreError
from blockhaul.runtime.pool import Pool, side_by_side
from blockhaul.stores.base import ArchivedError

_MOST_ROUNDS = 32
_MOST_GUESSES = 8
_NONCE_PREFIX = 8  # then comes the ordinal

Donate = Callable[[Ref], Bytes | None]
"""A block's bytes, checked against its id. Safe to call from many threads."""


class Outcome(NamedTuple):
    bad: int
    """The ordinals that are still not to be used."""
    healed: int = 0
    """How many blobs were made readable again."""
    written: bool = False


@dataclass
class _Contents:
    """Of one generation. Blobs are sealed, and go by their ordinals."""

    table: dict[int, Ref] | None = None
    sound: dict[int, Bytes] = field(default_factory=dict)
    damaged: dict[int, Bytes] = field(default_factory=dict)


class PackHealer:
    def __init__(self, repo: Repo, area: str, mirror: Repo | None, *, dry_run: bool) -> None:
        self._repo = repo
        self._mirror = mirror
        self._area = area
        self._dry_run = dry_run
        self._checker = BlobChecker(repo, area)
        self._compressor = Compressor("auto")
        self._plans_read = self._plans_lost = 0
        self._planned: dict[PackId, int] = {}

    def heal(self, pack: PackId, needed: Mapping[int, Ref], bad: int, donate: Donate) -> Outcome:
        """`needed` is what the maps refer to, and `bad` what was held against the pack so far."""
        found: dict[int, Bytes] = {}
        healed, written = 0, False
        for _ in range(_MOST_ROUNDS):
            generations = self._list(self._repo, pack)
            try:
                newest = (
                    self._read(self._repo, pack, generations[-1], needed)
                    if generations
                    else _Contents()
                )
            except ObjectMissingError:
                continue
            if newest.table is not None and generations[-1].number == 0:
                bad = 0  # it lists every blob that the pack ever had
            wanted = {**(newest.table or {}), **needed}
            lost = {n: ref for n, ref in wanted.items() if n not in newest.sound}
            self._find(pack, {n: lost[n] for n in lost.keys() - found}, generations, donate, found)
            gained = {n: found[n] for n in lost.keys() & found}
            sound = newest.sound | gained
            # Without its table, there is no telling what else the pack held.
            bad = (ALL if newest.table is None else bad | bits_of(lost)) & ~bits_of(sound)
            if not (sound if newest.table is None else gained):
                return Outcome(bad, healed, written)
            healed = max(healed, len(gained))
            if self._dry_run:
                return Outcome(bad, healed, True)
            number = generations[-1].number if generations else 0
            if not generations or (newest.table and needed.keys() - newest.table):
                number = max(number, self._highest_planned(pack))  # a later one may be lost
            name = pack_name(self._area, pack, number + 1)
            kind = BLOCK if self._area == DATA else NODE
            blobs = sorted((newest.damaged | sound).items())  # a misread must not become a loss
            entries = ((TableEntry(n, kind, wanted[n].id, 0, len(b)), b) for n, b in blobs)
            size = put_generation(self._repo, name, entries)
            written = written or size is not None
            # A cold pack is never shrunk, and may be frozen from the start.
            is_cold = self._area == DATA and self._repo.is_cold
            if is_cold and [(name, size)] == [
                (g.name, g.size) for g in self._list(self._repo, pack)[-1:]
            ]:
                return Outcome(bad, healed, written)
        raise StoreError(
            f"{pack_name(self._area, pack)} was healed {_MOST_ROUNDS} times and still does not "
            "verify; check the store, and try again later"
        )

    def _list(self, repo: Repo, pack: PackId) -> list[Generation]:
        return list_generations(repo.store, self._area, pack)

    def _read(
        self, repo: Repo, pack: PackId, generation: Generation, needed: Mapping[int, Ref]
    ) -> _Contents:
        contents, data = _Contents(), b""
        with contextlib.suppress(DamageError):
            data = repo.store.get(generation.name)
            table = read_table(repo, generation)
            contents.table = {e.ordinal: e.ref(pack) for e in table}
        cipher, view, end = self._repo.keyring.pack_cipher(self._area, pack), memoryview(data), 0
        for ordinal, ref in sorted((needed if contents.table is None else contents.table).items()):
            self._repo.job.check()
            for offset in [ref.offset] if contents.table else _guesses(data, ref, end):
                if len(sealed := view[offset : offset + ref.length]) < ref.length:
                    continue
                try:
                    self._checker.check(needed.get(ordinal, ref), cipher, sealed)
                except DamageError:
                    contents.damaged.update({ordinal: sealed} if contents.table else {})
                    continue
                contents.sound[ordinal], end = sealed, offset + ref.length
                break
        return contents

    def _find(
        self,
        pack: PackId,
        lost: dict[int, Ref],
        generations: list[Generation],
        donate: Donate,
        found: dict[int, Bytes],
    ) -> None:
        """Add to `found`: from other generations byte for byte, and else from a donor."""
        others = [(self._repo, older) for older in reversed(generations[:-1])]
        if self._mirror and lost:
            others += [(self._mirror, each) for each in self._list(self._mirror, pack)]
        for repo, other in others:
            with contextlib.suppress(ObjectMissingError, ArchivedError):
                if lost.keys() - found:
                    sound = self._read(repo, pack, other, lost).sound
                    found.update({n: bytes(sound[n]) for n in lost.keys() & sound})
        cipher = self._repo.keyring.pack_cipher(self._area, pack)

        def fetch(ref: Ref) -> None:
            if (plain := donate(ref)) is not None:
                codec, payload = self._compressor.compress(plain)
                sealed = memoryview(bytearray(len(payload) + BLOB_OVERHEAD))
                # The payload may differ from the first one, so its nonce must not come again.
                nonce = os.urandom(_NONCE_PREFIX) + ref.ordinal.to_bytes(4)
                seal_blob(cipher, nonce, ref.id, codec, payload, sealed)
                self._checker.check(ref, cipher, sealed)
                found[ref.ordinal] = sealed

        side_by_side(
            self._repo.job, "heal", fetch, [ref for n, ref in lost.items() if n not in found]
        )

    def _highest_planned(self, pack: PackId) -> int:
        """A stalled prune may yet delete any generation that its plan recorded."""

        def read(number: int) -> Plan | None:
            with contextlib.suppress(DamageError, ObjectMissingError):
                return self._repo.read_record(record_name(number, "plan"), Plan)
            return None

        newest = look(self._repo).number
        with Pool(self._repo.job, self._repo.job.budget.fetchers, "plans") as pool:
            for plan in pool.map(read, range(self._plans_read + 1, newest + 1), ahead=4):
                self._plans_lost += plan is None
                for each, planned in plan.packs.items() if plan else ():
                    if highest := max(planned.generations, default=0):
                        self._planned[each] = max(highest, self._planned.get(each, 0))
        self._plans_read = newest
        # Before a plan that is unreadable, a shrink and a repair may each have added one.
        return self._planned.get(pack, 0) + 2 * self._plans_lost


def _guesses(data: bytes, ref: Ref, after: int) -> Iterator[int]:
    """Where a blob may be if no table says: where it first was, or where its nonce shows."""
    yield ref.offset
    yield after
    position = after + _NONCE_PREFIX
    for _ in range(_MOST_GUESSES):
        if (position := data.find(ref.ordinal.to_bytes(4), position + 1)) < 0:
            return
        yield position - _NONCE_PREFIX - 1
