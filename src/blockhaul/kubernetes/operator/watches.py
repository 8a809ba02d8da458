"""kopf's watches. An event only says which objects to look at, so one that is missed costs time."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from typing import Any

import kopf

from blockhaul.kubernetes.operator import kinds
from blockhaul.kubernetes.operator.client import log_in
from blockhaul.kubernetes.operator.hub_leftovers import is_hubs
from blockhaul.kubernetes.operator.kinds import (
    BACKUP,
    MOVE,
    REPOSITORY,
    RESTORE,
    SCHEDULE,
    Body,
    Kind,
)
from blockhaul.kubernetes.operator.queue import Key, Queue
from blockhaul.runtime.errors import BlockhaulError
from blockhaul.runtime.threads import in_thread

SLOTS = Key(Kind("", "Slots", ""), "", "")
_OURS = {each.name: each for each in (REPOSITORY, SCHEDULE, BACKUP, RESTORE, MOVE)}
_MADE = (kinds.JOB, kinds.CLAIM, kinds.SNAPSHOT)
_OnChange = Callable[[Kind, Body, bool], None]


async def watch(queue: Queue) -> None:
    """On its way out kopf cancels every task of its loop, thaws too. So it gets its own thread."""
    loop, stop = asyncio.get_running_loop(), threading.Event()

    def on_change(kind: Kind, body: Body, is_gone: bool) -> None:
        if not stop.is_set():
            loop.call_soon_threadsafe(_wake, queue, kind, body, is_gone)

    def run() -> None:
        registry, settings = _configure(on_change)
        try:
            kopf.run(registry=registry, settings=settings, clusterwide=True)
        except Exception as error:
            raise BlockhaulError(f"the cluster cannot be watched: {error!r:.500}") from None
        raise BlockhaulError("the watches have ended; start the operator again")

    try:
        await in_thread(run)
    finally:
        stop.set()


def _configure(on_change: _OnChange) -> tuple[kopf.OperatorRegistry, kopf.OperatorSettings]:
    registry, settings = kopf.OperatorRegistry(), kopf.OperatorSettings()
    settings.scanning.disabled = True  # it would need the right to watch CRDs and namespaces
    settings.posting.enabled = False
    settings.peering.standalone = True  # the Lease decides
    settings.watching.chunk_size = 50
    settings.queueing.idle_timeout = 0.5  # until then kopf holds an object's last body
    settings.process.ultimate_exiting_timeout = None
    kopf.on.login(backoff=1, registry=registry)(log_in)
    for kind in *_OURS.values(), *_MADE:
        group, _, version = kind.api_version.rpartition("/")
        if kind in _MADE:
            settings.watching.label_selectors[group, version, kind.plural] = kinds.MANAGED
        register = kopf.on.event(group, version, kind.plural, id=kind.plural, registry=registry)
        register(_handler(on_change, kind))
    return registry, settings


def _handler(on_change: _OnChange, kind: Kind) -> Callable[..., Any]:
    async def on_event(event: Body, **_: object) -> None:
        on_change(kind, event["object"], event["type"] == "DELETED")

    return on_event


def _wake(queue: Queue, kind: Kind, body: Body, is_gone: bool) -> None:
    for key in _concerned(kind, body, is_gone):
        queue.wake(key)
    namespace, state = body["metadata"]["namespace"], kinds.labels_of(body).get(kinds.STATE)
    if kind == REPOSITORY:
        queue.wake_unfinished(namespace, BACKUP, RESTORE)
    elif kind in (BACKUP, RESTORE) and (is_gone or state != kinds.RUNNING):
        queue.wake_unfinished(namespace, BACKUP, RESTORE, REPOSITORY)


def _concerned(kind: Kind, body: Body, is_gone: bool) -> Iterator[Key]:
    """A pass costs several requests, so most events call for none."""
    metadata, labels = body["metadata"], kinds.labels_of(body)
    namespace, state = metadata["namespace"], labels.get(kinds.STATE)
    if _concerns_itself(kind, body, is_gone):
        yield Key(kind, namespace, metadata["name"])
    if kind == MOVE and (is_gone or kinds.SLOT not in labels):
        yield SLOTS
    if kind == BACKUP and kinds.OF_SCHEDULE in labels and (is_gone or state != kinds.RUNNING):
        yield Key(SCHEDULE, namespace, labels[kinds.OF_SCHEDULE])
    if _concerns_its_owner(kind, body, is_gone):
        for owner in metadata.get("ownerReferences", ()):
            if owner["apiVersion"] == MOVE.api_version and owner["kind"] in _OURS:
                yield Key(_OURS[owner["kind"]], namespace, owner["name"])


def _concerns_itself(kind: Kind, body: Body, is_gone: bool) -> bool:
    if kind != MOVE:
        return kind not in _MADE
    labels = kinds.labels_of(body)
    return not is_gone and (kinds.SLOT in labels or kinds.is_deleting(body) or is_hubs(body))


def _concerns_its_owner(kind: Kind, body: Body, is_gone: bool) -> bool:
    status = body.get("status") or {}
    if kind == MOVE:
        is_news = "result" not in status and bool(status.get("progress") or status.get("message"))
        return is_gone or is_news or kinds.STATE in kinds.labels_of(body)
    if kind == kinds.JOB:
        is_news = bool(status.get("ready") or status.get("conditions"))
        return is_gone or (is_news and not kinds.is_deleting(body))
    if kind == kinds.SNAPSHOT:
        return bool(status.get("readyToUse")) and not kinds.is_deleting(body)
    return kind == kinds.CLAIM and is_gone
