"""What a request names. A key is decoded once, and is never normalised: an odd one is refused.

So the text that is compared with a tenant's prefix is the very path that the store is given.
"""

import re
from typing import NamedTuple, Self
from urllib.parse import unquote_to_bytes

from blockhaul.gateway.refusals import S3Error
from blockhaul.runtime.newfile import TEMPORARY_PREFIX

LONGEST_KEY = 1024
_LONGEST_PART = 255
_MOST_PARTS = 32
_MOST_PARAMETERS = 16
_RANGE = re.compile(r"bytes=([0-9]{0,20})-([0-9]{0,20})")


class Target(NamedTuple):
    path: str  # as it was sent
    bucket: str
    key: str
    query: dict[str, str]

    @classmethod
    def parse(cls, text: str) -> Self:
        path, _, parameters = text.partition("?")
        if not (path.startswith("/") and text.isascii()):
            raise S3Error("InvalidURI", "the target must be a percent-encoded path")
        bucket, _, key = _decode(path[1:]).partition("/")
        pairs = [pair.partition("=") for pair in parameters.replace("+", " ").split("&") if pair]
        query = {_decode(name): _decode(value) for name, _, value in pairs[:_MOST_PARAMETERS]}
        if len(query) != len(pairs):
            raise S3Error("InvalidURI", "the query repeats a parameter, or has too many")
        return cls(path, bucket, key, query)


def _decode(text: str) -> str:
    try:
        return unquote_to_bytes(text).decode()
    except UnicodeDecodeError:
        raise S3Error("InvalidURI", "the target is not UTF-8") from None


def fault_of(key: str) -> str | None:
    """Why a key could mean another one to some filesystem, store or proxy, or cannot be a file."""
    if not key.isprintable() or "\\" in key:
        return "holds a control character or a backslash"
    if len(key.encode()) > LONGEST_KEY or key.count("/") >= _MOST_PARTS:
        return f"has more than {LONGEST_KEY} bytes or {_MOST_PARTS} parts"
    for part in key.split("/"):
        if not part.strip(". "):
            return "has a part that is empty, or only dots and spaces"
        if len(part.encode()) > _LONGEST_PART:
            return f"has a part of more than {_LONGEST_PART} bytes"
        if part.startswith((TEMPORARY_PREFIX, ".nfs")) or part == "lost+found":
            return "has a part that filesystems keep for themselves"
    return None


def can_start_a_key(prefix: str) -> bool:
    whole_parts, slash, _ = prefix.rpartition("/")
    fits = prefix.isprintable() and len(prefix.encode()) <= LONGEST_KEY
    return fits and not (slash and fault_of(whole_parts))


class Range(NamedTuple):
    """With no `first`, it is the `last` so many bytes."""

    first: int | None
    last: int | None

    @classmethod
    def parse(cls, header: str) -> Self | None:
        """None for one that HTTP says to ignore."""
        if not (match := _RANGE.fullmatch(header)) or not any(match.groups()):
            return None
        first, last = (int(text) if text else None for text in match.groups())
        return None if first is not None and last is not None and last < first else cls(first, last)

    def within(self, size: int) -> range:
        if self.first is None:
            span = range(max(0, size - (self.last or 0)), size)
        else:
            span = range(self.first, size if self.last is None else min(self.last + 1, size))
        if not span:
            ends = {"content-range": f"bytes */{size}"}
            raise S3Error("InvalidRange", "the range starts past the end of the object", ends)
        return span

    def __str__(self) -> str:
        return "bytes=" + "-".join("" if end is None else str(end) for end in self)
