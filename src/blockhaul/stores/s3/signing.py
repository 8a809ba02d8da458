"""Signs each request with the credentials of that moment, by the server's clock."""

import re
import threading
import time
from collections import deque

from botocore import exceptions
from botocore.auth import UNSIGNED_PAYLOAD, S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials, ReadOnlyCredentials, RefreshableCredentials
from botocore.session import Session

from blockhaul.runtime.errors import StoreError, TransientStoreError, UnreachableError
from blockhaul.stores.s3.settings import new_session
from blockhaul.stores.s3.transport import quotable
from blockhaul.stores.s3_access import S3Access

_FIT_FOR_A_HEADER = re.compile(r"[ -~]+")


class Signer:
    """Safe to call from many threads. Credentials are looked for at the first request."""

    def __init__(self, session: Session, service: str, access: S3Access | None = None) -> None:
        self.clock_offset = 0.0  # how many seconds the server is ahead
        self._session = session
        self._service = service
        self._access = access
        self._lock = threading.Lock()
        self._source: Credentials | None = None
        self._recent: deque[ReadOnlyCredentials] = deque(maxlen=4)
        self._refreshable = False

    def sign(self, method: str, url: str, headers: dict[str, str], region: str) -> dict[str, str]:
        """`headers`, with those that authorize the request. The payload is not signed."""
        keys = self._keys()
        now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(time.time() + self.clock_offset))
        headers = {**headers, "x-amz-date": now, "x-amz-content-sha256": UNSIGNED_PAYLOAD}
        if keys.token:
            headers["x-amz-security-token"] = keys.token
        # The steps of `add_auth`, which itself would use this machine's clock.
        request = AWSRequest(method, url, headers)
        request.context["timestamp"] = now
        auth = S3SigV4Auth(keys, self._service, region)
        text = auth.string_to_sign(request, auth.canonical_request(request))
        headers["authorization"] = (
            f"AWS4-HMAC-SHA256 Credential={auth.scope(request)}, "
            f"SignedHeaders={auth.signed_headers(auth.headers_to_sign(request))}, "
            f"Signature={auth.signature(text, request)}"
        )
        return headers

    def renew(self) -> bool:
        """Drop credentials that expired before their time. False if there can be no others."""
        with self._lock:
            if self._refreshable and self._source:
                self._session, self._source = new_session(self._access), None
            return self._refreshable

    def redact(self, text: str) -> str:
        for keys in tuple(self._recent):
            for secret in filter(None, (keys.token, keys.secret_key)):
                text = text.replace(secret, "[secret]")
        return text

    def _keys(self) -> ReadOnlyCredentials:
        try:
            with self._lock:
                source = self._source = self._source or self._session.get_credentials()
            if source is None:
                raise exceptions.NoCredentialsError
            keys = source.get_frozen_credentials()
        except Exception as error:  # providers let through whatever their parsers raise
            raise self._no_keys(error) from None
        if keys not in tuple(self._recent):
            parts = (keys.access_key, keys.secret_key, keys.token or "none")
            if not all(isinstance(p, str) and _FIT_FOR_A_HEADER.fullmatch(p) for p in parts):
                raise StoreError(
                    "the AWS credentials are empty, or hold a line break or a character that is "
                    "not ASCII; set them again"
                )
            self._recent.append(keys)
            # A process's environment never changes, whatever expiry it states.
            self._refreshable = isinstance(source, RefreshableCredentials) and (
                source.method != "env"
            )
        return keys

    def _no_keys(self, error: Exception) -> StoreError:
        if isinstance(error, exceptions.CredentialRetrievalError):  # it quotes a program's output
            cause = f"the {error.kwargs.get('provider')} provider failed"
        elif isinstance(error, exceptions.BotoCoreError | exceptions.ClientError):
            cause = quotable(self.redact(str(error)))
        else:
            cause = f"their provider failed with {type(error).__name__}"
        if self._recent:
            return TransientStoreError(f"cannot refresh the AWS credentials: {cause}")
        if isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError):
            return UnreachableError(f"cannot get AWS credentials: {cause}")
        return StoreError(
            f"cannot get AWS credentials: {cause}; set AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY, or name a working profile in AWS_PROFILE"
        )
