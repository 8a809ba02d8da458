"""Another S3 store as the back end. Each call is one attempt, since the tenant's client retries.

An upload is held whole, so that its checksums are verified before any of it goes on.
"""

import base64
import contextlib
import hashlib
import http.client
import re
from collections.abc import Iterator
from email.message import Message
from email.utils import parsedate_to_datetime

from fastcrc import crc32

from blockhaul.gateway.backend import Backend, Download, Found, Upload
from blockhaul.gateway.refusals import S3Error
from blockhaul.gateway.targets import Range, fault_of
from blockhaul.runtime.buffers import MIB, Bytes
from blockhaul.runtime.errors import ObjectExistsError, TransientStoreError
from blockhaul.stores.probe import PROBE_PREFIX
from blockhaul.stores.s3.listing import token_after
from blockhaul.stores.s3.refusals import RefusedError, unix_time
from blockhaul.stores.s3.store import S3Store

_CONTENT_RANGE = re.compile(r"bytes (\d{1,20})-\d{1,20}/(\d{1,20})")
_CRC = "x-amz-checksum-crc32"


class BucketBackend(Backend, S3Store):
    takes_pieces = False
    default_memory = 512 * MIB
    _checks_crc: bool | None = None  # until a reply shows it, an MD5 goes along too

    def check(self) -> None:
        self.list_page(PROBE_PREFIX, None)

    def upload(self, key: str) -> Upload:
        return _WholeUpload(self, key)

    def put(self, name: str, data: Bytes, *, if_absent: bool = False) -> None:
        """So that a probe tries what the tenants' puts will do."""
        self.put_whole(name, memoryview(data), if_absent)

    def put_whole(self, key: str, data: memoryview, if_absent: bool) -> str:
        """Unlike a `Store`'s put, this never gives up the condition: append-only depends on it."""
        checks_crc, headers = self._checks_crc, {"if-none-match": "*"} if if_absent else {}
        if not checks_crc:
            headers["content-md5"] = _base64(hashlib.md5(data, usedforsecurity=False).digest())
        crc = {} if checks_crc is False else {_CRC: _base64(crc32.iso_hdlc(data).to_bytes(4))}
        try:
            reply = self._send(key, data, headers | crc)
        except RefusedError as error:
            if checks_crc is not None or error.status not in (400, 403, 501):
                raise
            reply = self._send(key, data, headers)
        self._checks_crc = bool(crc) and reply[_CRC] == crc[_CRC]
        return reply.get("etag", "")

    def download(self, key: str, wanted: Range | None) -> Download:
        headers = {"range": str(wanted)} if wanted else {}
        with contextlib.ExitStack() as stack:
            try:
                request = self._client.request("GET", self._root + key, headers=headers)
                response = stack.enter_context(request)
            except RefusedError as error:
                if error.status != 416:
                    raise
                raise S3Error("InvalidRange", "the range starts past the object's end") from None
            stated = _CONTENT_RANGE.fullmatch(response.headers.get("content-range", ""))
            start, size = map(int, stated.groups()) if stated else (0, response.length or 0)
            span = wanted.within(size) if wanted else range(size)
            if (start, response.length) != (span.start, len(span)):
                raise self._unexpected(key, "another range than was asked for")

            def fill(buffer: memoryview) -> None:
                with contextlib.suppress(OSError, http.client.HTTPException):
                    if response.read_into(buffer) == len(buffer):
                        return
                raise self._unexpected(key, "less than it announced")

            found = self._found(key, response.headers, size)
            return Download(found, span, fill, stack.pop_all().close)

    def describe(self, key: str) -> Found:
        headers = self._client.head(self._root + key, {})
        stated = _CONTENT_RANGE.fullmatch(headers.get("content-range", ""))
        return self._found(key, headers, stated[2] if stated else headers["content-length"])

    def remove(self, key: str) -> None:
        self.delete(key)

    def objects(self, prefix: str, after: str) -> Iterator[Found]:
        token = token_after(self._root + after) if after else None
        # MinIO refuses a prefix whose last part is . or ..
        asked = prefix if prefix.rpartition("/")[2].strip(". ") else prefix.rstrip(". ")
        while True:
            page, token = self.list_page(asked, token)
            wanted = (each for each in page if each.name.startswith(prefix))
            yield from (Found(*each, "") for each in wanted if not fault_of(each.name))
            if token is None:
                return

    def _send(self, key: str, data: memoryview, headers: dict[str, str]) -> Message:
        try:
            with self._client.request("PUT", self._root + key, headers=headers, body=data) as reply:
                return reply.headers
        except RefusedError as error:
            if error.status == 412:
                raise ObjectExistsError(key) from None
            raise

    def _found(self, key: str, headers: Message, size: int | str) -> Found:
        try:
            time = unix_time(parsedate_to_datetime(headers["last-modified"]))
            return Found(key, int(size), time, headers.get("etag", ""))
        except (ValueError, TypeError, OverflowError):
            raise TransientStoreError(f"{self.location} sent no size or time of {key}") from None


class _WholeUpload(Upload):
    def __init__(self, store: BucketBackend, key: str) -> None:
        self._store = store
        self._key = key

    def commit(self, last_piece: memoryview, *, if_absent: bool) -> str:
        return self._store.put_whole(self._key, last_piece, if_absent)


def _base64(digest: bytes) -> str:
    return base64.b64encode(digest).decode()
