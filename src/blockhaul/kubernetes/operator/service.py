"""Running the operator: its probes, its Lease, and while it leads, its watches and its spoke."""

import asyncio
import contextlib
import logging
import os
import secrets

from blockhaul.kubernetes.operator import (
    backups,
    kinds,
    movers,
    repositories,
    restores,
    schedules,
    watches,
)
from blockhaul.kubernetes.operator.client import ApiError, Cluster
from blockhaul.kubernetes.operator.enrolment import Enrolment, serve_hub
from blockhaul.kubernetes.operator.hub_jobs import ClusterEngine
from blockhaul.kubernetes.operator.leader import Leadership
from blockhaul.kubernetes.operator.metrics import Metrics
from blockhaul.kubernetes.operator.objects import Context
from blockhaul.kubernetes.operator.queue import Key, Queue
from blockhaul.kubernetes.operator.settings import Settings
from blockhaul.kubernetes.operator.slots import Slots
from blockhaul.runtime.errors import BlockhaulError
from blockhaul.runtime.text import host_name

_RECONCILERS = {
    kinds.REPOSITORY: repositories.reconcile,
    kinds.SCHEDULE: schedules.reconcile,
    kinds.BACKUP: backups.reconcile,
    kinds.RESTORE: restores.reconcile,
    kinds.MOVE: movers.reconcile,
}
_POLICIES = ("blockhaul-users", "blockhaul-operator")
_SECONDS_TO_THAW = 10

_log = logging.getLogger(__name__)


async def serve(settings: Settings, address: tuple[str, int], hub: Enrolment | None) -> None:
    """Until it is cancelled. Movers run on without it."""
    metrics, cluster = Metrics(), Cluster()
    # A container that restarts in its pod takes its own Lease back at once.
    identity = os.environ.get("POD_NAME") or f"{host_name()}-{secrets.token_hex(4)}"
    lease = Leadership(cluster, settings.namespace, identity, metrics.set_ready)
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(cluster.close)
        port = await stack.enter_async_context(metrics.serving(address))
        _log.info("probes and metrics are on port %d", port)
        await _check_installation(cluster)
        stack.push_async_callback(lease.resign)
        await lease.win()
        _log.info("%s leads", identity)
        metrics.leader.set(1)
        await _lead(Context(cluster, settings, metrics), lease, hub)


async def _lead(context: Context, lease: Leadership, hub: Enrolment | None) -> None:
    slots = Slots(context)

    async def one_pass(key: Key) -> float | None:
        if key == watches.SLOTS:
            return await slots.hand_out()
        return await _RECONCILERS[key.kind](context, key.namespace, key.name)

    queue = Queue(one_pass, lambda key: context.metrics.failures.labels(key.kind.name).inc())
    try:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(lease.keep())
            tasks.create_task(watches.watch(queue))
            if hub:
                engine = ClusterEngine(context, hub.file)
                tasks.create_task(serve_hub(hub, engine, context.settings.cluster_name))
    except ExceptionGroup as group:
        raise group.exceptions[0] from None
    finally:
        await asyncio.wait([asyncio.create_task(queue.close())], timeout=_SECONDS_TO_THAW)


async def _check_installation(cluster: Cluster) -> None:
    for kind in *_RECONCILERS, kinds.SNAPSHOT:
        try:
            await cluster.request("GET", kind.path(), query={"limit": "1"})
        except ApiError as error:
            maker = "the CSI snapshot controller" if kind == kinds.SNAPSHOT else "the Helm chart"
            advice = f"; install {maker}" * error.is_refusal
            raise BlockhaulError(f"cannot list {kind.plural}: {error}{advice}") from None
    for kind in kinds.POLICY, kinds.POLICY_BINDING:
        for name in _POLICIES:
            if await cluster.get(kind, None, name) is None:
                raise BlockhaulError(
                    f"there is no {kind.name} {name}, without which users could borrow the "
                    "operator's rights; install the Helm chart, on Kubernetes 1.30 or later"
                )
