"""A real spoke's life: its state directory, its enrolment, and then its jobs."""

import contextlib
import fcntl
import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import aiohttp
import msgspec

from blockhaul.fleet.spoke.core import Spoke
from blockhaul.fleet.spoke.journal import DirectoryJournal, write_durably
from blockhaul.fleet.spoke.link import HubLink, Say, new_credential, open_session
from blockhaul.fleet.spoke.real import RealEngine
from blockhaul.fleet.spoke.settings import Settings
from blockhaul.runtime.addresses import address_text
from blockhaul.runtime.diskio import sync_directory
from blockhaul.runtime.errors import BlockhaulError, UsageError
from blockhaul.runtime.text import host_name, path_text

if TYPE_CHECKING:
    from blockhaul.fleet.spoke.metrics import SpokeMetrics

TOKEN_VARIABLE = "BLOCKHAUL_ENROL_TOKEN"
_IDENTITY = "identity.json"
_ENROLLING = "enrolling.json"


class Identity(msgspec.Struct, frozen=True):
    credential: str
    token_digest: str
    """A token that is left lying after its use is passed over."""
    name: str = ""


async def serve(settings: Settings, token_file: str | None, say: Say) -> None:
    """Until it is cancelled, or the hub shuts it out."""
    async with open_session(settings.ca_file, settings.file.proxy) as session:
        with _state_directory(Path(settings.state)) as state, _metrics(settings, say) as metrics:
            identity = await _enrolled(settings, session, token_file, say)
            link = HubLink(session, settings.hubs, identity.credential, settings.timing, say)
            engine = RealEngine(settings, identity.name, say, metrics.meters if metrics else ())
            journal = DirectoryJournal(state / "jobs", say)
            say(f"spoke {identity.name} is connecting to {', '.join(settings.hubs)}")
            spoke = Spoke(link, engine, journal, settings.timing, say)
            if metrics:
                metrics.spoke = spoke
            await spoke.run()


@contextlib.contextmanager
def _metrics(settings: Settings, say: Say) -> Iterator["SpokeMetrics | None"]:
    if settings.metrics_listen is None:
        yield None
        return
    from blockhaul.fleet.spoke.metrics import SpokeMetrics  # slow to import

    metrics, (host, port) = SpokeMetrics(), settings.metrics_listen
    with metrics.serve(port, host) as port:
        say(f"serving metrics at http://{address_text((host, port))}/metrics")
        yield metrics


def name_of(settings: Settings) -> str:
    """The one that it is enrolled under, or else will ask for."""
    identity = _read_identity(Path(settings.state, _IDENTITY))
    return identity.name if identity else settings.file.name or host_name()


async def _enrolled(
    settings: Settings, session: aiohttp.ClientSession, token_file: str | None, say: Say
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
    link = HubLink(session, settings.hubs, pending.credential, settings.timing, say)
    enrolled = await link.enrol(token, settings.file.name or host_name())
    identity = Identity(pending.credential, digest, enrolled.name)
    _write_identity(state / _IDENTITY, identity)
    (state / _ENROLLING).unlink()
    say(f"enrolled as {identity.name}; the token is used up, and can be deleted")
    return identity


def _read_token(path: str | None, *, is_needed: bool) -> str:
    token, origin = os.environ.pop(TOKEN_VARIABLE, "").strip(), TOKEN_VARIABLE  # not for commands
    if path and (is_needed or os.path.lexists(path)) and not token:
        origin = path_text(path)
        try:
            with open(path, "rb") as file:
                token = file.read(4096).decode("utf-8-sig", errors="replace").strip()
        except OSError as error:
            # The path is not repeated, since it may be the token itself.
            problem = f"cannot read the token file: {error.strerror}; check the path"
            raise UsageError(problem) from None
    if is_needed and not token:
        raise UsageError(
            "this spoke is not enrolled; get a one-time token from `blockhaul fleet enrol`, and "
            f"give it in {TOKEN_VARIABLE} or with --token-file"
        )
    if token and not re.fullmatch(r"[!-~]{1,1024}", token):
        raise UsageError(f"{origin} holds more than one word of ASCII; put only the token there")
    return token


def _read_identity(path: Path) -> Identity | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Identity)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}; run as its owner") from None
    except ValueError:
        raise UsageError(f"{path} is damaged; remove it, and enrol with a new token") from None


def _write_identity(path: Path, identity: Identity) -> None:
    try:
        write_durably(path, msgspec.json.encode(identity))
    except OSError as error:
        raise BlockhaulError(
            f"cannot write {path}: {error.strerror}; mend that, and start again"
        ) from None


@contextlib.contextmanager
def _state_directory(state: Path) -> Iterator[Path]:
    try:
        state.mkdir(0o700, parents=True, exist_ok=True)
        (state / "jobs").mkdir(0o700, exist_ok=True)
        sync_directory(state.parent)
        sync_directory(state)
        lock = os.open(state / "lock", os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise UsageError(
            f"cannot use the state directory {path_text(state)}: {error.strerror}; "
            "set `state` in the spoke's file to one that this user can write"
        ) from None
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BlockhaulError(
                f"another spoke is running on {path_text(state)}; stop it, or give each its own "
                "`state`"
            ) from None
        yield state
    finally:
        os.close(lock)
