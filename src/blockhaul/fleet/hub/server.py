"""One replica, from its start to its end."""

import asyncio
import asyncio.sslproto
import contextlib
import dataclasses
import gc
import signal
import socket
import ssl
from collections.abc import Callable

from aiohttp import web

from blockhaul.fleet.hub import exchange, opening, replicas, tokens
from blockhaul.fleet.hub.admin_api import AdminApi
from blockhaul.fleet.hub.database import Database
from blockhaul.fleet.hub.lanes import Lane
from blockhaul.fleet.hub.pages import Pages
from blockhaul.fleet.hub.refusals import UnavailableError
from blockhaul.fleet.hub.settings import Settings
from blockhaul.fleet.hub.spoke_api import SpokeApi
from blockhaul.fleet.hub.upkeep import Upkeep
from blockhaul.fleet.hub.workflows import Workflows
from blockhaul.fleet.protocol import MOST_BODY_BYTES
from blockhaul.runtime.addresses import BACKLOG, allow_connections, bind, url_of
from blockhaul.runtime.tls import watched_certificate
from blockhaul.runtime.watched import REFRESH_EVERY, Watched

_SECONDS_TO_STOP = 5

Announce = Callable[[str, str | None], None]
"""Is told the hub's URL, and the first admin token if this start made one."""


def serve(settings: Settings, announce: Announce) -> None:
    """Until SIGTERM or SIGINT. It takes over the process, which should exit afterwards."""
    certificate = watched_certificate(*settings.tls) if settings.tls else None
    allow_connections()  # one for each spoke
    with bind(settings.listen, dual_stack=True) as listener:
        if not settings.database:
            opening.keep_others_out(settings)
            # With one name for every start, DBOS resumes a lone hub's workflows by itself.
            settings = dataclasses.replace(settings, replica="only")
        with opening.explained(settings):
            database = opening.migrated(settings)
            database.write(replicas.beat)  # before it can own a workflow
            workflows = Workflows(database)
            workflows.launch()
        upkeep = Upkeep(database, workflows)
        asyncio.run(_serve(database, workflows, upkeep, listener, certificate, announce))


async def _serve(
    database: Database,
    workflows: Workflows,
    upkeep: Upkeep,
    listener: socket.socket,
    certificate: Watched[ssl.SSLContext] | None,
    announce: Announce,
) -> None:
    stopped, loop = asyncio.Event(), asyncio.get_running_loop()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stopped.set)
    reads = Lane(database, "reads", 3, most_waiting=1000)
    app = web.Application(
        middlewares=[exchange.refusing(database.metrics)], client_max_size=MOST_BODY_BYTES
    )
    app.add_routes(SpokeApi(database).routes())
    app.add_routes(AdminApi(database, workflows, reads).routes())
    app.add_routes(Pages(database, upkeep, reads).routes())
    runner = web.AppRunner(
        app,
        access_log=None,
        handler_cancellation=True,  # a poll that the spoke has dropped must take no job
        auto_decompress=False,
        keepalive_timeout=120,
        shutdown_timeout=_SECONDS_TO_STOP,
    )
    await runner.setup()
    database.wakeups.open()
    context = _renewing(certificate) if certificate else None
    await web.SockSite(runner, listener, ssl_context=context, backlog=BACKLOG).start()
    upkeep.start()
    if certificate:
        upkeep.every(REFRESH_EVERY, certificate.keep_current)
    gc.freeze()  # what was imported need not be walked again
    # The token is made last, so that a start that fails does not use it up unseen.
    announce(url_of(listener, secure=bool(certificate)), await reads.write(tokens.first_token))
    await stopped.wait()
    database.wakeups.close()
    await runner.cleanup()
    with contextlib.suppress(UnavailableError, TimeoutError):
        await asyncio.wait_for(reads.call(upkeep.stop), _SECONDS_TO_STOP)


def _renewing(certificate: Watched[ssl.SSLContext]) -> ssl.SSLContext:
    """asyncio keeps one context for good, so each handshake is given the newest."""

    def use_the_newest(connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
        connection.context = certificate.value

    context = certificate.value
    context.sni_callback = use_the_newest  # it is also called for a client that names no host
    # asyncio gives each connection a buffer of 256 KiB, and a hub has thousands.
    asyncio.sslproto.SSLProtocol.max_size = 16 << 10
    return context
