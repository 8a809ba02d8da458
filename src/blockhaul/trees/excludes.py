"""What a walk leaves out."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from blockhaul.runtime.errors import UsageError
from blockhaul.runtime.text import system_text

MAX_PATTERNS = 10_000
# pathspec hands what is in brackets to `re`, which lacks these.
_CLASSES = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "blank": " \t",
    "cntrl": "\x01-\x1f\x7f",
    "digit": "0-9",
    "lower": "a-z",
    "space": " \t\n\r",
    "upper": "A-Z",
    "xdigit": "0-9A-Fa-f",
}
_BETWEEN_STARS = re.compile(
    r"\[\^/\]\*((?:\\[^/]|\[\^/\](?![*+])|\(\?!/\)\[\^?\]?[^\]\\]*\]|[^\\/()\[$])*)(?=\[\^/\]\*)"
)
_CLASS = re.compile(r"(?<!\\)(\[[^\]/]*?)\[:([a-z]+):\]")


@dataclass(frozen=True)
class WalkRules:
    exclude: Sequence[str] = ()
    """Lines in gitignore syntax, which count from the tree's root."""
    one_file_system: bool = False
    skipped: frozenset[tuple[int, int]] = field(default_factory=frozenset)
    """Directories by device and inode, such as the repository's own."""
    settled_before: float = math.inf
    """In Unix nanoseconds. A file that was changed later is read again by the next backup."""


class Excludes:
    def __init__(self, patterns: Sequence[str]) -> None:
        from pathspec import GitIgnoreSpec  # slow to import

        if len(patterns) > MAX_PATTERNS:
            raise UsageError(f"there may be {MAX_PATTERNS:,} excludes at most; give fewer")
        # pathspec judges a file by the directories above it too, and so departs from git once a
        # walk asks about those. Here a pattern must fit all of a path, and the last that does wins.
        self._rules: list[tuple[re.Pattern[str], bool, bool]] = []
        for pattern in reversed(patterns):
            line = re.sub(r"(?<!\\)\s+$", "", _text(os.fsencode(system_text(pattern))))
            glob = re.sub(r"(^!?|/)\*\*$", r"\1**/*", line.removesuffix("/"))
            glob = re.sub(r"(^!?|/)\*$", r"\1?*", glob)  # a bare star gets a shortcut
            glob = re.sub(r"(?<!\\) $", r"\\ ", glob)  # it stood before the slash, and so counts
            try:
                parsed = GitIgnoreSpec.from_lines([_without_classes(glob)]).patterns
            except (ValueError, re.error):
                raise UsageError(
                    f"the exclude {pattern!r} is not in gitignore syntax; correct it"
                ) from None
            self._rules += [
                (_mended(each.regex.pattern), line.endswith("/"), each.include)
                for each in parsed
                if each.regex and each.include is not None
            ]

    def has(self, path: bytes, *, is_directory: bool) -> bool:
        text = _text(path)
        for regex, needs_directory, is_excluded in self._rules:
            if (is_directory or not needs_directory) and regex.fullmatch(text):
                return is_excluded
        return False


def mistaken(pattern: str, root: str) -> str | None:
    """If it is spelled as a path for a shell, and so fits nothing: what was meant."""
    sign, path = ("!", pattern[1:]) if pattern.startswith("!") else ("", pattern)
    if path.startswith("./"):
        return sign + path[1:]
    if path.startswith(f"{root}/") and not os.path.lexists(root + root):
        return sign + path.removeprefix(root)
    return None


def _text(raw: bytes) -> str:
    """The same in any locale."""
    return raw.decode(errors="surrogateescape")


def _without_classes(glob: str) -> str:
    while not glob.startswith("#") and (found := _CLASS.search(glob)):
        if found[2] not in _CLASSES:
            raise UsageError(f"excludes have no class [:{found[2]}:]; list its characters")
        glob = glob[: found.end(1)] + _CLASSES[found[2]] + glob[found.end() :]
    return glob


def _mended(regex: str) -> re.Pattern[str]:
    """No set in brackets fits a slash, and a newline is like any other character."""
    sets = r"\\.|(\[(?!\^/\])\^?\]?[^\]]*\])"
    guarded = re.sub(sets, lambda found: f"(?!/){found[1]}" if found[1] else found[0], regex)
    # What lies between two stars takes the first place that fits. To try all could take years.
    return re.compile(_BETWEEN_STARS.sub(r"(?>[^/]*?\1)", guarded), re.DOTALL)
