"""An S3 store whose large puts and ranges move by RDMA, and by HTTP wherever that fails.

A put that fails may leave an empty or damaged object under its name. Until that is replaced, no
later put of the name reports success, or that the object exists.
"""

import contextlib
import hashlib
import os

from fastcrc import crc32

from blockhaul.rdma.client import Receipt, Transport
from blockhaul.rdma.errors import DamagedError, DeclinedError, RdmaError
from blockhaul.runtime.buffers import KIB, MIB, Bytes
from blockhaul.runtime.errors import (
    BlockhaulError,
    ObjectExistsError,
    ObjectMissingError,
    StoreError,
    TransientStoreError,
)
from blockhaul.stores.probe import PROBE_PREFIX
from blockhaul.stores.rdma import Rdma
from blockhaul.stores.s3.rdma_channel import NOT_ABOUT_RDMA, channel, probing, status_of
from blockhaul.stores.s3.rdma_choice import Candidates, Choice
from blockhaul.stores.s3.store import S3Store
from blockhaul.stores.s3_access import S3Access
from blockhaul.stores.throttled import portions, requesting_job

_PROBE_SIZE = 4 * KIB
_COMPARED_AT_ONCE = 4 * MIB


class RdmaStore(S3Store):
    def __init__(
        self, location: str, rdma: Rdma, *, timeout: float, access: S3Access | None = None
    ) -> None:
        super().__init__(location, timeout=timeout, access=access)
        self._least = rdma.least
        self._is_required = rdma.mode == "require"
        self._candidates = Candidates(rdma, self._client.own_address)
        self._uploads = Choice(self._candidates, rdma, f"uploads to {self.location}")
        self._downloads = Choice(self._candidates, rdma, f"downloads from {self.location}")
        self._readable: str | None = None
        self._in_doubt: set[str] = set()
        self._spoiled: set[tuple[str, int]] = set()

    def put(self, name: str, data: Bytes, *, if_absent: bool = False) -> None:
        if not self._is_spoiled(name, data):
            try:
                self._put(name, data, if_absent)
            except ObjectExistsError:
                if name not in self._in_doubt or not self._is_our_failure(name, data):
                    self._in_doubt.discard(name)
                    raise
                self._spoiled.add(_mark(name, data))
        if self._is_spoiled(name, data):  # what is there is ours, so the condition has been met
            super().put(name, data)
            self._spoiled.discard(_mark(name, data))
        self._in_doubt.discard(name)

    def get(self, name: str) -> bytes:
        data = super().get(name)
        if data and self._readable is None:
            if self._is_required:  # so that a job fails as it opens, and not at its first pack
                self._downloads.transport(lambda each: self._probe_get(each, name))
            self._readable = name
        return data

    def get_into(self, name: str, offset: int, buffer: memoryview) -> int:
        transport = None
        if len(buffer) >= self._least:
            with contextlib.suppress(_NothingToReadError):
                transport = self._downloads.transport(lambda each: self._probe_get(each, name))
        if transport is None:
            return super().get_into(name, offset, buffer)
        try:
            with channel(self._client, self._root + name) as requests:
                count = transport.get(requests, offset, buffer)
        except NOT_ABOUT_RDMA:
            raise
        except BlockhaulError as error:
            if self._downloads.is_only_busy(error):
                raise
            if status_of(error) == 416:  # some servers refuse a range that is only partly there
                return super().get_into(name, offset, buffer)
            if self._is_required:
                self._size_of(name)  # raises if the fault is the object's
                raise self._for_a_retry(name, error) from None
            count = super().get_into(name, offset, buffer)
            self._downloads.failed(transport, error)  # only now is it known to be at fault
            return count
        self._downloads.worked()
        _count("downloaded", transport, count)
        return count

    def close(self) -> None:
        super().close()
        self._candidates.close()

    def _put(self, name: str, data: Bytes, if_absent: bool) -> None:
        transport = self._uploads.transport(self._probe_put) if len(data) >= self._least else None
        if transport is None or (headers := self._headers(transport, name, if_absent)) is None:
            return super().put(name, data, if_absent=if_absent)
        for _ in portions(data, 256):  # the whole payload waits for the upload limit
            pass
        self._in_doubt.add(name)
        try:
            with channel(self._client, self._root + name) as requests:
                receipt = transport.put(requests, data, headers)
            self._check(name, data, receipt)
        except NOT_ABOUT_RDMA:
            raise
        except BlockhaulError as error:
            if self._uploads.is_only_busy(error):
                raise
            return self._recover(transport, name, data, if_absent, error)
        self._uploads.worked()
        _count("uploaded", transport, len(data))
        return None

    def _recover(
        self, transport: Transport, name: str, data: Bytes, if_absent: bool, error: BlockhaulError
    ) -> None:
        if isinstance(error, DamagedError):
            self._spoiled.add(_mark(name, data))
            return self._uploads.failed(transport, error)
        # Without the condition, a store that never overwrites says 403.
        if if_absent and status_of(error) in (403, 412):
            with contextlib.suppress(ObjectMissingError):
                self._size_of(name)
                raise ObjectExistsError(f"{self.location}/{name} exists")
        if self._is_required and not isinstance(error, DeclinedError):  # that may have left one
            raise self._for_a_retry(name, error)
        try:
            super().put(name, data, if_absent=if_absent)
        except ObjectExistsError:
            self._uploads.failed(transport, error)
            raise
        return self._uploads.failed(transport, error)

    def _headers(self, transport: Transport, name: str, if_absent: bool) -> dict[str, str] | None:
        """None if the transport cannot carry this put."""
        headers = self._placement_headers(name)
        if transport.carries_headers:
            return headers | ({"if-none-match": "*"} if if_absent else {})
        if headers and (job := requesting_job()):
            job.warn(f"{transport.name} carries no storage class or lock, so those puts use HTTP")
        return None if headers or (if_absent and not self._rule(name).is_unique) else {}

    def _check(self, name: str, data: Bytes, receipt: Receipt) -> None:
        """With no checksum from the server, and no MD5 for an ETag, read the object back."""
        if receipt.is_checked:
            return
        if receipt.etag.strip('"').lower() == hashlib.md5(data, usedforsecurity=False).hexdigest():
            return
        try:
            is_same = self._holds(name, data)
        except StoreError as error:
            raise DamagedError(f"the object cannot be checked: {error}") from None
        if not is_same:
            raise DamagedError("the server stored other bytes than were sent")

    def _is_spoiled(self, name: str, data: Bytes) -> bool:
        return bool(self._spoiled) and _mark(name, data) in self._spoiled

    def _is_our_failure(self, name: str, data: Bytes) -> bool:
        """Of an object that exists after a put whose outcome is not known."""
        placement = self._rule(name)
        if not placement.is_unique:
            return self._size_of(name) == 0
        if placement.storage_class:  # it may not be readable
            return self._size_of(name) != len(data)
        return not self._holds(name, data)

    def _holds(self, name: str, data: Bytes) -> bool:
        if self._size_of(name) != len(data):
            return False
        found = bytearray(min(len(data), _COMPARED_AT_ONCE))
        for offset in range(0, len(data), len(found)):
            count = super().get_into(name, offset, memoryview(found))
            if found[:count] != memoryview(data)[offset : offset + len(found)]:
                return False
        return True

    def _probe_get(self, transport: Transport, name: str) -> None:
        wanted = bytearray(_PROBE_SIZE)
        if not (count := super().get_into(name, 0, memoryview(wanted))):
            raise _NothingToReadError
        offset = min(1, count - 1)  # a server that ignores the offset must not pass
        wanted = wanted[offset:count]
        found = bytearray(len(wanted))
        with probing(self._client, self._root + name) as requests:
            if transport.get(requests, offset, memoryview(found)) != len(found) or found != wanted:
                raise RdmaError("other bytes arrived than the object holds")

    def _probe_put(self, transport: Transport) -> None:
        """A read comes first if it can, so that nothing is put where RDMA is unknown."""
        if self._readable:
            with contextlib.suppress(ObjectMissingError, _NothingToReadError):
                self._probe_get(transport, self._readable)
        name = f"{PROBE_PREFIX}rdma-{os.urandom(8).hex()}"
        condition = {"if-none-match": "*"} if transport.carries_headers else {}
        try:
            with probing(self._client, self._root + name) as requests:
                transport.put(requests, os.urandom(_PROBE_SIZE), condition)
                if self._size_of(name) != _PROBE_SIZE:
                    raise DeclinedError("the server did not store what it was lent")
        finally:
            with contextlib.suppress(BlockhaulError):  # credentials for backups need not delete
                self.delete(name)

    def _size_of(self, name: str) -> int:
        headers = self._client.head(self._root + name, {})
        size = headers.get("content-range", "").rpartition("/")[2] or headers["content-length"]
        if not (size and size.isascii() and size.isdigit()):
            raise self._unexpected(name, "no size")
        return int(size)

    def _for_a_retry(self, name: str, error: BlockhaulError) -> BlockhaulError:
        if isinstance(error, StoreError) and status_of(error) != 404:  # that is a lost session
            return error
        return TransientStoreError(f"cannot move {self.location}/{name} by RDMA: {error}")


class _NothingToReadError(Exception):
    """An empty object cannot show whether a transport works."""


def _mark(name: str, data: Bytes) -> tuple[str, int]:
    """The CRC tells a retry from a rival's put."""
    return name, crc32.iso_hdlc(data)


def _count(direction: str, transport: Transport, size: int) -> None:
    if job := requesting_job():
        job.count(**{f"rdma {direction} {transport.name}": size})
