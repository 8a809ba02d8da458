"""Asking whether an archived object can be read, and that it be made so (RestoreObject)."""

import contextlib
import re
from collections.abc import Mapping
from email.message import Message
from email.utils import parsedate_to_datetime

from blockhaul.runtime.errors import UsageError
from blockhaul.stores.classes import INTELLIGENT_TIERING, TIERS, class_named
from blockhaul.stores.s3.client import Client
from blockhaul.stores.s3.refusals import RefusedError, unix_time

_DAY = 86400


def is_thawed(client: Client, key: str, version: Mapping[str, str]) -> bool:
    head = client.head(key, version)
    return not _is_archived(head) or _readable_until(head) is not None


def thaw(client: Client, key: str, version: Mapping[str, str], days: int, tier: str) -> bool:
    """Looks first, since a request to thaw costs up to 25,000 times as much as a look."""
    if tier.lower() not in TIERS:
        raise UsageError(f"'{tier}' is not a tier; give one of {', '.join(TIERS)}")
    head = client.head(key, version)
    until = _readable_until(head)
    if not _is_archived(head) or (until is not None and until >= client.now() + days * _DAY):
        return True
    if 'ongoing-request="true"' in head.get("x-amz-restore", ""):
        return False
    # Intelligent-Tiering moves the object back for good, and refuses a number of days.
    stay = "" if head["x-amz-storage-class"] == INTELLIGENT_TIERING else f"<Days>{days}</Days>"
    job = f"<GlacierJobParameters><Tier>{tier.capitalize()}</Tier></GlacierJobParameters>"
    query = {"restore": "", **version}
    try:
        status = client.send_xml("POST", key, query, "RestoreRequest", stay + job, doing="thaw")
    except RefusedError as error:
        if error.code not in ("RestoreAlreadyInProgress", "ObjectAlreadyInActiveTierError"):
            raise
        return is_thawed(client, key, version)
    return status == 200 or until is not None  # 202 means that it has begun


def _is_archived(head: Message) -> bool:
    name = head["x-amz-storage-class"]
    if name == INTELLIGENT_TIERING:
        return "x-amz-archive-status" in head
    return class_named(name).needs_thawing


def _readable_until(head: Message) -> float | None:
    """None unless there is a thawed copy."""
    state = head.get("x-amz-restore", "")
    if 'ongoing-request="false"' not in state:
        return None
    with contextlib.suppress(ValueError, OverflowError):
        if expiry := re.search(r'expiry-date="([^"]*)"', state):
            return unix_time(parsedate_to_datetime(expiry[1]))
    return 0.0
