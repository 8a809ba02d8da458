"""S3 Object Lock: whether a bucket has it, and the retention of its objects."""

import math
from collections.abc import Mapping
from datetime import UTC, datetime

from blockhaul.runtime.errors import StoreError, TransientStoreError
from blockhaul.stores.base import Placement, Retention
from blockhaul.stores.s3.client import Client
from blockhaul.stores.s3.refusals import RefusedError, fields_of, unix_time


def check_bucket(client: Client) -> str | None:
    """Raise unless the bucket has Object Lock. Returns a warning if it locks by default."""
    bucket = f"s3://{client.settings.bucket}"
    try:
        reply = client.get_xml("", {"object-lock": ""}, doing="ask about Object Lock in")
    except RefusedError as error:
        if error.status not in (404, 405, 501) and error.code != "NotImplemented":
            raise
        reply = None
    if reply is None or fields_of(reply).get("ObjectLockEnabled") != "Enabled":
        raise StoreError(
            f"{bucket} does not have Object Lock; turn it on, or create a bucket with it "
            "(aws s3api create-bucket --object-lock-enabled-for-bucket)"
        )
    if reply.find(".//{*}DefaultRetention/{*}Mode") is None:
        return None
    return (
        f"{bucket} has a default retention, which also locks leases and index files, so prunes "
        "free their space late; blockhaul does not need it"
    )


def lock_headers(client: Client, placement: Placement) -> dict[str, str]:
    if placement.lock_mode is None:
        return {}
    until = client.now() + 1 + placement.lock_seconds  # the store tells its time in whole seconds
    return {
        "x-amz-object-lock-mode": placement.lock_mode,
        "x-amz-object-lock-retain-until-date": _date(until),
    }


def get_retention(client: Client, key: str, version: Mapping[str, str]) -> Retention | None:
    try:
        reply = client.get_xml(key, {"retention": "", **version}, doing="read the lock on")
    except RefusedError as error:
        # The second is how a bucket without Object Lock answers.
        if error.code in ("NoSuchObjectLockConfiguration", "InvalidRequest"):
            return None
        raise
    fields = fields_of(reply)
    if not fields.get("Mode"):
        return None
    try:
        until = unix_time(datetime.fromisoformat(fields["RetainUntilDate"]))
    except (KeyError, ValueError, OverflowError):
        raise TransientStoreError(f"the lock on {key} came garbled") from None
    return Retention("COMPLIANCE" if fields["Mode"] == "COMPLIANCE" else "GOVERNANCE", until)


def put_retention(client: Client, key: str, version: Mapping[str, str], lock: Retention) -> None:
    content = f"<Mode>{lock.mode}</Mode><RetainUntilDate>{_date(lock.until)}</RetainUntilDate>"
    client.send_xml("PUT", key, {"retention": "", **version}, "Retention", content, doing="lock")


def _date(moment: float) -> str:
    return f"{datetime.fromtimestamp(math.ceil(moment), UTC):%Y-%m-%dT%H:%M:%SZ}"
