"""Requests to the API server. Nothing is cached, so no decision rests on a stale view."""

import asyncio
import dataclasses
import os
import time
from collections.abc import AsyncIterator, Mapping
from http import HTTPStatus
from itertools import islice
from typing import Any

import aiohttp
import kopf
import msgspec
import yaml

from blockhaul.kubernetes.operator.kinds import Body, Kind
from blockhaul.runtime.backoff import pauses
from blockhaul.runtime.errors import BlockhaulError, UsageError

_JSON, _MERGE = "application/json", "application/merge-patch+json"
_METADATA = "application/json;as=PartialObjectMetadata{};g=meta.k8s.io;v=v1"
_TOKEN_AGE = 60  # seconds; the kubelet replaces the file well before it expires
_RETRIES = 4  # of a request that is throttled


class ApiError(BlockhaulError):
    """The API server refused, or with a status of 0 could not be asked."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_refusal(self) -> bool:
        """Whether asking again would get the same answer."""
        return self.status in (400, 403, 404, 413, 422)


def log_in(**_: object) -> kopf.ConnectionInfo:
    """As KUBECONFIG says, or else as the pod's service account."""
    settings = kopf.OperatorSettings()
    if not os.environ.get("KUBECONFIG") and (
        account := kopf.login_with_service_account(settings=settings)
    ):
        if not (host := os.environ.get("KUBERNETES_SERVICE_HOST")):
            return account
        port = os.environ.get("KUBERNETES_SERVICE_PORT", "443")
        host = f"[{host}]" if ":" in host else host
        return dataclasses.replace(account, server=f"https://{host}:{port}")
    try:
        found = kopf.login_with_kubeconfig(settings=settings)
    except (OSError, KeyError, AttributeError, yaml.YAMLError, kopf.LoginError) as error:
        cause = error if isinstance(error, OSError) else "it names no usable current context"
        raise UsageError(f"the kubeconfig cannot be read: {cause}; check KUBECONFIG") from None
    if found is None:
        raise UsageError("no cluster is known; run the operator in a pod, or set KUBECONFIG")
    return found


class Cluster:
    def __init__(self) -> None:
        self._login, self._logged_in = log_in(), time.monotonic()
        connector = aiohttp.TCPConnector(ssl=self._login.as_ssl_context(), limit=0)
        self._session = aiohttp.ClientSession(connector=connector)

    async def close(self) -> None:
        await self._session.close()

    async def get(
        self, kind: Kind, namespace: str | None, name: str, *, brief: bool = False
    ) -> Body | None:
        """With `brief`, only the metadata."""
        if name in ("", ".", ".."):  # from a label or a repository; the path would name a list
            return None
        accept = _METADATA.format("") if brief else _JSON
        return await self._unless(404, "GET", kind.path(namespace, name), accept=accept)

    async def each(
        self,
        kind: Kind,
        namespace: str | None,
        labels: str = "",
        *,
        brief: bool = False,
        page: int = 100,
    ) -> AsyncIterator[Body]:
        query = {"labelSelector": labels, "limit": str(page)}
        accept = _METADATA.format("List") if brief else _JSON
        while True:
            found = await self.request("GET", kind.path(namespace), query=query, accept=accept)
            for item in found["items"] or ():
                yield item
            if not (token := found["metadata"].get("continue")):
                return
            query["continue"] = token

    async def all(
        self, kind: Kind, namespace: str | None, labels: str = "", *, brief: bool = False
    ) -> list[Body]:
        return [each async for each in self.each(kind, namespace, labels, brief=brief)]

    async def create(self, kind: Kind, namespace: str, body: Body) -> Body | None:
        """None if one of that name is there already."""
        typed = {"apiVersion": kind.api_version, "kind": kind.name, **body}
        try:
            return await self.request("POST", kind.path(namespace), typed)
        except ApiError as error:
            # A quota's counter can conflict too, and then nothing was made.
            name = body["metadata"].get("name")
            if error.status == HTTPStatus.CONFLICT and f'"{name}" already exists' in str(error):
                return None
            raise

    async def patch(
        self, kind: Kind, namespace: str, name: str, changes: Body, part: str = ""
    ) -> Body | None:
        """Merge the changes. Returns the new metadata, or None if the object is gone."""
        path, accept = kind.path(namespace, name) + part, _METADATA.format("")
        found = await self._unless(404, "PATCH", path, changes, content=_MERGE, accept=accept)
        return found and found["metadata"]

    async def replace_status(self, kind: Kind, metadata: Body, status: Body) -> Body:
        """Returns the new metadata. It fails for a later object of the same name."""
        steps = [
            {"op": "test", "path": "/metadata/uid", "value": metadata["uid"]},
            {"op": "add", "path": "/status", "value": status},
        ]
        path = kind.path(metadata["namespace"], metadata["name"]) + "/status"
        content, accept = "application/json-patch+json", _METADATA.format("")
        found = await self.request("PATCH", path, steps, content=content, accept=accept)
        return dict(found["metadata"])

    async def delete(self, kind: Kind, body: Body, *, dependents_first: bool = False) -> None:
        """This very object, and not a later one of its name."""
        metadata = body["metadata"]
        if "deletionTimestamp" not in metadata:
            options = {
                "preconditions": {"uid": metadata["uid"]},
                "propagationPolicy": "Foreground" if dependents_first else "Background",
            }
            path = kind.path(metadata["namespace"], metadata["name"])
            await self._unless(404, "DELETE", path, options)

    async def request(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        query: Mapping[str, str] | None = None,
        content: str = _JSON,
        accept: str = _JSON,
        timeout: float = 60,
    ) -> Body:
        data = None if body is None else msgspec.json.encode(body)
        waits = islice(pauses(0.4, 4), _RETRIES)
        while True:
            try:
                async with self._session.request(
                    method,
                    self._login.server + path,
                    params=query,
                    data=data,
                    headers={"Content-Type": content, "Accept": accept, **self._credentials()},
                    timeout=aiohttp.ClientTimeout(total=timeout),
                    allow_redirects=False,
                ) as response:
                    status, answer = response.status, await response.read()
            except (aiohttp.ClientError, TimeoutError) as error:
                cause = str(error) or "it did not answer in time"
                raise ApiError(0, f"the API server could not be asked: {cause}") from None
            if status < HTTPStatus.MULTIPLE_CHOICES:
                return _document(answer)
            if status != HTTPStatus.TOO_MANY_REQUESTS or (pause := next(waits, None)) is None:
                raise ApiError(status, _document(answer).get("message") or f"HTTP {status}")
            await asyncio.sleep(pause)

    async def connect(
        self, path: str, query: list[tuple[str, str]], protocol: str
    ) -> aiohttp.ClientWebSocketResponse:
        return await self._session.ws_connect(
            self._login.server + path,
            params=query,
            protocols=[protocol],
            headers=self._credentials(),
        )

    async def _unless(self, status: int, *arguments: Any, **options: Any) -> Body | None:
        try:
            return await self.request(*arguments, **options)
        except ApiError as error:
            if error.status == status:
                return None
            raise

    def _credentials(self) -> dict[str, str]:
        if time.monotonic() - self._logged_in > _TOKEN_AGE:
            self._login, self._logged_in = log_in(), time.monotonic()
        return self._login.as_http_headers()


def _document(answer: bytes) -> Body:
    try:
        return msgspec.json.decode(answer, type=dict[str, Any])
    except msgspec.DecodeError:
        return {"message": answer[:500].decode(errors="replace").strip()}
