"""Checking that packs hold what the maps say, and optionally every byte of them."""

import math
import random
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Self

import msgspec
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from blockhaul.repository.blobs import BLOB_OVERHEAD, Ref
from blockhaul.repository.block_reader import BlockReader, block_spans
from blockhaul.repository.checks import ALL, Damage, bits_of
from blockhaul.repository.config import MAX_BLOCK_SIZE
from blockhaul.repository.keyring import DATA, PackId
from blockhaul.repository.map_reader import NodeReader
from blockhaul.repository.packs import (
    BLOCK,
    TABLE_OVERHEAD,
    Generation,
    generations_in,
    list_generations,
    pack_name,
)
from blockhaul.repository.reach import Reach
from blockhaul.repository.repo import Repo
from blockhaul.runtime.buffers import BufferPool
from blockhaul.runtime.errors import DamageError, UsageError
from blockhaul.runtime.pool import side_by_side

OnBad = Callable[[PackId, int, DamageError | str], None]
"""Hears of a pack, the bits of its bad blobs, and the cause."""

_SMALLEST_TABLE = TABLE_OVERHEAD - 4  # the header of a short list has one byte, not five


@dataclass(frozen=True)
class Share:
    """Which packs to read: a random `percent`, or the `part`th of `parts` fixed groups."""

    percent: float = 100
    part: int = 1
    parts: int = 1

    @classmethod
    def parse(cls, text: str) -> Self:
        if (match := re.fullmatch(r"(\d{1,3}(\.\d+)?)%", text)) and 0 < float(match[1]) <= 100:
            return cls(percent=float(match[1]))
        match = re.fullmatch(r"(\d{1,6})/(\d{1,6})", text)
        if match and 1 <= int(match[1]) <= int(match[2]):
            return cls(part=int(match[1]), parts=int(match[2]))
        raise UsageError(f"'{text}' is not a share of the data; write it as 10% or 2/7")

    def choose(self, packs: Iterable[PackId]) -> set[PackId]:
        group = [pack for pack in packs if int.from_bytes(pack[:8]) % self.parts == self.part - 1]
        return set(random.sample(group, math.ceil(len(group) * self.percent / 100)))


class Needs(Reach):
    """It also keeps a few numbers for each pack, to hold against its table or its size."""

    def __init__(self, nodes: NodeReader) -> None:
        super().__init__(nodes)
        self._is_cold = nodes.repo.is_cold
        self.checksums: defaultdict[PackId, int] = defaultdict(int)
        self.ends: defaultdict[PackId, int] = defaultdict(int)
        self.entry_sizes: defaultdict[PackId, int] = defaultdict(int)

    def add(self, area: str, refs: Iterable[Ref]) -> list[Ref]:
        new = super().add(area, refs)
        for ref in new:
            self.checksums[ref.pack] ^= hash((ref.ordinal, ref.id))
        for ref in new if self._is_cold else ():
            self.ends[ref.pack] = max(self.ends[ref.pack], ref.offset + ref.length)
            entry = (ref.ordinal, BLOCK, ref.id, ref.offset, ref.length)
            self.entry_sizes[ref.pack] += len(msgspec.msgpack.encode(entry))
        return new

    def least_size(self, pack: PackId, generation: int, known: Damage) -> int:
        """Of a cold pack. It is exact for generation 0 if all of its blobs are needed."""
        needed = self.packs[DATA][pack].ordinals
        if generation:  # a repair wrote it, and may have compressed better
            return (needed & ~known.of(pack)).bit_count() * BLOB_OVERHEAD + _SMALLEST_TABLE
        table = _SMALLEST_TABLE + self.entry_sizes[pack] + 2 * (needed.bit_count() > 15)
        return self.ends[pack] + table


class BlobChecker:
    """Opens the blobs of one area and drops the plaintext. Safe to call from many threads."""

    def __init__(self, repo: Repo, area: str) -> None:
        self._area = area
        self._blocks, self._nodes = BlockReader(repo), NodeReader(repo)
        self._outputs = BufferPool(MAX_BLOCK_SIZE, repo.job.budget.fetchers)
        self.packs = self._blocks.packs if area == DATA else self._nodes.packs

    def check(self, ref: Ref, cipher: AESGCM, sealed: memoryview) -> None:
        if self._area == DATA:
            with self._outputs.borrow() as out:
                self._blocks.open(ref, cipher, sealed, out)
        else:
            self._nodes.open(ref, cipher, sealed)


def check_packs(
    repo: Repo,
    area: str,
    needs: Needs,
    packs: Iterable[PackId],
    to_read: Collection[PackId],
    known: Damage,
    on_bad: OnBad,
) -> None:
    """By their tables. A blob that is not needed is reported only once."""
    job, used, checker = repo.job, needs.packs[area], BlobChecker(repo, area)

    def check(pack: PackId) -> None:
        damaged: dict[Ref, DamageError] = {}
        try:
            name, table = checker.packs.newest_layout(pack)
            held = [e.ref(pack) for e in table.values()]
            checksum = needs.checksums[pack]
            for ref in held:
                checksum ^= hash((ref.ordinal, ref.id)) if needs.has(area, ref) else 0
            if lacking := used[pack].ordinals & ~bits_of(table):
                on_bad(pack, lacking, f"{name} lacks blobs that a map refers to")
            elif checksum:
                raise DamageError(f"{name} holds other blobs than a map says")
            for span in block_spans(held) if pack in to_read else ():
                checker.packs.fetch(span, checker.check, damaged.__setitem__)
            if spare := [ref for ref in damaged if not needs.has(area, ref)]:
                table = checker.packs.newest_layout(pack).table  # a prune may have dropped them
                for ref in spare:
                    if ref in known or ref.ordinal not in table:
                        del damaged[ref]
        except DamageError as error:
            on_bad(pack, ALL, error)
        for ref, cause in damaged.items():
            on_bad(pack, 1 << ref.ordinal, cause)
        job.advance(used[pack].size if pack in to_read else 0)

    job.begin(f"{area} packs", sum(used[pack].size for pack in to_read))
    side_by_side(job, "verify", check, packs)


def check_listed(
    repo: Repo,
    needs: Needs,
    packs: Collection[PackId],
    known: Damage,
    on_bad: OnBad,
    *,
    list_all: bool,
) -> set[PackId]:
    """Check cold data packs by their sizes alone. Returns those that are missing."""
    listed: dict[PackId, Generation] = {}
    for pack, generation in generations_in(repo.store.list(f"{DATA}/")) if list_all else ():
        if pack in packs:
            listed[pack] = max(generation, listed.get(pack, generation))
    missing = set()

    def check(pack: PackId) -> None:
        found = listed.get(pack) or max(list_generations(repo.store, DATA, pack), default=None)
        if found is None:
            missing.add(pack)
            on_bad(pack, ALL, f"{pack_name(DATA, pack)} is missing")
        elif found.size < needs.least_size(pack, found.number, known):
            on_bad(pack, ALL, f"{found.name} was cut short")

    side_by_side(repo.job, "verify", check, packs)
    return missing
