"""What one process answers: S3 to tenants, and probes and metrics to whoever runs it."""

import asyncio
import contextlib
import time

from aiohttp import web

from blockhaul.gateway.admission import Admission
from blockhaul.gateway.call import Call
from blockhaul.gateway.metrics import Metrics
from blockhaul.gateway.objects import Objects
from blockhaul.gateway.quotas import Quotas
from blockhaul.gateway.refusals import S3Error, refusal_for
from blockhaul.gateway.remote_memory import RemoteMemory
from blockhaul.gateway.routes import Routes
from blockhaul.gateway.setup import Setup, open_backend
from blockhaul.gateway.siblings import OWN_METRICS, Siblings
from blockhaul.gateway.signatures import authenticate
from blockhaul.gateway.targets import Target
from blockhaul.gateway.threads import aside
from blockhaul.rdma.errors import RequestError
from blockhaul.rdma.server import RdmaServer
from blockhaul.rdma.wire import CANCEL_PATH, READY_PATH
from blockhaul.runtime.errors import BlockhaulError, ObjectExistsError, ObjectMissingError

_LIVE, _READY = "/-/live", "/-/ready"
_CHECK_LASTS = 1.0
_LONGEST_CHECK = 3.0
_SECONDS_BETWEEN_WARNINGS = 1.0


class Service:
    def __init__(self, setup: Setup, process: int, rdma: RdmaServer) -> None:
        self._setup = setup
        settings = setup.settings
        self._backend = backend = open_backend(settings.store)
        memory = settings.memory or backend.default_memory
        admission = Admission(
            setup.ledger, memory, settings.max_connections // 2, settings.patience
        )
        self._quotas = Quotas(setup.ledger, backend, setup.tenants, settings.patience, self._warn)
        self._siblings = Siblings(setup.siblings_of(process))
        objects = Objects(backend, admission, self._quotas, settings.max_object_size)
        remote = RemoteMemory(rdma, settings.bucket, objects, self._siblings)
        self._routes = Routes(settings.bucket, objects, remote)
        self._check: asyncio.Task[bool] | None = None
        self._checked_at = self._warned_at = 0.0
        self.is_draining = False
        self.metrics = Metrics(process)
        for name, meaning, read in (
            ("buffer_bytes", "Buffers in use", lambda: admission.bytes_lent),
            ("buffer_limit_bytes", "The buffers that there are", lambda: admission.capacity),
            ("waiting_requests", "Requests that wait for their turn", lambda: admission.waiting),
            ("files_current", "0 if a changed file was refused", setup.files_are_current),
            ("log_lines_lost", "Of the access log", lambda: setup.access_log.lines_lost),
        ):
            self.metrics.gauge(name, meaning, read)

    async def for_tenants(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.raw_path in (_LIVE, _READY):
            return await self.for_operators(request)
        return await self._serve(request, is_from_a_sibling=False)

    async def _serve(self, request: web.BaseRequest, is_from_a_sibling: bool) -> web.StreamResponse:
        call = Call(request, self._setup.settings.client_timeout, lambda: self.is_draining)
        call.is_from_a_sibling = is_from_a_sibling
        try:
            await self._answer(call)
        except ConnectionError:
            call.code = call.code or "ClientLeft"
            call.abort()
        self.metrics.note(call)
        self._setup.access_log.note(call)
        return call.response

    async def for_operators(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.path == _LIVE:
            return web.Response(text="live\n")
        if request.path == _READY:
            if self.is_draining:
                return web.Response(status=503, text="draining\n")
            if not await self._store_is_there():
                return web.Response(status=503, text="the store does not answer\n")
            return web.Response(text="ready\n")
        if request.path != "/metrics":
            return web.Response(status=404, text=f"ask for /metrics, {_LIVE} or {_READY}\n")
        others = await self._siblings.metrics()
        tenants = self._setup.tenants.value.by_access_key.values()
        quotas = [(t.name, t.quota, self._quotas.used(t)) for t in tenants if t.quota is not None]
        page = await aside(lambda: self.metrics.page(others, quotas))
        return web.Response(body=page, headers={"content-type": "text/plain; version=0.0.4"})

    async def for_siblings(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.raw_path == OWN_METRICS:
            return web.Response(body=self.metrics.own_page())
        if request.raw_path not in (READY_PATH, CANCEL_PATH):
            return web.Response(status=404)
        return await self._serve(request, is_from_a_sibling=True)

    async def _answer(self, call: Call) -> None:
        try:
            target = Target.parse(call.target)
            tenants = self._setup.tenants.value.by_access_key
            signed = authenticate(call.method, target, call.headers, tenants, time.time())
            call.tenant = signed.tenant.name
            await self._routes.answer(call, target, signed)
        except ConnectionError:
            raise
        except Exception as error:
            refusal = self._refusal(error)
            call.code = refusal.code
            if call.response.prepared:
                raise ConnectionError from None
            await call.reply(refusal.status, refusal.headers, refusal.document())

    def _refusal(self, error: Exception) -> S3Error:
        if isinstance(error, S3Error):
            return error
        if isinstance(error, RequestError):
            return S3Error(error.code, str(error), error.headers, error.status)
        if not isinstance(error, BlockhaulError):
            self._warn(f"a request failed with {type(error).__name__}: {error}")
        elif not isinstance(error, ObjectMissingError | ObjectExistsError):
            self._warn(str(error))
        return refusal_for(error)

    async def _store_is_there(self) -> bool:
        """Probes are not signed, so however many come, the store is asked once at a time."""

        async def check() -> bool:
            try:
                await asyncio.to_thread(self._backend.check)
            except BlockhaulError as error:
                self._warn(str(error))
                return False
            finally:
                self._checked_at = time.monotonic()
            return True

        is_old = time.monotonic() > self._checked_at + _CHECK_LASTS
        if self._check is None or (self._check.done() and is_old):
            self._check = asyncio.create_task(check())
        with contextlib.suppress(TimeoutError):
            return await asyncio.wait_for(asyncio.shield(self._check), _LONGEST_CHECK)
        return False

    def _warn(self, message: str) -> None:
        if (now := time.monotonic()) > self._warned_at + _SECONDS_BETWEEN_WARNINGS:
            self._warned_at = now
            self._setup.say(f"warning: {message}")
