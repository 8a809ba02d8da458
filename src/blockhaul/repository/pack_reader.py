"""Fetching blobs by location, in few requests, wherever a prune has moved them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

import msgspec
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from blockhaul.repository.blobs import Ref
from blockhaul.repository.keyring import PackId
from blockhaul.repository.packs import TableEntry, newest_generation, pack_name, read_table
from blockhaul.repository.repo import Repo
from blockhaul.runtime.buffers import KIB
from blockhaul.runtime.diskio import ALIGNMENT
from blockhaul.runtime.errors import DamageError, ObjectMissingError, StoreError
from blockhaul.runtime.lru import Lru

# A buffer must be this much longer than the spans that are fetched into it.
SPAN_SLACK = 2 * ALIGNMENT
_SMALLEST_ALIGNED_SPAN = 128 * KIB
_MOST_ROUNDS = 32

Visit = Callable[[Ref, AESGCM, memoryview], None]
"""Opens one sealed blob. If it cannot, it raises DamageError with the rest of a sentence."""
OnDamage = Callable[[Ref, DamageError], None]


def raise_damage(ref: Ref, error: DamageError) -> None:
    raise error


def spans(refs: Iterable[Ref], *, size: int, gap: int, count: int = 1 << 30) -> Iterator[list[Ref]]:
    """Groups that one request can fetch: in one pack, at most `gap` apart, within `size`."""
    span: list[Ref] = []
    for ref in sorted(refs, key=attrgetter("pack", "offset")):
        if span and (
            ref.pack != span[0].pack
            or ref.offset - span[-1].offset - span[-1].length > gap
            or ref.offset + ref.length - span[0].offset > size
            or len(span) == count
        ):
            yield span
            span = []
        span.append(ref)
    if span:
        yield span


class _Layout(NamedTuple):
    name: str
    table: dict[int, TableEntry] | None  # None: trust the references' own offsets


class PackReader:
    """The packs of one area. Safe to call from many threads."""

    def __init__(self, repo: Repo, area: str) -> None:
        self._repo = repo
        self._area = area
        self._ciphers: Lru[PackId, AESGCM] = Lru(256)
        self._layouts: Lru[PackId, _Layout] = Lru(32)

    def cipher(self, pack: PackId) -> AESGCM:
        if (cipher := self._ciphers.get(pack)) is None:
            cipher = self._repo.keyring.pack_cipher(self._area, pack)
            self._ciphers.put(pack, cipher)
        return cipher

    def fetch(
        self,
        span: Sequence[Ref],
        buffer: memoryview,
        visit: Visit,
        on_damage: OnDamage = raise_damage,
    ) -> None:
        """Visit each blob of a span, or report it as damaged."""
        pack = span[0].pack
        layout = self._layouts.get(pack) or _Layout(pack_name(self._area, pack), None)
        pending = dict.fromkeys(span, DamageError(f"{layout.name} is missing"))
        for _ in range(_MOST_ROUNDS):
            try:
                self._try(layout, pending, buffer, visit)
                vanished = False
            except ObjectMissingError:
                vanished = True
            if not pending:
                return
            try:
                newest = self._newest_layout(pack)
            except DamageError as error:
                pending = dict.fromkeys(pending, error)
                break
            if newest == layout and not vanished:
                break
            layout = newest
        else:
            raise _restless(layout.name)
        for ref, cause in pending.items():
            on_damage(ref, cause)

    def _try(
        self, layout: _Layout, pending: dict[Ref, DamageError], buffer: memoryview, visit: Visit
    ) -> None:
        """What is visited leaves `pending`, and the rest stays with its cause."""
        placed: dict[Ref, Ref] = {}
        for ref in pending:
            if layout.table is None:
                placed[ref] = ref
            elif (entry := layout.table.get(ref.ordinal)) and entry.id == ref.id:
                placed[msgspec.structs.replace(ref, offset=entry.offset, length=entry.length)] = ref
            else:
                pending[ref] = DamageError(f"{layout.name} no longer holds blob {ref.ordinal}")
        size = len(buffer) - SPAN_SLACK
        for span in spans(placed, size=size, gap=size):
            start, view = self._download(layout.name, span, buffer)
            cipher = self.cipher(span[0].pack)
            for place in span:
                ref = placed[place]
                sealed = view[place.offset - start : place.offset - start + place.length]
                try:
                    if len(sealed) < place.length:
                        raise DamageError("was cut off")
                    visit(ref, cipher, sealed)
                    del pending[ref]
                except DamageError as error:
                    pending[ref] = DamageError(f"blob {ref.ordinal} of {layout.name} {error}")

    def _download(self, name: str, span: list[Ref], buffer: memoryview) -> tuple[int, memoryview]:
        start, end = span[0].offset, span[-1].offset + span[-1].length
        if end - start >= _SMALLEST_ALIGNED_SPAN:  # lets a directory store use direct I/O
            start, end = start - start % ALIGNMENT, end + -end % ALIGNMENT
        if end - start > len(buffer):  # a blob that is longer in this generation
            buffer = memoryview(bytearray(end - start))
        return start, buffer[: self._repo.store.get_into(name, start, buffer[: end - start])]

    def _newest_layout(self, pack: PackId) -> _Layout:
        name, table = newest_table(self._repo, self._area, pack)
        layout = _Layout(name, {entry.ordinal: entry for entry in table})
        self._layouts.put(pack, layout)
        return layout


def newest_table(repo: Repo, area: str, pack: PackId) -> tuple[str, list[TableEntry]]:
    """The name and table of a pack's newest generation. DamageError if there is none."""
    empty_listings = 0
    for _ in range(_MOST_ROUNDS):
        generation = newest_generation(repo.store, area, pack)
        if generation is None:
            # One listing can miss both the old generation and the new one of a shrink.
            empty_listings += 1
            if empty_listings == 2:
                raise DamageError(f"{pack_name(area, pack)} is missing")
            continue
        try:
            return generation.name, read_table(repo, generation)
        except ObjectMissingError:
            continue
    raise _restless(pack_name(area, pack))


def _restless(name: str) -> StoreError:
    return StoreError(f"the store keeps listing {name} and then not finding it; try again later")
