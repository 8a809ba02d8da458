"""What the API server passes on to others: a kubelet's logs and exec, and KubeVirt's freeze."""

import asyncio
import contextlib
import json
import re
import ssl
import threading

from aiohttp import web

from tests.support.kube.api import dig, wait_for
from tests.support.minio import free_port

_SUBRESOURCES = "subresources.kubevirt.io"
_INSTANCE = "VirtualMachineInstance"


class Peers:
    def __init__(self, plane):
        self._plane, self._api = plane, plane.api
        self.port = free_port()
        self.read_log = None
        self.frozen = {}
        """The time-out in seconds of each frozen (namespace, name). 0 is for ever."""
        self._thaws = {}
        self.reset()

    def reset(self):
        self.events = []
        """In order: ("exec", namespace, pod, command), ("freeze", namespace, name, time-out) and
        ("unfreeze", namespace, name)."""
        self.on_exec = lambda namespace, pod, container, command: (0, "")
        """Gives the exit status and the output. Nothing is run."""
        self.freeze_error = None
        self.thaw_error = None
        """Given once, by a guest that is then thawed all the same."""

    @contextlib.contextmanager
    def serving(self):
        machines = f"/apis/{_SUBRESOURCES}/v1/namespaces/{{namespace}}/virtualmachineinstances"
        application = web.Application()
        application.add_routes(
            [
                web.get("/containerLogs/{namespace}/{pod}/{container}", self._logs),
                web.get("/exec/{namespace}/{pod}/{container}", self._exec),
                web.get(f"/apis/{_SUBRESOURCES}/v1", self._discovery),
                web.put(machines + "/{name}/{action:freeze|unfreeze}", self._freeze),
            ]
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._plane.certificate.configure_cert(context)
        loop, runner = asyncio.new_event_loop(), web.AppRunner(application, shutdown_timeout=0.1)
        loop.run_until_complete(runner.setup())
        site = web.TCPSite(runner, "127.0.0.1", self.port, ssl_context=context)
        loop.run_until_complete(site.start())
        thread = threading.Thread(target=loop.run_forever, daemon=True)
        thread.start()
        try:
            self._register()
            yield self
        finally:
            asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()

    def _register(self):
        spec = {"type": "ExternalName", "externalName": "localhost"}
        self._api.create("Service", "virt-api", "kube-system", spec=spec)
        spec = {
            "group": _SUBRESOURCES,
            "version": "v1",
            "service": {"name": "virt-api", "namespace": "kube-system", "port": self.port},
            "insecureSkipTLSVerify": True,
            "groupPriorityMinimum": 1000,
            "versionPriority": 15,
        }
        self._api.create("APIService", f"v1.{_SUBRESOURCES}", spec=spec)
        wait_for(
            lambda: self._api.open("GET", f"/apis/{_SUBRESOURCES}/v1").status == 200, "virt-api"
        )

    async def _logs(self, request):
        lines = self.read_log(request.match_info["pod"], request.match_info["namespace"])
        tail = int(request.query.get("tailLines", 0))
        return web.Response(text="".join(lines.splitlines(keepends=True)[-tail:]))

    async def _exec(self, request):
        socket = web.WebSocketResponse(protocols=["v4.channel.k8s.io"])
        await socket.prepare(request)
        namespace, pod, container = request.match_info.values()
        command = request.query.getall("command")
        self.events.append(("exec", namespace, pod, command))
        status, output = await asyncio.to_thread(self.on_exec, namespace, pod, container, command)
        failure = {
            "status": "Failure",
            "reason": "NonZeroExitCode",
            "message": f"command terminated with non-zero exit code: {status}",
            "details": {"causes": [{"reason": "ExitCode", "message": str(status)}]},
        }
        with contextlib.suppress(ConnectionError):
            await socket.send_bytes((b"\2" if status else b"\1") + output.encode())
            ending = failure if status else {"status": "Success"}
            await socket.send_bytes(b"\3" + json.dumps(ending).encode())
            await socket.close()
        return socket

    async def _discovery(self, request):
        listing = {"kind": "APIResourceList", "apiVersion": "v1", "resources": []}
        return web.json_response(listing | {"groupVersion": f"{_SUBRESOURCES}/v1"})

    async def _freeze(self, request):
        namespace, name, action = request.match_info.values()
        key, instance = (namespace, name), self._api.get(_INSTANCE, name, namespace)
        if instance is None:
            return _refusal(404, f"there is no VMI {name}")
        if action == "unfreeze":
            self.events.append(("unfreeze", *key))
            self._thaw(key)
            error, self.thaw_error = self.thaw_error, None
            return _refusal(500, error) if error else web.Response()
        conditions = dig(instance, "status.conditions", ())
        if self.freeze_error or not any(each["type"] == "AgentConnected" for each in conditions):
            return _refusal(500, self.freeze_error or "the guest agent is not connected")
        asked = (await request.json()).get("unfreezeTimeout")
        if asked is None:
            return _refusal(400, "the time-out is missing")
        parts = re.findall(r"([\d.]+)([hms])", asked)
        seconds = sum(float(count) * 60 ** "smh".index(unit) for count, unit in parts)
        self.events.append(("freeze", *key, seconds))
        self._api.patch(_INSTANCE, name, namespace, status={"fsFreezeStatus": "frozen"})
        self.frozen[key] = seconds
        if seconds and key not in self._thaws:
            self._thaws[key] = asyncio.get_running_loop().call_later(seconds, self._thaw, key)
        return web.Response()

    def _thaw(self, key):
        if timer := self._thaws.pop(key, None):
            timer.cancel()
        if self.frozen.pop(key, None) is not None and self._api.get(_INSTANCE, *key[::-1]):
            self._api.patch(_INSTANCE, *key[::-1], status={"fsFreezeStatus": None})


def _refusal(code, message):
    status = {"kind": "Status", "apiVersion": "v1", "status": "Failure", "code": code}
    return web.json_response(status | {"message": message}, status=code)
