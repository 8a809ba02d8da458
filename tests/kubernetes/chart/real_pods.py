"""What scripts/try-image does: the image as a mover, and as each Deployment of the chart.

There is no pod network, so pods share the node's, and listen on loopback.
"""

import contextlib
import json
import sys
import urllib.request
from pathlib import Path

import msgspec

from blockhaul.kubernetes import orders
from tests.kubernetes.mover.rig import MIB, back_up, noise, source_volume
from tests.support.devices import loop_device
from tests.support.kube.api import dig, wait_for
from tests.support.kube.cluster import CHART
from tests.support.kube.control_plane import ControlPlane
from tests.support.kube.crds import crds_in, foreign_crds
from tests.support.kube.real_node import NODE, start_node
from tests.support.minio import ACCESS_KEY, SECRET_KEY, run_minio

IMAGE = "localhost/blockhaul:tried"
NAMESPACE = "default"
S3_KEYS = {"AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": SECRET_KEY}
TENANTS = """\
[tenants.a]
access-key = "tenant-a"
secret-key = "0123456789abcdef"
prefix = "a"
role = "maintain"
"""


def run_pod(plane, name, spec, has_arrived):
    """Returns its status."""
    server = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(plane.port)}
    container = spec["containers"][0]
    container["env"] = container.get("env", []) + [
        {"name": k, "value": v} for k, v in server.items()
    ]
    spec |= {"nodeName": NODE, "hostNetwork": True, "restartPolicy": "Never"}
    plane.api.create("Pod", name, NAMESPACE, spec=spec)

    def arrived():
        status = plane.api.get("Pod", name, NAMESPACE)["status"]
        assert status["phase"] != "Failed", status
        return has_arrived(status) and status

    try:
        return wait_for(arrived, f"the pod {name}", seconds=180)
    except AssertionError:
        print(plane.run("kubectl", "describe", "pod", name).stdout)
        for log in Path("/var/log/pods").glob(f"{NAMESPACE}_{name}_*/*/*.log"):
            print(log.read_text())
        raise


def move(plane, location, name, task, attached):
    """`attached` has the host's path for each of the container's."""
    resources = orders.Resources(cpus=1, memory=512 * MIB)
    order = orders.Order(repository=location, resources=resources, task=task)
    plane.api.create("Move", name, NAMESPACE, spec={"order": msgspec.to_builtins(order)})
    volumes = {
        orders.SECRET_DIRECTORY: {"secret": {"secretName": "repository"}},
        orders.SCRATCH_DIRECTORY: {"emptyDir": {}},
        **{inside: {"hostPath": {"path": str(outside)}} for inside, outside in attached.items()},
    }
    container = {
        "name": "mover",
        "image": IMAGE,
        "command": orders.MOVER_COMMAND,
        "env": [{"name": orders.MOVE_VARIABLE, "value": f"{NAMESPACE}/{name}"}],
        "securityContext": {"runAsUser": 0, "readOnlyRootFilesystem": True},
        "volumeMounts": [{"name": f"v{n}", "mountPath": path} for n, path in enumerate(volumes)],
    }
    spec = {
        "serviceAccountName": orders.MOVER_ACCOUNT,
        "containers": [container],
        "volumes": [{"name": f"v{n}", **source} for n, source in enumerate(volumes.values())],
    }
    run_pod(plane, name, spec, lambda status: status["phase"] == "Succeeded")
    result = msgspec.convert(plane.api.get("Move", name, NAMESPACE)["status"], orders.Report).result
    plane.api.delete("Move", name, NAMESPACE)
    print(f"mover, {name}: {msgspec.json.encode(result).decode()}")
    return result


def try_movers(plane, location):
    api, account, folder = plane.api, orders.MOVER_ACCOUNT, plane.folder
    api.create("Secret", "repository", NAMESPACE, stringData=S3_KEYS | {"password": "password"})
    api.create("ServiceAccount", account, NAMESPACE)
    role, subject = (
        {"kind": "ClusterRole", "name": account},
        {"kind": "ServiceAccount", "name": account},
    )
    api.create("RoleBinding", account, NAMESPACE, roleRef=role, subjects=[subject])
    files = {f"file-{number}": noise(5000, number) for number in range(2000)}
    for name in ("files", "restored"):
        (folder / name).mkdir()
    for name, content in files.items():
        (folder / "files" / name).write_bytes(content)
    (folder / "disk.img").write_bytes(noise(64 * MIB))
    (folder / "restored.img").write_bytes(bytes(64 * MIB))
    volumes = (
        source_volume("/volumes/0"),
        source_volume("/volumes/1", member="files", mode="Filesystem"),
    )
    targets = [orders.TargetVolume(member=v.member, mode=v.mode, path=v.path) for v in volumes]

    move(plane, location, "create", orders.List(create=True), {})
    with loop_device(folder / "disk.img") as device:
        attached = {"/volumes/0": device, "/volumes/1": folder / "files"}
        stored = move(plane, location, "backup", back_up(*volumes), attached).snapshot
    with loop_device(folder / "restored.img") as device:
        attached = {"/volumes/0": device, "/volumes/1": folder / "restored"}
        move(
            plane,
            location,
            "restore",
            orders.Restore(snapshot=stored.id, volumes=targets),
            attached,
        )
    assert (folder / "restored.img").read_bytes() == noise(64 * MIB)
    assert {path.name: path.read_bytes() for path in (folder / "restored").iterdir()} == files
    print("the restored device and files are identical")


def try_trackers(plane):
    """They load libraries that nothing else does."""
    load = "import blockhaul.kubernetes.mover.csi, blockhaul.volumes.rbd.library as rbd; rbd.load()"
    spec = {"containers": [{"name": "load", "image": IMAGE, "command": ["python", "-c", load]}]}
    run_pod(plane, "trackers", spec, lambda status: status["phase"] == "Succeeded")
    print("gRPC and librbd load")


def try_deployment(plane, part):
    template = plane.api.get("Deployment", f"blockhaul-{part}", NAMESPACE)["spec"]["template"]
    spec = json.loads(json.dumps(template["spec"]).replace("0.0.0.0", "127.0.0.1"))
    for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
        spec["containers"][0][probe]["httpGet"]["host"] = "127.0.0.1"
    for volume in spec["volumes"]:
        if volume.pop("persistentVolumeClaim", None):
            volume["emptyDir"] = {}
    run_pod(
        plane, part, spec, lambda status: dig(status, "containerStatuses", [{}])[0].get("ready")
    )
    port = template["metadata"]["annotations"]["prometheus.io/port"]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{port}/metrics") as response:
        assert b"blockhaul_" in response.read()
    print(f"{part}: ready, with metrics")


def main(folder):
    with contextlib.ExitStack() as stack:
        (folder / "minio").mkdir()
        minio = stack.enter_context(run_minio(folder / "minio"))
        plane = ControlPlane(folder, stack)
        plane.start_api_server()
        plane.add_crds([*foreign_crds(), *crds_in(CHART / "crds")])
        plane.start_controllers()
        start_node(plane, [folder / "pause.tar", folder / "image.tar"])
        store = S3_KEYS | {"AWS_ENDPOINT_URL": minio.endpoint, "AWS_EC2_METADATA_DISABLED": "true"}
        secrets = {"s3": store, "admin": {"token": "t" * 32}, "tenants": {"tenants.toml": TENANTS}}
        for name, data in secrets.items():
            plane.api.create("Secret", name, NAMESPACE, stringData=data)
        values = (
            "image.tag=tried,hub.enabled=true,hub.adminSecret=admin,hub.insecure=true,"
            "gateway.enabled=true,gateway.tenantsSecret=tenants,gateway.insecure=true,"
            f"gateway.store=s3://{minio.make_bucket()}/gateway,gateway.storeSecret=s3"
        )
        plane.run("helm", "install", "blockhaul", CHART, "--skip-crds", "--set", values)
        url = f"s3://{minio.make_bucket()}/pods"
        try_movers(plane, orders.Location(url=url, endpoint=minio.endpoint))
        try_trackers(plane)
        for part in ("operator", "hub", "gateway"):
            try_deployment(plane, part)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
