"""Fetching blobs by location, in few requests, wherever a prune has moved them."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from operator import attrgetter
from typing import NamedTuple
from weakref import WeakValueDictionary

import msgspec
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from blockhaul.repository.blobs import MAX_BLOB_SIZE, Ref
from blockhaul.repository.keyring import DATA, PackId
from blockhaul.repository.packs import (
    Generation,
    TableEntry,
    generations_in,
    newest_generation,
    pack_name,
    read_table,
)
from blockhaul.repository.repo import Repo
from blockhaul.runtime.budget import FETCH_SIZE
from blockhaul.runtime.buffers import KIB, Arena
from blockhaul.runtime.diskio import ALIGNMENT
from blockhaul.runtime.errors import DamageError, ObjectMissingError, StoreError
from blockhaul.runtime.lru import Lru

SPAN_SIZE = max(FETCH_SIZE, MAX_BLOB_SIZE)
_SMALLEST_ALIGNED_SPAN = 128 * KIB
_MOST_ROUNDS = 32
_MISSES_TO_LIST = 8
_MOST_LISTED = 8000
_CACHED_ENTRIES = 1 << 16  # of the tables of packs that a prune has shrunk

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


class Layout(NamedTuple):
    name: str
    table: dict[int, TableEntry]  # if empty, the references' own offsets are trusted


class PackReader:
    """The packs of one area. Safe to call from many threads."""

    def __init__(self, repo: Repo, area: str) -> None:
        self._repo = repo
        self._area = area
        self._ciphers: Lru[PackId, AESGCM] = Lru(1024)
        self._layouts = Lru[PackId, Layout](_CACHED_ENTRIES, lambda each: 16 + len(each.table))
        self._lookups = WeakValueDictionary[PackId, threading.Condition]()
        self._lock = threading.Lock()
        self._misses = 0
        self._moved: dict[PackId, Generation] = {}  # only a hint
        if area == DATA:
            self._buffers = Arena((SPAN_SIZE + 2 * ALIGNMENT) * repo.job.budget.fetchers)

    def _cipher(self, pack: PackId) -> AESGCM:
        if (cipher := self._ciphers.get(pack)) is None:
            cipher = self._repo.keyring.pack_cipher(self._area, pack)
            self._ciphers.put(pack, cipher)
        return cipher

    def fetch(self, span: Sequence[Ref], visit: Visit, on_damage: OnDamage = raise_damage) -> None:
        """Visit each blob of a span, or report it as damaged."""
        pack = span[0].pack
        layout = self._first_layout(pack)
        pending = dict.fromkeys(span, DamageError(f"{layout.name} is missing"))
        looked = False
        for _ in range(_MOST_ROUNDS):
            try:
                self._try(layout, pending, visit)
                vanished = False
            except ObjectMissingError:
                vanished = True
            if not pending:
                return
            try:
                newest = self._layout_after(pack, layout, fresh=looked)
                looked = True
            except DamageError as error:
                pending = dict.fromkeys(pending, error)
                break
            if newest == layout and not vanished:
                break
            layout = newest
        else:
            raise _restless(layout.name)
        for ref, cause in pending.items():
            cause.pack = pack
            on_damage(ref, cause)

    def _first_layout(self, pack: PackId) -> Layout:
        if moved := self._moved.get(pack):
            with self._turn(pack), contextlib.suppress(DamageError, ObjectMissingError):
                return self._layouts.get(pack) or self._read_layout(pack, moved, remember=True)
        return self._layouts.get(pack) or Layout(pack_name(self._area, pack), {})

    def _turn(self, pack: PackId) -> threading.Condition:
        """Threads that need a pack's table at the same time share one lookup."""
        with self._lock:
            return self._lookups.setdefault(pack, threading.Condition())

    def _note_miss(self) -> None:
        """Where many packs were shrunk, a few pages of listing save two requests for each."""
        with self._lock:
            self._misses += 1
            if self._misses != _MISSES_TO_LIST:
                return
        listed = generations_in(islice(self._repo.store.list(f"{self._area}/"), _MOST_LISTED))
        self._moved = dict(sorted(each for each in listed if each[1].number))

    def _layout_after(self, pack: PackId, failed: Layout, *, fresh: bool) -> Layout:
        self._note_miss()
        with self._turn(pack):
            layout = self._layouts.get(pack)
            if fresh or layout is None or layout.name == failed.name:
                return self.newest_layout(pack)
            return layout

    def _try(self, layout: Layout, pending: dict[Ref, DamageError], visit: Visit) -> None:
        """What is visited leaves `pending`, and the rest stays with its cause."""
        placed: dict[Ref, Ref] = {}
        for ref in pending:
            if not layout.table:
                placed[ref] = ref
            elif (entry := layout.table.get(ref.ordinal)) and entry.id == ref.id:
                placed[msgspec.structs.replace(ref, offset=entry.offset, length=entry.length)] = ref
            else:
                pending[ref] = DamageError(f"{layout.name} no longer holds blob {ref.ordinal}")
        for span in spans(placed, size=SPAN_SIZE, gap=SPAN_SIZE):
            cipher = self._cipher(span[0].pack)
            with self._download(layout.name, span) as (start, view):
                for place in span:
                    ref = placed[place]
                    sealed = view[place.offset - start :][: place.length]
                    try:
                        if len(sealed) < place.length:
                            raise DamageError("was cut off")
                        visit(ref, cipher, sealed)
                        del pending[ref]
                    except DamageError as error:
                        pending[ref] = DamageError(f"blob {ref.ordinal} of {layout.name} {error}")

    @contextlib.contextmanager
    def _download(self, name: str, span: list[Ref]) -> Iterator[tuple[int, memoryview]]:
        """Where the downloaded bytes start in the pack, and those bytes."""
        start, end = span[0].offset, span[-1].offset + span[-1].length
        if end - start >= _SMALLEST_ALIGNED_SPAN:  # lets a directory store use direct I/O
            start, end = start - start % ALIGNMENT, end + -end % ALIGNMENT
        with contextlib.ExitStack() as stack:
            if self._area == DATA:
                buffer = stack.enter_context(self._buffers.borrow(end - start))
            else:  # nodes are small, and a pooled buffer would cost a huge page
                buffer = memoryview(bytearray(end - start))
            yield start, buffer[: self._repo.store.get_into(name, start, buffer)]

    def newest_layout(self, pack: PackId, *, remember: bool = True) -> Layout:
        """DamageError if the pack is missing or its table is unreadable."""
        empty_listings = 0
        for _ in range(_MOST_ROUNDS):
            generation = newest_generation(self._repo.store, self._area, pack)
            if generation is None:
                # One listing can miss both the old generation and the new one of a shrink.
                empty_listings += 1
                if empty_listings == 2:
                    raise DamageError(f"{pack_name(self._area, pack)} is missing")
                continue
            with contextlib.suppress(ObjectMissingError):
                return self._read_layout(pack, generation, remember=remember)
        raise _restless(pack_name(self._area, pack))

    def _read_layout(self, pack: PackId, generation: Generation, *, remember: bool) -> Layout:
        table = read_table(self._repo, generation)
        layout = Layout(generation.name, {entry.ordinal: entry for entry in table})
        if remember:
            self._layouts.put(pack, layout)
        return layout


def _restless(name: str) -> StoreError:
    return StoreError(f"the store keeps listing {name} and then not finding it; try again later")
