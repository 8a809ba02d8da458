"""A store in an S3 bucket. Each call is one attempt, and its error says whether to try again."""

import contextlib
import math
import re

from blockhaul.runtime.buffers import Bytes
from blockhaul.runtime.errors import (
    ObjectMissingError,
    StoreError,
    TransientStoreError,
    UsageError,
)
from blockhaul.stores.base import MAX_GET_SIZE, Page, Store, check_size
from blockhaul.stores.s3.client import SMALL_REPLY, Client
from blockhaul.stores.s3.listing import list_page
from blockhaul.stores.s3.refusals import RefusedError
from blockhaul.stores.s3.settings import split_location
from blockhaul.stores.s3.transport import Response
from blockhaul.stores.s3.uploads import Uploader

_CONTENT_RANGE = re.compile(r"bytes (\d{1,20})-(\d{1,20})/(\d{1,20}|\*)")
_LONGEST_TIMEOUT = 1e6  # sockets overflow on much more


class S3Store(Store):
    def __init__(self, location: str, *, timeout: float) -> None:
        """`timeout` is how many seconds a connection may be silent. Nothing is sent yet."""
        if math.isnan(timeout) or timeout <= 0:
            raise UsageError("the time-out must be more than 0 seconds")
        bucket, self._root = split_location(location)
        self._client = Client(bucket, min(timeout, _LONGEST_TIMEOUT))
        self._uploader = Uploader(self._client)
        self.location = f"s3://{bucket}/{self._root}".rstrip("/")
        self.lists_in_order = self._client.settings.zone is None

    def put(self, name: str, data: Bytes, *, if_absent: bool = False) -> None:
        self._uploader.put(self._root + name, data, if_absent=if_absent)

    def get(self, name: str) -> bytes:
        with self._client.request("GET", self._root + name) as response:
            # Without a length, a dropped connection would pass for a damaged object.
            if response.status != 200 or not response.delimited:
                raise self._unexpected(name, "a reply that may not be the whole object")
            check_size(name, response.length or 0)
            data = response.read(MAX_GET_SIZE + 1)
        check_size(name, len(data))
        return data

    def get_into(self, name: str, offset: int, buffer: memoryview) -> int:
        wanted = max(len(buffer), 1)  # there is no empty range
        headers = {"range": f"bytes={offset}-{offset + wanted - 1}"}
        try:
            with self._client.request("GET", self._root + name, headers=headers) as response:
                count = min(self._range_length(name, response, offset, wanted), len(buffer))
                if response.read_into(buffer[:count]) != count:
                    raise self._unexpected(name, "less than it announced")
                if response.length is None:
                    response.read(1)  # reaches the last chunk, so that the connection is kept
                return count
        except RefusedError as error:
            if error.status != 416:
                raise
            return 0

    def list_page(self, prefix: str, token: str | None) -> Page:
        return list_page(self._client, self._root, prefix, token)

    def delete(self, name: str) -> None:
        request = self._client.request("DELETE", self._root + name)
        with contextlib.suppress(ObjectMissingError), request as response:
            response.read(SMALL_REPLY)

    def close(self) -> None:
        """Also cancels the requests in flight on other threads. Later ones connect again."""
        self._client.close()

    def _range_length(self, name: str, response: Response, offset: int, wanted: int) -> int:
        """How many bytes at the start of the body belong to the range."""
        stated = response.headers.get("content-range")
        if response.status == 200 and stated is None:  # the whole object
            if response.length is not None and (offset == 0 or response.length == 0):
                return response.length
            raise StoreError(
                f"{self.location} ignored a request for a range of {name}; check any proxy in "
                "front of it, or use another store"
            )
        if match := _CONTENT_RANGE.fullmatch(stated or ""):
            count = wanted if match[3] == "*" else min(wanted, int(match[3]) - offset)
            asked_for = (int(match[1]), int(match[2])) == (offset, offset + count - 1)
            if asked_for and count >= 0 and response.length in (None, count):
                return count
        raise self._unexpected(name, "another range than was asked for")

    def _unexpected(self, name: str, what: str) -> TransientStoreError:
        return TransientStoreError(f"cannot read {self.location}/{name}: the store sent {what}")
