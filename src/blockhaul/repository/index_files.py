"""The `index/` objects: sorted hints, then the blocks in the order written, in sealed pages.

Pages have fixed sizes and the name holds the count, so any part is one request away.
"""

import os
import re
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import msgspec

from blockhaul.repository.blobs import Ref
from blockhaul.repository.repo import Repo
from blockhaul.repository.sealing import SEAL_OVERHEAD
from blockhaul.runtime.errors import DamageError
from blockhaul.runtime.pool import batched

HINT_SIZE = 8  # six bytes of a block's id, and its table page
HINTS_PER_PAGE = 1024
REFS_PER_PAGE = 256
_MERGED_ROWS = 1 << 16
_TAG_SIZE = 16
_REF = struct.Struct(">32s32sIII")
ROW_PLACE = struct.Struct(">32x32sI8x")  # the pack and the ordinal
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
        for origin, rows in self.read_rows(repo, pages):
            try:  # a backup may copy these into a map, which must stay readable
                refs = msgspec.convert(list(_REF.iter_unpack(rows)), list[Ref])
            except msgspec.ValidationError as error:
                raise DamageError(f"{self.name} is malformed ({error})") from None
            yield TablePage(origin.hex(), refs)

    def read_rows(self, repo: Repo, pages: range) -> Iterator[tuple[bytes, bytes]]:
        """Each table page's origin, and its rows as they are stored."""
        for plain in self._read(repo, "table", pages, self.hints_size, self.size, _TABLE_PAGE_SIZE):
            yield plain[:_TAG_SIZE], plain[_TAG_SIZE:]

    def _read(
        self, repo: Repo, part: str, pages: range, start: int, end: int, page_size: int
    ) -> Iterator[bytes]:
        start, end = start + pages.start * page_size, min(start + pages.stop * page_size, end)
        if start > end:
            raise DamageError(f"{self.name} has no {part} page {pages.start}")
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
    origins = [bytes.fromhex(origin)] * -(-len(refs) // REFS_PER_PAGE)
    return _write(repo, number, origins, [_row(ref) for ref in refs])


class IndexWriter:
    """Gathers blocks of any origin into large files."""

    def __init__(self, repo: Repo, number: int) -> None:
        self._repo = repo
        self._number = number
        self._rows: list[bytes] = []
        self._origins: list[bytes] = []  # of each page's first row; an origin is only a hint

    def add(self, origin: str, refs: Iterable[Ref]) -> None:
        for batch in batched(refs, REFS_PER_PAGE):
            self.add_rows(bytes.fromhex(origin), [_row(ref) for ref in batch])

    def add_rows(self, origin: bytes, rows: Iterable[bytes]) -> None:
        self._rows += rows
        self._origins += [origin] * (-(-len(self._rows) // REFS_PER_PAGE) - len(self._origins))
        if len(self._rows) >= _MERGED_ROWS:
            self.close()

    def close(self) -> None:
        if self._rows:
            _write(self._repo, self._number, self._origins, self._rows)
            self._rows, self._origins = [], []


def _row(ref: Ref) -> bytes:
    return _REF.pack(ref.id, ref.pack, ref.ordinal, ref.offset, ref.length)


def _write(
    repo: Repo, number: int, origins: list[bytes], rows: list[bytes]
) -> tuple[IndexFile, bytes]:
    file = IndexFile(f"index/{number}/{os.urandom(16).hex()}-{len(rows)}", number, len(rows))
    entries: list[bytes] = []
    tables = bytearray()
    for page, origin in enumerate(origins):
        table, suffix = rows[page * REFS_PER_PAGE : (page + 1) * REFS_PER_PAGE], page.to_bytes(2)
        entries += [row[:6] + suffix for row in table]
        tables += repo.sealer.seal(f"{file.name}#table{page}", origin + b"".join(table))
    entries.sort()
    pages = [b"".join(page) for page in batched(entries, HINTS_PER_PAGE)]
    sealed = [repo.sealer.seal(f"{file.name}#hints{n}", page) for n, page in enumerate(pages)]
    repo.write_new(file.name, b"".join([*sealed, tables]))
    return file, b"".join(pages)
