"""Kopia's JSON and times. Whatever does not parse becomes a DamageError that names it."""

import re
from datetime import datetime
from typing import TypeVar

import msgspec

from blockhaul.importers.base import UnsupportedError
from blockhaul.runtime.errors import DamageError

_T = TypeVar("_T")
_TIME = re.compile(r"([-0-9]{10}T[:0-9]{8})(?:\.([0-9]{1,9}))?(Z|[-+][:0-9]{5})")
_UNSET_TIME = -6795364578871345152  # Go's year 1, wrapped around to 1754


def damaged(what: str, cause: object) -> DamageError:
    return DamageError(
        f"Kopia's {what} is damaged: {cause}; check the repository with `kopia snapshot verify`"
    )


def unsupported(feature: str) -> UnsupportedError:
    return UnsupportedError(
        f"blockhaul cannot read Kopia's {feature}; restore with Kopia and back up the result"
    )


def parse(data: bytes | msgspec.Raw, kind: type[_T], what: str) -> _T:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise damaged(what, error) from None


def nanoseconds(text: str, what: str) -> int:
    """A time that is unset, or beyond 64 bits, is 0."""
    if not text:
        return 0
    try:
        if not (match := _TIME.fullmatch(text)):
            raise ValueError
        seconds = int(datetime.fromisoformat(match[1] + match[3]).timestamp())
    except (ValueError, OverflowError):
        raise damaged(what, f"{text[:50]!r} is not a time") from None
    time = seconds * 10**9 + int((match[2] or "").ljust(9, "0"))
    return time if abs(time) < 1 << 63 and time != _UNSET_TIME else 0
