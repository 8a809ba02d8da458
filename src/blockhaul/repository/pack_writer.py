"""Filling packs and uploading them meanwhile. Memory is a fixed number of pack buffers."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from blockhaul.repository.blobs import BLOB_OVERHEAD, BlobId, Ref, blob_nonce, seal_blob
from blockhaul.repository.keyring import DATA
from blockhaul.repository.pack_pace import PackPace
from blockhaul.repository.packs import (
    BLOCK,
    NODE,
    TABLE_ENTRY_SIZE,
    TABLE_OVERHEAD,
    TableEntry,
    encode_table,
    pack_name,
)
from blockhaul.repository.repo import Repo
from blockhaul.runtime.buffers import BufferPool, Bytes
from blockhaul.runtime.pool import Pool

_MOST_BLOBS = 4096  # keeps tables small, and tiny blobs from waiting long to be indexed

Blob = tuple[BlobId, bytes, Bytes]  # its id, codec and payload
Claim = Callable[[BlobId, Ref], Ref]
"""Is offered a blob's place, and returns another if some other thread came first."""
_Sealing = tuple[AESGCM, bytes, BlobId, bytes, Bytes, memoryview]


class OpenPack:
    def __init__(self, repo: Repo, area: str, buffer: memoryview, pace: PackPace | None) -> None:
        self.id, self.key = repo.keyring.new_pack(area)
        self.cipher = AESGCM(self.key)
        self.buffer = buffer
        self.refs: list[Ref] = []
        self.used = 0
        self.nonce_prefix = os.urandom(8)
        self._pace = pace
        self._size = pace.pack_size if pace else len(buffer)

    def room_for(self, count: int) -> tuple[int, int]:
        """How many of `count` more blobs it can list, and how many bytes they may then take."""
        count = min(count, _MOST_BLOBS - len(self.refs))
        table = (len(self.refs) + count) * TABLE_ENTRY_SIZE + TABLE_OVERHEAD
        return count, self._size - self.used - table

    def has_room(self, length: int) -> bool:
        count, room = self.room_for(1)
        if length > room and self._pace and self._size < (size := self._pace.pack_size):
            room, self._size = room + size - self._size, size  # the link has proved faster
        return count > 0 and length <= room

    def next_ref(self, blob_id: BlobId, length: int) -> Ref:
        return Ref(blob_id, self.id, len(self.refs), self.used, length)

    def append(self, ref: Ref) -> None:
        """Its blob must be sealed into the buffer before the pack is closed."""
        self.refs.append(ref)
        self.used += ref.length


class PackWriter:
    """The packs of one area. A reference may be stored only after `finish` has returned."""

    def __init__(
        self,
        repo: Repo,
        area: str,
        buffers: BufferPool,
        uploads: Pool,
        on_durable: Callable[[list[Ref]], None] | None = None,
        pace: PackPace | None = None,
    ) -> None:
        self._pace = pace
        self._repo = repo
        self._area = area
        self._buffers = buffers
        self._uploads = uploads
        self._on_durable = on_durable
        self._idle: list[Lane] = []
        self._in_flight: set[Future[None]] = set()

    @contextlib.contextmanager
    def lane(self) -> Iterator["Lane"]:
        """An open pack for one thread, so that neighbours in a volume stay neighbours."""
        try:
            lane = self._idle.pop()
        except IndexError:
            lane = Lane(self)
        yield lane
        self._idle.append(lane)

    def flush(self) -> None:
        """Start uploading every open pack. No lane may be in use."""
        while self._idle:
            self._idle.pop().close()

    def finish(self) -> None:
        """Return once every pack is durable."""
        self.flush()
        for upload in self._in_flight.copy():
            upload.result()
        if self._pace:
            self._pace.note_idle()

    def open_pack(self) -> OpenPack:
        if self._pace:
            self._pace.wait_for_room()
        buffer = self._buffers.take()
        try:
            self._repo.job.check()
        except BaseException:
            self._buffers.give(buffer)  # others may be waiting to learn the same
            raise
        return OpenPack(self._repo, self._area, buffer, self._pace)

    def close_pack(self, pack: OpenPack) -> None:
        if not pack.refs:
            self._buffers.give(pack.buffer)
            return
        if self._pace:
            self._pace.note_closed(pack.used)
        upload = self._uploads.submit(self._upload, pack)
        self._in_flight.add(upload)
        upload.add_done_callback(self._forget_if_durable)

    def _forget_if_durable(self, upload: Future[None]) -> None:
        if upload.exception() is None:
            self._in_flight.discard(upload)

    def _upload(self, pack: OpenPack) -> None:
        try:
            name = pack_name(self._area, pack.id)
            kind = BLOCK if self._area == DATA else NODE
            entries = [TableEntry(r.ordinal, kind, r.id, r.offset, r.length) for r in pack.refs]
            table = encode_table(self._repo.sealer, name, entries)
            size = pack.used + len(table)
            pack.buffer[pack.used : size] = table
            self._repo.write_new(name, pack.buffer[:size])
        finally:
            self._buffers.give(pack.buffer)
            if self._pace:
                self._pace.note_ended()
        if self._on_durable:
            self._on_durable(pack.refs)


class Lane:
    def __init__(self, writer: PackWriter) -> None:
        self._writer = writer
        self._pack: OpenPack | None = None
        self.waited = 0.0  # seconds without a buffer, since all were being uploaded

    def add(
        self, blob_id: BlobId, codec: bytes, payload: Bytes, claim: Claim | None = None
    ) -> tuple[Ref, bool]:
        return self.add_all([(blob_id, codec, payload)], claim)[0]

    def add_all(self, blobs: Sequence[Blob], claim: Claim | None = None) -> list[tuple[Ref, bool]]:
        """Each blob's reference, and whether it was stored here.

        All get their places first, so that little runs between the calls that seal them.
        """
        added: list[tuple[Ref, bool]] = []
        unsealed: list[_Sealing] = []
        for blob_id, codec, payload in blobs:
            length, pack = len(payload) + BLOB_OVERHEAD, self._pack
            if pack is None or not pack.has_room(length):
                _seal(unsealed)  # before their pack is closed
                pack = self.pack_for(length)
            ref = pack.next_ref(blob_id, length)
            first = claim(blob_id, ref) if claim else ref
            added.append((first, first is ref))
            if first is ref:
                nonce = blob_nonce(pack.nonce_prefix, ref.ordinal)
                out = pack.buffer[pack.used : pack.used + length]
                unsealed.append((pack.cipher, nonce, blob_id, codec, payload, out))
                pack.append(ref)
        _seal(unsealed)
        return added

    def pack_for(self, length: int) -> OpenPack:
        """The open pack, or a new one if that has no room. An empty buffer holds any blob."""
        if self._pack is None or not self._pack.has_room(length):
            self.close()
            start = time.perf_counter()
            self._pack = self._writer.open_pack()
            self.waited += time.perf_counter() - start
        return self._pack

    def close(self) -> None:
        if self._pack is not None:
            pack, self._pack = self._pack, None
            self._writer.close_pack(pack)


def _seal(unsealed: list[_Sealing]) -> None:
    for each in unsealed:
        seal_blob(*each)
    unsealed.clear()
