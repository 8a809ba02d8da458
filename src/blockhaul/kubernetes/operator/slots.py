"""Which Moves may run. A slot is a label on the Move, so the count outlives the operator."""

import time
from collections import Counter
from collections.abc import Iterator

from blockhaul.kubernetes.operator import kinds
from blockhaul.kubernetes.operator.kinds import Body, labels_of
from blockhaul.kubernetes.operator.objects import Context
from blockhaul.kubernetes.operator.settings import Settings
from blockhaul.kubernetes.operator.statuses import now

_COUNT_NODES_EVERY = 30  # seconds


class Slots:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._capacity, self._valid_until = 0, 0.0

    async def hand_out(self) -> float | None:
        cluster, metrics = self._context.cluster, self._context.metrics
        if time.monotonic() > self._valid_until:
            self._capacity = await self._count_capacity()
            self._valid_until = time.monotonic() + _COUNT_NODES_EVERY
        moves = await cluster.all(kinds.MOVE, None, f"!{kinds.STATE}", brief=True)
        for move, slot in admit(moves, self._capacity, self._context.settings.movers_per_node):
            where = move["metadata"]
            where.setdefault("labels", {})[kinds.SLOT] = slot
            marks = {"labels": {kinds.SLOT: slot}, "annotations": {kinds.SLOT: now().isoformat()}}
            await cluster.patch(kinds.MOVE, where["namespace"], where["name"], {"metadata": marks})
        running = sum(kinds.SLOT in labels_of(each) for each in moves)
        metrics.capacity.set(self._capacity)
        metrics.movers.labels("running").set(running)
        metrics.movers.labels("waiting").set(len(moves) - running)
        return _COUNT_NODES_EVERY if moves else None

    async def _count_capacity(self) -> int:
        settings, capacity = self._context.settings, 0
        wanted = ",".join(f"{key}={value}" for key, value in settings.mover_node_selector.items())
        async for node in self._context.cluster.each(kinds.NODE, None, wanted, page=50):
            capacity += settings.movers_per_node * _takes_movers(node, settings)
            if capacity >= settings.max_movers:
                break
        # With no node, pods still have to be made: they say why, and may bring an autoscaler's.
        return min(capacity or settings.movers_per_node, settings.max_movers)


def admit(moves: list[Body], capacity: int, per_node: int) -> Iterator[tuple[Body, str]]:
    """The namespace with the fewest movers goes first. Then backups yield, and then the newer."""
    running = [each for each in moves if kinds.SLOT in labels_of(each)]
    waiting = [m for m in moves if kinds.SLOT not in labels_of(m) and not kinds.is_deleting(m)]
    by_namespace = Counter(each["metadata"]["namespace"] for each in running)
    by_slot = Counter(labels_of(each)[kinds.SLOT] for each in running)

    def precedence(move: Body) -> tuple[int, bool, str]:
        metadata, is_backup = move["metadata"], labels_of(move).get(kinds.TASK) == "backup"
        return by_namespace[metadata["namespace"]], is_backup, metadata["creationTimestamp"]

    for _ in range(min(capacity - len(running), len(waiting))):
        waiting.remove(move := min(waiting, key=precedence))
        slot = min(map(str, range(per_node)), key=by_slot.__getitem__)
        by_slot[slot] += 1
        by_namespace[move["metadata"]["namespace"]] += 1
        yield move, slot


def _takes_movers(node: Body, settings: Settings) -> bool:
    taints = node["spec"].get("taints", ())
    barring = {each["key"] for each in taints if each["effect"] != "PreferNoSchedule"}
    is_open = not node["spec"].get("unschedulable") and barring <= set(settings.mover_tolerations)
    return is_open and kinds.condition_of(node, "Ready") is not None
