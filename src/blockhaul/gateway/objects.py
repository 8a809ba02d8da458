"""Putting, getting and deleting objects for a tenant, by whichever way the content travels.

A put is committed only when all of it has come and has been checked, and answered only when the
commit is durable.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping

from blockhaul.gateway.admission import Admission
from blockhaul.gateway.backend import Backend, Download, Found, Upload
from blockhaul.gateway.bodies import Content
from blockhaul.gateway.checksums import Checksums
from blockhaul.gateway.quotas import Quotas, weight
from blockhaul.gateway.refusals import S3Error
from blockhaul.gateway.roles import authorize, may_overwrite
from blockhaul.gateway.targets import Range
from blockhaul.gateway.tenants import Tenant
from blockhaul.runtime.errors import ObjectExistsError, ObjectMissingError
from blockhaul.runtime.units import size_text


class Objects:
    def __init__(
        self, backend: Backend, admission: Admission, quotas: Quotas, max_size: int
    ) -> None:
        self.backend = backend
        self.admission = admission
        self._quotas = quotas
        self._max_size = max_size

    async def admit_put(self, tenant: Tenant, key: str, size: int) -> None:
        authorize(tenant, "put", key)
        if size > self._max_size:
            most = size_text(self._max_size)
            raise S3Error("EntityTooLarge", f"the gateway takes objects of up to {most}")
        await self._quotas.admit(tenant, key, size)
        await self.admission.pace(tenant, size)

    async def put(
        self, tenant: Tenant, key: str, content: Content, checksums: Checksums, *, if_absent: bool
    ) -> dict[str, str]:
        """Returns the headers of the reply."""
        await self.admit_put(tenant, key, size := content.size)
        upload = self.backend.upload(key)

        def write(piece: memoryview) -> None:
            checksums.update(piece)
            upload.write(piece)

        room = min(size, content.piece_size) if self.backend.takes_pieces else size
        async with self.admission.any_buffer(tenant, room) as buffer:
            try:
                left = size
                while left > room:
                    await content.fill(buffer)
                    await asyncio.to_thread(write, buffer)
                    left -= room
                await content.fill(buffer[:left])
                trailer = await content.finish()
                return await self._commit(
                    tenant, key, size, upload, buffer[:left], checksums, trailer, if_absent
                )
            except ObjectExistsError:
                if if_absent:
                    raise
                raise S3Error("AccessDenied", f"the role {tenant.role} may not overwrite") from None
            finally:
                if upload.is_open:
                    await asyncio.to_thread(upload.close)

    async def put_admitted(self, tenant: Tenant, key: str, data: memoryview) -> dict[str, str]:
        """For content that is all there, some time after `admit_put`."""
        authorize(tenant, "put", key)  # the tenant may have been changed since
        upload = self.backend.upload(key)
        return await self._commit(tenant, key, len(data), upload, data, Checksums({}), {}, False)

    async def _commit(
        self,
        tenant: Tenant,
        key: str,
        size: int,
        upload: Upload,
        last_piece: memoryview,
        checksums: Checksums,
        trailer: Mapping[str, str],
        if_absent: bool,
    ) -> dict[str, str]:
        if_absent = if_absent or not may_overwrite(tenant)

        def commit() -> dict[str, str]:
            checksums.update(last_piece)
            confirmed = checksums.verify(trailer)
            etag = upload.commit(last_piece, if_absent=if_absent)
            return confirmed | ({"ETag": etag} if etag else {})

        replaced = 0 if if_absent else await self._weight_now(key)
        with self._quotas.charging(tenant, key, weight(size) - replaced):
            return await asyncio.to_thread(commit)

    @contextlib.asynccontextmanager
    async def download(
        self, tenant: Tenant, key: str, wanted: Range | None
    ) -> AsyncIterator[Download]:
        authorize(tenant, "get", key)
        await self.admission.pace(tenant, 0)  # asking for what is not there costs something too
        download = await asyncio.to_thread(self.backend.download, key, wanted)
        try:
            await self.admission.pace(tenant, len(download.span))
            yield download
        finally:
            await asyncio.to_thread(download.close)

    async def relay(
        self,
        tenant: Tenant,
        download: Download,
        piece_size: int,
        send: Callable[[memoryview], Awaitable[None]],
    ) -> None:
        left = len(download.span)
        async with self.admission.any_buffer(tenant, min(left, piece_size)) as buffer:
            while left:
                piece = buffer[:left]
                await asyncio.to_thread(download.fill, piece)
                await send(piece)
                left -= len(piece)

    async def describe(self, tenant: Tenant, key: str) -> Found:
        authorize(tenant, "get", key)
        await self.admission.pace(tenant, 0)
        return await asyncio.to_thread(self.backend.describe, key)

    async def delete(self, tenant: Tenant, key: str) -> None:
        authorize(tenant, "delete", key)
        await self.admission.pace(tenant, 0)
        freed = await self._weight_now(key)
        await asyncio.to_thread(self.backend.remove, key)
        self._quotas.add(self._quotas.covering(key), -freed)

    async def _weight_now(self, key: str) -> int:
        """The store is asked only if some quota needs to know."""
        with contextlib.suppress(ObjectMissingError):
            if self._quotas.covering(key):
                return weight((await asyncio.to_thread(self.backend.describe, key)).size)
        return 0
