"""How Go spells names, modes and times. What is malformed raises ValueError."""

import re
import stat
from datetime import UTC, datetime, timedelta

_ESCAPE = re.compile(
    rb"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U00[01][0-9a-fA-F]{5}|[0-3][0-7]{2}|.?)", re.DOTALL
)
_LETTERS = dict(zip(b'abfnrtv\\"', b'\a\b\f\n\r\t\v\\"', strict=True))
_SPECIAL_BITS = ((1 << 23, stat.S_ISUID), (1 << 22, stat.S_ISGID), (1 << 20, stat.S_ISVTX))
_TIME = re.compile(r"(\d{4})(-\d\d-\d\dT\d\d:\d\d:\d\d)(?:\.(\d+))?(Z|[+-]\d\d:\d\d)", re.ASCII)
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_SECOND = timedelta(seconds=1)
_LATEST = (1 << 63) - 1


def unquote(text: str) -> bytes:
    """The bytes of a string literal, given without its quotes."""
    return _ESCAPE.sub(_unescape, text.encode())


def _unescape(match: re.Match[bytes]) -> bytes:
    escape = match[1]
    if len(escape) <= 1:
        if not escape or escape[0] not in _LETTERS:
            raise ValueError(f"{match[0]!r} is not an escape")
        return bytes([_LETTERS[escape[0]]])
    if escape.isdigit():
        return bytes([int(escape, 8)])
    number = int(escape[1:], 16)
    return bytes([number]) if escape.startswith(b"x") else chr(number).encode()


def permissions(mode: int) -> int:
    return mode & 0o777 | sum(unix for go, unix in _SPECIAL_BITS if mode & go)


def nanoseconds(text: str) -> int:
    """Since 1970, clamped to what 64 bits hold: the years 1677 to 2262."""
    match = _TIME.fullmatch(text)
    if not match:
        raise ValueError(f"{text[:40]!r} is not a time")
    year, rest, fraction, zone = match.groups("")
    if year == "0000":  # Go has it and Python does not
        return -_LATEST
    seconds = (datetime.fromisoformat(year + rest + zone) - _EPOCH) // _SECOND
    return max(-_LATEST, min(_LATEST, seconds * 10**9 + int(fraction[:9].ljust(9, "0"))))
