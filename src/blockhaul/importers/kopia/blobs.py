"""Finds Kopia's blobs in a store: flat in a bucket, or sharded into directories as `.f` files."""

from collections.abc import Iterator
from typing import Annotated

import msgspec

from blockhaul.importers.base import read_range
from blockhaul.importers.kopia.parsing import damaged, parse
from blockhaul.runtime.errors import NoRepositoryError, ObjectMissingError
from blockhaul.stores.base import Store

DESCRIPTION = "kopia.repository"

_Widths = Annotated[tuple[Annotated[int, msgspec.Meta(ge=0)], ...], msgspec.Meta(max_length=32)]


class _Override(msgspec.Struct, frozen=True):
    prefix: str = ""
    shards: _Widths | None = None


class _Sharding(msgspec.Struct, frozen=True):
    default: _Widths | None = None
    unsharded: int = msgspec.field(default=20, name="maxNonShardedLength")
    overrides: tuple[_Override, ...] | None = None

    def path(self, blob: str) -> str:
        directories = ""
        if len(blob) > self.unsharded:
            special = (o.shards for o in self.overrides or () if blob.startswith(o.prefix))
            widths = next(special, self.default)
            for width in filter(None, widths or ()):
                if len(blob) <= width:
                    break
                directories, blob = f"{directories}{blob[:width]}/", blob[width:]
        return f"{directories}{blob}.f"


class Blobs:
    def __init__(self, store: Store, sharding: _Sharding | None) -> None:
        self._store = store
        self._sharding = sharding

    def name(self, blob: str) -> str:
        return self._sharding.path(blob) if self._sharding else blob

    def sizes(self, letter: str) -> Iterator[tuple[str, int]]:
        """The blobs whose ids start with `letter`, which every sharding keeps in front."""
        for name, size, _ in self._store.list(letter):
            if not self._sharding:
                yield name, size
            elif name.endswith(".f"):
                yield name[:-2].replace("/", ""), size

    def read(self, blob: str, offset: int, length: int) -> memoryview:
        """Short where the blob ends."""
        try:
            return read_range(self._store, self.name(blob), offset, length)
        except ObjectMissingError:
            raise damaged(f"blob {self.name(blob)}", "it is missing") from None


def find_repository(store: Store) -> tuple[Blobs, bytes]:
    """Also returns the blob that describes the repository."""
    if (description := _get(store, DESCRIPTION)) is not None:
        return Blobs(store, None), description
    if (shards := _get(store, ".shards")) is not None:
        sharding = parse(shards, _Sharding, ".shards")
    else:  # either it is old, or a copy left the hidden file behind
        sharding = _Sharding((1, 3) if any(store.list("q/")) else (3, 3))
    if (description := _get(store, sharding.path(DESCRIPTION))) is not None:
        return Blobs(store, sharding), description
    raise NoRepositoryError(
        f"there is no Kopia repository at {store.location}; name the place that holds "
        f"{DESCRIPTION} (Velero's is PREFIX/kopia/NAMESPACE)"
    )


def _get(store: Store, name: str) -> bytes | None:
    try:
        return store.get(name)
    except ObjectMissingError:
        return None
