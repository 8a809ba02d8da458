"""Reading objects from a bucket, whether it is seen as it is now or as it was."""

import re

from blockhaul.runtime.errors import StoreError, TransientStoreError
from blockhaul.stores.base import MAX_GET_SIZE, Retention, Store, check_size
from blockhaul.stores.s3.client import Client
from blockhaul.stores.s3.locking import get_retention
from blockhaul.stores.s3.refusals import RefusedError
from blockhaul.stores.s3.thawing import is_thawed, thaw
from blockhaul.stores.s3.transport import Response

_CONTENT_RANGE = re.compile(r"bytes (\d{1,20})-(\d{1,20})/(\d{1,20}|\*)")


class S3Reader(Store):
    may_have_versions = True

    def __init__(self, client: Client, root: str) -> None:
        self._client = client
        self._root = root
        self.location = f"s3://{client.settings.bucket}/{root}".rstrip("/")

    def get(self, name: str) -> bytes:
        query = self._version_query(name)
        with self._client.request("GET", self._root + name, query=query) as response:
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
        key, query = self._root + name, self._version_query(name)
        try:
            with self._client.request("GET", key, query=query, headers=headers) as response:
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

    def now(self) -> float:
        return self._client.now()

    def thaw(self, name: str, days: int, tier: str) -> bool:
        return thaw(self._client, self._root + name, self._version_query(name), days, tier)

    def is_thawed(self, name: str) -> bool:
        return is_thawed(self._client, self._root + name, self._version_query(name))

    def retention(self, name: str, version: str | None = None) -> Retention | None:
        query = {"versionId": version} if version else self._version_query(name)
        return get_retention(self._client, self._root + name, query)

    def close(self) -> None:
        """Also cancels the requests in flight on other threads. Later ones connect again."""
        self._client.close()

    def _version_query(self, name: str) -> dict[str, str]:
        """Which version of an object is meant. By default, the current one."""
        return {}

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
