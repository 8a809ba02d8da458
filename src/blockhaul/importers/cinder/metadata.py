"""A backup's `_metadata` object. Nothing authenticates it, so all that it says is checked."""

import re
from datetime import UTC, datetime, timedelta
from typing import Annotated, NamedTuple, TypeVar

import msgspec

from blockhaul.importers.base import UnsupportedError
from blockhaul.runtime.errors import DamageError, ObjectMissingError
from blockhaul.stores.base import Store

MAX_CHUNK_SIZE = 4 << 30
_MAX_VOLUME_SIZE = 1 << 50
_SUFFIX = "_metadata"
_NUMBER = re.compile(r"-[0-9]{1,12}")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

_Id = Annotated[str, msgspec.Meta(min_length=1, max_length=255)]
_Record = TypeVar("_Record")


class Chunk(NamedTuple):
    name: str  # in the store
    offset: int
    length: int
    compression: str
    md5: str


class Backup(NamedTuple):
    name: str  # of its metadata
    id: str
    parent_id: str | None
    volume_id: str
    title: str | None
    time: int
    end: int  # of its last chunk


class _Object(msgspec.Struct, frozen=True, gc=False):
    offset: Annotated[int, msgspec.Meta(ge=0, le=_MAX_VOLUME_SIZE)]
    length: Annotated[int, msgspec.Meta(gt=0, le=_MAX_VOLUME_SIZE)]
    compression: _Id
    md5: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]


class _Version(msgspec.Struct, frozen=True):
    version: _Id


class _Metadata(msgspec.Struct, frozen=True):
    backup_id: _Id
    volume_id: _Id
    created_at: _Id
    objects: list[dict[str, _Object]]
    parent_id: str | None = None
    backup_name: str | None = None


def damaged(name: str, cause: str) -> DamageError:
    return DamageError(f"Cinder's {name} {cause}; put it back from a copy, or use another backup")


def is_metadata(name: str) -> bool:
    return name.endswith(_SUFFIX) and "backup" in name.rpartition("/")[2]


def read_metadata(store: Store, name: str) -> tuple[Backup, list[Chunk]]:
    """The chunks come in order, and do not overlap."""
    try:
        data = store.get(name)
    except ObjectMissingError:
        raise damaged(name, "is missing") from None
    if (version := _parse(data, _Version, name).version) != "1.0.0":
        raise UnsupportedError(
            f"Cinder's {name} has version {version!r}, not 1.0.0; look for a newer blockhaul"
        )
    record = _parse(data, _Metadata, name)
    chunks = [
        Chunk(_locate(name, key), item.offset, item.length, item.compression.lower(), item.md5)
        for entry in record.objects
        for key, item in entry.items()
    ]
    chunks.sort(key=lambda chunk: chunk.offset)
    end = 0
    for chunk in chunks:
        if chunk.offset < end:
            raise damaged(name, f"has chunks that overlap at byte {chunk.offset}")
        if chunk.offset > end and not record.parent_id:  # a full backup stores even zeros
            raise damaged(name, f"has no chunk for byte {end}")
        end = chunk.offset + chunk.length
    if not chunks and not record.parent_id:
        raise damaged(name, "lists no chunks")
    parent, time = record.parent_id or None, _nanoseconds(record.created_at, name)
    backup = Backup(name, record.backup_id, parent, record.volume_id, record.backup_name, time, end)
    return backup, chunks


def _parse(data: bytes, kind: type[_Record], name: str) -> _Record:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise damaged(name, f"is malformed ({error})") from None


def _locate(metadata: str, chunk: str) -> str:
    """Beside its metadata, wherever the container starts. So a name cannot lead elsewhere."""
    prefix = metadata.removesuffix(_SUFFIX)
    stem, leaf = prefix.rpartition("/")[2], chunk.rpartition("/")[2]
    if not leaf.startswith(stem) or not _NUMBER.fullmatch(leaf, len(stem)):
        raise damaged(metadata, f"lists {chunk[:200]!r}, which is not one of its chunks")
    return prefix + leaf[len(stem) :]


def _nanoseconds(text: str, name: str) -> int:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        moment = datetime.min
    if not 1970 <= moment.year < 2262:
        raise damaged(name, f"has the impossible time {text!r}")
    if moment.tzinfo is None:  # as older releases wrote it
        moment = moment.replace(tzinfo=UTC)
    return (moment - _EPOCH) // timedelta(microseconds=1) * 1000
