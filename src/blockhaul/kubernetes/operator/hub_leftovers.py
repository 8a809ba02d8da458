"""The Moves and Restores of a hub's job, which no object collects if the hub gives that up."""

from blockhaul.kubernetes.operator import kinds
from blockhaul.kubernetes.operator.client import Cluster
from blockhaul.kubernetes.operator.kinds import Body, Kind
from blockhaul.kubernetes.operator.statuses import seconds_since

PREFIX = "hub-"
"""Begins their OWNER label."""

_DAY = 86400
# A repeat of its job takes a Restore up again. Without it, the PVCs would be written once more.
_KEPT_FOR = {kinds.MOVE: 2 * _DAY, kinds.RESTORE: 30 * _DAY}


def is_hubs(body: Body) -> bool:
    return kinds.labels_of(body).get(kinds.OWNER, "").startswith(PREFIX)


async def expire(cluster: Cluster, kind: Kind, ended: Body) -> float | None:
    """Returns in how many seconds to look again, if ever."""
    if not is_hubs(ended):
        return None
    if (left := _KEPT_FOR[kind] - seconds_since(ended["metadata"]["creationTimestamp"])) > 0:
        return left
    await cluster.delete(kind, ended)
    return None
