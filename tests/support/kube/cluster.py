"""A throwaway Kubernetes cluster, for tests and benchmarks.

    with run_cluster(folder, ceph) as cluster:
        namespace = cluster.namespace()
        disk = cluster.claim("disk", namespace)
        cluster.storage.write(disk, b"data")

The control plane is real. The nodes, the CSI driver and KubeVirt are stand-ins.
"""

import contextlib
import os
from pathlib import Path

import blockhaul
from tests.support.kube.api import dig, wait_for
from tests.support.kube.control_plane import PROGRAMS, ControlPlane
from tests.support.kube.crds import crds_in, foreign_crds
from tests.support.kube.csi import CLAIM, CONTENT, SNAPSHOT, VOLUME, Csi
from tests.support.kube.kubelet import Kubelet
from tests.support.kube.metadata import MetadataService
from tests.support.kube.peers import Peers
from tests.support.kube.storage import NoStorage, RbdStorage
from tests.support.programs import require

CHART = Path(blockhaul.__file__).parent / "kubernetes" / "chart"


class Cluster:
    def __init__(self, folder, ceph, stack):
        self.folder = folder
        self.plane = plane = ControlPlane(folder, stack)
        self.api, self.run, self.kubeconfig = plane.api, plane.run, plane.kubeconfig
        plane.start_api_server()
        plane.add_crds([*foreign_crds(), *crds_in(CHART / "crds")])
        self.peers = stack.enter_context(Peers(plane).serving())
        self.storage = RbdStorage(ceph, folder) if ceph else NoStorage()
        self.csi = stack.enter_context(Csi(self.api, self.storage))
        self.metadata = MetadataService(plane, self.storage, stack)
        self.kubelet = stack.enter_context(Kubelet(plane, self.storage, self.peers.port))
        self.peers.read_log = self.kubelet.log
        plane.start_controllers()

    def reset(self):
        """Undo what a test has set on the stand-ins, and fail if one of them did."""
        for each in (self.csi, self.peers, self.metadata, self.kubelet):
            each.reset()
        errors = [*self.csi.errors, *self.kubelet.errors]
        self.csi.errors.clear()
        self.kubelet.errors.clear()
        assert not errors, errors[0]

    def install_chart(self, *options, release="blockhaul", namespace="blockhaul"):
        """Its Deployments get no pods: run their commands with `kubeconfig_of`."""
        require("helm")
        where = ["--namespace", namespace, "--create-namespace", "--skip-crds"]
        self.run("helm", "upgrade", "--install", release, CHART, *where, *options)

    def kubeconfig_of(self, account, namespace):
        token = self.api.token_of(account, namespace, expirationSeconds=24 * 3600)
        return self.plane.write_kubeconfig(f"{namespace}.{account}", token, namespace)

    def namespace(self, **labels):
        name = f"test-{os.urandom(4).hex()}"
        self.api.create("Namespace", name, metadata={"labels": labels})
        wait_for(lambda: self.api.get("ServiceAccount", "default", name), "a new namespace")
        return name

    def claim(self, name, namespace, size="16Mi", mode="Block", labels=(), wait=True, **spec):
        """Makes a PVC. Returns its volume's handle, for `storage`."""
        spec = {"accessModes": ["ReadWriteOnce"], "volumeMode": mode, **spec}
        spec["resources"] = {"requests": {"storage": size}}
        self.api.create(CLAIM, name, namespace, metadata={"labels": dict(labels)}, spec=spec)
        return self.handle(name, namespace) if wait else None

    def handle(self, claim, namespace):
        """Of a PVC's volume, once that is bound."""

        def bound():
            found = self.api.get(CLAIM, claim, namespace)
            return dig(found, "status.phase") == "Bound" and found["spec"]["volumeName"]

        return self.api.get(VOLUME, wait_for(bound, f"the PVC {claim}"))["spec"]["csi"][
            "volumeHandle"
        ]

    def snapshot(self, name, namespace, claim):
        """Makes a VolumeSnapshot. Returns its handle."""

        def ready():
            status = self.api.get(SNAPSHOT, name, namespace).get("status", {})
            return status.get("readyToUse") and status["boundVolumeSnapshotContentName"]

        source = {"persistentVolumeClaimName": claim}
        self.api.create(SNAPSHOT, name, namespace, spec={"source": source})
        content = self.api.get(CONTENT, wait_for(ready, f"the snapshot {name}"))
        return content["status"]["snapshotHandle"]

    def virtual_machine(self, name, namespace, claims, labels=(), running=True, agent=True):
        spec = {
            "domain": {"devices": {"disks": [{"name": claim} for claim in claims]}},
            "volumes": [
                {"name": claim, "persistentVolumeClaim": {"claimName": claim}} for claim in claims
            ],
        }
        machine = {"runStrategy": "Always" if running else "Halted", "template": {"spec": spec}}
        metadata = {"labels": dict(labels)}
        self.api.create("VirtualMachine", name, namespace, metadata=metadata, spec=machine)
        if running:
            self.api.create("VirtualMachineInstance", name, namespace, spec=spec)
            kinds = ["Ready", *["AgentConnected"] * agent]
            conditions = [{"type": kind, "status": "True"} for kind in kinds]
            status = {"phase": "Running", "conditions": conditions}
            self.api.patch("VirtualMachineInstance", name, namespace, status=status)


@contextlib.contextmanager
def run_cluster(folder, ceph=None):
    """Without `ceph`, volumes hold no data, and movers must be pretended: see `Kubelet`."""
    require(*PROGRAMS, *["bwrap"] * bool(ceph))
    folder = Path(folder).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        yield Cluster(folder, ceph, stack)
