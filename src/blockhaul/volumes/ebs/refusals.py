"""From botocore's exceptions to ours: what may pass, and what to tell the user.

botocore's own texts are seldom quoted, since they can hold URLs, headers and a program's output.
"""

from urllib.parse import urlsplit

from botocore import exceptions

from blockhaul.runtime.errors import VolumeError

_THROTTLED = {
    "ConcurrentLimitExceededException",
    "RequestLimitExceeded",
    "RequestThrottleException",  # as the user guide spells the next
    "RequestThrottledException",
    "Throttling",
    "ThrottlingException",
}
_PASSING = {"CONFLICTING_BLOCK_UPDATE", "WRITE_REQUEST_TIMEOUT", "RequestTimeoutException"}
_DENIED = {"AccessDenied", "AccessDeniedException", "UnauthorizedOperation"}
_MISSING = {"InvalidSnapshot.NotFound", "InvalidSnapshotID.Malformed", "ResourceNotFoundException"}
_BROKEN = (
    exceptions.ConnectionClosedError,
    exceptions.IncompleteReadError,
    exceptions.ReadTimeoutError,
    exceptions.ResponseStreamingError,
)
_KEY_STEP = "check that the KMS key is enabled, and that these credentials may use it"
_CREDENTIALS_STEP = "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"


class PassingError(VolumeError):
    """The same request may work later. The message is only the cause."""


class ThrottledError(PassingError):
    """The service asked for fewer requests."""


class UnreachableError(PassingError):
    """No connection could be made."""


class RefusedError(VolumeError):
    """The service understood a request, and said no."""

    def __init__(self, message: str, code: str, reason: str, cause: str) -> None:
        super().__init__(message)
        self.code, self.reason, self.cause = code, reason, cause
        self.is_denied = code in _DENIED
        self.is_missing = code in _MISSING and not _is_about_key(reason)
        self.was_repeated = False  # an earlier attempt may have had its effect


def translate(error: Exception, action: str, subject: str, region: str) -> VolumeError:
    """`action` is as IAM spells it, such as ebs:GetSnapshotBlock."""
    if isinstance(error, exceptions.ClientError):
        return _from_reply(error, action, subject, region)
    if isinstance(error, exceptions.SSLError) and "CERTIFICATE_VERIFY_FAILED" in str(error):
        return VolumeError(f"the certificate of {_host(error)} is not trusted; check AWS_CA_BUNDLE")
    if isinstance(error, exceptions.ConnectionError):
        return UnreachableError(f"cannot connect to {_host(error)}")
    if isinstance(error, _BROKEN):
        return PassingError("the connection to AWS broke or went silent")
    if isinstance(error, exceptions.HTTPClientError):
        return VolumeError(
            f"cannot send {action}; check the AWS credentials and endpoint for stray characters"
        )
    return settings_error(error)


def settings_error(error: Exception) -> VolumeError:
    if isinstance(error, exceptions.CredentialRetrievalError):
        return VolumeError("the source of the AWS credentials failed; try it with the AWS CLI")
    if isinstance(error, exceptions.NoCredentialsError):
        return VolumeError(f"there are no AWS credentials; {_CREDENTIALS_STEP}")
    if isinstance(error, exceptions.BotoCoreError):
        return VolumeError(f"cannot use the AWS settings: {_first_line(str(error))}; correct them")
    return VolumeError("cannot use the AWS settings; check the endpoint's URL and the credentials")


def _from_reply(
    error: exceptions.ClientError, action: str, subject: str, region: str
) -> VolumeError:
    details = error.response.get("Error", {})
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    code, reason = str(details.get("Code") or status), str(error.response.get("Reason") or "")
    if code in _THROTTLED or status == 429:
        return ThrottledError(f"AWS is throttling {action}")
    if status >= 500 or status == 408 or {code, reason} & _PASSING:
        return PassingError(f"AWS answers {action} with {reason or code}")
    # Only the first line: after it, a refused signature repeats the session token.
    text = _first_line(str(details.get("Message") or error.response.get("Message") or ""))
    cause = f"{reason or code}: {text}" if text else reason or code
    if not action.endswith(f":{error.operation_name}"):  # of STS or SSO
        return VolumeError(f"cannot get AWS credentials ({cause}); check the profile and its role")
    if _is_about_key(reason):
        step = _KEY_STEP
    elif code in _DENIED:
        step = f"allow {action} for these credentials"
    elif code in _MISSING:
        step = f"check its id, and that it is in {region} and open to this account"
    elif status in (401, 403) or code == "RequestExpired":
        step = "check the AWS credentials and this machine's clock"
    elif status == 402:
        step = "check the account's EBS quotas"
    elif reason in ("INVALID_BLOCK_TOKEN", "INVALID_PAGE_TOKEN"):
        step = "try again later"
    elif action.startswith(("ebs:List", "ebs:Get")):
        step = "check that it is completed, and is not archived, public or on an Outpost"
    else:
        step = "check the locator and the AWS settings"
    message = f"AWS refused {action} for {subject} ({cause}); {step}"
    return RefusedError(message, code, reason, cause)


def _is_about_key(reason: str) -> bool:
    return any(word in reason for word in ("DEPENDENCY", "CUSTOMER_KEY", "GRANT"))


def _first_line(text: str) -> str:
    return text.strip().partition("\n")[0][:300].rstrip(".")


def _host(error: exceptions.BotoCoreError) -> str:
    return urlsplit(str(error.kwargs.get("endpoint_url", ""))).hostname or "the proxy"
