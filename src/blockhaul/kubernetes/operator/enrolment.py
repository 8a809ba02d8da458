"""The operator as a hub's spoke: its file, and its connection."""

import logging
import os
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Annotated

from msgspec import Meta

from blockhaul.fleet import protocol
from blockhaul.fleet.spoke import link
from blockhaul.fleet.spoke.core import Spoke
from blockhaul.fleet.spoke.engine import Engine
from blockhaul.fleet.spoke.file import HubKeys
from blockhaul.fleet.spoke.journal import Journal
from blockhaul.runtime.errors import UsageError
from blockhaul.runtime.settings_file import Table, at_key, parsed_duration, read_settings, read_word
from blockhaul.runtime.text import path_text

_log = logging.getLogger(__name__)


class TargetTable(Table, frozen=True):
    match: str
    overwrite: bool = False


class SpokeFile(HubKeys, frozen=True, kw_only=True):
    namespaces: Annotated[tuple[str, ...], Meta(min_length=1)]
    """Patterns. The hub sees no other namespace."""
    targets: Annotated[tuple[TargetTable, ...], Meta(max_length=1000)] = ()
    credential_file: str = "credential"
    jobs: Annotated[int, Meta(ge=1, le=protocol.MOST_SLOTS)] = 8

    def covers(self, namespace: str) -> bool:
        return any(fnmatchcase(namespace, each) for each in self.namespaces)


@dataclass(frozen=True, repr=False)
class Enrolment:
    file: SpokeFile
    hubs: tuple[str, ...]
    timing: link.Timing
    token: str
    credential: str
    """The administrator makes it, so the operator has nothing to store and needs no Secret."""
    ca_file: str | None


def read_enrolment(path: str) -> Enrolment:
    file, folder = read_settings(path, SpokeFile), os.path.dirname(path)
    with at_key(path_text(path)):
        hubs = file.checked_hubs()
        every = parsed_duration("discover-every", file.discover_every, 1)
    credential = read_word(os.path.join(folder, file.credential_file), "credential")
    if not re.fullmatch(r"[A-Za-z0-9_-]{32,200}", credential):
        raise UsageError("the spoke's credential is unfit; make one with `openssl rand -hex 32`")
    token = read_word(os.path.join(folder, file.token_file or "token"), "token")
    ca_file = file.ca_file and os.path.join(folder, file.ca_file)
    return Enrolment(file, hubs, link.Timing(discover_every=every), token, credential, ca_file)


async def serve_hub(enrolment: Enrolment, engine: Engine, name: str) -> None:
    """It returns if the hub shuts it out. The cluster's own Schedules do not depend on a hub."""
    timing = enrolment.timing
    try:
        async with link.open_session(enrolment.ca_file, enrolment.file.proxy) as session:
            hub = link.HubLink(session, enrolment.hubs, enrolment.credential, timing)
            try:
                await hub.enrol(enrolment.token, name)
            except link.ShutOutError as error:  # the token may be old, and the credential good
                _log.warning("%s", error)
            await Spoke(hub, engine, Journal(), timing).run()
    except (link.ShutOutError, UsageError) as error:
        _log.error("the operator goes on without its hub: %s", error)
