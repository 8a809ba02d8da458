"""The real mover in pods, under the chart's role. These tests play the operator's part."""

import itertools
import os

import msgspec
import pytest

from blockhaul import KeyFile, Repository, UntrackedError
from blockhaul.kubernetes import orders
from blockhaul.kubernetes.mover.csi import CsiTracker
from blockhaul.kubernetes.mover.marks import Marks
from tests.kubernetes.mover.rig import KIB, MIB, back_up, noise, source_volume
from tests.support.kube.api import dig, wait_for
from tests.support.kube.csi import DRIVER
from tests.support.kube.metadata import AUDIENCE, FIXED
from tests.support.minio import ACCESS_KEY, SECRET_KEY

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("kubernetes")]

BLOCK = 256 * KIB
_KEY = "k" * 64


class Movers:
    def __init__(self, cluster, location, repository):
        self.cluster, self.api, self.repository = cluster, cluster.api, repository
        self.namespace = namespace = cluster.namespace()
        self.location = location
        self.service = orders.MetadataService(
            address=cluster.metadata.address, audience=AUDIENCE, ca_cert=cluster.metadata.ca_cert
        )
        self._names = (f"move-{number}" for number in itertools.count())
        keys = {"AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": SECRET_KEY, "key": _KEY}
        self.api.create("Secret", "repository", namespace, stringData=keys)
        login = zip(["monitors", "userID", "userKey"], cluster.storage.credentials(), strict=True)
        self.api.create("Secret", "ceph", namespace, stringData=dict(login))
        self.api.create("ServiceAccount", orders.MOVER_ACCOUNT, namespace)
        self.api.create(
            *("RoleBinding", orders.MOVER_ACCOUNT, namespace),
            roleRef={"kind": "ClusterRole", "name": orders.MOVER_ACCOUNT},
            subjects=[{"kind": "ServiceAccount", "name": orders.MOVER_ACCOUNT}],
        )

    def cut(self, claim, name, mode="Block", number=0, **fields):
        """A snapshot, and a PVC of the same name that is made from it."""
        handle = self.cluster.snapshot(name, self.namespace, claim)
        source = {"apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": name}
        self.cluster.claim(name, self.namespace, mode=mode, dataSource=source)
        fields |= {"member": claim, "mode": mode, "driver": DRIVER, "snapshot": name}
        return source_volume(f"/volumes/{number}", handle=handle, **fields)

    def order(self, task, **limits):
        resources = orders.Resources(cpus=1, memory=512 * MIB, **limits)
        order = orders.Order(repository=self.location, resources=resources, task=task)
        spec = {"order": msgspec.to_builtins(order)}
        return self.api.create("Move", next(self._names), self.namespace, spec=spec)["metadata"][
            "name"
        ]

    def start(self, move, task, audience=AUDIENCE):
        """Returns the pod's name. A restore's PVCs are named MEMBER-restored."""
        token = {"serviceAccountToken": {"audience": audience, "path": "token"}}
        places = {
            orders.SECRET_DIRECTORY: {"secret": {"secretName": "repository"}},
            orders.CEPH_DIRECTORY: {"secret": {"secretName": "ceph"}},
            os.path.dirname(orders.AUDIENCE_TOKEN): {"projected": {"sources": [token]}},
            orders.SCRATCH_DIRECTORY: {"emptyDir": {}},
        }
        claims = getattr(task, "volumes", ())
        for each in claims:
            name = getattr(each, "snapshot", f"{each.member}-restored")
            claim = {"claimName": name, "readOnly": isinstance(task, orders.BackUp)}
            places[each.path] = {"persistentVolumeClaim": claim}
        names = {path: f"v{number}" for number, path in enumerate(places)}
        devices = [each.path for each in claims if each.mode == "Block"]
        container = {
            "name": "mover",
            "image": "blockhaul",
            "command": orders.MOVER_COMMAND,
            "env": [{"name": orders.MOVE_VARIABLE, "value": f"{self.namespace}/{move}"}],
            "securityContext": {"readOnlyRootFilesystem": True},
            "volumeDevices": [{"name": names[path], "devicePath": path} for path in devices],
            "volumeMounts": [
                {"name": names[path], "mountPath": path} for path in places if path not in devices
            ],
        }
        spec = {
            "restartPolicy": "Never",
            "serviceAccountName": orders.MOVER_ACCOUNT,
            "containers": [container],
            "volumes": [{"name": names[path], **source} for path, source in places.items()],
        }
        name = next(self._names)
        self.api.create(
            "Job",
            name,
            self.namespace,
            spec={"backoffLimit": 0, "podReplacementPolicy": "Failed", "template": {"spec": spec}},
        )
        [pod] = wait_for(lambda: self.api.list("Pod", self.namespace, f"job-name={name}"))
        return pod["metadata"]["name"]

    def exit_status(self, pod):
        def ended():
            states = dig(self.api.get("Pod", pod, self.namespace), "status.containerStatuses", [{}])
            return dig(states[0], "state.terminated")

        status = wait_for(ended, "the mover")["exitCode"]
        assert "Traceback" not in self.log(pod)
        return status

    def log(self, pod):
        return self.cluster.kubelet.log(pod, self.namespace)

    def report(self, move):
        status = self.api.get("Move", move, self.namespace).get("status", {})
        return msgspec.convert(status, orders.Report)

    def run(self, task, **options):
        pod = self.start(move := self.order(task), task, **options)
        assert self.exit_status(pod) == 0, self.log(pod)
        return self.report(move).result

    def check_roots(self, result, volumes, path):
        members = {each.name: each for each in self.repository.find(result.snapshot.id).members}
        for volume in volumes:
            path.write_bytes(self.cluster.storage.read(volume.handle))
            full = self.repository.backup(path, name=volume.handle).snapshot
            assert members[volume.member].root == full.members[0].root


@pytest.fixture(scope="module")
def chart(running_cluster):
    running_cluster.install_chart()


@pytest.fixture
def movers(cluster, chart, minio, s3_location, tmp_path):
    (tmp_path / "key").write_text(_KEY)
    location = orders.Location(url=s3_location, endpoint=minio.endpoint)
    with Repository.create(s3_location, KeyFile(tmp_path / "key")) as repository:
        yield (movers := Movers(cluster, location, repository))
    cluster.api.request("DELETE", cluster.api.path("Move", movers.namespace))  # for no operator
    cluster.api.delete("Namespace", movers.namespace)


def test_a_machine_s_disks_are_backed_up_by_their_changes_and_restored(movers, cluster, tmp_path):
    storage, namespace = cluster.storage, movers.namespace
    by_csi, by_rbd = cluster.claim("csi", namespace), cluster.claim("rbd", namespace)
    files = cluster.claim("files", namespace, mode="Filesystem")
    for seed, handle in enumerate([by_csi, by_rbd]):
        storage.write(handle, noise(12 * MIB, seed))
    with storage.mounted(files) as folder:
        (folder / "private").write_text("first")
        os.chown(folder / "private", 1234, 5678)
        (folder / "private").chmod(0o600)

    def cut(suffix, bases):
        return [
            movers.cut("csi", f"csi-{suffix}", tracker=movers.service, base_handle=bases[0]),
            movers.cut(
                "rbd", f"rbd-{suffix}", number=1, tracker=orders.Rbd(), base_handle=bases[1]
            ),
            movers.cut("files", f"files-{suffix}", "Filesystem", 2),
        ]

    first = cut("a", [None, None])
    full = movers.run(back_up(*first))
    assert (full.bytes_read, full.warnings) == (24 * MIB + 5, [])

    for offset in (1, 5, 14):
        storage.write(by_csi, noise(100 * KIB, offset), offset * MIB)
    storage.write(by_rbd, b"changed", 5 * MIB)
    cluster.metadata.kind, cluster.metadata.cut_after = FIXED, 1
    second = cut("b", [each.handle for each in first])
    result = movers.run(back_up(*second))
    assert (set(result.tracking.values()), result.warnings) == ({"used"}, [])
    assert len([call for call in cluster.metadata.calls if call.base]) == 3
    spot_checks = 8 * BLOCK + 4 * KIB
    for name, changed in [("csi-b", 3 * BLOCK), ("rbd-b", 4 * MIB)]:
        assert (
            changed <= storage.bytes_read[cluster.handle(name, namespace)] <= changed + spot_checks
        )
    movers.check_roots(result, second[:2], tmp_path / "copy")

    targets = [orders.TargetVolume(member=v.member, mode=v.mode, path=v.path) for v in second]
    made = [cluster.claim(f"{each.member}-restored", namespace, mode=each.mode) for each in targets]
    storage.write(made[0], b"left over", 15 * MIB)
    assert not movers.run(orders.Restore(snapshot=result.snapshot.id, volumes=targets)).warnings
    assert storage.read(made[0]) == storage.read(by_csi)
    assert storage.read(made[1]) == storage.read(by_rbd)
    with storage.mounted(made[2]) as folder:
        status = (folder / "private").stat()
        assert (status.st_uid, status.st_gid, status.st_mode & 0o777) == (1234, 5678, 0o600)
        assert (folder / "private").read_text() == "first"


def test_a_mover_says_how_far_it_is_and_stops_when_it_is_not_wanted(movers, cluster):
    cluster.storage.write(cluster.claim("disk", movers.namespace), noise(8 * MIB))
    task = back_up(movers.cut("disk", "cut"))
    moves = [movers.order(task, upload=16 * KIB) for _ in range(2)]  # it would take 8 minutes
    evicted, orphaned = (movers.start(move, task) for move in moves)
    movers.api.patch("Pod", evicted, movers.namespace, metadata={"finalizers": ["test.io/keep"]})
    wait_for(
        lambda: movers.api.get("Pod", orphaned, movers.namespace)["status"]["phase"] == "Running"
    )
    assert wait_for(lambda: movers.report(moves[0]).progress).total == 16 * MIB
    movers.api.delete("Pod", evicted, movers.namespace)
    movers.api.delete("Move", moves[1], movers.namespace)
    assert [movers.exit_status(pod) for pod in (evicted, orphaned)] == [1, 1]
    assert "told to stop" in movers.log(evicted)
    assert "has been deleted" in movers.log(orphaned)
    assert not movers.repository.snapshots()
    movers.api.patch("Pod", evicted, movers.namespace, metadata={"finalizers": None})


def test_the_exit_status_says_whether_another_attempt_is_of_use(movers):
    tasks = [orders.Describe(snapshot="missing\x1b[2J"), orders.List(), orders.List()]
    moves = [movers.order(task) for task in tasks]
    done = orders.Report(result=orders.Listed(repository_id="of an earlier attempt", snapshots=[]))
    movers.api.patch("Move", moves[1], movers.namespace, status=msgspec.to_builtins(done))
    movers.api.patch("Move", moves[2], movers.namespace, spec={"order": {"task": {"kind": "new"}}})
    pods = [movers.start(*each) for each in zip(moves, tasks, strict=True)]
    assert [movers.exit_status(pod) for pod in pods] == [2, 0, 2]
    assert movers.report(moves[0]).error.reason == "NoSnapshot"
    assert "\x1b" not in movers.report(moves[0]).error.message + movers.log(pods[0])
    assert movers.report(moves[1]) == done
    assert "the same image" in movers.report(moves[2]).error.message


def test_the_service_takes_only_a_token_for_its_audience_and_namespace(movers, mounts):
    for audience, namespace, cause in [
        ("another", movers.namespace, "UNAUTHENTICATED"),
        (AUDIENCE, "default", "PERMISSION_DENIED"),
    ]:
        token = movers.api.token_of(orders.MOVER_ACCOUNT, movers.namespace, audiences=[audience])
        (mounts / "token").write_text(token)
        tracker = CsiTracker(movers.service, namespace, "any", lambda seconds: None)
        with pytest.raises(UntrackedError, match=cause):
            tracker.mark_allocated(Marks(16 * MIB, BLOCK))
