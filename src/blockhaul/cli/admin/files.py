"""The TOML files of policies and of jobs."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import msgspec

from blockhaul.fleet.records import MOST_AT_ONCE
from blockhaul.runtime.errors import UsageError
from blockhaul.runtime.settings_file import read_toml, shaped

_Shape = TypeVar("_Shape", bound=msgspec.Struct)


def read_tables(path: str, name: str, shape: type[_Shape]) -> list[_Shape]:
    """The file's `[[name]]` tables. One with none is refused, lest it mean "delete them all"."""
    document, _ = read_toml(path)
    tables = document.pop(name, [])
    if document:
        raise UsageError(
            f"{path}: `{next(iter(document)):.80}` stands outside any [[{name}]]; "
            f"move it below one, and write a table of it as [{name}.TABLE]"
        )
    if not (isinstance(tables, list) and tables and all(isinstance(t, dict) for t in tables)):
        raise UsageError(f"{path} has no [[{name}]] table; begin each with that, in two brackets")
    if len(tables) > MOST_AT_ONCE:
        raise UsageError(f"{path} has over {MOST_AT_ONCE:,} [[{name}]] tables; split it")
    return [_shaped(path, name, number, table, shape) for number, table in enumerate(tables, 1)]


def _shaped(
    path: str, name: str, number: int, table: dict[str, Any], shape: type[_Shape]
) -> _Shape:
    # Files spell keys as flags do, also where the API has an underscore.
    in_api = {field.replace("_", "-"): field for field in shape.__struct_encode_fields__}
    try:
        return shaped({in_api.get(key, key): value for key, value in table.items()}, shape)
    except UsageError as error:
        which = f"{table['name']!r:.80}" if "name" in table else f"number {number}"
        problem = str(error).removeprefix("at the top, ")
        raise UsageError(f"{path}: {name} {which}: {problem}; correct that") from None


def toml_lines(name: str, table: msgspec.Struct) -> Iterator[str]:
    """What `read_tables` reads back as the same. Keys that have their default are left out."""
    yield f"[[{name}]]"
    for key, value in _set_keys(table).items():
        yield f"{key} = {_toml(value)}"


def _set_keys(table: msgspec.Struct) -> dict[str, object]:
    values = ((field, getattr(table, field.name)) for field in msgspec.structs.fields(table))
    return {field.encode_name: value for field, value in values if value not in (field.default, {})}


def _toml(value: object) -> str:
    match value:
        case msgspec.Struct():
            return _toml(_set_keys(value))
        case Mapping():
            pairs = ", ".join(f"{_key(key)} = {_toml(each)}" for key, each in value.items())
            return f"{{ {pairs} }}" if pairs else "{}"
        case tuple():
            return f"[{', '.join(map(_toml, value))}]"
    spelled = json.dumps(value, ensure_ascii=False)
    return "".join(c if c.isprintable() else f"\\U{ord(c):08X}" for c in spelled)


def _key(key: str) -> str:
    return key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else _toml(key)
