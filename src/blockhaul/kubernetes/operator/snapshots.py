"""A Backup's VolumeSnapshots. Each is its Backup's until it is deleted or becomes a PVC's base."""

from collections import defaultdict
from collections.abc import AsyncIterator
from datetime import datetime
from typing import Self

import msgspec

from blockhaul.kubernetes import orders
from blockhaul.kubernetes.operator import kinds, manifests
from blockhaul.kubernetes.operator.clones import CloneClasses
from blockhaul.kubernetes.operator.kinds import Body, digest, labels_of
from blockhaul.kubernetes.operator.objects import Backup
from blockhaul.kubernetes.operator.selection import claims_in
from blockhaul.kubernetes.operator.statuses import Item
from blockhaul.runtime.errors import BlockhaulError, UsageError

_IS_DEFAULT = "snapshot.storage.kubernetes.io/is-default-class"


class UnfitError(BlockhaulError):
    """This item cannot be backed up. The others go on."""


class Origin(orders.Record, frozen=True, kw_only=True):
    """What a PVC was at the instant. It rides on the VolumeSnapshot, which may outlive the PVC."""

    uid: str
    mode: orders.Mode
    capacity: int
    storage_class: str  # for its clone
    attachments: dict[str, str]
    bases: list[str]
    began_empty: bool
    is_shared: bool
    """Whether an earlier VM of the Backup has this disk too, and so has its one base."""


def origin_of(snapshot: Body) -> Origin:
    try:
        return msgspec.json.decode(snapshot["metadata"]["annotations"][kinds.SOURCE], type=Origin)
    except (KeyError, msgspec.DecodeError, RecursionError):
        name = snapshot["metadata"]["name"]
        raise UnfitError(f"something has changed the VolumeSnapshot {name}") from None


def name_of(backup: Backup, item: Item, claim: str) -> str:
    unique = digest(backup.uid, backup.status.attempt, item.name, claim)
    return f"{claim[:30].replace('.', '-')}-{unique}"


class Planner:
    """All that takes time is done here, before anything is frozen.

    The API server goes through a whole namespace to answer a selector. So the bases are listed
    once, and from then on each VolumeSnapshot is asked for by its name.
    """

    def __init__(
        self, backup: Backup, classes: list[Body], bases: list[Body], clones: CloneClasses
    ) -> None:
        self._backup, self._classes, self._clones = backup, classes, clones
        self._bases: defaultdict[str, list[str]] = defaultdict(list)
        for base in sorted(bases, key=lambda each: each["metadata"]["creationTimestamp"]):
            self._bases[labels_of(base)[kinds.BASE_OF]].append(base["metadata"]["name"])
        items = reversed(backup.status.items)
        self._first_user = {claim: item.name for item in items for claim in claims_in(item)}

    @classmethod
    async def of(cls, backup: Backup) -> Self:
        labels = f"{kinds.MANAGED},{kinds.BASE_OF},{kinds.BASE_FOR}={backup.status.repository_uid}"
        bases = await backup.cluster.all(kinds.SNAPSHOT, backup.namespace, labels, brief=True)
        classes = await backup.cluster.all(kinds.SNAPSHOT_CLASS, None)
        return cls(backup, classes, bases, await CloneClasses.of(backup.cluster))

    async def plan(self, item: Item) -> list[Body]:
        """The VolumeSnapshots to make."""
        backup, name, extra = self._backup, item.object_name, {}
        if item.is_vm:
            if (machine := await backup.cluster.get(kinds.VM, backup.namespace, name)) is None:
                raise UnfitError(f"there is no VirtualMachine {name}")
            extra[name + manifests.VM_SUFFIX] = manifests.stored_form(kinds.VM, machine)
        return [
            await self._plan_one(item, claim, extra if index == 0 else {})
            for index, claim in enumerate(claims_in(item))
        ]

    async def _plan_one(self, item: Item, name: str, extra: dict[str, str]) -> Body:
        backup = self._backup
        claim, driver = await _claim_and_driver(backup, name)
        uid, is_shared = claim["metadata"]["uid"], self._first_user[name] != item.name
        manifest = manifests.stored_form(kinds.CLAIM, claim)
        mode, capacity = claim["spec"].get("volumeMode", "Filesystem"), manifests.capacity_of(claim)
        try:
            storage_class = self._clones.choose(claim["spec"]["storageClassName"], mode, capacity)
        except UsageError as error:
            raise UnfitError(f"the PVC {name} cannot be read: {error}") from None
        origin = Origin(
            uid=uid,
            mode=mode,
            capacity=capacity,
            storage_class=storage_class,
            attachments={name + manifests.CLAIM_SUFFIX: manifest} | extra,
            bases=[] if is_shared else self._bases[uid],
            began_empty=began_empty(claim),
            is_shared=is_shared,
        )
        metadata = {
            "name": name_of(backup, item, name),
            "labels": {kinds.MANAGED: "true", kinds.OWNER: backup.uid},
            "annotations": {kinds.SOURCE: msgspec.json.encode(origin).decode()},
            "ownerReferences": backup.kind.owning(backup.metadata),
        }
        chosen = choose_class(self._classes, driver, backup.spec.volume_snapshot_class_name)
        spec = {"source": {"persistentVolumeClaimName": name}, "volumeSnapshotClassName": chosen}
        return {"metadata": metadata, "spec": spec}


async def _claim_and_driver(backup: Backup, name: str) -> tuple[Body, str]:
    claim = await backup.cluster.get(kinds.CLAIM, backup.namespace, name)
    if claim is None or kinds.is_deleting(claim):
        raise UnfitError(f"there is no PVC {name}")
    if kinds.MANAGED in labels_of(claim):
        raise UnfitError(f"the PVC {name} belongs to a running Restore or Backup")
    if claim.get("status", {}).get("phase") != "Bound":
        raise UnfitError(f"the PVC {name} is not bound to a volume")
    volume = await backup.cluster.get(kinds.VOLUME, None, claim["spec"]["volumeName"])
    if not (volume and "csi" in volume["spec"] and claim["spec"].get("storageClassName")):
        raise UnfitError(f"the PVC {name} needs a CSI driver and a storage class, for snapshots")
    return claim, volume["spec"]["csi"]["driver"]


def began_empty(claim: Body) -> bool:
    """Whether its volume was made for it, from nothing. Provisioners name those after its uid."""
    spec = claim["spec"]
    has_source = spec.get("dataSource") or spec.get("dataSourceRef")
    return not has_source and bool(spec["volumeName"].endswith(claim["metadata"]["uid"]))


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


async def each_of(backup: Backup, item: Item | None = None) -> AsyncIterator[Body]:
    """Those that are still the Backup's."""
    cluster, namespace = backup.cluster, backup.namespace
    if item is None:
        labels = f"{kinds.MANAGED},{kinds.OWNER}={backup.uid}"
        async for each in cluster.each(kinds.SNAPSHOT, namespace, labels):
            yield each
        return
    for claim in claims_in(item):
        found = await cluster.get(kinds.SNAPSHOT, namespace, name_of(backup, item, claim))
        if found and labels_of(found).get(kinds.OWNER) == backup.uid:
            yield found


def time_of(snapshot: Body) -> datetime | None:
    """When it was cut. It may be long until it is ready."""
    time = snapshot.get("status", {}).get("creationTime")
    return datetime.fromisoformat(time) if time else None


def is_ready(snapshot: Body) -> bool:
    return bool(snapshot.get("status", {}).get("readyToUse")) and not kinds.is_deleting(snapshot)


def error_of(snapshot: Body) -> str:
    return str((snapshot.get("status", {}).get("error") or {}).get("message", ""))


async def discard(backup: Backup, item: Item | None = None) -> None:
    async for each in each_of(backup, item):
        await backup.cluster.delete(kinds.SNAPSHOT, each)


async def bases_of(backup: Backup, origin: Origin) -> list[Body]:
    """Oldest first. There is one, unless somebody has deleted it or made another."""
    cluster, namespace = backup.cluster, backup.namespace
    found = [await cluster.get(kinds.SNAPSHOT, namespace, name) for name in origin.bases]
    return [each for each in found if each and labels_of(each).get(kinds.BASE_OF) == origin.uid]


async def move_base(backup: Backup, volume: orders.SourceVolume) -> None:
    """Only once its snapshot is committed. The old base goes first, since the new one names it."""
    cluster, namespace = backup.cluster, backup.namespace
    snapshot = await cluster.get(kinds.SNAPSHOT, namespace, volume.snapshot, brief=True)
    if snapshot is None or labels_of(snapshot).get(kinds.OWNER) != backup.uid:
        return
    try:
        old = await bases_of(backup, origin_of(snapshot))
    except UnfitError:
        return
    for base in old:
        await cluster.delete(kinds.SNAPSHOT, base)
    if not isinstance(volume.tracker, orders.Untracked):
        labels = {kinds.BASE_OF: volume.claim_uid, kinds.BASE_FOR: backup.status.repository_uid}
        changes = {
            "labels": labels | {kinds.OWNER: None},
            "annotations": {kinds.SOURCE: None},
            # So it goes when its PVC does.
            "ownerReferences": kinds.CLAIM.owning({"name": volume.member, "uid": volume.claim_uid}),
        }
        await cluster.patch(kinds.SNAPSHOT, namespace, volume.snapshot, {"metadata": changes})
