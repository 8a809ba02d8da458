"""Every answer that is not a success, under the code by which S3's clients know it."""

from collections.abc import Mapping
from xml.sax.saxutils import escape

from blockhaul.runtime.errors import (
    BlockhaulError,
    DeniedError,
    ObjectExistsError,
    ObjectMissingError,
    StoreFullError,
    ThrottledError,
    TransientStoreError,
)

_STATUSES = {
    "AccessDenied": 403,
    "InternalError": 500,
    "InvalidAccessKeyId": 403,
    "InvalidRange": 416,
    "MissingContentLength": 411,
    "NoSuchBucket": 404,
    "NoSuchKey": 404,
    "NotImplemented": 501,
    "ObjectLockConfigurationNotFoundError": 404,
    "PreconditionFailed": 412,
    "QuotaExceeded": 403,
    "RequestTimeTooSkewed": 403,
    "ServiceUnavailable": 503,
    "SignatureDoesNotMatch": 403,
    "SlowDown": 503,
    "StorageFull": 507,
}
# The store's own words would tell a tenant its paths and hosts, so they go only to the log.
_FROM_THE_STORE = (
    (ObjectMissingError, "NoSuchKey", "there is no such object"),
    (ObjectExistsError, "PreconditionFailed", "the object exists"),
    (StoreFullError, "StorageFull", "the store behind the gateway is full"),
    (DeniedError, "AccessDenied", "the store behind the gateway refused; see the gateway's log"),
    (ThrottledError, "SlowDown", "the store behind the gateway is overloaded"),
    (TransientStoreError, "ServiceUnavailable", "the store behind the gateway does not answer"),
)


class S3Error(BlockhaulError):
    """The status is 400 unless the code has its own."""

    def __init__(
        self, code: str, message: str, headers: Mapping[str, str] | None = None, status: int = 0
    ) -> None:
        super().__init__(message)
        self.code = code
        self.status = status or _STATUSES.get(code, 400)
        self.headers = dict(headers or {})

    def document(self) -> bytes:
        message = "".join(c if c.isprintable() else "?" for c in str(self)[:500])
        return document("Error", element("Code", self.code) + element("Message", message))


def refusal_for(error: Exception) -> S3Error:
    for kind, code, message in _FROM_THE_STORE:
        if isinstance(error, kind):
            return S3Error(code, message)
    return S3Error("InternalError", "the gateway failed; its log says why")


def element(tag: str, text: object) -> str:
    return f"<{tag}>{escape(str(text))}</{tag}>"


def document(tag: str, content: str) -> bytes:
    namespace = "" if tag == "Error" else ' xmlns="http://s3.amazonaws.com/doc/2006-03-01/"'
    return f'<?xml version="1.0" encoding="UTF-8"?>\n<{tag}{namespace}>{content}</{tag}>'.encode()
