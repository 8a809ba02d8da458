"""What a walk leaves out."""

import os
import re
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
        # pathspec judges a file by the directories above it too, and so departs from git once a
        # walk asks about those. Here a pattern must fit all of a path, and the last that does wins.
        self._rules: list[tuple[re.Pattern[str], bool, bool]] = []
        for pattern in reversed(patterns):
            line = re.sub(r"(?<!\\)\s+$", "", pattern)
            glob = re.sub(r"(^!?|/)\*\*$", r"\1**/*", line.removesuffix("/"))
            glob = re.sub(r"(^!?|/)\*$", r"\1?*", glob)  # a bare star gets a shortcut
            try:
                parsed = GitIgnoreSpec.from_lines([glob]).patterns
            except ValueError:
                raise UsageError(
                    f"the exclude {pattern!r} is not in gitignore syntax; correct it"
                ) from None
            self._rules += [
                (re.compile(each.regex.pattern, re.DOTALL), line.endswith("/"), each.include)
                for each in parsed
                if each.regex and each.include is not None
            ]

    def has(self, path: bytes, *, is_directory: bool) -> bool:
        text = os.fsdecode(path)
        for regex, needs_directory, is_excluded in self._rules:
            if (is_directory or not needs_directory) and regex.fullmatch(text):
                return is_excluded
        return False
