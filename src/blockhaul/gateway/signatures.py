"""Checking Signature Version 4, in the Authorization header. Any region will do."""

import contextlib
import functools
import hashlib
import hmac
import re
from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple
from urllib.parse import quote, unquote

from blockhaul.gateway.refusals import S3Error
from blockhaul.gateway.targets import Target
from blockhaul.gateway.tenants import Tenant

PAYLOAD_HASH = "x-amz-content-sha256"
_MOST_SKEW = 900
_SCHEME = "AWS4-HMAC-SHA256"
_AUTHORIZATION = re.compile(
    _SCHEME + r" +Credential=([^/ ,]{1,128})/([0-9]{8}/[\w.-]{0,64}/s3/aws4_request), *"
    r"SignedHeaders=([a-z0-9;_.-]+), *Signature=([0-9a-f]{64})",
    re.ASCII,
)
_TIME = re.compile(r"[0-9]{8}T[0-9]{6}Z")
_EMPTY_HASH = hashlib.sha256().hexdigest()
# They change what a request does, so they must not be added to one on its way.
_MUST_BE_SIGNED = ("x-amz-", "host")


class Signed(NamedTuple):
    """Who signed a request, and the start of the chain of signatures of its chunks."""

    tenant: Tenant
    key: bytes
    time: str
    scope: str
    signature: str

    def of_chunk(self, previous: str, digest: str) -> str:
        return self._sign("-PAYLOAD", previous, _EMPTY_HASH, digest)

    def of_trailer(self, previous: str, digest: str) -> str:
        return self._sign("-TRAILER", previous, digest)

    def of_request(self, canonical: str) -> str:
        return self._sign(
            "", hashlib.sha256(canonical.encode(errors="surrogateescape")).hexdigest()
        )

    def _sign(self, kind: str, *lines: str) -> str:
        text = "\n".join([_SCHEME + kind, self.time, self.scope, *lines])
        return hmac.digest(self.key, text.encode(), "sha256").hex()


def authenticate(
    method: str,
    target: Target,
    headers: Mapping[str, str],
    tenants: Mapping[str, Tenant],
    now: float,
) -> Signed:
    """Header names are in lower case, and `tenants` are by access key."""
    if "authorization" not in headers:
        raise S3Error("AccessDenied", "the request has no Authorization header")
    if not (match := _AUTHORIZATION.fullmatch(headers["authorization"])):
        raise S3Error("AuthorizationHeaderMalformed", "sign with Signature Version 4, for s3")
    access_key, scope, listed, signature = match.groups()
    time, names = headers.get("x-amz-date", ""), listed.split(";")
    if not time.startswith(scope[:8]) or PAYLOAD_HASH not in headers:
        raise S3Error("InvalidRequest", f"x-amz-date or {PAYLOAD_HASH} is missing or wrong")
    if abs(_unix_time(time) - now) > _MOST_SKEW:
        raise S3Error("RequestTimeTooSkewed", "the request's time is more than 15 minutes off")
    if (tenant := tenants.get(access_key)) is None:
        raise S3Error("InvalidAccessKeyId", "no tenant of the gateway has that access key")
    unsigned = {"host", *(name for name in headers if name.startswith(_MUST_BE_SIGNED))} - {*names}
    if unsigned or len(names) > len(headers) + 1:
        raise S3Error("AccessDenied", "sign the host header, all x-amz-* ones, and no absent ones")
    signed = Signed(tenant, _signing_key(tenant.secret_key, scope), time, scope, signature)
    query = sorted((quote(name, ""), quote(value, "")) for name, value in target.query.items())
    rest = [
        "&".join(map("=".join, query)),
        "".join(f"{name}:{' '.join(headers.get(name, '').split())}\n" for name in names),
        listed,
        headers[PAYLOAD_HASH],
    ]
    # Some clients sign the path as they send it, and others as the standard spells it.
    for path in dict.fromkeys([target.path, quote(unquote(target.path))]):
        if hmac.compare_digest(signed.of_request("\n".join([method, path, *rest])), signature):
            return signed
    raise S3Error("SignatureDoesNotMatch", "the secret key is wrong, or the request was altered")


def _unix_time(text: str) -> float:
    with contextlib.suppress(ValueError, OverflowError):
        if _TIME.fullmatch(text):
            return datetime.fromisoformat(text).timestamp()
    raise S3Error("InvalidRequest", "x-amz-date is not a time such as 20260301T143000Z")


@functools.lru_cache(4096)
def _signing_key(secret: str, scope: str) -> bytes:
    key = f"AWS4{secret}".encode()
    for part in scope.split("/"):
        key = hmac.digest(key, part.encode(), "sha256")
    return key
