"""A Backup's commands, run in its namespace's pods."""

import asyncio
from typing import Literal

import aiohttp
import msgspec

from blockhaul.kubernetes.operator import kinds
from blockhaul.kubernetes.operator.client import Cluster
from blockhaul.kubernetes.operator.kinds import Body
from blockhaul.kubernetes.operator.objects import Backup
from blockhaul.kubernetes.operator.specs import Hook
from blockhaul.runtime.errors import BlockhaulError
from blockhaul.runtime.units import parse_duration

MAX_PODS = 100  # for one hook
_KEPT_OUTPUT = 200  # bytes from the end of stderr
_STDERR, _OUTCOME = 2, 3  # channels


class HookError(BlockhaulError):
    pass


class _Outcome(msgspec.Struct):
    status: str = ""
    message: str = ""


async def run_pre_hooks(backup: Backup) -> bool:
    """Returns whether there were any, and all succeeded. Raises if the Backup must not go on."""
    hooks, failures = [each for each in backup.spec.hooks if each.pre], 0
    for hook in hooks:
        if failure := await _run(backup, hook, "pre"):
            if hook.on_error == "Fail":
                raise HookError(failure)
            failures += 1
    return bool(hooks) and not failures


async def run_post_hooks(backup: Backup) -> str:
    """All of them, last first. Returns the first failure that counts."""
    first = ""
    for hook in reversed(backup.spec.hooks):
        if hook.post and (failure := await _run(backup, hook, "post")) and hook.on_error == "Fail":
            first = first or failure
    return first


async def _run(backup: Backup, hook: Hook, stage: Literal["pre", "post"]) -> str:
    """In all its pods at once. Returns what went wrong."""
    command = hook.pre if stage == "pre" else hook.post
    try:
        pods = await _pods_of(backup, hook)
        runs = (_execute(backup.cluster, pod, hook, command) for pod in pods)
        cause = next(filter(None, await asyncio.gather(*runs)), "")
    except BlockhaulError as error:
        cause = str(error)
    if not cause:
        return ""
    failure = f"the {stage} hook `{command[0]:.60}` failed: {cause}"
    await backup.event("HookFailed", failure, warning=True)
    return failure


async def _pods_of(backup: Backup, hook: Hook) -> list[Body]:
    pods, labels = [], hook.pod_selector.query(f"!{kinds.MANAGED}")
    async for pod in backup.cluster.each(kinds.POD, backup.namespace, labels):
        if pod["status"]["phase"] == "Running" and not kinds.is_deleting(pod):
            pods.append(pod)
        if len(pods) > MAX_PODS:
            raise HookError(f"it selects more than {MAX_PODS} pods; narrow its podSelector")
    if not pods:
        raise HookError("it selects no running pod; check podSelector, or give onError: Continue")
    return pods


async def _execute(cluster: Cluster, pod: Body, hook: Hook, command: list[str]) -> str:
    name, container = (
        pod["metadata"]["name"],
        hook.container or pod["spec"]["containers"][0]["name"],
    )
    path = kinds.POD.path(pod["metadata"]["namespace"], name) + "/exec"
    query = [("container", container), ("stdout", "true"), ("stderr", "true")]
    query += [("command", word) for word in command]
    try:
        async with (
            asyncio.timeout(parse_duration(hook.timeout)),
            await cluster.connect(path, query, "v4.channel.k8s.io") as socket,
        ):
            cause = await _await_end(socket)
    except TimeoutError:
        cause = f"it did not end within {hook.timeout}, and may still be running"
    except aiohttp.WSServerHandshakeError as error:
        advice = "hooks are off in the chart" if error.status == 403 else "check its container"
        cause = f"exec was refused (HTTP {error.status}); {advice}"
    except (aiohttp.ClientError, msgspec.DecodeError) as error:
        cause = f"the connection broke ({type(error).__name__})"
    return cause and f"in pod {name}, {cause}"


async def _await_end(socket: aiohttp.ClientWebSocketResponse) -> str:
    said = b""
    async for message in socket:
        if message.type != aiohttp.WSMsgType.BINARY or len(message.data) < 2:
            continue
        channel, content = message.data[0], message.data[1:]
        if channel == _STDERR:
            said = (said + content)[-_KEPT_OUTPUT:]
        elif channel == _OUTCOME:
            outcome = msgspec.json.decode(content, type=_Outcome)
            if outcome.status == "Success":
                return ""
            words = [outcome.message or "it failed", said.decode(errors="replace").strip()]
            return ": ".join(filter(None, words))
    return "the connection closed before the command ended"
