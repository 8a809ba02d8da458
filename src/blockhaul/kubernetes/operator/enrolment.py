"""The operator as a hub's spoke: its file, and its connection."""

import logging
import os
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Annotated

from msgspec import Meta, field

from blockhaul.fleet import protocol
from blockhaul.fleet.spoke import link
from blockhaul.fleet.spoke.core import Spoke
from blockhaul.fleet.spoke.engine import Engine
from blockhaul.fleet.spoke.journal import Journal
from blockhaul.runtime.errors import UsageError
from blockhaul.runtime.settings_file import Table, read_settings
from blockhaul.runtime.text import path_text

_log = logging.getLogger(__name__)


class SpokeFile(Table, frozen=True):
    hub: str
    namespaces: Annotated[tuple[str, ...], Meta(min_length=1)]
    """Patterns. The hub sees no other namespace."""
    restore_to: tuple[str, ...] = ()
    overwrite: bool = False
    token_file: str = "token"
    credential_file: str = "credential"
    ca_file: str | None = None
    insecure: bool = False
    labels: protocol.Labels = field(default_factory=dict)
    slots: Annotated[int, Meta(ge=1, le=protocol.MOST_SLOTS)] = 8
    discover_every: Annotated[float, Meta(ge=0.1, le=86400)] = 300

    def covers(self, namespace: str) -> bool:
        return any(fnmatchcase(namespace, each) for each in self.namespaces)


@dataclass(frozen=True, repr=False)
class Enrolment:
    file: SpokeFile
    token: str
    credential: str
    """The administrator makes it, so the operator has nothing to store and needs no Secret."""
    ca_file: str | None


def read_enrolment(path: str) -> Enrolment:
    file, folder = read_settings(path, SpokeFile), os.path.dirname(path)
    link.check_hub_url(file.hub, insecure=file.insecure)
    credential = _read_word(os.path.join(folder, file.credential_file))
    if not re.fullmatch(r"[A-Za-z0-9_-]{32,200}", credential):
        raise UsageError("the spoke's credential is unfit; make one with `openssl rand -hex 32`")
    token = _read_word(os.path.join(folder, file.token_file))
    return Enrolment(file, token, credential, file.ca_file and os.path.join(folder, file.ca_file))


async def serve_hub(enrolment: Enrolment, engine: Engine, name: str) -> None:
    """It returns if the hub shuts it out. The cluster's own Schedules do not depend on a hub."""
    timing = link.Timing(discover_every=enrolment.file.discover_every)
    try:
        async with link.open_session(enrolment.ca_file) as session:
            hub = link.HubLink(session, [enrolment.file.hub], enrolment.credential, timing, _say)
            try:
                await hub.enrol(enrolment.token, name)
            except link.ShutOutError as error:  # the token may be old, and the credential good
                _say(f"warning: {error}")
            await Spoke(hub, engine, Journal(), timing, _say).run()
    except (link.ShutOutError, UsageError) as error:
        _log.error("the operator goes on without its hub: %s", error)


def _say(message: str) -> None:
    level = logging.WARNING if message.startswith("warning: ") else logging.INFO
    _log.log(level, "spoke: %s", message.removeprefix("warning: "))


def _read_word(path: str) -> str:
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            word = file.read(1024).strip()
    except OSError as error:
        raise UsageError(
            f"cannot read {path_text(path)}: {error.strerror}; add it to the spoke's Secret"
        ) from None
    if not re.fullmatch("[!-~]+", word):
        raise UsageError(f"{path_text(path)} must hold one word and nothing else; correct it")
    return word
