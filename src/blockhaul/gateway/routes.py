"""From an authenticated request to its operation. What is not understood is refused.

To ignore a parameter or a header instead would turn a copy into an empty put, or drop a lock.
"""

import asyncio
import re
from collections.abc import Mapping
from email.utils import formatdate

from blockhaul.gateway import checksums, listing
from blockhaul.gateway.backend import Found
from blockhaul.gateway.bodies import Body, Content
from blockhaul.gateway.call import Call
from blockhaul.gateway.objects import Objects
from blockhaul.gateway.refusals import S3Error, document, element
from blockhaul.gateway.remote_memory import PIECE_SIZE, RemoteMemory, WindowContent
from blockhaul.gateway.roles import authorize, authorize_prefix
from blockhaul.gateway.signatures import Signed
from blockhaul.gateway.targets import Range, Target
from blockhaul.gateway.tenants import Tenant
from blockhaul.rdma.server import DECLINED, transferred
from blockhaul.rdma.wire import CANCEL_PATH, PREPARE_PATH, READY_PATH, TOKEN
from blockhaul.runtime.buffers import MIB

_KNOWN_HEADER = re.compile(
    "x-amz-(api-version|checksum-mode|content-sha256|date|decoded-content-length|rdma-.*"
    "|request-payer|sdk-checksum-algorithm|security-token|storage-class|te|trailer|user-agent)"
)


class Routes:
    def __init__(self, bucket: str, objects: Objects, remote: RemoteMemory) -> None:
        self._bucket = bucket
        self._objects = objects
        self._remote = remote

    async def answer(self, call: Call, target: Target, signed: Signed) -> None:
        tenant, key = signed.tenant, target.key
        query = {name: value for name, value in target.query.items() if name != "x-id"}
        if "uploads" in query or "uploadId" in query:
            raise S3Error("NotImplemented", "the gateway takes no multipart uploads; use one put")
        _check_headers(call.headers)
        if call.method == "POST" and target.path in (PREPARE_PATH, READY_PATH, CANCEL_PATH):
            await self._remote.answer(call, target.path, tenant)
            return
        if (call.method, target.path) == ("GET", "/"):
            await call.reply(200, body=_buckets(self._bucket))
            return
        if target.bucket != self._bucket:
            raise S3Error("NoSuchBucket", f"the gateway's one bucket is called {self._bucket}")
        call.key = key
        match call.method, bool(key), sorted(query):
            case "PUT", True, []:
                await self._put(call, key, signed)
            case "GET", True, []:
                await self._get(call, key, tenant)
            case "HEAD", True, []:
                await self._head(call, key, tenant)
            case "DELETE", True, [] if "if-match" not in call.headers:
                call.operation = "delete"
                await self._objects.delete(tenant, key)
                await call.reply(204)
            case "GET", False, names if listing.PARAMETERS.issuperset(names):
                await self._list(call, query, tenant)
            case "HEAD", False, []:
                await call.reply(200)
            case "GET", False, ["location"]:
                await call.reply(200, body=document("LocationConstraint", ""))
            case "GET", False, ["versioning"]:
                await call.reply(200, body=document("VersioningConfiguration", ""))
            case "GET", False, ["object-lock"]:
                raise S3Error("ObjectLockConfigurationNotFoundError", "the gateway has no locks")
            case "GET", True, ["retention"]:
                raise S3Error("InvalidRequest", "the gateway has no Object Lock")
            case _:
                raise S3Error("NotImplemented", "the gateway only puts, gets, lists and deletes")

    async def _put(self, call: Call, key: str, signed: Signed) -> None:
        call.operation, headers = "put", call.headers
        authorize(signed.tenant, "put", key)
        if "if-match" in headers or headers.get("if-none-match", "*") != "*":
            raise S3Error("NotImplemented", "the one condition of a put is If-None-Match: *")
        content: Content
        if TOKEN not in headers:
            content, confirmed = Body(call, signed), {}
        elif call.has_body:
            raise S3Error("InvalidRequest", f"a put with {TOKEN} has no body")
        elif window := self._remote.window(call):
            content, confirmed = WindowContent(window), transferred(200, window.size)
        else:
            raise S3Error("NotImplemented", "that RDMA transport is not served", DECLINED)
        sums = checksums.Checksums(headers, of_body=TOKEN not in headers)
        if_absent = "if-none-match" in headers
        stored = await self._objects.put(signed.tenant, key, content, sums, if_absent=if_absent)
        call.received = content.size
        await call.reply(200, stored | confirmed)

    async def _get(self, call: Call, key: str, tenant: Tenant) -> None:
        call.operation = "get"
        wanted = Range.parse(call.headers.get("range", ""))
        window = self._remote.window(call) if TOKEN in call.headers else None
        async with self._objects.download(tenant, key, wanted) as download:
            span = download.span
            status, headers = _described(call, download.found, span if wanted else None)
            if status == 304:
                await call.reply(status, headers)
                return
            if window and len(span) > window.size:
                raise S3Error("InvalidRDMAToken", "the range is longer than the token's window")
            if TOKEN in call.headers and not window:
                headers |= DECLINED

            async def send(piece: memoryview) -> None:
                if window:
                    await asyncio.to_thread(window.push, piece, call.sent)
                else:
                    if not call.sent:  # as late as can be, so that most faults get a proper reply
                        await call.begin(status, headers, len(span))
                    await call.send(piece)
                call.sent += len(piece)

            await self._objects.relay(tenant, download, PIECE_SIZE if window else MIB, send)
        if window:
            await call.reply(status, headers | transferred(status, len(span)))
        else:
            await (call.end() if span else call.reply(status, headers))

    async def _head(self, call: Call, key: str, tenant: Tenant) -> None:
        call.operation = "head"
        found = await self._objects.describe(tenant, key)
        wanted = Range.parse(call.headers.get("range", ""))
        span = wanted.within(found.size) if wanted else None
        await call.begin(*_described(call, found, span), len(span) if span else found.size)
        await call.end()

    async def _list(self, call: Call, query: Mapping[str, str], tenant: Tenant) -> None:
        call.operation, call.key = "list", query.get("prefix", "")
        authorize_prefix(tenant, call.key)
        admission, backend = self._objects.admission, self._objects.backend
        await admission.pace(tenant, 0)
        body = await asyncio.to_thread(listing.list_objects, backend, self._bucket, query)
        # A long page counts as a buffer until the client has taken it.
        async with admission.any_buffer(tenant, len(body)):
            await call.reply(200, body=body)


def _check_headers(headers: Mapping[str, str]) -> None:
    for name in headers.keys() - checksums.HEADERS:
        if name.startswith("x-amz-") and not _KNOWN_HEADER.fullmatch(name):
            raise S3Error("NotImplemented", f"the gateway does not take the header {name}")
    if headers.get("x-amz-storage-class", "STANDARD") != "STANDARD":
        raise S3Error("InvalidStorageClass", "the gateway's one storage class is STANDARD")


def _described(call: Call, found: Found, span: range | None) -> tuple[int, dict[str, str]]:
    """The status and the headers of a get."""

    def matches(condition: str) -> bool:
        tags = {tag.strip(' "') for tag in call.headers[condition].split(",")}
        return not tags.isdisjoint(("*", found.etag.strip('"')))

    if "if-match" in call.headers and not matches("if-match"):
        raise S3Error("PreconditionFailed", "the object has another ETag")
    headers = {"Last-Modified": formatdate(found.time, usegmt=True), "Accept-Ranges": "bytes"}
    headers |= {"ETag": found.etag} if found.etag else {}
    if "if-none-match" in call.headers and matches("if-none-match"):
        return 304, headers
    if span is None:
        return 200, headers
    return 206, headers | {"Content-Range": f"bytes {span.start}-{span.stop - 1}/{found.size}"}


def _buckets(name: str) -> bytes:
    bucket = element("Name", name) + element("CreationDate", "1970-01-01T00:00:00.000Z")
    return document("ListAllMyBucketsResult", f"<Buckets><Bucket>{bucket}</Bucket></Buckets>")
