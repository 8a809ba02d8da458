"""All that is opened and checked before a gateway says that it serves. Its processes inherit it."""

import contextlib
import functools
import os
import resource
import socket
import ssl
import stat
from collections.abc import Callable
from typing import TYPE_CHECKING

from blockhaul.gateway.access_log import AccessLog
from blockhaul.gateway.directory import DirectoryBackend
from blockhaul.gateway.ledger import Ledger
from blockhaul.gateway.settings import Address, File, GatewaySettings
from blockhaul.gateway.tenants import read_tenants
from blockhaul.gateway.watched import Watched
from blockhaul.runtime.addresses import address_text, is_loopback
from blockhaul.runtime.errors import StoreError, UsageError
from blockhaul.runtime.text import path_text
from blockhaul.stores.location import DEFAULT_TIMEOUT, open_store
from blockhaul.stores.probe import probe

if TYPE_CHECKING:
    from blockhaul.gateway.bucket import BucketBackend

_BACKLOG = 4096
_LOOPBACK = ("127.0.0.1", 0)
_FILES_FOR_A_CONNECTION = 4
_OTHER_FILES = 256


class Setup:
    """`stack` closes what it opens."""

    def __init__(
        self, settings: GatewaySettings, say: Callable[[str], None], stack: contextlib.ExitStack
    ) -> None:
        self.settings = settings
        self.say = say
        self.tenants = Watched(functools.partial(read_tenants, settings.tenants))
        if os.stat(settings.tenants).st_mode & (stat.S_IROTH | stat.S_IWOTH):
            label = path_text(settings.tenants)
            say(f"warning: {label} is open to every user of this machine; `chmod o= {label}`")
        self.tls = Watched(functools.partial(_read_certificate, settings))
        _allow_files(settings.max_connections)
        anywhere = bool(settings.tls_cert or settings.insecure)
        self.listener = stack.enter_context(_listen(settings.listen, anywhere=anywhere))
        self.metrics_listener = None
        if settings.metrics_listen:
            self.metrics_listener = stack.enter_context(_listen(settings.metrics_listen))
        _examine_store(settings.store, say)
        self.access_log = AccessLog(settings.access_log)
        self.ledger = stack.enter_context(contextlib.closing(Ledger()))
        count = settings.processes if settings.processes > 1 else 0
        self.private_listeners = [stack.enter_context(_listen(_LOOPBACK)) for _ in range(count)]

    @property
    def endpoint(self) -> str:
        return _url("https" if self.settings.tls_cert else "http", self.listener)

    @property
    def metrics_endpoint(self) -> str | None:
        return _url("http", self.metrics_listener) if self.metrics_listener else None

    def siblings_of(self, process: int) -> list[str]:
        others = (each for number, each in enumerate(self.private_listeners) if number != process)
        return [_url("http", each) for each in others]

    def files_are_current(self) -> bool:
        return self.tenants.is_current and self.tls.is_current


def open_backend(location: File) -> "DirectoryBackend | BucketBackend":
    if os.fspath(location).lower().startswith("s3://"):
        from blockhaul.gateway.bucket import BucketBackend  # botocore is slow to import

        return BucketBackend(os.fspath(location), timeout=DEFAULT_TIMEOUT)
    return DirectoryBackend(open_store(location).location)  # which refuses other schemes


def _examine_store(location: File, say: Callable[[str], None]) -> None:
    with contextlib.closing(open_backend(location)) as store:
        if not store.lists_in_order:
            raise UsageError(f"{store.location} does not list in order; use another bucket")
        try:
            takes_conditions = probe(store)
        except StoreError as error:
            if not isinstance(store, DirectoryBackend):
                raise
            say(f"warning: {error}")  # a full disk must not stand in the way of a restore or prune
            return
        if not takes_conditions:
            raise StoreError(
                f"{store.location} ignores put-if-absent, so the gateway could not keep an "
                "append-only tenant from overwriting; use another store"
            )


def _read_certificate(
    settings: GatewaySettings, will_read: Callable[[File], None]
) -> ssl.SSLContext | None:
    if not (settings.tls_cert and settings.tls_key):
        return None
    will_read(settings.tls_cert)
    will_read(settings.tls_key)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    try:
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")  # never prompts
    except OSError as error:
        cause = "they are not a pair" if isinstance(error, ssl.SSLError) else error.strerror
        raise UsageError(
            f"cannot load {path_text(settings.tls_cert)} and {path_text(settings.tls_key)}: "
            f"{cause}; give a certificate and its key as PEM files, with no password"
        ) from None
    return context


def _allow_files(connections: int) -> None:
    needed = connections * _FILES_FOR_A_CONNECTION + _OTHER_FILES
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < needed:
        raise UsageError(
            f"{connections} connections need {needed} open files, and the limit is {hard}; "
            "raise it, or lower --max-connections"
        )
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, needed), hard))


def _listen(address: Address, *, anywhere: bool = True) -> socket.socket:
    try:
        family, *_, resolved = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
        if not (anywhere or is_loopback(str(resolved[0]))):
            raise UsageError(
                f"{resolved[0]} is not loopback, and without TLS a request can be altered or "
                "replayed on its way; give --tls-cert and --tls-key, or --insecure"
            )
        both = resolved[0] == "::" and socket.has_dualstack_ipv6()
        listener = socket.create_server(
            resolved, family=family, backlog=_BACKLOG, dualstack_ipv6=both
        )
    except (OSError, ValueError, OverflowError) as error:
        cause = str(getattr(error, "strerror", "") or error).partition(" (while")[0]
        raise UsageError(
            f"cannot listen on port {address[1]} of {address[0]}: {cause}; choose another address"
        ) from None
    listener.setblocking(False)
    return listener


def _url(scheme: str, listener: socket.socket) -> str:
    return f"{scheme}://{address_text(listener.getsockname()[:2])}"
