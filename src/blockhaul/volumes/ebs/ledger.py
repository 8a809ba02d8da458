"""What a restore must remember until its end: parts of blocks, and each block's checksum.

A pending snapshot cannot be read back, and the rest of a block may come at any time or never. So
both go into temporary tables, which SQLite keeps in a bounded cache and then in a file with no
name. The parts are sealed with a key that exists only in memory.
"""

import contextlib
import itertools
import sqlite3
import threading
from collections.abc import Iterator

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from blockhaul.runtime.buffers import KIB, MIB
from blockhaul.runtime.errors import VolumeError
from blockhaul.volumes.ebs.client import BLOCK

CACHE_SIZE = 16 * MIB
_ROWS_AT_ONCE = 1024


class Ledger:
    """Safe to call from many threads. Each byte of the volume may be given once."""

    def __init__(self) -> None:
        self._db = sqlite3.connect(":memory:", check_same_thread=False, isolation_level=None)
        self._lock = threading.Lock()
        self._cipher = AESGCM(AESGCM.generate_key(256))
        self._serials = itertools.count()
        with self._using():
            self._db.executescript(
                f"""
                PRAGMA temp_store = FILE;
                PRAGMA temp.journal_mode = OFF;
                PRAGMA temp.secure_delete = OFF;
                PRAGMA temp.cache_size = -{CACHE_SIZE // KIB};
                CREATE TEMP TABLE parts (serial INTEGER PRIMARY KEY, block, start, length, sealed);
                CREATE INDEX temp.parts_by_block ON parts (block, start, length);
                CREATE TEMP TABLE digests (block INTEGER PRIMARY KEY, digest);
                """
            )

    def close(self) -> None:
        self._db.close()

    def add_part(self, index: int, start: int, data: memoryview) -> bytearray | None:
        """Returns the block if this part completes it."""
        end = start + len(data)
        with self._using() as db:
            known = db.execute(
                "SELECT start, length FROM parts WHERE block = ?", [index]
            ).fetchall()
            if any(other < end and start < other + length for other, length in known):
                raise _written_twice(index)
            if len(data) + sum(length for _, length in known) == BLOCK:
                block = self._take(index)
                block[start:end] = data
                return block
            serial = next(self._serials)
            sealed = self._cipher.encrypt(serial.to_bytes(12), data, None)
            row = serial, index, start, len(data), sealed
            db.execute("INSERT INTO parts VALUES (?, ?, ?, ?, ?)", row)
        return None

    def take_incomplete(self) -> Iterator[tuple[int, bytearray]]:
        """The blocks that still lack a part, with zeros in its place."""
        while True:
            with self._using() as db:
                (index,) = db.execute("SELECT min(block) FROM parts").fetchone()
                if index is None:
                    return
                block = self._take(index)
            yield index, block

    def add_digest(self, index: int, digest: bytes) -> None:
        with self._using() as db:
            added = db.execute("INSERT OR IGNORE INTO digests VALUES (?, ?)", [index, digest])
            if not added.rowcount:
                raise _written_twice(index)

    def digests(self) -> Iterator[tuple[int, bytes]]:
        """In the order of the blocks."""
        query, last = "SELECT * FROM digests WHERE block > ? ORDER BY block LIMIT ?", -1
        while True:
            with self._using() as db:
                rows = db.execute(query, [last, _ROWS_AT_ONCE]).fetchall()
            if not rows:
                return
            yield from rows
            last = rows[-1][0]

    def _take(self, index: int) -> bytearray:
        block, query = bytearray(BLOCK), "SELECT serial, start, sealed FROM parts WHERE block = ?"
        for serial, start, sealed in self._db.execute(query, [index]).fetchall():
            data = self._cipher.decrypt(serial.to_bytes(12), sealed, None)
            block[start : start + len(data)] = data
        self._db.execute("DELETE FROM parts WHERE block = ?", [index])
        return block

    @contextlib.contextmanager
    def _using(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock:
                yield self._db
        except sqlite3.Error as error:
            raise VolumeError(
                f"cannot use the temporary file of a restore to EBS: {error}; free some space in "
                "/var/tmp, or set TMPDIR"
            ) from error


def _written_twice(index: int) -> VolumeError:
    return VolumeError(f"block {index} of a new EBS snapshot was written twice, which is a fault")
