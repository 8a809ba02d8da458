"""All that is opened and checked before a gateway says that it serves. Its processes inherit it."""

import contextlib
import functools
import logging
import os
import socket
import stat

from blockhaul.gateway.access_log import AccessLog
from blockhaul.gateway.ledger import Ledger
from blockhaul.gateway.opening import examine_store
from blockhaul.gateway.settings import GatewaySettings
from blockhaul.gateway.tenants import read_tenants
from blockhaul.runtime.addresses import (
    HostAndPort,
    allow_connections,
    bind,
    is_loopback,
    url_of,
)
from blockhaul.runtime.errors import UsageError
from blockhaul.runtime.text import path_text
from blockhaul.runtime.tls import watched_certificate
from blockhaul.runtime.watched import Watched

_LOOPBACK = ("127.0.0.1", 0)
_FILES_FOR_A_CONNECTION = 4
_OTHER_FILES = 256
_log = logging.getLogger(__name__)


class Setup:
    """`stack` closes what it opens."""

    def __init__(self, settings: GatewaySettings, stack: contextlib.ExitStack) -> None:
        self.settings = settings
        self.tenants = Watched("the tenants", functools.partial(read_tenants, settings.tenants))
        if os.stat(settings.tenants).st_mode & (stat.S_IROTH | stat.S_IWOTH):
            label = path_text(settings.tenants)
            _log.warning("%s is open to every user of this machine; `chmod o= %s`", label, label)
        self.tls = None
        if settings.tls_cert and settings.tls_key:
            self.tls = watched_certificate(settings.tls_cert, settings.tls_key)
        elif not (settings.insecure or is_loopback(host := settings.listen[0])):
            raise UsageError(
                f"{host} is not loopback, and without TLS a request can be altered or replayed on "
                "its way; give --tls-cert and --tls-key, or --insecure"
            )
        self.watched = [each for each in (self.tenants, self.tls) if each]
        _allow_files(settings.max_connections)
        self.listener = stack.enter_context(_listen(settings.listen))
        self.metrics_listener = None
        if settings.metrics_listen:
            self.metrics_listener = stack.enter_context(_listen(settings.metrics_listen))
        examine_store(settings.store)
        self.access_log = AccessLog(settings.access_log)
        self.ledger = stack.enter_context(contextlib.closing(Ledger()))
        count = settings.processes if settings.processes > 1 else 0
        self.private_listeners = [stack.enter_context(_listen(_LOOPBACK)) for _ in range(count)]

    @property
    def endpoint(self) -> str:
        return url_of(self.listener, secure=bool(self.tls))

    @property
    def metrics_endpoint(self) -> str | None:
        return url_of(self.metrics_listener) if self.metrics_listener else None

    def siblings_of(self, process: int) -> list[str]:
        others = (each for number, each in enumerate(self.private_listeners) if number != process)
        return [url_of(each) for each in others]

    def files_are_current(self) -> bool:
        return all(each.is_current for each in self.watched)


def _allow_files(connections: int) -> None:
    needed = connections * _FILES_FOR_A_CONNECTION + _OTHER_FILES
    if (most := allow_connections()) < needed:
        raise UsageError(
            f"{connections} connections need {needed} open files, and the limit is {most}; "
            "raise it, or lower --max-connections"
        )


def _listen(address: HostAndPort) -> socket.socket:
    listener = bind(address, dual_stack=True)
    listener.setblocking(False)
    return listener
