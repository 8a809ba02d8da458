"""Both forms of RDMA, on the same checks and buffers as HTTP. `blockhaul.rdma` moves the bytes."""

import asyncio
import contextlib
from collections.abc import Callable

from blockhaul.gateway.admission import Loan
from blockhaul.gateway.bodies import Content
from blockhaul.gateway.call import Call
from blockhaul.gateway.objects import Objects
from blockhaul.gateway.refusals import S3Error
from blockhaul.gateway.siblings import Siblings
from blockhaul.gateway.targets import Range
from blockhaul.gateway.tenants import Tenant
from blockhaul.rdma.errors import RequestError
from blockhaul.rdma.server import RdmaServer, Window
from blockhaul.rdma.wire import PREPARE_PATH, RC_PROTOCOL, READY_PATH, TOKEN, Prepare
from blockhaul.runtime.buffers import MIB, fill_zeros

PIECE_SIZE = 4 * MIB


class WindowContent(Content):
    piece_size = PIECE_SIZE

    def __init__(self, window: Window) -> None:
        self.size = window.size
        self._window = window
        self._offset = 0

    async def fill(self, buffer: memoryview) -> None:
        await asyncio.to_thread(self._window.pull, buffer, self._offset)
        self._offset += len(buffer)


class RemoteMemory:
    def __init__(
        self, server: RdmaServer, bucket: str, objects: Objects, siblings: Siblings
    ) -> None:
        self._server = server
        self._bucket = bucket
        self._objects = objects
        self._siblings = siblings

    def window(self, call: Call) -> Window | None:
        """The buffer that a token names, if the gateway may reach it, and by that transport."""
        if window := self._server.window(call.headers[TOKEN], call.peer):
            call.transport = window.transport
        return window

    async def answer(self, call: Call, path: str, tenant: Tenant) -> None:
        """One of the three requests of hipobj-rc-v2."""
        call.transport = RC_PROTOCOL
        if path == PREPARE_PATH:
            return await self._prepare(call, tenant)
        try:
            if path == READY_PATH:
                await self._ready(call, tenant)
            else:
                await asyncio.to_thread(self._server.cancel, call.headers, _owner(tenant))
                await call.reply(204)
        except RequestError as error:
            # A session lives in the process that prepared it, and this may be another connection.
            if not (error.status == 404 and await self._siblings.pass_on(call)):
                raise

    async def _prepare(self, call: Call, tenant: Tenant) -> None:
        request = self._server.read_prepare(call.headers, call.peer)
        call.operation, call.key = "prepare", request.key
        if request.bucket != self._bucket:
            raise S3Error("NoSuchBucket", f"the gateway's one bucket is called {self._bucket}")
        try:
            buffer, give_back = await self._stage(request, tenant)
        except S3Error as error:
            error.status = 413 if error.code == "EntityTooLarge" else error.status
            raise
        loop = asyncio.get_running_loop()

        def release() -> None:
            with contextlib.suppress(RuntimeError):  # the gateway has stopped
                loop.call_soon_threadsafe(give_back)

        prepare = self._server.prepare
        headers = await asyncio.to_thread(prepare, request, buffer, _owner(tenant), release)
        await call.reply(200, headers)

    async def _stage(self, request: Prepare, tenant: Tenant) -> Loan:
        if request.op == "PUT":
            await self._objects.admit_put(tenant, request.key, request.size)
            # A client can leave parts unwritten, and would then store what others left there.
            return await self._filled(tenant, request.size, fill_zeros)
        wanted = Range(request.offset, request.offset + request.size - 1)
        async with self._objects.download(tenant, request.key, wanted) as download:
            return await self._filled(tenant, len(download.span), download.fill)

    async def _filled(self, tenant: Tenant, size: int, fill: Callable[[memoryview], None]) -> Loan:
        loan = await self._objects.admission.borrow(tenant, size)
        try:
            await asyncio.to_thread(fill, loan.buffer)
        except Exception:
            loan.give_back()
            raise
        return loan

    async def _ready(self, call: Call, tenant: Tenant) -> None:
        with self._server.claim(call.headers, _owner(tenant)) as session:
            call.operation, call.key = session.request.op.lower(), session.request.key
            await asyncio.to_thread(session.transfer)
            etag, data = "", memoryview(session.buffer)
            if session.request.op == "PUT":
                etag = (await self._objects.put_admitted(tenant, call.key, data)).get("ETag", "")
                call.received = len(data)
            else:
                call.sent = len(data)
            headers = await asyncio.to_thread(session.reply, etag)
        await call.reply(200, headers)


def _owner(tenant: Tenant) -> tuple[str, str]:
    return tenant.name, tenant.prefix
