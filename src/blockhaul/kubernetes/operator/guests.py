"""Freezing and thawing the filesystems of a KubeVirt VM."""

import asyncio
from itertools import islice
from typing import NamedTuple

from blockhaul.kubernetes.operator import kinds
from blockhaul.kubernetes.operator.client import ApiError, Cluster
from blockhaul.kubernetes.operator.kinds import Body
from blockhaul.runtime.backoff import pauses

_THAW_RETRIES = 2
_SECONDS_FOR_STATUS = 10  # to catch up with a thaw
_WINDOWS_LET_GO = "fsfreeze is limited"  # its agent says so at the next thaw, and only then


class Thaw(NamedTuple):
    failure: str = ""
    lapse: str = ""
    """Why the freeze had ended before."""


def claims_of(template: Body) -> list[str]:
    """The PVCs behind the disks in the spec of a VM's template, or of an instance."""
    names = (
        each.get("persistentVolumeClaim", {}).get("claimName")
        or each.get("dataVolume", {}).get("name")
        for each in template.get("volumes", ())
    )
    return list(dict.fromkeys(filter(None, names)))


async def running_instance(cluster: Cluster, namespace: str, name: str) -> Body | None:
    instance = await cluster.get(kinds.VM_INSTANCE, namespace, name)
    has_ended = instance and instance.get("status", {}).get("phase") in ("Succeeded", "Failed")
    return None if has_ended else instance


async def why_it_cannot_freeze(cluster: Cluster, instance: Body) -> str:
    where = instance["metadata"]
    for _ in range(_SECONDS_FOR_STATUS):
        if not kinds.condition_of(instance, "AgentConnected"):
            return "qemu-guest-agent is not connected"
        if instance["status"].get("fsFreezeStatus") != "frozen":
            return ""
        await asyncio.sleep(1)
        instance = await cluster.get(kinds.VM_INSTANCE, where["namespace"], where["name"]) or {}
    return "something else has frozen it, and may thaw it at any time"


async def freeze(cluster: Cluster, namespace: str, name: str, seconds: float) -> None:
    """KubeVirt thaws it after that long, whatever becomes of the operator."""
    path = kinds.VM_CONTROL.path(namespace, name) + "/freeze"
    body = {"unfreezeTimeout": f"{seconds:.0f}s"}
    await cluster.request("PUT", path, body, accept="*/*", timeout=seconds)


async def thaw(cluster: Cluster, namespace: str, name: str) -> Thaw:
    """A guest that is not frozen stays as it is."""
    path, failure = kinds.VM_CONTROL.path(namespace, name) + "/unfreeze", ""
    for pause in (0, *islice(pauses(2, 4), _THAW_RETRIES)):
        await asyncio.sleep(pause)
        try:
            await cluster.request("PUT", path, {}, accept="*/*", timeout=15)
        except ApiError as error:
            failure = str(error)
            if error.status in (404, 409):
                return Thaw(lapse="it stopped meanwhile")
            if _WINDOWS_LET_GO in failure:
                return Thaw(lapse="Windows holds a freeze for 10 s, and its snapshots took longer")
        else:
            return Thaw()
    return Thaw(failure)
