"""What the driver and its child say to each other, as lines of JSON.

The child's stdin brings the `Settings`, and then one byte for each order, with a socket of its own
and perhaps a volume's descriptor. The order comes on that socket, and events go back until `Done`
or `Failed`. If the driver's end closes first, the order is cancelled.
"""

from datetime import datetime
from typing import Literal

import msgspec

METADATA = "cinder-metadata.json"


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    location: str
    environment: dict[str, str] = {}
    password: str | None = None
    key_file: str
    may_generate_key: bool = False
    notes: str  # a directory, in which the prunes that are due outlast a restart
    cpus: float
    memory: int
    jobs: int
    limits: dict[str, float] = {}
    compression: Literal["auto", "off"] | int = "auto"
    retry_for: float

    def __repr__(self) -> str:
        return f"Settings(location={self.location!r})"  # the rest has secrets


class Place(msgspec.Struct, frozen=True):
    """Where a backup is kept."""

    repository: str  # below the location
    name: str  # that no other backup has
    snapshot: str | None = None


class RbdImage(msgspec.Struct, frozen=True):
    conf: str
    user: str
    pool: str
    name: str
    snapshot: str | None = None
    base: str | None = None  # a snapshot no older than that, which stays for the next backup


class Check(msgspec.Struct, frozen=True, tag=True):
    may_create: bool


class BackUp(msgspec.Struct, frozen=True, tag=True, kw_only=True):
    place: Place
    volume_id: str
    image: RbdImage | None = None  # or else the descriptor is read
    parent: str | None = None  # its name
    tags: list[str] = []
    metadata: str | None = None
    taken: datetime | None = None  # if it is not now
    verify: bool = False


class Describe(msgspec.Struct, frozen=True, tag=True):
    place: Place


class Restore(msgspec.Struct, frozen=True, tag=True, kw_only=True):
    place: Place
    image: RbdImage | None = None  # or else the descriptor is written
    is_blank: bool  # it holds nothing, so what is zero need not be written
    extra_size: int  # by how much a file is to be longer than the backup
    least_size: int  # of a file; the backup of a snapshot may be shorter than its row says


class Discard(msgspec.Struct, frozen=True, tag=True):
    place: Place
    spare_others: bool = False  # of its name, and forget only the place's own snapshot


class Advanced(msgspec.Struct, frozen=True, tag=True):
    done: int
    total: int


class Done(msgspec.Struct, frozen=True, tag=True):
    summary: str = ""
    snapshot: str | None = None
    metadata: str | None = None


class Failed(msgspec.Struct, frozen=True, tag=True):
    reason: str


Order = Check | BackUp | Describe | Restore | Discard
Event = Advanced | Done | Failed


def line(message: Settings | Order | Event) -> bytes:
    return msgspec.json.encode(message) + b"\n"
