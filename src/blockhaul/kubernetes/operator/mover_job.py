"""The Job of a Move. The chart's admission policy refuses one that strays from this shape."""

from pathlib import PurePosixPath

from blockhaul.kubernetes import orders
from blockhaul.kubernetes.operator import kinds
from blockhaul.kubernetes.operator.kinds import Body
from blockhaul.kubernetes.operator.moves import Move
from blockhaul.kubernetes.operator.settings import Settings

_RETRIES = 2
_HOUSEKEEPING_SECONDS = 24 * 3600  # no Backup or Restore sets a limit to these
# To read files of any owner, and to restore them as they were.
_CAPABILITIES = ["CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "MKNOD", "SETFCAP"]


def made_for(move: Move, name: str) -> Body:
    """The metadata of its Job or one of its PVCs."""
    labels = {kinds.MANAGED: "true", kinds.OWNER: move.metadata["uid"]}
    return {"name": name, "labels": labels, "ownerReferences": kinds.MOVE.owning(move.metadata)}


def claim_name(move: Move, index: int) -> str:
    return move.spec.volumes[index].claim or f"{move.metadata['name']}-{index}"


def job_of(move: Move, settings: Settings) -> Body:
    metadata = made_for(move, move.metadata["name"])
    slot = {kinds.SLOT: kinds.labels_of(move.body)[kinds.SLOT]}
    # The scheduler keeps the cap, since only it knows where a volume can be attached.
    apart = {
        "labelSelector": {"matchLabels": slot},
        "namespaceSelector": {},
        "topologyKey": "kubernetes.io/hostname",
    }
    container, volumes = _container(move, settings), _volumes(move)
    pod = {
        "restartPolicy": "Never",
        "serviceAccountName": orders.MOVER_ACCOUNT,
        "hostname": "blockhaul-mover",
        "enableServiceLinks": False,
        "affinity": {
            "podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}
        },
        "nodeSelector": dict(settings.mover_node_selector),
        "tolerations": [{"key": key, "operator": "Exists"} for key in settings.mover_tolerations],
        "securityContext": {"runAsUser": 0, "seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [container | _attachments(move, volumes)],
        "volumes": [
            {"name": f"v{index}", **source} for index, source in enumerate(volumes.values())
        ],
    }
    labels = {**metadata["labels"], **slot, "app.kubernetes.io/name": "blockhaul-mover"}
    for_good = {"operator": "In", "values": [orders.FAILED_FOR_GOOD]}
    spec: Body = {
        "backoffLimit": _RETRIES,
        "podReplacementPolicy": "Failed",  # never two writers
        "podFailurePolicy": {
            "rules": [
                {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]},
                {"action": "FailJob", "onExitCodes": for_good},
            ]
        },
        "template": {"metadata": {"labels": labels}, "spec": pod},
    }
    if not move.spec.volumes:
        spec["activeDeadlineSeconds"] = _HOUSEKEEPING_SECONDS
    return {"metadata": metadata, "spec": spec}


def _container(move: Move, settings: Settings) -> Body:
    resources, where = move.spec.order.resources, move.metadata
    millicores = round(resources.cpus * 1000)
    return {
        "name": "mover",
        "image": settings.mover_image,
        "imagePullPolicy": settings.mover_pull_policy,
        "command": list(orders.MOVER_COMMAND),
        "env": [{"name": orders.MOVE_VARIABLE, "value": f"{where['namespace']}/{where['name']}"}],
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "resources": {
            "limits": {"cpu": f"{millicores}m", "memory": str(resources.memory)},
            "requests": {"cpu": f"{millicores // 4}m", "memory": str(resources.memory)},
        },
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"], "add": _CAPABILITIES},
        },
    }


def _volumes(move: Move) -> dict[str, Body]:
    """By their paths in the container."""
    spec = move.spec
    volumes: dict[str, Body] = {orders.SCRATCH_DIRECTORY: {"emptyDir": {}}}
    for path, name in (
        (orders.SECRET_DIRECTORY, spec.secret),
        (orders.CEPH_DIRECTORY, spec.ceph_secret),
    ):
        if name:  # optional, so that a mover starts and can say what is missing
            volumes[path] = {"secret": {"secretName": name, "optional": True, "defaultMode": 0o400}}
    if isinstance(task := spec.order.task, orders.BackUp):
        for source in task.volumes:
            if isinstance(source.tracker, orders.MetadataService):
                file = PurePosixPath(orders.AUDIENCE_TOKEN)
                token = {
                    "serviceAccountToken": {"audience": source.tracker.audience, "path": file.name}
                }
                volumes.setdefault(str(file.parent), {"projected": {"sources": [token]}})
    for index, attached in enumerate(spec.volumes):
        claim: Body = {"claimName": claim_name(move, index)}
        if attached.clone and attached.clone["accessModes"] == ["ReadOnlyMany"]:
            claim["readOnly"] = True
        volumes[attached.path] = {"persistentVolumeClaim": claim}
    return volumes


def _attachments(move: Move, volumes: dict[str, Body]) -> Body:
    devices = {each.path for each in move.spec.volumes if each.mode == "Block"}
    # Only the container's view is read-only: the node may have to replay a snapshot's journal.
    cloned = {each.path for each in move.spec.volumes if each.clone}
    named = [(f"v{index}", path) for index, path in enumerate(volumes)]
    return {
        "volumeDevices": [
            {"name": name, "devicePath": path} for name, path in named if path in devices
        ],
        "volumeMounts": [
            {"name": name, "mountPath": path, "readOnly": path in cloned}
            for name, path in named
            if path not in devices
        ],
    }
