"""Who a spoke is to its hub. Its credential is durable before the hub hears of it."""

import hashlib
import logging
import os
import re
from pathlib import Path

import aiohttp
import msgspec

from blockhaul.fleet.spoke.journal import write_durably
from blockhaul.fleet.spoke.link import HubLink, new_credential
from blockhaul.fleet.spoke.settings import Settings
from blockhaul.runtime.errors import BlockhaulError, UsageError
from blockhaul.runtime.settings_file import read_word
from blockhaul.runtime.text import host_name

TOKEN_VARIABLE = "BLOCKHAUL_ENROL_TOKEN"
_IDENTITY = "identity.json"
_ENROLLING = "enrolling.json"
_log = logging.getLogger(__name__)


class Identity(msgspec.Struct, frozen=True):
    credential: str
    token_digest: str
    """A token that is left lying after its use is passed over."""
    name: str = ""


def name_of(settings: Settings) -> str:
    """The one that it is enrolled under, or else will ask for."""
    identity = _read_identity(Path(settings.state, _IDENTITY))
    return identity.name if identity else settings.file.name or host_name()


async def enrolled(
    settings: Settings, session: aiohttp.ClientSession, token_file: str | None
) -> Identity:
    state = Path(settings.state)
    current = _read_identity(state / _IDENTITY)
    token = _read_token(token_file or settings.token_file, is_needed=current is None)
    digest = hashlib.sha256(token.encode()).hexdigest()
    if current and (not token or digest == current.token_digest):
        return current
    # The old identity stays until the hub has taken the new one.
    pending = _read_identity(state / _ENROLLING)
    if pending is None or pending.token_digest != digest:
        pending = Identity(new_credential(), digest)
        _write_identity(state / _ENROLLING, pending)
    link = HubLink(session, settings.hubs, pending.credential, settings.timing)
    answer = await link.enrol(token, settings.file.name or host_name())
    identity = Identity(pending.credential, digest, answer.name)
    _write_identity(state / _IDENTITY, identity)
    (state / _ENROLLING).unlink()
    _log.info("enrolled as %s; the token is used up, and can be deleted", identity.name)
    return identity


def _read_token(path: str | None, *, is_needed: bool) -> str:
    token = os.environ.pop(TOKEN_VARIABLE, "").strip()  # not for commands
    # One that has been used may be deleted or emptied.
    if path and not token and (is_needed or (os.path.exists(path) and os.path.getsize(path))):
        token = read_word(path, "token")
    if is_needed and not token:
        raise UsageError(
            "this spoke is not enrolled; get a one-time token from `blockhaul fleet enrol`, and "
            f"give it in {TOKEN_VARIABLE} or with --token-file"
        )
    if token and not re.fullmatch(r"[!-~]{1,1024}", token):
        raise UsageError(f"{TOKEN_VARIABLE} is not one word of ASCII; put only the token there")
    return token


def _read_identity(path: Path) -> Identity | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Identity)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}; run as its owner") from None
    except (ValueError, RecursionError):
        raise UsageError(f"{path} is damaged; remove it, and enrol with a new token") from None


def _write_identity(path: Path, identity: Identity) -> None:
    try:
        write_durably(path, msgspec.json.encode(identity))
    except OSError as error:
        raise BlockhaulError(
            f"cannot write {path}: {error.strerror}; mend that, and start again"
        ) from None
