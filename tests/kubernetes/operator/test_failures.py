"""Whatever is killed or deleted, the status is true, nothing leaks and no guest stays frozen."""

import random
import signal
import threading

import pytest

from blockhaul import KeyFile, Repository
from tests.kubernetes.operator.rig import MIB, Operator, pretending, task_of, together, wait_for
from tests.support.kube import csi as csi_module
from tests.support.kube.api import dig

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("kubernetes")]

CONTENT = random.Random(3).randbytes(4 * MIB)
HOOK = {"podSelector": {"matchLabels": {"app": "db"}}, "pre": ["lock"], "post": ["unlock"]}


def with_guest(tenant):
    tenant.connect().claim("boot", CONTENT)
    tenant.cluster.virtual_machine("db", tenant.name, ["boot"])
    tenant.pod("db", labels={"app": "db"})
    return tenant


def what_happened(tenant):
    events = (each for each in tenant.cluster.peers.events if each[1] == tenant.name)
    return [each[3][0] if each[0] == "exec" else each[0] for each in events]


def stored_in(tenant):
    with Repository.open(tenant.url, KeyFile(tenant.key)) as repository:
        return repository.snapshots()


def test_the_operator_is_killed_in_each_phase(operator, tenants, cluster, minio, monkeypatch):
    operator.start()
    home, csi, unlocked = with_guest(tenants()), cluster.csi, threading.Event()
    cluster.peers.on_exec = lambda *_: (int(not unlocked.wait(240)), "")
    csi.held = {"cut", "ready"}
    home.back_up("all", vms=["db"], hooks=[HOOK], freezeTimeout="1h")

    wait_for(lambda: what_happened(home) == ["lock"], "the pre hook")
    operator.kill()
    unlocked.set()
    operator.start()
    wait_for(lambda: cluster.peers.frozen and home.all("VolumeSnapshot"), "the freeze")
    operator.kill()
    csi.held = {"ready"}
    operator.start()
    home.until("Backup", "all", "phase", "Moving")
    undone, whole = ["unfreeze", "unlock"], ["lock", "freeze", "unfreeze", "unlock"]
    assert what_happened(home) == ["lock", *undone, "lock", "freeze", *undone, *whole]

    operator.kill()
    cluster.kubelet.is_holding, csi.held = True, set()
    operator.start()
    [job] = wait_for(lambda: home.names("Job"), "the mover")
    operator.kill()
    cluster.kubelet.is_holding = False
    home.until("Move", job, "result")
    operator.start()
    [item] = home.ended("Backup", "all")["items"]
    assert item["consistency"] == "frozen+hooked"
    minio.configure(monkeypatch)
    assert [each.id for each in stored_in(home)] == [item["snapshot"]]

    home.make("Restore", "copy", backup="all", rename={"pvcs": {"boot": "copy"}})
    wait_for(lambda: home.get("PersistentVolumeClaim", "copy"), "the new PVC")
    operator.kill()
    operator.start()
    home.ended("Restore", "copy")
    assert home.read("copy") == CONTENT
    home.assert_tidy(["boot", "copy"], bases=["boot"])


def test_a_pass_may_end_after_any_write(operator, tenants, cluster):
    operator.start(module="tests.kubernetes.operator.forgetful")
    cluster.metadata.withdraw()  # so librbd is asked
    home, keys = tenants(), ["monitors", "userID", "userKey"]
    ceph = dict(zip(keys, cluster.storage.credentials(), strict=True))
    home.user.create("Secret", "ceph", home.name, stringData=ceph)
    home.connect(ceph={"secretName": "ceph"}).claim("disk", CONTENT)
    for name in "first", "second":
        home.back_up(name, pvcs=["disk"])
    items = [home.ended("Backup", name)["items"][0] for name in ("first", "second")]
    assert [each["tracking"] for each in items].count("used") == 1  # one waited for the other
    home.make("Restore", "copy", backup="second", rename={"pvcs": {"disk": "copy"}})
    home.ended("Restore", "copy")
    assert home.read("copy") == CONTENT
    home.assert_tidy(["copy", "disk"], bases=["disk"])
    assert operator.log().count("the reply was lost") > 40
    assert len(home.movers()) == 5


def test_movers_die_runs_are_deleted_and_a_base_is_lost(
    operator, tenants, cluster, minio, monkeypatch
):
    operator.start("--movers-per-node", "8")
    minio.configure(monkeypatch)
    instead = {}  # of the first mover of a task, by its namespace, its owner and its kind

    def pretend(pod, stopped):
        owner = pod["metadata"]["name"].partition("-")[0]
        key = pod["metadata"]["namespace"], owner, task_of(cluster.api, pod).get("kind")
        return instead.pop(key)(pod, stopped) if key in instead else None

    cluster.kubelet.pretend = pretend

    def running_mover(tenant, task):
        def found():
            pods = (p for p in tenant.all("Pod") if dig(p, "status.phase") == "Running")
            return next((p for p in pods if task_of(cluster.api, p).get("kind") == task), None)

        return wait_for(found, f"a mover's {task}")

    def backing_up(**spec):
        home = tenants().connect(**spec)
        home.claim("disk", CONTENT)
        return home

    def killed_while_it_uploads():
        home = backing_up(limits={"upload": "1Mi"})
        home.back_up("all", pvcs=["disk"])
        pod = running_mover(home, "backup")
        bucket = home.url.split("/")[2]
        wait_for(lambda: b"leases/" in minio.request("GET", f"/{bucket}?list-type=2")[1])
        cluster.kubelet.kill(pod)
        [item] = home.ended("Backup", "all")["items"]
        assert [each.id for each in stored_in(home)] == [item["snapshot"]]
        with Repository.open(home.url, KeyFile(home.key)) as repository:
            repository.volume(item["snapshot"]).read_into(memoryview(data := bytearray(4 * MIB)), 0)
        assert data == CONTENT
        home.assert_tidy(["disk"], bases=["disk"])

    def killed_between_its_commit_and_its_report():
        home = backing_up()

        def commit_and_die(pod, stopped):
            task, copy = task_of(cluster.api, pod), cluster.folder / f"{home.name}.img"
            copy.write_bytes(CONTENT)
            with Repository.open(home.url, KeyFile(home.key)) as repository:
                repository.backup(copy, name=task["name"], tags=task["tags"])
            return 137, ""

        instead[home.name, "all", "backup"] = commit_and_die
        home.back_up("all", pvcs=["disk"])
        [item] = home.ended("Backup", "all")["items"]
        assert [each.id for each in stored_in(home)] == [item["snapshot"]]
        home.assert_tidy(["disk"], bases=["disk"])

    def failing_for_good():
        home = backing_up()
        instead[home.name, "all", "backup"] = lambda pod, stopped: (2, "last \x1b[2Jwords")
        home.back_up("all", pvcs=["disk", "absent"])
        absent, disk = home.ended("Backup", "all", "Failed")["items"]
        assert absent["message"] == "there is no PVC absent"
        assert disk["message"] == "the mover ended with status 2: last  [2Jwords"
        home.assert_tidy(["disk"], bases=[])

    def deleted_while_it_uploads():
        home = backing_up(limits={"upload": "16Ki"})
        home.back_up("all", pvcs=["disk"])
        running_mover(home, "backup")
        home.delete("Backup", "all")
        home.gone("Backup", "all")
        assert home.all("Move") == home.all("Job") == stored_in(home) == []
        home.assert_tidy(["disk"], bases=[])

    def a_restore_is_killed_and_another_deleted():
        home = backing_up()
        home.back_up("all", pvcs=["disk"])
        home.ended("Backup", "all")

        def scribble_and_die(pod, stopped):
            cluster.storage.write(cluster.handle("copy", home.name), b"half" * 1000, MIB)
            return 137, ""

        instead[home.name, "copy", "restore"] = scribble_and_die
        instead[home.name, "half", "restore"] = lambda pod, stopped: (143 * stopped.wait(240), "")
        for name in "copy", "half":
            home.make("Restore", name, backup="all", rename={"pvcs": {"disk": name}})
        wait_for(lambda: (home.name, "half", "restore") not in instead, "the restore")
        home.back_up("meanwhile", pvcs=["half"])
        assert "a Restore is writing" in home.ended("Backup", "meanwhile", "Failed")["message"]
        home.delete("Restore", "half")
        home.gone("Restore", "half")
        home.ended("Restore", "copy")
        assert home.read("copy") == CONTENT
        home.assert_tidy(["copy", "disk"], bases=["disk"])

    def a_restore_waits_for_an_instant():
        home, released = backing_up(), threading.Event()
        cluster.peers.on_exec = lambda *_: (int(released.wait(240)), "")
        home.pod("db", labels={"app": "db"})
        home.back_up("all", pvcs=["disk"])
        home.ended("Backup", "all")
        home.back_up("next", pvcs=["disk"], hooks=[HOOK | {"timeout": "1h"}])
        wait_for(lambda: what_happened(home), "the pre hook")
        home.make("Restore", "undo", backup="all", overwrite=True)
        waiting = "waiting, because the Backup next is cutting snapshots of the same PVCs"
        home.until("Restore", "undo", "message", waiting)
        home.delete("Restore", "undo")
        home.gone("Restore", "undo")
        released.set()
        home.ended("Backup", "next", "Failed")

    def the_base_is_lost():
        home = backing_up()

        def back_up(name, **spec):
            home.back_up(name, pvcs=["disk"], **spec)
            [item] = home.ended("Backup", name)["items"]
            assert home.bases() == ["disk"]
            return item

        back_up("first", deletionPolicy="Forget")
        home.delete("VolumeSnapshot", *home.names("VolumeSnapshot"))
        lost = back_up("second")
        assert lost["tracking"] == "the VolumeSnapshot of the last backup is gone"
        assert lost["bytesRead"] == len(CONTENT)
        home.delete("Backup", "second")  # which forgets nothing, so it is found again
        home.delete("Backup", "first")
        assert back_up("third")["tracking"] == "used"
        [found] = wait_for(lambda: [name for name in home.names("Backup") if "second-" in name])
        assert home.ended("Backup", found, "Imported")["items"][0]["snapshot"] == lost["snapshot"]
        assert (home.names("Backup"), len(stored_in(home))) == ([found, "third"], 2)
        home.assert_tidy(["disk"], bases=["disk"])

    def with_no_secret():
        home = tenants().connect(secretName="absent")
        assert (
            "Secret is missing" in home.condition("Repository", "main", "Ready", "Usage")["message"]
        )
        home.back_up("all", pvcSelector={}, timeout="1s")
        home.until("Backup", "all", "phase")
        home.ended("Backup", "all", "Failed")

    together(
        killed_while_it_uploads,
        killed_between_its_commit_and_its_report,
        failing_for_good,
        deleted_while_it_uploads,
        a_restore_is_killed_and_another_deleted,
        a_restore_waits_for_an_instant,
        the_base_is_lost,
        with_no_secret,
    )


def test_a_guest_is_thawed_when_its_backup_is_deleted_or_the_leader_stops(
    operator, tenants, cluster
):
    cluster.kubelet.pretend, cluster.csi.held = pretending(cluster.api), {"cut"}
    operator.start()
    standby = Operator(cluster, "operator-1").start(leads=False)
    try:
        home, whole = with_guest(tenants()), ["lock", "freeze", "unfreeze", "unlock"]
        home.back_up("deleted", vms=["db"], hooks=[HOOK], freezeTimeout="1h")
        wait_for(lambda: cluster.peers.frozen, "the freeze")
        home.delete("Backup", "deleted")
        home.gone("Backup", "deleted")
        assert what_happened(home) == whole
        home.assert_tidy(["boot"], bases=[])

        home.back_up("handed-over", vms=["db"], hooks=[HOOK], freezeTimeout="1h")
        wait_for(lambda: cluster.peers.frozen, "the freeze")
        assert standby.get("/readyz") == standby.get("/healthz") == "ok\n"
        assert "blockhaul_operator_leader 0.0" in standby.get("/metrics")
        assert operator.kill(signal.SIGTERM) == 0
        assert what_happened(home)[:8] == whole * 2
        cluster.csi.held = set()
        assert home.ended("Backup", "handed-over")["attempt"] == 2
        home.assert_tidy(["boot"], bases=["boot"])
    finally:
        standby.kill(signal.SIGTERM)


def test_hooks_freezes_and_snapshots_that_fail_are_told_as_they_are(operator, tenants, cluster):
    cluster.kubelet.pretend = pretending(cluster.api)
    operator.start()
    home = with_guest(tenants())
    home.claim("plain")
    cluster.virtual_machine("mute", home.name, ["plain", "boot"], agent=False)
    cluster.peers.on_exec = lambda _, __, ___, command: (3, "no") if "fail" in command else (0, "")

    def outcome(name, phase, **spec):
        cluster.peers.events.clear()
        home.back_up(name, **spec)
        return home.ended("Backup", name, phase)

    failed = outcome("pre", "Failed", vms=["db"], hooks=[HOOK | {"pre": ["fail", "a b&c=$(d)"]}])
    assert "the pre hook `fail` failed: in pod db" in failed["message"]
    assert [each[3] for each in cluster.peers.events] == [["fail", "a b&c=$(d)"], ["unlock"]]
    nobody = HOOK | {"podSelector": {"matchLabels": {"app": "absent"}}}
    assert (
        "selects no running pod" in outcome("none", "Failed", vms=["db"], hooks=[nobody])["message"]
    )
    assert (
        "selects no PVC" in outcome("empty", "Failed", pvcSelector=nobody["podSelector"])["message"]
    )
    assert "agent" in outcome("required", "Failed", vms=["mute"], freeze="Required")["message"]

    hooks = [nobody | {"onError": "Continue"}, HOOK | {"post": ["fail"]}]
    partial = outcome("post", "PartiallyFailed", vmSelector={}, pvcSelector={}, hooks=hooks)
    assert "the post hook" in partial["message"]
    assert [each["consistency"] for each in partial["items"]] == ["frozen", "crash"]
    assert "agent is not connected" in partial["items"][1]["message"]

    cluster.peers.thaw_error = "couldn't hold writes: fsfreeze is limited up to 10 seconds"
    [item] = outcome("windows", "Completed", vms=["db"])["items"]
    assert (item["consistency"], "Windows holds a freeze" in item["message"]) == ("crash", True)

    cluster.csi.snapshot_error = "the pool is full"
    failed = outcome("uncut", "Failed", vms=["db"], freezeTimeout="1s", snapshotTimeout="2s")
    assert failed["message"] == "vm/db: no snapshot was cut within 2s: the pool is full"
    cluster.peers.events.clear()
    home.back_up("late", vms=["db"], freezeTimeout="1s")
    wait_for(lambda: "unfreeze" in what_happened(home), "the thaw")
    cluster.csi.snapshot_error = None
    [item] = home.ended("Backup", "late")["items"]
    assert (item["consistency"], "raise freezeTimeout" in item["message"]) == ("crash", True)
    home.assert_tidy(["boot", "plain"], bases=["boot", "plain"])


def test_a_clone_is_stored_with_the_inherited_data_that_its_driver_calls_a_hole(
    operator, tenants, cluster, minio, monkeypatch, tmp_path
):
    operator.start()
    home = tenants().connect()
    cluster.storage.write(home.claim("golden", size="16Mi"), b"too little for a sample", 9 * MIB)
    cluster.snapshot("golden", home.name, "golden")
    source = {"apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": "golden"}
    home.claim("clone", size="16Mi", dataSource=source)
    home.back_up("first", pvcs=["clone"])
    [item] = home.ended("Backup", "first")["items"]
    minio.configure(monkeypatch)
    with Repository.open(home.url, KeyFile(home.key)) as repository:
        repository.restore(item["snapshot"], tmp_path / "restored")
    assert (tmp_path / "restored").read_bytes() == home.read("golden")


def test_storage_that_retains_has_a_spare_volume_or_a_wrong_clock_spoils_no_backup(
    operator, tenants, cluster, monkeypatch
):
    clones = []

    def note_clones(pod, task, stopped):
        if task["kind"] == "backup":
            found = home.all("PersistentVolumeClaim", "blockhaul.io/managed")
            clones.extend(each["spec"]["storageClassName"] for each in found)

    cluster.kubelet.pretend = pretending(cluster.api, note_clones)
    monkeypatch.setattr(csi_module, "now", lambda: "1970-01-01T00:00:00Z")
    operator.start()
    home, api = tenants().connect(), cluster.api
    for name, policy in ("keeps", "Retain"), ("keeps-not", "Delete"):
        alike = {"provisioner": csi_module.DRIVER, "parameters": {"pool": "own"}}
        api.create("StorageClass", name, reclaimPolicy=policy, **alike)
    home.claim("disk", storageClassName="keeps")
    home.back_up("first", pvcs=["disk"])
    first = home.ended("Backup", "first")
    assert clones == ["keeps-not"]
    assert first["startTime"] <= first["items"][0]["time"] <= first["completionTime"]

    spare = {"storageClassName": "keeps-not", "volumeMode": "Block", "capacity": {"storage": "1Gi"}}
    spare["csi"] = {"driver": "another", "volumeHandle": "anothers-data"}
    api.create("PersistentVolume", "spare", spec=spare | {"accessModes": ["ReadWriteOnce"]})
    wait_for(lambda: dig(api.get("PersistentVolume", "spare"), "status.phase") == "Available")
    home.back_up("second", pvcs=["disk"])
    assert "have a copy of the class made" in home.ended("Backup", "second", "Failed")["message"]
    # This is what a clone would have got.
    source = {"apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot"}
    source["name"] = home.names("VolumeSnapshot")[0]
    assert home.claim("clone", storageClassName="keeps-not", dataSource=source) == "anothers-data"


def test_movers_keep_to_the_cap_and_one_that_cannot_start_says_why(operator, tenants, cluster):
    released = threading.Event()

    def hold(pod, task, stopped):
        if task["kind"] == "backup":
            released.wait(240)

    cluster.kubelet.pretend = pretending(cluster.api, hold)
    operator.start("--movers-per-node", "1", "--mover-start-timeout", "1s")
    home = tenants()
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    cluster.api.patch("Namespace", home.name, metadata={"labels": labels})
    refused = home.connect().condition("Repository", "main", "Ready", "MoverFailed")
    assert "Pod Security" in refused["message"]
    home.delete("Repository", "main")

    operator.start("--movers-per-node", "1")
    home = tenants().connect()
    for number in range(4):
        home.claim(f"disk-{number}", storageClassName="hollow")
    home.back_up("all", pvcSelector={})
    wait_for(lambda: len(home.movers()) == 3 and len(home.all("Move")) == 4, "two movers")
    assert len(home.all("Job")) == 2
    limits = home.movers()[-1]["spec"]["containers"][0]["resources"]["limits"]
    assert limits == {"cpu": "2", "memory": str(1 << 30)}
    released.set()
    home.ended("Backup", "all")
    assert dict(cluster.kubelet.most_at_once) == {"node-1": 1, "node-2": 1}
