"""Checking that packs hold what the maps say, and optionally every byte of them."""

import math
import random
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Self

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from blockhaul.repository.blobs import Ref
from blockhaul.repository.block_reader import BlockReader, block_spans
from blockhaul.repository.checks import Damage
from blockhaul.repository.config import MAX_BLOCK_SIZE
from blockhaul.repository.keyring import DATA, PackId
from blockhaul.repository.map_reader import NodeReader
from blockhaul.repository.repo import Repo
from blockhaul.runtime.buffers import BufferPool
from blockhaul.runtime.errors import DamageError, UsageError
from blockhaul.runtime.pool import Pool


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


class Needs:
    """The blobs that maps refer to, in a bit for each and a checksum for each pack."""

    def __init__(self) -> None:
        self.ordinals: defaultdict[PackId, int] = defaultdict(int)
        self.checksums: defaultdict[PackId, int] = defaultdict(int)
        self.sizes: defaultdict[PackId, int] = defaultdict(int)

    def add(self, ref: Ref) -> bool:
        """Whether it is new."""
        if ref in self:
            return False
        self.ordinals[ref.pack] |= 1 << ref.ordinal
        self.checksums[ref.pack] ^= hash((ref.ordinal, ref.id))
        self.sizes[ref.pack] += ref.length
        return True

    def __contains__(self, ref: Ref) -> bool:
        return bool(self.ordinals.get(ref.pack, 0) >> ref.ordinal & 1)

    def are_met(self, pack: PackId, held: Iterable[Ref]) -> bool:
        checksum = 0
        for ref in held:
            if ref in self:
                checksum ^= hash((ref.ordinal, ref.id))
        return checksum == self.checksums[pack]


def check_packs(
    repo: Repo,
    area: str,
    needs: Needs,
    to_read: set[PackId],
    known: Damage,
    found: Damage,
    report: Callable[[DamageError], None],
) -> None:
    """Bad locations are added to `found`. A blob that is not needed is reported only once."""
    job = repo.job
    blocks, nodes = BlockReader(repo), NodeReader(repo)
    packs = blocks.packs if area == DATA else nodes.packs
    outputs = BufferPool(MAX_BLOCK_SIZE, job.budget.fetchers)

    def visit(ref: Ref, cipher: AESGCM, sealed: memoryview) -> None:
        if area == DATA:
            with outputs.borrow() as out:
                blocks.open(ref, cipher, sealed, out)
        else:
            nodes.open(ref, cipher, sealed)

    def check(pack: PackId) -> None:
        damaged: dict[Ref, DamageError] = {}
        try:
            name, table = packs.newest_layout(pack)
            held = [Ref(e.id, pack, e.ordinal, e.offset, e.length) for e in table.values()]
            if not needs.are_met(pack, held):
                raise DamageError(f"{name} lacks blobs that a map refers to")
            for span in block_spans(held) if pack in to_read else ():
                packs.fetch(span, visit, damaged.__setitem__)
            if spare := [ref for ref in damaged if ref not in needs]:
                table = packs.newest_layout(pack).table  # a prune may have dropped them meanwhile
                for ref in spare:
                    if ref in known or ref.ordinal not in table:
                        del damaged[ref]
        except DamageError as error:
            found.add(pack)
            report(error)
        for ref, cause in damaged.items():
            found.add(pack, 1 << ref.ordinal)
            report(cause)
        job.advance(needs.sizes[pack] if pack in to_read else 0)

    job.begin(f"{area} packs", sum(needs.sizes[pack] for pack in to_read))
    with Pool(job, job.budget.fetchers, "verify") as pool:
        pool.run(check, needs.ordinals)
