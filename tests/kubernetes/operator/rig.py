"""The operator as a process under the chart's rights, and a namespace as its user sees it."""

import os
import re
import signal
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor

from blockhaul import KeyFile
from tests.support.kube import api as support
from tests.support.kube.api import Api, dig
from tests.support.minio import ACCESS_KEY, REGION, SECRET_KEY

IMAGE = "localhost/blockhaul:test"
MIB = 1 << 20
ENDS = ("Completed", "PartiallyFailed", "Failed", "Imported")


def wait_for(condition, what="a condition"):
    return support.wait_for(condition, what, seconds=240)  # several movers, one after another


def install(cluster):
    cluster.install_chart("--set", "image.tag=test", "--reset-values")


class Operator:
    def __init__(self, cluster, name="operator-0"):
        self._name, self._process, self._command = name, None, None
        self._kubeconfig = cluster.folder / f"{name}.kubeconfig"  # which no other rewrites
        cluster.kubeconfig_of("blockhaul-operator", "blockhaul").rename(self._kubeconfig)
        self._log = cluster.folder / f"{name}.log"
        self._log.touch()
        self._since = self._log.stat().st_size

    def start(self, *options, module="blockhaul", leads=True):
        """Unless it runs so already."""
        command = [sys.executable, "-m", module, "operator", "--metrics-listen", "0"]
        command += ["--mover-image", IMAGE, "--cluster-name", "east", *options]
        if self._process and self._process.poll() is None and command == self._command:
            return self
        self.kill()
        self._command, self._since = command, self._log.stat().st_size
        given = {"KUBECONFIG": str(self._kubeconfig), "POD_NAME": self._name}
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(command, env=os.environ | given, stderr=log)
        self.await_log(" leads" if leads else "on port")
        return self

    def await_log(self, text):
        wait_for(lambda: text in self.log() or self._process.poll() is not None, text)
        assert text in self.log()

    def log(self):
        return self._log.read_bytes()[self._since :].decode()

    @property
    def pid(self):
        return self._process.pid

    def kill(self, number=signal.SIGKILL):
        """Returns its exit status."""
        if self._process:
            self._process.send_signal(number)
            return self._process.wait()
        return None

    def get(self, path):
        port = re.search(r"on port (\d+)", self.log())[1]
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{port}{path}", timeout=30) as response:
            return response.read().decode()


class Tenant:
    """A namespace that enforces Pod Security `baseline`. Its `user` has the stock role `edit`."""

    def __init__(self, cluster, minio=None):
        self.cluster, self.api, self._minio = cluster, cluster.api, minio
        self.name = cluster.namespace(**{"pod-security.kubernetes.io/enforce": "baseline"})
        self.user = self.account("user", role="edit")
        self.grant("user", "subresources.kubevirt.io", "virtualmachineinstances/freeze", "update")
        self.grant("user", "kubevirt.io", "virtualmachines", "create")
        self.await_right(self.user, "blockhaul.io", "backups")
        self.await_right(self.user, "kubevirt.io", "virtualmachines")

    def account(self, name, role):
        self.api.create("ServiceAccount", name, self.name)
        self._bind(name, "ClusterRole", role)
        return Api(self.api.server, self.api.ca_file, self.api.token_of(name, self.name))

    def grant(self, account, group, resource, verb):
        name = f"role-{os.urandom(4).hex()}"
        rule = {"apiGroups": [group], "resources": [resource], "verbs": [verb]}
        self.api.create("Role", name, self.name, rules=[rule])
        self._bind(account, "Role", name)

    def await_right(self, user, group, resource, verb="create"):
        asked = {"namespace": self.name, "group": group, "resource": resource, "verb": verb}
        path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
        review = {"spec": {"resourceAttributes": asked}}
        user._kinds = self.api._kinds
        wait_for(lambda: user.request("POST", path, review)["status"]["allowed"], "a right")

    def _bind(self, account, kind, role):
        subjects = [{"kind": "ServiceAccount", "name": account, "namespace": self.name}]
        reference = {"kind": kind, "name": role}
        self.api.create(
            "RoleBinding", f"{account}-{role}", self.name, subjects=subjects, roleRef=reference
        )

    def connect(self, like=None, **spec):
        """Makes the Repository `main`: a new one, or that of another tenant."""
        if like:
            self.url, self.key = like.url, like.key
        else:
            self.url = f"s3://{self._minio.make_bucket()}/cluster"
            self.key = self.cluster.folder / f"{self.name}.key"
            KeyFile.generate(self.key)
        keys = {"AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": SECRET_KEY}
        self.user.create(
            "Secret", "keys", self.name, stringData=keys | {"key": self.key.read_text()}
        )
        place = {"url": self.url, "endpoint": self._minio.endpoint, "region": REGION}
        self.make("Repository", "main", **place | {"secretName": "keys", "create": not like} | spec)
        return self

    def make(self, kind, name, **spec):
        return self.user.create(kind, name, self.name, spec=spec)

    def back_up(self, name, **spec):
        return self.make("Backup", name, repository="main", **spec)

    def annotate(self, kind, name, key):
        notes = {f"blockhaul.io/{key}": os.urandom(4).hex()}
        self.user.patch(kind, name, self.name, metadata={"annotations": notes})

    def claim(self, name, data=b"", **options):
        handle = self.cluster.claim(name, self.name, **{"size": "4Mi"} | options)
        if data:
            self.cluster.storage.write(handle, data)
        return handle

    def read(self, claim):
        return self.cluster.storage.read(self.cluster.handle(claim, self.name))

    def pod(self, name, claim=None, labels=(), wait=True):
        volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": claim}}] * bool(claim)
        spec = {"containers": [{"name": "app", "image": "app"}], "volumes": volumes}
        self.user.create("Pod", name, self.name, metadata={"labels": dict(labels)}, spec=spec)
        if wait:
            self.until("Pod", name, "phase", "Running")

    def get(self, kind, name):
        return self.api.get(kind, name, self.name)

    def all(self, kind, labels=""):
        return self.api.list(kind, self.name, labels)

    def names(self, kind, labels=""):
        return sorted(each["metadata"]["name"] for each in self.all(kind, labels))

    def delete(self, kind, name):
        self.api.delete(kind, name, self.name)

    def until(self, kind, name, field, *values):
        """Returns the status, once a field of it has one of the values, or else any."""

        def reached():
            status = dig(self.get(kind, name), "status", {})
            return (status.get(field) in values if values else status.get(field)) and status

        return wait_for(reached, f"{field} of {kind} {self.name}/{name}")

    def ended(self, kind, name, phase="Completed"):
        status = self.until(kind, name, "phase", *ENDS)
        assert status["phase"] == phase, status
        return status

    def condition(self, kind, name, wanted, reason):
        def found():
            conditions = dig(self.get(kind, name), "status.conditions", ())
            return [
                each for each in conditions if (each["type"], each["reason"]) == (wanted, reason)
            ]

        return wait_for(found, f"{reason} on {kind} {self.name}/{name}")[0]

    def gone(self, kind, name):
        wait_for(lambda: self.get(kind, name) is None, f"the end of {kind} {name}")

    def movers(self):
        """The pods that were started."""
        started = self.cluster.kubelet.started
        return [each for each in started if each["metadata"]["namespace"] == self.name]

    def bases(self):
        """The PVC of each VolumeSnapshot that is not on its way out."""
        kept = (s for s in self.all("VolumeSnapshot") if "deletionTimestamp" not in s["metadata"])
        return sorted(each["spec"]["source"]["persistentVolumeClaimName"] for each in kept)

    def assert_tidy(self, claims, bases):
        """No mover, PVC or snapshot is left but these, in the cluster or in the storage."""
        movers = ("Move", ""), ("Job", ""), ("Pod", "blockhaul.io/managed")
        wait_for(lambda: not any(self.all(*each) for each in movers), "the last mover to go")
        assert self.bases() == sorted(bases)
        wait_for(lambda: self.names("PersistentVolumeClaim") == sorted(claims), "only these PVCs")

        def contents():
            found = self.api.list("VolumeSnapshotContent")
            return [c for c in found if c["spec"]["volumeSnapshotRef"]["namespace"] == self.name]

        wait_for(lambda: len(contents()) == len(bases), "the snapshots to leave the storage")
        assert not [key for key in self.cluster.peers.frozen if key[0] == self.name]


def together(*work):
    """Most of a scenario is waiting, so those with namespaces of their own run side by side."""
    with ThreadPoolExecutor(len(work)) as threads:
        return [each.result() for each in [threads.submit(each) for each in work]]


def task_of(api, pod):
    """The order that a mover's pod carries out."""
    namespace, name = pod["spec"]["containers"][0]["env"][0]["value"].split("/")
    return dig(api.get("Move", name, namespace), "spec.order.task", {})


def pretending(api, before=lambda pod, task, stopped: None):
    """For `kubelet.pretend`: movers that list and back up nothing, and say that it went well."""

    def mover(pod, stopped):
        task = task_of(api, pod)
        if outcome := before(pod, task, stopped):
            return outcome
        result = {"kind": task["kind"], "repositoryId": "0" * 32, "snapshots": []}
        if task["kind"] == "backup":
            members = [{"name": v["member"], "kind": "volume", "size": 1} for v in task["volumes"]]
            measures = [each for each in ("frozen", "hooked") if task.get(each)]
            snapshot = {key: task[key] for key in ("name", "time", "tags")} | {
                "id": os.urandom(16).hex(),
                "members": members,
                "consistency": "+".join(measures) or "crash",
            }
            counts = dict.fromkeys(["bytesRead", "bytesNew", "bytesUploaded"], 1)
            result = {"kind": "backup", "snapshot": snapshot, "tracking": {}, **counts}
        namespace, name = pod["spec"]["containers"][0]["env"][0]["value"].split("/")
        api.patch("Move", name, namespace, status={"result": result})
        return 0, ""

    return mover
