"""Finds the snapshots among Kopia's manifests. The latest word on each one counts."""

from collections.abc import Callable

import msgspec

from blockhaul.importers.kopia.compression import GZIP, decompress_as
from blockhaul.importers.kopia.contents import Contents, describe
from blockhaul.importers.kopia.directories import DirectoryEntry
from blockhaul.importers.kopia.objects import LARGEST_METADATA
from blockhaul.importers.kopia.parsing import nanoseconds, parse
from blockhaul.runtime.errors import DamageError


class _Source(msgspec.Struct, frozen=True):
    host: str = ""
    path: str = ""


class Manifest(msgspec.Struct, frozen=True, rename="camel"):
    source: _Source
    start_time: str
    root_entry: DirectoryEntry | None = None
    incomplete: str = ""
    description: str = ""
    tags: dict[str, str] | None = None


class _Record(msgspec.Struct, frozen=True):
    id: str
    modified: str
    labels: dict[str, str] | None = None
    deleted: bool = False
    data: msgspec.Raw = msgspec.Raw(b"null")


class _Records(msgspec.Struct, frozen=True):
    entries: list[_Record] | None = None


def read_manifests(
    contents: Contents, on_damage: Callable[[DamageError], None]
) -> dict[str, bytes]:
    """The JSON of each snapshot that was not deleted, by its id."""
    latest: dict[str, tuple[int, bool, bytes]] = {}
    for key in contents.index.manifests():
        what = f"manifest {describe(key)}"
        try:
            data = decompress_as(GZIP, contents.read_cached(key), LARGEST_METADATA, what)
            for record in parse(data, _Records, what).entries or ():
                # A deletion has no labels.
                if record.deleted or (record.labels or {}).get("type") == "snapshot":
                    word = nanoseconds(record.modified, what), record.deleted, bytes(record.data)
                    latest[record.id] = max(word, latest.get(record.id, word))
        except DamageError as error:
            on_damage(error)
    return {name: data for name, (_, deleted, data) in latest.items() if not deleted}
