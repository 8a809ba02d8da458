"""One replica, from its start to its end."""

import asyncio
import contextlib
import dataclasses
import fcntl
import gc
import os
import resource
import signal
import socket
from collections.abc import Callable, Iterator

import sqlalchemy as sa
from aiohttp import web

from blockhaul.fleet.hub import exchange, migrations, replicas, tokens
from blockhaul.fleet.hub.admin_api import AdminApi
from blockhaul.fleet.hub.database import FAULTS, Database
from blockhaul.fleet.hub.lanes import Lane
from blockhaul.fleet.hub.metrics import Metrics
from blockhaul.fleet.hub.pages import Pages
from blockhaul.fleet.hub.refusals import UnavailableError
from blockhaul.fleet.hub.settings import Settings
from blockhaul.fleet.hub.spoke_api import SpokeApi
from blockhaul.fleet.hub.tls import Certificate
from blockhaul.fleet.hub.upkeep import Upkeep
from blockhaul.fleet.hub.workflows import Workflows
from blockhaul.fleet.protocol import MOST_BODY_BYTES
from blockhaul.runtime.addresses import address_text
from blockhaul.runtime.errors import BlockhaulError, UsageError

_BACKLOG = 4096
_SECONDS_TO_STOP = 5

Announce = Callable[[str, str | None], None]
"""Is told the hub's URL, and the first admin token if this start made one."""


def serve(settings: Settings, announce: Announce) -> None:
    """Until SIGTERM or SIGINT. It takes over the process, which should exit afterwards."""
    certificate = Certificate(*settings.tls) if settings.tls else None
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # one for each spoke
    with _listener(settings) as listener:
        if not settings.database:
            _keep_others_out(settings)
            # With one name for every start, DBOS resumes a lone hub's workflows by itself.
            settings = dataclasses.replace(settings, replica="only")
        with _explained(settings):
            database = _migrated(settings)
            database.write(replicas.beat)  # before it can own a workflow
            workflows = Workflows(database)
            workflows.launch()
        upkeep = Upkeep(database, workflows)
        asyncio.run(_serve(database, workflows, upkeep, listener, certificate, announce))


def new_admin_token(settings: Settings) -> str | None:
    if not settings.database and not (settings.data / "hub.sqlite").exists():
        raise UsageError(f"there is no hub in {settings.data}; give its --data or --database")
    with _explained(settings):
        return _migrated(settings).write(tokens.spare_token)


async def _serve(
    database: Database,
    workflows: Workflows,
    upkeep: Upkeep,
    listener: socket.socket,
    certificate: Certificate | None,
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
    context = certificate.context if certificate else None
    await web.SockSite(runner, listener, ssl_context=context, backlog=_BACKLOG).start()
    upkeep.start()
    renewing = asyncio.create_task(certificate.keep_current()) if certificate else None
    gc.freeze()  # what was imported need not be walked again
    # The token is made last, so that a start that fails does not use it up unseen.
    announce(_url(listener, bool(certificate)), await reads.write(tokens.first_token))
    await stopped.wait()
    if renewing:
        renewing.cancel()
    database.wakeups.close()
    await runner.cleanup()
    with contextlib.suppress(UnavailableError, TimeoutError):
        await asyncio.wait_for(reads.call(upkeep.stop), _SECONDS_TO_STOP)


def _migrated(settings: Settings) -> Database:
    database = Database(settings, Metrics())
    database.engine.connect().close()  # to fail with the cause, and not as an outage
    database.write(migrations.migrate, migrations.scripts())
    return database


@contextlib.contextmanager
def _explained(settings: Settings) -> Iterator[None]:
    try:
        yield
    except FAULTS as fault:
        cause = fault.orig if isinstance(fault, sa.exc.DBAPIError) else fault
        check = "--database, its password and its rights" if settings.database else "--data"
        raise BlockhaulError(
            f"cannot use the database: {' '.join(str(cause).split())}; check {check}"
        ) from None


def _keep_others_out(settings: Settings) -> None:
    try:
        settings.data.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Never closed: workflows run until the process ends.
        fcntl.flock(os.open(settings.data, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise UsageError(
            f"another hub is using {settings.data}; replicas need --database postgresql://…"
        ) from None
    except OSError as error:
        raise UsageError(
            f"cannot use {settings.data}: {error.strerror}; give another --data"
        ) from None


def _listener(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        return socket.create_server(
            (settings.host, settings.port),
            family=family,
            backlog=_BACKLOG,
            dualstack_ipv6=settings.host == "::",
        )
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(
            f"cannot listen on port {settings.port} of {settings.host}: "
            f"{getattr(error, 'strerror', error)}; give another --listen"
        ) from None


def _url(listener: socket.socket, secure: bool) -> str:
    host, port = listener.getsockname()[:2]
    if host in ("0.0.0.0", "::"):
        host = socket.gethostname()
    return f"{'https' if secure else 'http'}://{address_text((host, port))}"
