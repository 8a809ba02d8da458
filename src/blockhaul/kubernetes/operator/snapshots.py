"""A Backup's VolumeSnapshots. Each is its Backup's until it is deleted or becomes a PVC's base."""

from datetime import datetime

import msgspec

from blockhaul.kubernetes import orders
from blockhaul.kubernetes.operator import kinds, manifests
from blockhaul.kubernetes.operator.kinds import Body, digest, labels_of
from blockhaul.kubernetes.operator.objects import Backup
from blockhaul.kubernetes.operator.selection import claims_in
from blockhaul.kubernetes.operator.statuses import Item
from blockhaul.runtime.errors import BlockhaulError

_IS_DEFAULT = "snapshot.storage.kubernetes.io/is-default-class"


class UnfitError(BlockhaulError):
    """This item cannot be backed up. The others go on."""


class Origin(orders.Record, frozen=True, kw_only=True):
    """What a PVC was at the instant. It rides on the VolumeSnapshot, which may outlive the PVC."""

    uid: str
    mode: orders.Mode
    capacity: int
    storage_class: str
    attachments: dict[str, str]


def origin_of(snapshot: Body) -> Origin:
    try:
        return msgspec.json.decode(snapshot["metadata"]["annotations"][kinds.SOURCE], type=Origin)
    except (KeyError, msgspec.DecodeError):
        name = snapshot["metadata"]["name"]
        raise UnfitError(f"something has changed the VolumeSnapshot {name}") from None


def name_of(backup: Backup, item: Item, claim: str) -> str:
    unique = digest(backup.uid, backup.status.attempt, item.name, claim)
    return f"{claim[:30].replace('.', '-')}-{unique}"


async def plan(backup: Backup, item: Item, classes: list[Body]) -> list[Body]:
    """The VolumeSnapshots to make. All that takes time is done here, before anything is frozen."""
    extra = {}
    if item.is_vm:
        machine = await backup.cluster.get(kinds.VM, backup.namespace, item.object_name)
        if machine is None:
            raise UnfitError(f"there is no VirtualMachine {item.object_name}")
        extra[item.object_name + manifests.VM_SUFFIX] = manifests.stored_form(kinds.VM, machine)
    return [
        await _plan_one(backup, item, claim, classes, extra if index == 0 else {})
        for index, claim in enumerate(claims_in(item))
    ]


async def _plan_one(
    backup: Backup, item: Item, name: str, classes: list[Body], extra: dict[str, str]
) -> Body:
    claim = await backup.cluster.get(kinds.CLAIM, backup.namespace, name)
    if claim is None or kinds.is_deleting(claim):
        raise UnfitError(f"there is no PVC {name}")
    if claim.get("status", {}).get("phase") != "Bound":
        raise UnfitError(f"the PVC {name} is not bound to a volume")
    volume = await backup.cluster.get(kinds.VOLUME, None, claim["spec"]["volumeName"])
    if not (volume and "csi" in volume["spec"] and claim["spec"].get("storageClassName")):
        raise UnfitError(
            f"the PVC {name} needs a CSI driver and a storage class, for its snapshots"
        )
    wanted = backup.spec.volume_snapshot_class_name
    origin = Origin(
        uid=claim["metadata"]["uid"],
        mode=claim["spec"].get("volumeMode", "Filesystem"),
        capacity=manifests.capacity_of(claim),
        storage_class=claim["spec"]["storageClassName"],
        attachments={name + manifests.CLAIM_SUFFIX: manifests.stored_form(kinds.CLAIM, claim)}
        | extra,
    )
    return {
        "metadata": {
            "name": name_of(backup, item, name),
            "labels": {
                kinds.MANAGED: "true",
                kinds.OWNER: backup.uid,
                kinds.ITEM: digest(item.name),
            },
            "annotations": {kinds.SOURCE: msgspec.json.encode(origin).decode()},
            "ownerReferences": backup.kind.owning(backup.metadata),
        },
        "spec": {
            "source": {"persistentVolumeClaimName": name},
            "volumeSnapshotClassName": choose_class(
                classes, volume["spec"]["csi"]["driver"], wanted
            ),
        },
    }


def choose_class(classes: list[Body], driver: str, wanted: str | None) -> str:
    """Never one that retains: each backup would leave a snapshot behind in the storage."""
    fitting = {
        each["metadata"]["name"]: each["metadata"].get("annotations", {}).get(_IS_DEFAULT) == "true"
        for each in classes
        if (each["driver"], each["deletionPolicy"]) == (driver, "Delete")
        and wanted in (None, each["metadata"]["name"])
    }
    chosen = [name for name, is_default in fitting.items() if is_default] or list(fitting)
    if not chosen:
        named = f" named {wanted}" if wanted else ""
        raise UnfitError(
            f"no VolumeSnapshotClass{named} has the driver {driver} and deletionPolicy Delete; "
            "have one made"
        )
    if len(chosen) > 1:
        raise UnfitError(
            f"{driver} has several VolumeSnapshotClasses; give volumeSnapshotClassName"
        )
    return str(chosen[0])


def labels_for(backup: Backup, item: Item | None = None) -> str:
    ours = f"{kinds.MANAGED},{kinds.OWNER}={backup.uid}"
    return ours if item is None else f"{ours},{kinds.ITEM}={digest(item.name)}"


def time_of(snapshot: Body) -> datetime | None:
    """When it was cut. It may be long until it is ready."""
    time = snapshot.get("status", {}).get("creationTime")
    return datetime.fromisoformat(time) if time else None


def is_ready(snapshot: Body) -> bool:
    return bool(snapshot.get("status", {}).get("readyToUse")) and not kinds.is_deleting(snapshot)


def error_of(snapshot: Body) -> str:
    return str((snapshot.get("status", {}).get("error") or {}).get("message", ""))


async def discard(backup: Backup, item: Item | None = None) -> None:
    labels = labels_for(backup, item)
    for each in await backup.cluster.all(kinds.SNAPSHOT, backup.namespace, labels, brief=True):
        await backup.cluster.delete(kinds.SNAPSHOT, each)


async def bases_of(backup: Backup, claim_uid: str) -> list[Body]:
    labels = f"{kinds.MANAGED},{kinds.BASE_OF}={claim_uid}"
    labels += f",{kinds.BASE_FOR}={backup.status.repository_uid}"
    return await backup.cluster.all(kinds.SNAPSHOT, backup.namespace, labels)


async def move_base(backup: Backup, volume: orders.SourceVolume) -> None:
    """Only once its snapshot is committed. The new base is there before the old one goes."""
    cluster, namespace = backup.cluster, backup.namespace
    snapshot = await cluster.get(kinds.SNAPSHOT, namespace, volume.snapshot, brief=True)
    is_useful = not isinstance(volume.tracker, orders.Untracked)
    if is_useful and snapshot and kinds.OWNER in labels_of(snapshot):
        labels = {kinds.BASE_OF: volume.claim_uid, kinds.BASE_FOR: backup.status.repository_uid}
        changes = {
            "labels": labels | dict.fromkeys([kinds.OWNER, kinds.ITEM]),
            "annotations": {kinds.SOURCE: None},
            # So it goes when its PVC does.
            "ownerReferences": kinds.CLAIM.owning({"name": volume.member, "uid": volume.claim_uid}),
        }
        await cluster.patch(kinds.SNAPSHOT, namespace, volume.snapshot, {"metadata": changes})
    for base in await bases_of(backup, volume.claim_uid):
        if base["metadata"]["name"] != volume.snapshot:
            await cluster.delete(kinds.SNAPSHOT, base)
