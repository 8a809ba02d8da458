"""What one process answers: S3 to tenants, and probes and metrics to whoever runs it."""

import asyncio
import contextlib
import logging
import time

from aiohttp import web

from blockhaul.gateway.admission import Admission
from blockhaul.gateway.call import Call
from blockhaul.gateway.metrics import Metrics
from blockhaul.gateway.objects import Objects
from blockhaul.gateway.opening import open_backend
from blockhaul.gateway.quotas import Quotas
from blockhaul.gateway.refusals import S3Error, refusal_for
from blockhaul.gateway.remote_memory import RemoteMemory
from blockhaul.gateway.routes import Routes
from blockhaul.gateway.setup import Setup
from blockhaul.gateway.siblings import OWN_METRICS, Siblings
from blockhaul.gateway.signatures import authenticate
from blockhaul.gateway.targets import Target
from blockhaul.rdma.errors import RequestError
from blockhaul.rdma.server import RdmaServer
from blockhaul.rdma.wire import CANCEL_PATH, READY_PATH
from blockhaul.runtime.errors import BlockhaulError, ObjectExistsError, ObjectMissingError
from blockhaul.runtime.probes import LIVE, READY, Probes
from blockhaul.runtime.threads import in_thread

_CHECK_LASTS = 1.0
_LONGEST_CHECK = 3.0
_SECONDS_BETWEEN_WARNINGS = 1.0
_log = logging.getLogger(__name__)


class Service:
    def __init__(self, setup: Setup, process: int, rdma: RdmaServer) -> None:
        self._setup = setup
        settings = setup.settings
        self._backend = backend = open_backend(settings.store)
        memory = settings.memory or backend.default_memory
        self.admission = admission = Admission(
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
        self.probes = Probes(self._why_not_ready, self._metrics_page)
        self.metrics = Metrics(process, lambda: setup.access_log.lines_lost)
        for name, meaning, read in (
            ("buffer_bytes", "Buffers in use", lambda: admission.bytes_lent),
            ("buffer_limit_bytes", "The buffers that there are", lambda: admission.capacity),
            ("waiting_requests", "Requests that wait for their turn", lambda: admission.waiting),
            ("files_current", "0 if a changed file was refused", setup.files_are_current),
        ):
            self.metrics.gauge(name, meaning, read)

    async def for_tenants(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.raw_path in (LIVE, READY):
            return await self.probes.answer(request)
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

    async def _why_not_ready(self) -> str | None:
        if self.is_draining:
            return "draining"
        return None if await self._store_is_there() else "the store does not answer"

    async def _metrics_page(self) -> bytes:
        others = await self._siblings.metrics()
        tenants = self._setup.tenants.value.by_access_key.values()
        quotas = [(t.name, t.quota, self._quotas.used(t)) for t in tenants if t.quota is not None]
        return await in_thread(lambda: self.metrics.page(others, quotas))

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
            _log.warning("%s", message)
