"""A store in an S3 bucket. Each call is one attempt, and its error says whether to try again."""

import contextlib
import math
import os
from collections.abc import Callable
from email.message import Message

from blockhaul.runtime.buffers import Bytes
from blockhaul.runtime.errors import ObjectMissingError, StoreError, UsageError
from blockhaul.stores.base import HistoryPage, Page, Placement, Retention, Store
from blockhaul.stores.classes import CLASSES, STANDARD
from blockhaul.stores.probe import PROBE_PREFIX
from blockhaul.stores.s3.client import Client
from blockhaul.stores.s3.listing import list_page, token_after
from blockhaul.stores.s3.locking import check_bucket, lock_headers, put_retention
from blockhaul.stores.s3.past import PastStore
from blockhaul.stores.s3.reading import S3Reader
from blockhaul.stores.s3.refusals import RefusedError, fields_of
from blockhaul.stores.s3.settings import split_location
from blockhaul.stores.s3.uploads import Uploader
from blockhaul.stores.s3.versions import history_page, versions_of
from blockhaul.stores.s3_access import S3Access

_LONGEST_TIMEOUT = 1e6  # sockets overflow on much more
_CLASS_HEADER = "x-amz-storage-class"


class S3Store(S3Reader):
    def __init__(self, location: str, *, timeout: float, access: S3Access | None = None) -> None:
        """`timeout` is how many seconds a connection may be silent. Nothing is sent yet."""
        if math.isnan(timeout) or timeout <= 0:
            raise UsageError("the time-out must be more than 0 seconds")
        bucket, root = split_location(location)
        super().__init__(Client(bucket, min(timeout, _LONGEST_TIMEOUT), access), root)
        self._uploader = Uploader(self._client)
        self._rule: Callable[[str], Placement] = lambda name: Placement()
        self.lists_in_order = self.may_have_versions = self._client.settings.zone is None
        self._says_versioned = None if self.may_have_versions else False

    def put(self, name: str, data: Bytes, *, if_absent: bool = False) -> None:
        headers = self._placement_headers(name)
        self._uploader.put(self._root + name, data, headers, if_absent=if_absent)

    def list_page(self, prefix: str, token: str | None) -> Page:
        return list_page(self._client, self._root, prefix, token)

    def token_after(self, name: str) -> str | None:
        return token_after(self._root + name) if self.lists_in_order else None

    def delete(self, name: str) -> None:
        key = self._root + name
        if not self.is_versioned():
            reply = self._delete(key, None)
            if not (reply["x-amz-delete-marker"] == "true" and reply["x-amz-version-id"]):
                return
            self._says_versioned = True  # after all, so take the marker back
            self._delete(key, reply["x-amz-version-id"])
        # Oldest first, so that a refusal or a crash brings no older version to light.
        for version in reversed(versions_of(self._client, key)):
            self._delete(key, version.id)

    def check_placement(self, placement: Placement) -> str | None:
        warning = check_bucket(self._client) if placement.lock_mode else None
        if placement.storage_class:
            self._check_class(placement.storage_class)
        return warning

    def place(self, rule: Callable[[str], Placement]) -> None:
        self._rule = rule

    def is_versioned(self) -> bool:
        """Also if versioning is suspended. Where it may not ask, it goes by the replies so far."""
        if self._says_versioned is None and not self._client.saw_versions:
            try:
                reply = self._client.get_xml("", {"versioning": ""}, doing="ask about versions in")
                self._says_versioned = fields_of(reply).get("Status") in ("Enabled", "Suspended")
            except RefusedError:  # denied, or unknown to this store
                self._says_versioned = False
        return self._says_versioned or self._client.saw_versions

    def history_page(self, prefix: str, token: str | None) -> HistoryPage:
        return history_page(self._client, self._root, prefix, token)

    def as_of(self, moment: float) -> Store:
        return PastStore(self._client, self._root, moment)

    def retain(self, name: str, version: str | None, retention: Retention) -> None:
        query = {"versionId": version} if version else {}
        put_retention(self._client, self._root + name, query, retention)

    def _placement_headers(self, name: str) -> dict[str, str]:
        placement = self._rule(name)
        headers = lock_headers(self._client, placement)
        if placement.storage_class:
            headers[_CLASS_HEADER] = placement.storage_class
        return headers

    def _delete(self, key: str, version: str | None) -> Message:
        query = {"versionId": version} if version else {}
        request = self._client.request("DELETE", key, query=query)
        with contextlib.suppress(ObjectMissingError), request as response:
            return response.headers
        return Message()

    def _check_class(self, wanted: str) -> None:
        name = PROBE_PREFIX + os.urandom(8).hex()
        try:
            self._uploader.put(self._root + name, b"class", {_CLASS_HEADER: wanted}, if_absent=True)
        except RefusedError as error:
            if error.code not in ("InvalidStorageClass", "InvalidArgument", "NotImplemented"):
                raise
            raise StoreError(
                f"{self.location} does not take the storage class {wanted}; give one that it "
                f"offers (AWS has {', '.join(CLASSES)})"
            ) from error
        try:
            found = self._client.head(self._root + name, {}).get(_CLASS_HEADER, STANDARD)
        finally:
            with contextlib.suppress(StoreError):
                self.delete(name)
        if found.upper() != wanted:
            raise StoreError(
                f"{self.location} ignores the storage class {wanted}; leave out --storage-class, "
                "or give one that it offers"
            )
