"""What an error reply from S3 means: whether to try again, and what to tell the user."""

import contextlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from email.message import Message
from email.utils import parsedate_to_datetime
from typing import Self
from xml.etree import ElementTree

from blockhaul.runtime.errors import (
    BlockhaulError,
    DeniedError,
    NoRepositoryError,
    StoreError,
    StoreFullError,
    ThrottledError,
    TransientStoreError,
    UsageError,
)
from blockhaul.stores.base import ArchivedError
from blockhaul.stores.s3.settings import REGION
from blockhaul.stores.s3.transport import quotable

EXPIRED = ("ExpiredToken", "TokenRefreshRequired")
ELSEWHERE = ("PermanentRedirect", "IllegalLocationConstraintException")
_THROTTLED = re.compile("SlowDown|Throttl|TooManyRequests|RequestLimitExceeded")  # KMS's too
_TRANSIENT = (
    "BadDigest",
    "ConditionalRequestConflict",
    "IncompleteBody",
    "InternalError",
    "OperationAborted",
    "RequestTimeout",
    "TemporaryRedirect",
    "XAmzContentChecksumMismatch",
)
_FULL = "free some space or raise the quota, and try again; earlier snapshots are whole"
_DENIED = ("AccessDenied", "AllAccessDisabled", "MethodNotAllowed", "ObjectLocked")
_LOCKED = re.compile(r"WORM protected|(protected|forbidden) by object lock", re.IGNORECASE)
_NO_EXPEDITED = "GlacierExpeditedRetrievalNotAvailable"
_NEXT_STEPS = {
    ("InvalidAccessKeyId", "SignatureDoesNotMatch", "InvalidToken", "InvalidTokenId"): (
        "check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_SESSION_TOKEN, or AWS_PROFILE"
    ),
    EXPIRED: "get new credentials, or use a profile that refreshes them",
    ("AccessDenied", "AllAccessDisabled"): (
        "check that the credentials may put, get and list there, and do what else this job needs"
    ),
    ("InvalidObjectState",): (
        "the object is archived, and must be thawed before it is read. If a lifecycle rule "
        "archived it, blockhaul cannot do that: see docs/tiers.md"
    ),
    (_NO_EXPEDITED,): "there is no capacity for that now; try later, or give --thaw-tier standard",
    ("AuthorizationHeaderMalformed", "InvalidRegion", *ELSEWHERE): (
        "set AWS_REGION, and AWS_ENDPOINT_URL if it is set, to where the bucket is"
    ),
}


def parse_xml(text: str) -> ElementTree.Element:
    """Raises ValueError unless the text is XML that defines no entities."""
    if "<!DOCTYPE" in text:
        raise ValueError("S3 sends no document type")
    try:
        return ElementTree.fromstring(text.lstrip())
    except ElementTree.ParseError as error:
        raise ValueError(str(error)) from None


def fields_of(element: ElementTree.Element) -> dict[str, str]:
    """The text of each child, whatever its namespace."""
    return {child.tag.rpartition("}")[2]: child.text or "" for child in element}


def byte_count(text: str) -> int:
    if not 0 <= (count := int(text)) < 1 << 63:
        raise ValueError("no object has that size")
    return count


def unix_time(moment: datetime) -> float:
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


class RefusedError(StoreError):
    """A refusal that will be the same next time. A caller may know a way round it."""

    def __init__(self, message: str, status: int = 0, code: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.code = code


class _FullError(RefusedError, StoreFullError):
    pass


class _DeniedError(RefusedError, DeniedError):
    pass


class _ArchivedError(RefusedError, ArchivedError):
    pass


@dataclass(frozen=True)
class Refusal:
    status: int
    code: str  # empty if the reply is not S3's
    message: str
    region: str | None  # where the bucket is
    server_time: float | None
    garbled: bool

    @classmethod
    def parse(cls, status: int, headers: Message, body: str, redact: Callable[[str], str]) -> Self:
        fields, garbled = {}, False
        try:
            fields = fields_of(parse_xml(body))
        except ValueError:
            garbled = "<Error>" in body
        region = headers.get("x-amz-bucket-region") or fields.get("Region", "")
        server_time = None
        with contextlib.suppress(ValueError, OverflowError):
            stated = fields.get("ServerTime")
            server_time = unix_time(
                datetime.fromisoformat(stated) if stated else parsedate_to_datetime(headers["date"])
            )
        code = quotable(fields.get("Code", ""))
        message = quotable(redact(fields.get("Message", "")))
        region_if_valid = region if REGION.fullmatch(region) else None
        return cls(status, code, message.rstrip("."), region_if_valid, server_time, garbled)

    def __str__(self) -> str:
        detail = f" ({self.message})" if self.message else ""
        return f"{self.status} {self.code}".strip() + detail

    def error(self, cause: str) -> BlockhaulError:
        status, code = self.status, self.code
        if code == "NoSuchBucket":
            return NoRepositoryError(
                f"{cause}; check the location, or create the bucket: blockhaul never creates one"
            )
        if code == "InvalidBucketName":
            return UsageError(f"{cause}; check the bucket's name")
        if status == 507 or "QuotaExceeded" in code or code.endswith("StorageFull"):
            return _FullError(f"{cause}; {_FULL}", status, code)
        if _LOCKED.search(self.message):  # MinIO calls that an InvalidRequest
            return _DeniedError(f"{cause}; try again once its lock has lapsed", status, code)
        if status == 429 or _THROTTLED.search(code):
            return ThrottledError(cause)
        failing = status < 300 or status == 408 or (status >= 500 and status not in (501, 505))
        if (failing and code != _NO_EXPEDITED) or code in _TRANSIENT or self.garbled:
            return TransientStoreError(cause)
        kind = _ArchivedError if code == "InvalidObjectState" else RefusedError
        return (_DeniedError if code in _DENIED else kind)(
            f"{cause}; {self._next_step()}", status, code
        )

    def _next_step(self) -> str:
        if not self.code:
            return "that is not a reply from S3, so check AWS_ENDPOINT_URL and any proxy"
        steps = (step for codes, step in _NEXT_STEPS.items() if self.code in codes)
        return next(steps, "check the location and the settings of the bucket")
