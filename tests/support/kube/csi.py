"""A stand-in for a CSI driver with its provisioner, and for the snapshot controller."""

import re
import time

from tests.support.kube.api import ApiError, Controller, dig
from tests.support.kube.storage import CLUSTER_ID

DRIVER = "rbd.csi.ceph.com"
CLAIM, VOLUME = "PersistentVolumeClaim", "PersistentVolume"
SNAPSHOT, CONTENT = "VolumeSnapshot", "VolumeSnapshotContent"

_PROTECTION = "snapshot.storage.kubernetes.io/bound-protection"
_MODE_CHANGE = "snapshot.storage.kubernetes.io/allow-volume-mode-change"


def quantity(text):
    number, unit = re.fullmatch(r"(\d+)(\w*)", str(text)).groups()
    power = " KMGT".index(unit[:1].upper() or " ")
    return int(number) * (1024 if unit.endswith("i") else 1000) ** power


def now():
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())


class Csi(Controller):
    """Its storage classes are "rbd", the default, "other", "late", which waits for a pod, and
    "hollow", which holds no data."""

    def __init__(self, api, storage):
        handlers = {
            SNAPSHOT: self._snapshot,
            CONTENT: self._content,
            CLAIM: self._claim,
            VOLUME: self._volume,
        }
        super().__init__(api, handlers)
        self.storage = storage
        self.reset()
        self._handles = {}  # by the uid of a PVC or a VolumeSnapshot, so that nothing is made twice
        default = {"annotations": {"storageclass.kubernetes.io/is-default-class": "true"}}
        common = {"provisioner": DRIVER, "parameters": {"clusterID": CLUSTER_ID, "pool": "rbd"}}
        api.create("StorageClass", "rbd", metadata=default, **common)
        api.create("StorageClass", "other", **common)
        api.create("StorageClass", "hollow", **common)
        api.create("StorageClass", "late", volumeBindingMode="WaitForFirstConsumer", **common)
        default = {"annotations": {"snapshot.storage.kubernetes.io/is-default-class": "true"}}
        common = {"driver": DRIVER, "parameters": {"clusterID": CLUSTER_ID}}
        api.create(
            "VolumeSnapshotClass", "rbd", metadata=default, deletionPolicy="Delete", **common
        )

    def reset(self):
        self.held = set()
        """Steps that do not happen while they are in here: "cut", "ready", "provision"."""
        self.snapshot_error = None
        """While it is set, no snapshot is cut, and each shows this message."""
        self.on_cut = lambda namespace, claim: None

    def _claim(self, claim):
        metadata, spec = claim["metadata"], claim["spec"]
        provisioner = metadata.get("annotations", {}).get(
            "volume.kubernetes.io/storage-provisioner"
        )
        if provisioner != DRIVER or "volumeName" in spec or metadata["uid"] in self._handles:
            return
        if "provision" in self.held or "deletionTimestamp" in metadata:
            return
        size, source = quantity(spec["resources"]["requests"]["storage"]), None
        size += -size % (1 << 20)
        if "dataSource" in spec and not (source := self._source_of(claim, size)):
            return
        is_hollow = spec["storageClassName"] == "hollow"
        handle = self.storage.hollow(size) if is_hollow else self.storage.create(size, source)
        self._handles[metadata["uid"]] = handle
        attributes = {
            "clusterID": CLUSTER_ID,
            "pool": "rbd",
            "imageName": f"csi-vol-{handle[-36:]}",
        }
        reference = {key: metadata[key] for key in ("name", "namespace", "uid")}
        self.api.create(
            VOLUME,
            f"pvc-{metadata['uid']}",
            metadata={"annotations": {"pv.kubernetes.io/provisioned-by": DRIVER}},
            spec={
                **{key: spec[key] for key in ("accessModes", "volumeMode", "storageClassName")},
                "capacity": {"storage": str(size)},
                "claimRef": {"apiVersion": "v1", "kind": CLAIM, **reference},
                "persistentVolumeReclaimPolicy": "Delete",
                "csi": {"driver": DRIVER, "volumeHandle": handle, "volumeAttributes": attributes},
            },
        )

    def _source_of(self, claim, size):
        """The handle to clone. If the real provisioner would refuse, the PVC stays pending."""
        spec = claim["spec"]
        snapshot = self.seen(SNAPSHOT, spec["dataSource"]["name"], claim["metadata"]["namespace"])
        content = self.seen(CONTENT, dig(snapshot, "status.boundVolumeSnapshotContentName"))
        if not (content and dig(snapshot, "status.readyToUse")):
            return None
        may_change = dig(content, "metadata.annotations", {}).get(_MODE_CHANGE) == "true"
        mode = content["spec"].get("sourceVolumeMode", spec["volumeMode"])
        handle = content["status"]["snapshotHandle"]
        fits = self.storage.sizes.get(handle, size + 1) <= size
        return handle if fits and (may_change or mode == spec["volumeMode"]) else None

    def _volume(self, volume):
        is_released = dig(volume, "status.phase") == "Released"
        if is_released and volume["spec"]["persistentVolumeReclaimPolicy"] == "Delete":
            self.storage.delete(volume["spec"]["csi"]["volumeHandle"])
            if "deletionTimestamp" not in volume["metadata"]:
                self.api.delete(VOLUME, volume["metadata"]["name"])

    def _snapshot(self, snapshot):
        metadata = snapshot["metadata"]
        if "deletionTimestamp" in metadata:
            self._release(snapshot)
        elif _PROTECTION not in metadata.get("finalizers", ()):
            self._set_protection(SNAPSHOT, snapshot, [_PROTECTION])
        elif not dig(snapshot, "status.readyToUse") and (content := self._content_of(snapshot)):
            status = {
                "boundVolumeSnapshotContentName": content["metadata"]["name"],
                "creationTime": dig(snapshot, "status.creationTime") or now(),
                "restoreSize": str(content["status"]["restoreSize"]),
                "readyToUse": "ready" not in self.held,
            }
            if status != snapshot.get("status"):
                self.update(SNAPSHOT, snapshot, status=status | {"error": None})

    def _content_of(self, snapshot):
        content = self.seen(CONTENT, _content_name(snapshot))
        if content is None and dig(snapshot, "spec.source.persistentVolumeClaimName"):
            self._cut(snapshot)
        return content if dig(content, "status.readyToUse") else None

    def _cut(self, snapshot):
        metadata, name = (
            snapshot["metadata"],
            snapshot["spec"]["source"]["persistentVolumeClaimName"],
        )
        if "cut" in self.held or metadata["uid"] in self._handles:
            return
        # Asked for, since a watch that lags would have it refuse a PVC that is bound.
        bound_to = dig(self.api.get(CLAIM, name, metadata["namespace"]), "spec.volumeName")
        volume = bound_to and self.api.get(VOLUME, bound_to)
        class_name = snapshot["spec"].get("volumeSnapshotClassName", "rbd")
        snapshot_class = self.api.get("VolumeSnapshotClass", class_name)
        if self.snapshot_error or not (volume and snapshot_class):
            message = self.snapshot_error or "the PVC is not bound, or the class is missing"
            if dig(snapshot, "status.error.message") != message:
                error = {"message": message, "time": now()}
                self.update(SNAPSHOT, snapshot, status={"readyToUse": False, "error": error})
            return
        source = volume["spec"]["csi"]["volumeHandle"]
        self._handles[metadata["uid"]] = self.storage.snapshot(source)
        self.on_cut(metadata["namespace"], name)
        spec = {
            "driver": DRIVER,
            "deletionPolicy": snapshot_class["deletionPolicy"],
            "source": {"volumeHandle": source},
            "sourceVolumeMode": volume["spec"]["volumeMode"],
            "volumeSnapshotClassName": class_name,
            "volumeSnapshotRef": {key: metadata[key] for key in ("name", "namespace", "uid")},
        }
        protected = {"finalizers": [_PROTECTION]}
        created = self.api.create(CONTENT, _content_name(snapshot), metadata=protected, spec=spec)
        self.note(CONTENT, created)

    def _release(self, snapshot):
        metadata = snapshot["metadata"]
        if _PROTECTION not in metadata.get("finalizers", ()):
            return
        content = self.seen(CONTENT, _content_name(snapshot))
        if dig(content, "spec.deletionPolicy") != "Delete":
            self._set_protection(SNAPSHOT, snapshot, [])
        elif "deletionTimestamp" not in content["metadata"]:
            self.api.delete(CONTENT, content["metadata"]["name"])

    def _content(self, content):
        metadata, spec = content["metadata"], content["spec"]
        reference = spec["volumeSnapshotRef"]
        handle = spec["source"].get("snapshotHandle") or self._handles[reference["uid"]]
        if "deletionTimestamp" in metadata:
            if spec["deletionPolicy"] == "Delete":
                self.storage.delete(handle)
            self._set_protection(CONTENT, content, [])
        elif "status" not in content and handle in self.storage.sizes:
            status = {"snapshotHandle": handle, "restoreSize": self.storage.sizes[handle]}
            status |= {"readyToUse": True, "creationTime": time.time_ns()}
            self.update(CONTENT, content, status=status)

    def _set_protection(self, kind, found, ours):
        metadata = found["metadata"]
        others = [each for each in metadata.get("finalizers", ()) if each != _PROTECTION]
        change = {"finalizers": others + ours, "resourceVersion": metadata["resourceVersion"]}
        self.update(kind, found, metadata=change)
        if not (others or ours):
            raise ApiError(404, "that was its last finalizer")  # so that it is forgotten


def _content_name(snapshot):
    given = dig(snapshot, "spec.source.volumeSnapshotContentName")
    return given or f"snapcontent-{snapshot['metadata']['uid']}"
