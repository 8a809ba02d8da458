"""S3's storage classes: how long each bills an object, and how long thawing one takes."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from blockhaul.runtime.errors import UsageError

STANDARD = "STANDARD"
INTELLIGENT_TIERING = "INTELLIGENT_TIERING"
TIERS = ("expedited", "standard", "bulk")


class ThawTime(NamedTuple):
    """In seconds, as AWS states them."""

    least: int
    most: int


class StorageClass(NamedTuple):
    name: str
    minimum_days: int = 0
    """An object that is deleted sooner is billed as if it had stayed."""
    tiers: Mapping[str, ThawTime] = {}
    """The tiers that can thaw it."""

    @property
    def needs_thawing(self) -> bool:
        """Whether an object may be frozen. In Intelligent-Tiering, most are not."""
        return bool(self.tiers)


def _hours(**tiers: tuple[int, int]) -> dict[str, ThawTime]:
    return {tier: ThawTime(least * 3600, most * 3600) for tier, (least, most) in tiers.items()}


_EXPEDITED = {"expedited": ThawTime(60, 300)}
CLASSES = {
    each.name: each
    for each in (
        StorageClass(STANDARD),
        StorageClass("STANDARD_IA", 30),
        StorageClass("ONEZONE_IA", 30),
        StorageClass("GLACIER_IR", 90),
        StorageClass("GLACIER", 90, _EXPEDITED | _hours(standard=(3, 5), bulk=(5, 12))),
        StorageClass("DEEP_ARCHIVE", 180, _hours(standard=(12, 12), bulk=(48, 48))),
        # Its two archive tiers are like the two above, and a bucket has them only if set up so.
        StorageClass(INTELLIGENT_TIERING, 0, _EXPEDITED | _hours(standard=(3, 12), bulk=(5, 48))),
    )
}


def class_named(name: str | None) -> StorageClass:
    """None is STANDARD. Other stores' own classes are taken to have no minimum and no thawing."""
    return CLASSES.get(name or STANDARD) or StorageClass(name or STANDARD)


def parse_class(text: str | None) -> str | None:
    """The name as S3 spells it, or None for STANDARD."""
    if text is None:
        return None
    if not re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", text):
        raise UsageError(f"'{text}' is not a storage class; give one of {', '.join(CLASSES)}")
    name = text.upper()
    if name.replace("-", "_") in CLASSES:
        name = name.replace("-", "_")
    return None if name == STANDARD else name
