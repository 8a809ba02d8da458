"""What a walk leaves out."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from blockhaul.runtime.errors import UsageError

MAX_PATTERNS = 10_000


@dataclass(frozen=True)
class WalkRules:
    exclude: Sequence[str] = ()
    """Lines in gitignore syntax, which count from the tree's root."""
    one_file_system: bool = False
    skipped: frozenset[tuple[int, int]] = field(default_factory=frozenset)
    """Directories by device and inode, such as the repository's own."""


class Excludes:
    def __init__(self, patterns: Sequence[str]) -> None:
        from pathspec import GitIgnoreSpec  # slow to import

        if len(patterns) > MAX_PATTERNS:
            raise UsageError(f"there may be {MAX_PATTERNS:,} excludes at most; give fewer")
        for pattern in patterns:
            try:
                GitIgnoreSpec.from_lines([pattern])
            except ValueError:
                raise UsageError(
                    f"the exclude {pattern!r} is not in gitignore syntax; correct it"
                ) from None
        self._spec = GitIgnoreSpec.from_lines(patterns)

    def has(self, path: bytes, *, is_directory: bool) -> bool:
        return self._spec.match_file(os.fsdecode(path) + "/" * is_directory)
