"""A made-up value for any of our result types, with something in every list and mapping."""

import dataclasses
import types
import typing
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, date, datetime
from pathlib import Path
from uuid import UUID

import msgspec

import blockhaul
from tests.support.volumes import SparseVolume

_PLAIN = {
    type(None): None,
    bool: True,
    int: 1,
    float: 0.5,
    str: "*",  # which then stands for any key of a mapping
    bytes: b"*",
    Path: Path("*"),
    date: date(2026, 3, 1),
    datetime: datetime(2026, 3, 1, tzinfo=UTC),
    blockhaul.BlockhaulError: blockhaul.BlockhaulError("*"),
    blockhaul.Disk: blockhaul.VolumeDisk(SparseVolume(4096), UUID(int=1)),
    blockhaul.LiveRestore: types.SimpleNamespace(target="*", ended_earlier=True, is_done=True),
}
_PUBLIC = {name: getattr(blockhaul, name) for name in blockhaul.__all__}


def specimen(kind, depth):
    """Of what may be None, only the outer `depth` levels have a value.

    One of a set of words is a text that lists them all.
    """
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Annotated:
        return specimen(parts[0], depth)
    if origin in (typing.Union, types.UnionType):
        if type(None) not in parts:
            return specimen(parts[depth % len(parts)], depth)
        return specimen(parts[0], depth - 1) if depth else None
    if origin is typing.Literal:
        return "|".join(map(repr, parts))
    if origin in (dict, Mapping):
        return {b"*" if parts[0] is bytes else "*": specimen(parts[1], depth)}
    if kind == tuple[blockhaul.Decision, ...]:
        kept = specimen(blockhaul.Decision, depth)
        return kept, dataclasses.replace(kept, reasons=())
    if origin in (list, tuple, Sequence, Iterator):
        return (tuple if origin is tuple else list)([specimen(parts[0], depth)])
    if kind in _PLAIN:
        return _PLAIN[kind]
    if issubclass(origin or kind, msgspec.Struct):
        fields = {field.name: field.type for field in msgspec.structs.fields(kind)}
    else:
        assert dataclasses.is_dataclass(kind) or issubclass(kind, tuple), kind
        fields = typing.get_type_hints(kind)
    return kind(**{name: specimen(each, depth) for name, each in fields.items()})


def returned_by(function, depth):
    return specimen(typing.get_type_hints(function, localns=_PUBLIC)["return"], depth)
