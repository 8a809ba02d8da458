"""The tables of the spoke's file, as they are spelled. `settings.py` says what they mean."""

import re
from typing import Annotated, Any

from msgspec import Meta, field

from blockhaul.fleet.address import checked_url, is_in_the_clear
from blockhaul.fleet.protocol import KINDS, MOST_SLOTS, Kind, Labels, Name
from blockhaul.runtime.errors import UsageError
from blockhaul.runtime.settings_file import Table

Word = Annotated[str, Meta(min_length=1, pattern=r"^[^\x00]*$")]
Prefix = Annotated[str, Meta(max_length=200, pattern=r"^[^\x00-\x1f\x7f]*$(?!\n)")]
_PROXY = r"(?a)https?://([\w.~%:!*+=-]+@)?([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?/?"
_MOST = Meta(max_length=1000)


class S3Table(Table, frozen=True):
    endpoint: Word | None = None
    region: Word | None = None
    profile: Word | None = None
    credentials_file: Word | None = None
    config_file: Word | None = None
    ca_bundle: Word | None = None
    addressing: Word | None = None


class RepositoryTable(Table, frozen=True):
    location: Word
    key_file: Word | None = None
    password_file: Word | None = None
    password_command: Word | None = None
    s3: S3Table = S3Table()
    timeout: Word = "30s"
    retry_for: Word | None = None
    rdma: Word = "auto"
    known_as: Name | None = None
    allow: tuple[Kind, ...] = KINDS
    least_grace: Word = "3d"
    keep_within: Word = "0"


class SourceTable(Table, frozen=True):
    match: Word | None = None
    command: Word | None = None
    name: Name | None = None
    labels: Labels = field(default_factory=dict)
    skip: tuple[Word, ...] = ()
    optional: bool = False
    follow_links: bool = False
    exclude: tuple[Word, ...] = ()
    one_file_system: bool = False


class TargetTable(Table, frozen=True):
    match: Word
    overwrite: bool = False
    follow_links: bool = False


class HubKeys(Table, frozen=True):
    """What the files of a machine and of a cluster have in common."""

    hub: Word | Annotated[tuple[Word, ...], Meta(min_length=1, max_length=32)]
    ca_file: Word | None = None
    insecure: bool = False
    proxy: Word | None = None
    token_file: Word | None = None
    labels: Labels = field(default_factory=dict)
    discover_every: Word = "5m"

    def checked_hubs(self) -> tuple[str, ...]:
        """The replicas' addresses. Raises UsageError unless these keys fit them."""
        hubs = tuple(map(checked_url, (self.hub,) if isinstance(self.hub, str) else self.hub))
        if any(map(is_in_the_clear, hubs)) and not self.insecure:
            raise UsageError(
                "over http://, anyone on the way could read the credential and give orders; write "
                "https://, or set insecure = true on a network that you trust"
            )
        if self.ca_file and not all(hub.startswith("https:") for hub in hubs):
            raise UsageError("there is a ca-file, and the hub has no TLS; write https://")
        if self.proxy and not re.fullmatch(_PROXY, self.proxy):
            raise UsageError("the proxy's address is wrong; write http://HOST:PORT")
        return hubs


class SpokeFile(HubKeys, frozen=True):
    name: Name | None = None
    name_prefix: Prefix | None = None
    state: Word | None = None
    jobs: Annotated[int, Meta(ge=1, le=MOST_SLOTS)] = 2
    cpus: float | None = None
    memory: Word | None = None
    background: bool = False
    limit_upload: Word = "off"
    limit_download: Word = "off"
    limit_read: Word = "off"
    limit_iops: Word | float = "off"
    stall_after: Word = "2h"
    metrics_listen: Word | int | None = None
    # These are shaped one by one, so that a refusal says which is wrong.
    repositories: Annotated[dict[Name, Any], _MOST] = field(default_factory=dict)
    commands: Annotated[dict[Name, Any], _MOST] = field(default_factory=dict)
    sources: Annotated[tuple[SourceTable, ...], _MOST] = ()
    targets: Annotated[tuple[TargetTable, ...], _MOST] = ()
