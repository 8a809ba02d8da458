"""A change token: which snapshot of which image was read, and what must be known of it later."""

import re
from typing import NamedTuple

_TOKEN = re.compile(r"rbd (\S+) (\d{1,20}) (\d{1,20}) (\d{1,20})", re.ASCII)


class Token(NamedTuple):
    image: str
    """The cluster's, the pool's and the image's id. They outlast a rename, and are not reused."""
    snapshot: int
    overlap: int
    """With the parent of a clone."""
    oldest: int | None
    """The oldest snapshot before this one, leaving out those that the same run removes."""

    @classmethod
    def parse(cls, text: str) -> "Token | None":
        parts = _TOKEN.fullmatch(text)
        return parts and cls(parts[1], int(parts[2]), int(parts[3]), int(parts[4]) or None)

    def __str__(self) -> str:
        return f"rbd {self.image} {self.snapshot} {self.overlap} {self.oldest or 0}"
