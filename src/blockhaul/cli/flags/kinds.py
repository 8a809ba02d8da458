"""What a flag, a group of flags and a command are."""

import re
from argparse import Namespace
from collections.abc import Callable, Sequence
from typing import Any

from blockhaul.runtime import units
from blockhaul.runtime.errors import UsageError


def _whole_number(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise UsageError(f"'{text}' is not a whole number") from None


def number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise UsageError(f"'{text}' is not a number; write it as 2 or 0.5") from None


def _level(text: str) -> str | int:
    return int(text) if re.fullmatch(r"-?\d{1,9}", text) else text.lower()


# So a value of one name is spelled alike in every command.
_READERS: dict[str, Callable[[str], Any]] = {
    "N": _whole_number,
    "PID": _whole_number,
    "SIZE": units.parse_size,
    "RATE": units.parse_rate,
    "DURATION": units.parse_duration,
    "SHARE": units.parse_percent,
    "LEVEL": _level,
}


class Flag:
    """An option or an operand, spelled as in a usage line.

    `--wait` is a switch, `-r --repository REPO` takes a value, and `--tag TAG...` may be repeated.
    `SOURCE`, `[SOURCE]`, `SOURCE...` and `[SOURCE...]` are operands. The value's name says how it
    is read, unless `read` does.
    """

    def __init__(
        self,
        spelling: str,
        meaning: str,
        *,
        dest: str = "",
        read: Callable[[str], Any] | None = None,
        choices: Sequence[str] = (),
        default: Any = None,
        required: bool = False,
    ) -> None:
        self.spelling, self.meaning, self.choices = spelling, meaning, choices
        self.names = [word for word in spelling.split() if word.startswith("-")]
        values = " ".join(spelling.split()[len(self.names) :])
        self.required = required if self.names else not values.startswith("[")
        values = values if self.names else values.strip("[]")
        self.repeats = values.endswith("...")
        self.values = values.removesuffix("...").split()
        self.dest = dest or (self.names or self.values)[-1].lstrip("-").replace("-", "_").lower()
        self.reader = read or _READERS.get(" ".join(self.values), str)
        self._default = default if self.values else False

    @property
    def default(self) -> Any:
        return [] if self.repeats else self._default

    def read(self, text: str) -> Any:
        """An unset shell variable must not pass for an option that was left out."""
        if not text:
            raise UsageError("it is empty")
        if not self.choices:
            return self.reader(text)
        for choice in self.choices:
            if choice.lower() == text.lower():
                return choice
        *others, last = self.choices
        raise UsageError(f"'{text}' is unknown; give {', '.join(others)} or {last}")


class Group:
    """Flags under a title in the help. Of `exclusive` ones, at most one may be given."""

    def __init__(self, title: str, *flags: Flag, exclusive: bool = False) -> None:
        self.title, self.flags, self.exclusive = title, flags, exclusive


class Command:
    """`check` raises UsageError for flags that do not go together.

    A command that `is_job` has a budget, and may be measured.
    """

    def __init__(
        self,
        summary: str,
        example: str,
        *parts: Flag | Group,
        check: Callable[[Namespace], None] = lambda arguments: None,
        is_job: bool = False,
    ) -> None:
        self.summary, self.example, self.check, self.is_job = summary, example, check, is_job
        self.groups = [Group("", part) if isinstance(part, Flag) else part for part in parts]

    @property
    def flags(self) -> list[Flag]:
        return [flag for group in self.groups for flag in group.flags]
