"""The instant of a Backup: pre hooks, freezes, VolumeSnapshots, thaws, post hooks.

That an instant has begun is stored first. One that was interrupted is undone and taken anew, since
nobody knows whether its guests stayed frozen.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable

from blockhaul.kubernetes.operator import guests, hooks, kinds, snapshots
from blockhaul.kubernetes.operator.client import ApiError
from blockhaul.kubernetes.operator.kinds import Body
from blockhaul.kubernetes.operator.objects import Backup
from blockhaul.kubernetes.operator.snapshots import UnfitError
from blockhaul.kubernetes.operator.statuses import Item, now
from blockhaul.runtime.backoff import pauses
from blockhaul.runtime.errors import CancelledError
from blockhaul.runtime.units import parse_duration

_AT_ONCE = 8  # requests, and frozen guests
_FIRST_PAUSE, _LAST_PAUSE = 0.05, 1.0


async def undo(backup: Backup) -> None:
    """What an interrupted instant may have left. Its VolumeSnapshots are for the caller."""

    async def thaw(item: Item) -> None:
        instance = await guests.running_instance(backup.cluster, backup.namespace, item.object_name)
        if instance and kinds.condition_of(instance, "AgentConnected"):
            await _thaw(backup, item)

    if backup.spec.freeze != "Never":
        await _for_each((each for each in backup.status.items if each.is_vm), thaw)
    await hooks.run_post_hooks(backup)


class Instant:
    def __init__(self, backup: Backup) -> None:
        self._backup, self._cluster = backup, backup.cluster
        self._began = now()
        self._planned: dict[str, list[Body]] = {}
        self._patience = parse_duration(backup.spec.snapshot_timeout)

    async def take(self) -> None:
        """Each item ends up cut or failed. Raises HookError, or CancelledError upon a deletion."""
        backup, planner = self._backup, await snapshots.Planner.of(self._backup)

        async def plan(item: Item) -> None:
            self._planned[item.name] = await planner.plan(item)

        await _for_each(self._open_items(), plan)
        if not self._open_items():
            return
        try:
            is_hooked = await hooks.run_pre_hooks(backup)
            await _together(self._cut_claims(), _for_each(self._open_items(vms=True), self._cut_vm))
        finally:
            backup.status.hook_failure = await hooks.run_post_hooks(backup)
        for item in self._open_items():
            measures = [item.consistency, "hooked" * is_hooked]
            item.consistency = "+".join(filter(None, measures)) or "crash"

    def _open_items(self, *, vms: bool | None = None) -> list[Item]:
        items = self._backup.status.items
        return [each for each in items if each.is_open and vms in (None, each.is_vm)]

    async def _cut_claims(self) -> None:
        await _for_each(self._open_items(vms=False), self._create)
        items = self._open_items(vms=False)
        self._fail_uncut(await self._await_cuts(items, self._patience))

    async def _cut_vm(self, item: Item) -> None:
        backup, name = self._backup, item.object_name
        instance = await guests.running_instance(self._cluster, backup.namespace, name)
        if instance is None or backup.spec.freeze == "Never":
            await self._create(item)
        elif obstacle := await guests.why_it_cannot_freeze(self._cluster, instance):
            self._go_on_unfrozen(item, obstacle)
            await self._create(item)
        elif await self._cut_frozen(item):
            item.consistency = "frozen"
            return
        self._fail_uncut(await self._await_cuts([item], self._patience))

    async def _cut_frozen(self, item: Item) -> bool:
        backup, limit = self._backup, parse_duration(self._backup.spec.freeze_timeout)
        deadline = time.monotonic() + limit  # the guest's own clock starts later
        try:
            try:
                await guests.freeze(self._cluster, backup.namespace, item.object_name, limit)
            except ApiError as error:
                self._go_on_unfrozen(item, str(error))
                await self._create(item)
                return False
            await self._create(item)
            uncut = await self._await_cuts([item], min(deadline - time.monotonic(), self._patience))
            is_in_time = not uncut and time.monotonic() < deadline
        finally:  # a freeze that failed may have frozen some filesystems
            lapse = await _thaw(backup, item)
        if not (lapse or is_in_time):
            lapse = "its snapshots were not cut while it was; raise freezeTimeout"
        if lapse:
            self._go_on_unfrozen(item, lapse)
        return not lapse

    def _go_on_unfrozen(self, item: Item, cause: str) -> None:
        if self._backup.spec.freeze == "Required":
            raise UnfitError(f"freeze is Required, and the guest was not held frozen: {cause}")
        item.note(f"the guest was not held frozen: {cause}")

    async def _create(self, item: Item) -> None:
        namespace, planned = self._backup.namespace, self._planned[item.name]
        try:
            await _together(*(self._cluster.create(kinds.SNAPSHOT, namespace, s) for s in planned))
        except ApiError as error:
            if error.is_refusal:
                raise UnfitError(f"its VolumeSnapshot was refused: {error}") from None
            raise

    async def _await_cuts(self, items: list[Item], seconds: float) -> list[tuple[Item, str]]:
        """Returns those that were not cut in that time, each with the storage's last complaint."""
        backup, deadline = self._backup, time.monotonic() + seconds
        waits = pauses(_FIRST_PAUSE, _LAST_PAUSE)
        uncut: list[tuple[Item, str]] = []
        while items:
            await asyncio.sleep(next(waits))
            found = {
                each["metadata"]["name"]: {"status": each.get("status", {})}
                async for each in snapshots.each_of(backup, items[0] if len(items) == 1 else None)
            }
            uncut = []
            for item in items:
                own = [found.get(each["metadata"]["name"], {}) for each in self._planned[item.name]]
                times = list(filter(None, map(snapshots.time_of, own)))
                if len(times) == len(own):
                    # Retention goes by this, and the storage's clock may be years out.
                    item.time = min(max(self._began, *times), now())
                else:
                    uncut.append((item, max(map(snapshots.error_of, own))))
            if not (items := [item for item, _ in uncut]) or time.monotonic() > deadline:
                break
            current = await self._cluster.get(
                backup.kind, backup.namespace, backup.name, brief=True
            )
            if current is None or kinds.is_deleting(current):
                raise CancelledError("the Backup was deleted")
        return uncut

    def _fail_uncut(self, uncut: list[tuple[Item, str]]) -> None:
        for item, complaint in uncut:
            cause = complaint or "check that the snapshot controller runs"
            item.fail(f"no snapshot was cut within {self._backup.spec.snapshot_timeout}: {cause}")


async def _thaw(backup: Backup, item: Item) -> str:
    """Returns why the freeze had ended before, if it had."""
    failure, lapse = await guests.thaw(backup.cluster, backup.namespace, item.object_name)
    if failure:
        message = f"{item.name} stays frozen for up to {backup.spec.freeze_timeout}: {failure}"
        await backup.event("ThawFailed", message, warning=True)
    return lapse


async def _for_each(items: Iterable[Item], action: Callable[[Item], Awaitable[None]]) -> None:
    waiting = iter(items)

    async def work() -> None:
        for item in waiting:
            try:
                await action(item)
            except UnfitError as error:
                item.fail(str(error))

    await _together(*(work() for _ in range(_AT_ONCE)))


async def _together(*work: Awaitable[object]) -> None:
    """Upon an error the rest still ends by itself, for cancelling it could cut a thaw short."""
    for outcome in await asyncio.gather(*work, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome
