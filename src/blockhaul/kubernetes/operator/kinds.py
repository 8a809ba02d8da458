"""The kinds of object that the operator handles, and the labels by which it knows its own."""

import hashlib
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from blockhaul.kubernetes.orders import GROUP, VERSION

Body = dict[str, Any]


@dataclass(frozen=True)
class Kind:
    api_version: str
    name: str
    plural: str

    def path(self, namespace: str | None = None, name: str | None = None) -> str:
        parts = ["/apis" if "/" in self.api_version else "/api", self.api_version]
        if namespace is not None:
            parts += ["namespaces", quote(namespace, safe="")]
        parts.append(self.plural)
        if name is not None:
            parts.append(quote(name, safe=""))
        return "/".join(parts)

    def owning(self, metadata: Body) -> list[Body]:
        """The ownerReferences of what should go when this object does."""
        owner = {"name": metadata["name"], "uid": metadata["uid"]}
        return [{"apiVersion": self.api_version, "kind": self.name, **owner}]


_OURS, _SNAPSHOTS = f"{GROUP}/{VERSION}", "snapshot.storage.k8s.io/v1"
REPOSITORY = Kind(_OURS, "Repository", "repositories")
SCHEDULE = Kind(_OURS, "Schedule", "schedules")
BACKUP = Kind(_OURS, "Backup", "backups")
RESTORE = Kind(_OURS, "Restore", "restores")
MOVE = Kind(_OURS, "Move", "moves")

ACCOUNT = Kind("v1", "ServiceAccount", "serviceaccounts")
CLAIM = Kind("v1", "PersistentVolumeClaim", "persistentvolumeclaims")
EVENT = Kind("v1", "Event", "events")
NODE = Kind("v1", "Node", "nodes")
POD = Kind("v1", "Pod", "pods")
VOLUME = Kind("v1", "PersistentVolume", "persistentvolumes")
JOB = Kind("batch/v1", "Job", "jobs")
LEASE = Kind("coordination.k8s.io/v1", "Lease", "leases")
ROLE_BINDING = Kind("rbac.authorization.k8s.io/v1", "RoleBinding", "rolebindings")
STORAGE_CLASS = Kind("storage.k8s.io/v1", "StorageClass", "storageclasses")
POLICY = Kind(
    "admissionregistration.k8s.io/v1", "ValidatingAdmissionPolicy", "validatingadmissionpolicies"
)
POLICY_BINDING = Kind(
    POLICY.api_version, "ValidatingAdmissionPolicyBinding", "validatingadmissionpolicybindings"
)
SNAPSHOT = Kind(_SNAPSHOTS, "VolumeSnapshot", "volumesnapshots")
SNAPSHOT_CLASS = Kind(_SNAPSHOTS, "VolumeSnapshotClass", "volumesnapshotclasses")
SNAPSHOT_CONTENT = Kind(_SNAPSHOTS, "VolumeSnapshotContent", "volumesnapshotcontents")
METADATA_SERVICES = [
    Kind(f"cbt.storage.k8s.io/{version}", "SnapshotMetadataService", "snapshotmetadataservices")
    for version in ("v1beta1", "v1alpha1")
]
VM = Kind("kubevirt.io/v1", "VirtualMachine", "virtualmachines")
VM_INSTANCE = Kind("kubevirt.io/v1", "VirtualMachineInstance", "virtualmachineinstances")
VM_CONTROL = Kind("subresources.kubevirt.io/v1", VM_INSTANCE.name, VM_INSTANCE.plural)

FINALIZER = f"{GROUP}/cleanup"
MANAGED = f"{GROUP}/managed"
"""On all that the operator made and may delete. Admission keeps it from touching anything else."""
OWNER = f"{GROUP}/owner"  # the uid of the object that it was made for
BASE_OF = f"{GROUP}/base-of"  # the uid of the PVC whose changes count from this VolumeSnapshot
BASE_FOR = f"{GROUP}/base-for"  # the uid of the Repository
SLOT = f"{GROUP}/slot"  # a node runs one mover of each
TASK = f"{GROUP}/task"
STATE = f"{GROUP}/state"
RUNNING, STORED, FAILED, SETTLED = "running", "stored", "failed", "settled"
OF_SCHEDULE = f"{GROUP}/schedule"

# Annotations. A user gives one of the first three a new value, to have that done now.
RUN_NOW, SYNC_NOW, PRUNE_NOW = f"{GROUP}/run", f"{GROUP}/sync", f"{GROUP}/prune"
SOURCE = f"{GROUP}/source"
RESTORED_FROM = f"{GROUP}/restored-from"


def digest(*parts: object) -> str:
    """Fit for a label. A name with it is the same after a restart, so nothing is made twice."""
    return hashlib.sha256("\0".join(map(str, parts)).encode()).hexdigest()[:16]


def labels_of(body: Body) -> dict[str, str]:
    return body["metadata"].get("labels") or {}


def is_deleting(body: Body) -> bool:
    return "deletionTimestamp" in body["metadata"]


def condition_of(body: Body, kind: str, status: str = "True") -> Body | None:
    conditions = body.get("status", {}).get("conditions") or []
    return next((c for c in conditions if (c["type"], c["status"]) == (kind, status)), None)
