"""Puts that the store has checked, whichever checksum and conditions it turns out to support.

CRC32 comes first because MD5 costs more CPU than all the rest of a backup.
"""

import base64
import hashlib
from collections.abc import Mapping
from email.message import Message

from fastcrc import crc32

from blockhaul.runtime.buffers import Bytes
from blockhaul.runtime.errors import DeniedError, ObjectExistsError, TransientStoreError
from blockhaul.stores.s3.client import Client
from blockhaul.stores.s3.refusals import RefusedError

_CRC_HEADER = "x-amz-checksum-crc32"


class Uploader:
    """Safe to call from many threads. A feature is given up only once doing without has worked."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._checks_crc = True
        self._takes_conditions = True
        # Objects of ours that may be damaged. A retry must replace them, even if it is
        # conditional. The CRC tells that retry from a rival's put.
        self._unchecked: set[tuple[str, str]] = set()

    def put(self, key: str, data: Bytes, headers: Mapping[str, str], *, if_absent: bool) -> None:
        crc = base64.b64encode(crc32.iso_hdlc(data).to_bytes(4)).decode()
        conditional = if_absent and self._takes_conditions and (key, crc) not in self._unchecked
        try:
            self._put_checked(key, data, headers, crc, conditional)
        except RefusedError as error:
            if conditional and error.status == 412:
                raise ObjectExistsError(f"{self._url(key)} exists") from None
            if not (conditional and _not_implemented(error)):
                raise
            self._put_checked(key, data, headers, crc, conditional=False)
            self._takes_conditions = False
        self._unchecked.discard((key, crc))

    def _put_checked(
        self, key: str, data: Bytes, headers: Mapping[str, str], crc: str, conditional: bool
    ) -> None:
        condition = {"if-none-match": "*"} if conditional else {}
        reply = None
        if self._checks_crc:
            checksum = {_CRC_HEADER: crc}
            if "x-amz-object-lock-mode" in headers:  # for which S3 wants the algorithm named
                checksum["x-amz-sdk-checksum-algorithm"] = "CRC32"
            try:
                reply = self._send(key, data, {**headers, **checksum, **condition})
            except RefusedError as error:
                if not _may_be_about_a_header(error):
                    raise
        if reply is not None:
            if reply[_CRC_HEADER] == crc:
                return
            self._unchecked.add((key, crc))
            if _CRC_HEADER in reply:
                raise TransientStoreError(f"{self._url(key)} was damaged on its way to the store")
            condition = {}  # the object that is there now is ours
        md5 = hashlib.md5(data, usedforsecurity=False)
        # An ETag that differs proves nothing: under encryption it is no MD5.
        if reply is None or reply.get("etag", "").strip('"').lower() != md5.hexdigest():
            digest = base64.b64encode(md5.digest()).decode()
            self._send(key, data, {**headers, "content-md5": digest, **condition})
        self._checks_crc = False

    def _send(self, key: str, data: Bytes, headers: dict[str, str]) -> Message:
        with self._client.request("PUT", key, headers=headers, body=data) as response:
            return response.headers

    def _url(self, key: str) -> str:
        return f"s3://{self._client.settings.bucket}/{key}"


def _not_implemented(error: RefusedError) -> bool:
    return error.status == 501 or error.code == "NotImplemented"


def _may_be_about_a_header(error: RefusedError) -> bool:
    """Stores have no common way to say so, and some leave it out of the signature instead."""
    if isinstance(error, DeniedError) or any(w in error.code for w in ("Quota", "Token", "Class")):
        return False
    return (
        error.status in (400, 411)
        or error.code == "SignatureDoesNotMatch"
        or _not_implemented(error)
    )
