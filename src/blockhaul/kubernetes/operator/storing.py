"""From an item's VolumeSnapshots to a mover's order, and from its result to the item."""

import functools

from blockhaul.kubernetes import orders
from blockhaul.kubernetes.operator import kinds, manifests, snapshots, tags
from blockhaul.kubernetes.operator.kinds import Body
from blockhaul.kubernetes.operator.moves import Attached, Move, Moves
from blockhaul.kubernetes.operator.objects import Backup, Repository
from blockhaul.kubernetes.operator.selection import claims_in
from blockhaul.kubernetes.operator.snapshots import Origin, UnfitError
from blockhaul.kubernetes.operator.statuses import Item, now, seconds_since
from blockhaul.kubernetes.orders import clipped
from blockhaul.runtime.units import counted, parse_duration

_RBD_DRIVER = "rbd.csi.ceph.com"


async def start(backup: Backup, repository: Repository, item: Item, moves: Moves) -> bool:
    """Returns False while its VolumeSnapshots are not ready."""
    found = [await _ready_snapshot(backup, item, claim) for claim in claims_in(item)]
    if not all(found):
        return False
    sources: list[orders.SourceVolume] = []
    attached: list[Attached] = []
    attachments: dict[str, str] = {}
    for index, (claim, snapshot) in enumerate(
        zip(claims_in(item), filter(None, found), strict=True)
    ):
        origin, path = snapshots.origin_of(snapshot), f"{orders.VOLUME_DIRECTORY}/{index}"
        if (content := await _content_of(backup, snapshot)) is None:
            raise UnfitError(f"the snapshot of {claim} has lost its VolumeSnapshotContent")
        driver = content["spec"]["driver"]
        tracker = await _tracker(repository, origin, driver, sources)
        source = orders.SourceVolume(
            member=claim,
            mode=origin.mode,
            path=path,
            claim_uid=origin.uid,
            driver=driver,
            snapshot=snapshot["metadata"]["name"],
            handle=content["status"]["snapshotHandle"],
            base_handle=await _base_handle(backup, origin),
            tracker=tracker,
        )
        sources.append(source)
        attached.append(
            Attached(path=path, mode=origin.mode, clone=_clone(snapshot, origin, driver))
        )
        attachments |= origin.attachments
    task = orders.BackUp(
        name=tags.snapshot_name(backup.context.settings, backup.namespace, item.name),
        tags=tags.of_backup(backup),
        time=item.time or now(),
        volumes=sources,
        attachments=attachments,
        frozen="frozen" in item.consistency,
        hooked="hooked" in item.consistency,
    )
    await moves.start(item.name, repository, task, attached)
    return True


async def collect(backup: Backup, item: Item, move: Move) -> None:
    """It may be done twice: the Move goes only after the item is saved."""
    result, task = move.result(orders.BackedUp), move.spec.order.task
    if result and isinstance(task, orders.BackUp):
        for volume in task.volumes:
            await snapshots.move_base(backup, volume)
        _record(item, result)
        counter = functools.partial(backup.context.metrics.bytes.labels, backup.namespace)
        counter("read").inc(max(result.bytes_read, 0))
        counter("uploaded").inc(max(result.bytes_uploaded, 0))
    else:
        item.fail(move.message or "the mover gave no result")
    await snapshots.discard(backup, item)


def record_snapshot(item: Item, stored: orders.Stored) -> None:
    item.phase, item.snapshot, item.time = "Completed", clipped(stored.id, 64), stored.time
    item.size = sum(each.size for each in stored.members)
    item.consistency = clipped(stored.consistency, 32)
    item.pvcs = [clipped(each.name, 253) for each in stored.members] if item.is_vm else []
    if stored.problems:
        item.phase = "Incomplete"
        if (unread := f"{counted(stored.problems, 'file')} could not be read") not in item.message:
            item.note(unread)


def _record(item: Item, result: orders.BackedUp) -> None:
    record_snapshot(item, result.snapshot)
    item.bytes_read, item.bytes_uploaded = result.bytes_read, result.bytes_uploaded
    whole = {member: why for member, why in result.tracking.items() if why != "used"}
    reasons = (f"{member}: {why}" if item.is_vm else why for member, why in whole.items())
    item.tracking = clipped("; ".join(reasons), 200) or "used" * bool(result.tracking)
    for warning in result.warnings:
        item.note(warning)


async def _ready_snapshot(backup: Backup, item: Item, claim: str) -> Body | None:
    name = snapshots.name_of(backup, item, claim)
    snapshot = await backup.cluster.get(kinds.SNAPSHOT, backup.namespace, name)
    if snapshot is None or kinds.is_deleting(snapshot):
        raise UnfitError(f"its VolumeSnapshot {name} was deleted before it was stored")
    if snapshots.is_ready(snapshot):
        return snapshot
    # The controller goes on trying after an error, and some storage takes hours without one.
    age = seconds_since(snapshot["metadata"]["creationTimestamp"])
    if (error := snapshots.error_of(snapshot)) and age > parse_duration(
        backup.spec.snapshot_timeout
    ):
        raise UnfitError(f"the snapshot of {claim} did not become ready: {error}")
    return None


async def _content_of(backup: Backup, snapshot: Body) -> Body | None:
    """Only if the binding holds both ways, or a user could name another namespace's content."""
    name = snapshot["status"].get("boundVolumeSnapshotContentName")
    content = await backup.cluster.get(kinds.SNAPSHOT_CONTENT, None, name) if name else None
    if content is None or not content.get("status", {}).get("snapshotHandle"):
        return None
    bound_to = content["spec"]["volumeSnapshotRef"].get("uid")
    return content if bound_to == snapshot["metadata"]["uid"] else None


async def _base_handle(backup: Backup, origin: Origin) -> str | None:
    bases = list(filter(snapshots.is_ready, await snapshots.bases_of(backup, origin)))
    content = await _content_of(backup, bases[-1]) if bases else None
    return content["status"]["snapshotHandle"] if content else None


async def _tracker(
    repository: Repository, origin: Origin, driver: str, others: list[orders.SourceVolume]
) -> orders.Tracker:
    if origin.mode == "Filesystem":
        return orders.Untracked(reason="files are compared by their metadata")
    if origin.is_shared:
        return orders.Untracked(reason="another VM has this disk too")
    for kind in kinds.METADATA_SERVICES:
        if service := await repository.cluster.get(kind, None, driver):
            spec = service["spec"]
            taken = (each.tracker for each in others)
            audiences = {t.audience for t in taken if isinstance(t, orders.MetadataService)}
            if audiences - {spec["audience"]}:
                return orders.Untracked(reason="another disk's driver has the mover's one token")
            return orders.MetadataService(
                address=spec["address"],
                audience=spec["audience"],
                ca_cert=spec["caCert"],
                knows_holes=origin.began_empty,
            )
    reason = f"{driver} has no SnapshotMetadataService"
    if not driver.endswith(_RBD_DRIVER):
        return orders.Untracked(reason=reason)
    if repository.spec.ceph:
        return orders.Rbd()
    return orders.Untracked(reason=f"{reason}, and the Repository names no Ceph Secret")


def _clone(snapshot: Body, origin: Origin, driver: str) -> Body:
    # Ceph may flatten a snapshot for a writable clone, which ends its tracking. Many other drivers
    # know no ReadOnlyMany, and a filesystem has to replay its journal.
    is_read_only = origin.mode == "Block" and driver.endswith(_RBD_DRIVER)
    size = manifests.quantity(snapshot["status"].get("restoreSize") or 0) or origin.capacity
    source = {"apiGroup": "snapshot.storage.k8s.io", "kind": kinds.SNAPSHOT.name}
    return {
        "accessModes": ["ReadOnlyMany" if is_read_only else "ReadWriteOnce"],
        "volumeMode": origin.mode,
        "storageClassName": origin.storage_class,
        "resources": {"requests": {"storage": str(size)}},
        "dataSource": source | {"name": snapshot["metadata"]["name"]},
    }
