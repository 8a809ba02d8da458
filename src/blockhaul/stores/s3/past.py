"""A versioned bucket as it was at one moment. It lists only the versions of what is asked for."""

from collections.abc import Sequence
from typing import NoReturn

from blockhaul.runtime.buffers import Bytes
from blockhaul.runtime.errors import DeniedError, ObjectMissingError
from blockhaul.runtime.lru import Lru
from blockhaul.stores.base import ObjectInfo, Page, Placement, Retention, Version
from blockhaul.stores.s3.client import Client
from blockhaul.stores.s3.reading import S3Reader
from blockhaul.stores.s3.versions import history_page, versions_of

_KNOWN_VERSIONS = 50_000  # about 15 MiB


class PastStore(S3Reader):
    read_only = True
    lists_in_order = True

    def __init__(self, client: Client, root: str, moment: float) -> None:
        super().__init__(client, root)
        self._moment = moment
        self._known: Lru[str, str] = Lru(_KNOWN_VERSIONS)

    def list_page(self, prefix: str, token: str | None) -> Page:
        histories, token = history_page(self._client, self._root, prefix, token)
        found = ((name, self._choose(name, versions)) for name, versions in histories)
        return Page([ObjectInfo(name, then.size, then.time) for name, then in found if then], token)

    def token_after(self, name: str) -> str:
        return self._root + name

    def put(self, name: str, data: Bytes, *, if_absent: bool = False) -> None:
        self._refuse()

    def delete(self, name: str) -> None:
        self._refuse()

    def retain(self, name: str, version: str | None, retention: Retention) -> None:
        self._refuse()

    def check_placement(self, placement: Placement) -> str | None:
        self._refuse()

    def _version_query(self, name: str) -> dict[str, str]:
        if version := self._known.get(name):
            return {"versionId": version}
        if then := self._choose(name, versions_of(self._client, self._root + name)):
            return {"versionId": then.id}
        raise ObjectMissingError(f"{self.location}/{name} has no version from that time")

    def _choose(self, name: str, versions: Sequence[Version]) -> Version | None:
        then = next((version for version in versions if version.time <= self._moment), None)
        if then is None or then.is_marker:
            return None
        self._known.put(name, then.id)
        return then

    def _refuse(self) -> NoReturn:
        raise DeniedError(
            f"{self.location} is open as it was at an earlier time, for reading only; "
            "leave out --as-of to change it"
        )
