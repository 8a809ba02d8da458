"""The one way to find and read a TOML file of settings, and the secrets that it names."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import msgspec

from blockhaul.runtime.errors import UsageError
from blockhaul.runtime.text import path_text
from blockhaul.runtime.units import parse_duration

SYSTEM_FOLDER = "/etc/blockhaul"

_MIB = 1 << 20
_WORDING = {
    "Object contains unknown field": "there is an unknown key",
    "Object missing required field": "there is no key",
    "Invalid RFC3339 encoded date": "expected a date such as 2026-05-01",
    "`float`": "a number",
    "`int`": "a whole number",
    "`bool`": "true or false",
    "`str`": "text",
    "`array`": "a list",
    "`object`": "a table",
}

_Shape = TypeVar("_Shape")


class Table(msgspec.Struct, frozen=True, forbid_unknown_fields=True, rename="kebab"):
    """The base of a file's tables: keys are spelled as flags are, and a misspelt one is refused."""


def find_settings(given: str | None, variable: str, name: str) -> str:
    """The option, the variable, the user's file of that name, or else the system's."""
    if given := given or os.environ.get(variable):
        return os.path.abspath(given)
    import platformdirs  # slow to import

    places = [str(platformdirs.user_config_path("blockhaul") / name), f"{SYSTEM_FOLDER}/{name}"]
    if found := next(filter(os.path.lexists, places), None):
        return found
    raise UsageError(f"there is no {' and no '.join(places)}; write one, or give --config FILE")


def read_word(path: str | os.PathLike[str], what: str) -> str:
    """A token or a key. A path that cannot be read is not repeated, since it may be the secret."""
    try:
        with open(path, "rb") as file:
            word = file.read(4096).decode("utf-8-sig", errors="replace").strip()
    except OSError as error:
        raise UsageError(f"cannot read the {what} file: {error.strerror}; check the path") from None
    if not re.fullmatch("[!-~]{1,1024}", word):
        problem = "holds more than one word of ASCII" if word else "is empty"
        raise UsageError(f"{path_text(path)} {problem}; put the {what} alone in it")
    return word


def read_settings(path: str | os.PathLike[str], shape: type[_Shape], most_mib: int = 1) -> _Shape:
    document, _ = read_toml(path, most_mib)
    try:
        return shaped(document, shape)
    except UsageError as error:
        raise UsageError(f"{path_text(path)}: {error}; correct that") from None


def read_toml(
    path: str | os.PathLike[str], most_mib: int = 1
) -> tuple[dict[str, Any], os.stat_result]:
    """With the status of the very file that was read, for those who check who can write it."""
    import tomllib  # noqa: TID251 (slow to import)

    label = path_text(path)
    try:
        with open(path, "rb") as file:
            content, status = file.read(most_mib * _MIB + 1), os.fstat(file.fileno())
        if len(content) > most_mib * _MIB:
            raise UsageError(f"{label} is larger than {most_mib} MiB; check the path")
        return tomllib.loads(content.decode("utf-8-sig")), status
    except OSError as error:
        raise UsageError(f"cannot read {label}: {error.strerror}; check the path") from None
    except UnicodeDecodeError:
        raise UsageError(f"{label} is not UTF-8 text; save it as that") from None
    except (ValueError, RecursionError) as error:
        step = (
            _stray_character(content, str(error)) or 'text and sizes need quotes, as in size = "1G"'
        )
        raise UsageError(f"{label} is not valid TOML: {error}; {step}") from None


def _stray_character(content: bytes, problem: str) -> str | None:
    """A no-break space, a curly quote or a lone CR looks right in an editor."""
    if place := re.search(r"at line (\d+), column (\d+)", problem):
        line = content.decode("utf-8-sig").replace("\r\n", "\n").split("\n")[int(place[1]) - 1]
        if (found := line[int(place[2]) - 1 :][:1]) == "\r":
            return "its lines end in CR alone, so save it with LF or CRLF"
        if not found.isascii():
            return f"U+{ord(found):04X} is there, so type a plain space or quote, or quote the text"
    return None


def shaped(table: object, shape: type[_Shape], place: str = "") -> _Shape:
    """msgspec does not say under which key of a dict it failed: shape such entries one by one."""
    try:
        return msgspec.convert(table, shape)
    except msgspec.ValidationError as error:
        problem, _, inner = str(error).partition(" - at `$")
        for theirs, ours in _WORDING.items():
            problem = problem.replace(theirs, ours)
        place = (place + inner.rstrip("`")).strip(".")
        if unknown := re.fullmatch("there is an unknown key `(.{1,80})`", problem):
            problem += _likely_key(unknown[1], shape, inner.rstrip("`"))
        problem = f"at {place or 'the top'}, {problem[0].lower()}{problem[1:]}"
        raise UsageError(f"{repr(problem)[1:-1]:.300}") from None


def _likely_key(key: str, shape: type, place: str) -> str:
    """It may lie in a table: a policy has `limits.upload` where a spoke has `limit-upload`."""
    import difflib  # only for a refusal

    above = re.sub(r"\[.*?\]", "", place).strip(".")
    above += "." * bool(above)
    every = _dotted_keys(msgspec.inspect.type_info(shape))
    known = [each.removeprefix(above) for each in every if each.startswith(above)]
    word = key.lower().replace("_", "-").removeprefix(above.replace(".", "-"))
    close = difflib.get_close_matches(word, known, 1)
    return f" (did you mean `{close[0]}`?)" if close else ""


def _dotted_keys(shape: msgspec.inspect.Type) -> Iterator[str]:
    match shape:
        case msgspec.inspect.StructType(fields=fields):
            for field in fields:
                yield (key := field.encode_name)
                yield from (f"{key}.{inner}" for inner in _dotted_keys(field.type))
        case msgspec.inspect.UnionType(types=types):
            for each in types:
                yield from _dotted_keys(each)
        case msgspec.inspect.Metadata(type=inner) | msgspec.inspect.CollectionType(item_type=inner):
            yield from _dotted_keys(inner)


@contextlib.contextmanager
def at_key(place: str) -> Iterator[None]:
    """A refusal within it says where in the file it is."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from None


def parsed(key: str, parse: Callable[[str], _Shape], text: object) -> _Shape:
    with at_key(key):
        return parse(str(text))


def parsed_duration(key: str, text: str, least: float, most: float = 366 * 86400) -> float:
    if not least <= (seconds := parsed(key, parse_duration, text)) <= most:
        raise UsageError(f"{key} must be from {least:g}s to {most / 86400:g}d, not {text}")
    return seconds
