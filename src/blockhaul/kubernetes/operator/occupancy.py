"""What is at work on a namespace's PVCs. No run starts on one while `starting_in` is held."""

from collections.abc import Iterator

from blockhaul.kubernetes.operator import kinds
from blockhaul.kubernetes.operator.kinds import Body
from blockhaul.kubernetes.operator.moves import Move
from blockhaul.kubernetes.operator.objects import Backup
from blockhaul.kubernetes.operator.runs import Run
from blockhaul.kubernetes.operator.selection import claims_in


def claims_of(pod: Body) -> Iterator[str]:
    for volume in pod["spec"].get("volumes", ()):
        if "ephemeral" in volume:
            yield f"{pod['metadata']['name']}-{volume['name']}"
        elif claim := volume.get("persistentVolumeClaim"):
            yield claim["claimName"]


async def claims_being_restored(run: Run) -> set[str]:
    moves = run.cluster.each(kinds.MOVE, run.namespace, f"{kinds.TASK}=restore")
    return {attached.claim async for body in moves for attached in Move(body).spec.volumes}


async def backup_at_work(run: Run, claims: set[str], repository: str = "") -> str | None:
    """One that is cutting snapshots of any of these PVCs, or storing them in that Repository."""
    running = f"{kinds.STATE}={kinds.RUNNING}"
    async for body in run.cluster.each(kinds.BACKUP, run.namespace, running, page=10):
        other = Backup(run.context, body)
        if other.status.phase == "Snapshotting" or other.spec.repository == repository:
            theirs = (claims_in(each) for each in other.status.items)
            if not other.status.is_finished and any(map(claims.intersection, theirs)):
                return other.name
    return None
