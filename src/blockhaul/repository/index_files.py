"""The `index/` objects: sorted hints, then the blocks in the order written, in sealed pages.

Pages have fixed sizes and the name holds the count, so any part is one request away.
"""

import os
import re
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from blockhaul.repository.blobs import Ref
from blockhaul.repository.repo import Repo
from blockhaul.repository.sealing import SEAL_OVERHEAD
from blockhaul.runtime.errors import DamageError

HINT_SIZE = 8  # six bytes of a block's id, and its table page
HINTS_PER_PAGE = 1024
REFS_PER_PAGE = 256
_TAG_SIZE = 16
_REF = struct.Struct(">32s32sIII")
_HINT_PAGE_SIZE = HINTS_PER_PAGE * HINT_SIZE + SEAL_OVERHEAD
_TABLE_PAGE_SIZE = _TAG_SIZE + REFS_PER_PAGE * _REF.size + SEAL_OVERHEAD
_NAME = re.compile(r"index/(0|[1-9][0-9]{0,9})/[0-9a-f]{32}-([1-9][0-9]{0,7})")


@dataclass(frozen=True)
class TablePage:
    origin: str  # the name tag of the snapshot that wrote the blocks
    refs: list[Ref]


@dataclass(frozen=True)
class IndexFile:
    name: str
    number: int  # of the newest prune plan when it was written
    count: int

    @property
    def hint_pages(self) -> int:
        return -(-self.count // HINTS_PER_PAGE)

    @property
    def table_pages(self) -> int:
        return -(-self.count // REFS_PER_PAGE)

    @property
    def hints_size(self) -> int:
        return self.count * HINT_SIZE + self.hint_pages * SEAL_OVERHEAD

    @property
    def size(self) -> int:
        overhead = self.table_pages * (_TAG_SIZE + SEAL_OVERHEAD)
        return self.hints_size + self.count * _REF.size + overhead

    def read_hints(self, repo: Repo, pages: range) -> bytes:
        return b"".join(self._read(repo, "hints", pages, 0, self.hints_size, _HINT_PAGE_SIZE))

    def read_tables(self, repo: Repo, pages: range) -> Iterator[TablePage]:
        for plain in self._read(repo, "table", pages, self.hints_size, self.size, _TABLE_PAGE_SIZE):
            refs = [Ref(*fields) for fields in _REF.iter_unpack(plain[_TAG_SIZE:])]
            yield TablePage(plain[:_TAG_SIZE].hex(), refs)

    def _read(
        self, repo: Repo, part: str, pages: range, start: int, end: int, page_size: int
    ) -> Iterator[bytes]:
        start, end = start + pages.start * page_size, min(start + pages.stop * page_size, end)
        stored = memoryview(bytearray(end - start))
        if repo.store.get_into(self.name, start, stored) < len(stored):
            raise DamageError(f"{self.name} was cut short")
        for page, offset in zip(pages, range(0, len(stored), page_size), strict=False):
            yield repo.sealer.open(f"{self.name}#{part}{page}", stored[offset : offset + page_size])


def list_index(repo: Repo) -> Iterator[tuple[IndexFile, int]]:
    """Each file, and the size that the store gives for it."""
    for found in repo.store.list("index/"):
        if match := _NAME.fullmatch(found.name):
            yield IndexFile(found.name, int(match[1]), int(match[2])), found.size


def write_index(
    repo: Repo, number: int, origin: str, refs: Sequence[Ref]
) -> tuple[IndexFile, bytes]:
    """The packs of `refs` must be durable. Returns the file and its hints."""
    file = IndexFile(f"index/{number}/{os.urandom(16).hex()}-{len(refs)}", number, len(refs))
    hints = b"".join(
        sorted(ref.id[:6] + (n // REFS_PER_PAGE).to_bytes(2) for n, ref in enumerate(refs))
    )
    stored = bytearray()
    for page in range(file.hint_pages):
        size = HINTS_PER_PAGE * HINT_SIZE
        stored += repo.sealer.seal(f"{file.name}#hints{page}", hints[page * size :][:size])
    for page in range(file.table_pages):
        rows = b"".join(
            _REF.pack(ref.id, ref.pack, ref.ordinal, ref.offset, ref.length)
            for ref in refs[page * REFS_PER_PAGE : (page + 1) * REFS_PER_PAGE]
        )
        stored += repo.sealer.seal(f"{file.name}#table{page}", bytes.fromhex(origin) + rows)
    repo.write_new(file.name, stored)
    return file, hints
