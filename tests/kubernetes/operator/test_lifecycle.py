"""From a Schedule to restored bytes, with the real mover, real RBD and MinIO."""

import os
import random
from datetime import UTC, datetime, timedelta

import pytest

from blockhaul import KeyFile, Repository
from tests.kubernetes.operator.rig import MIB, together, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("kubernetes")]

BLOCK = 256 << 10
SPOT_CHECKS = 8 * BLOCK  # the engine also reads some blocks that are said to be unchanged


def next_backup(tenant, before=""):
    def newest():
        return tenant.until("Schedule", "nightly", "lastBackup")["lastBackup"]

    wait_for(lambda: newest() != before, "the next Backup")
    status = tenant.ended("Backup", name := newest())
    return name, {item["name"]: item for item in status["items"]}


def files_in(tenant, claim):
    with tenant.cluster.storage.mounted(tenant.cluster.handle(claim, tenant.name)) as root:
        found = (each for each in root.rglob("*") if each.is_file())
        return {each.name: (each.read_bytes(), each.stat().st_uid) for each in found}


def test_a_schedule_backs_up_what_changed_keeps_by_its_rules_and_restores_anywhere(
    operator, tenants, cluster, minio, monkeypatch
):
    operator.start()
    home = tenants().connect(prune={"grace": "0"})
    storage, nightly = cluster.storage, {"tier": "gold"}
    content = random.Random(1).randbytes(16 * MIB)
    disk = home.claim("disk", content, size="16Mi", labels=nightly)
    with storage.mounted(
        home.claim("files", mode="Filesystem", size="8Mi", labels=nightly)
    ) as root:
        (root / "letter").write_text("dear")
        os.chown(root / "letter", 1234, 1234)
    home.claim("boot", b"kernel")
    home.claim("swap", b"pages")
    home.claim("scratch")
    cluster.virtual_machine("db", home.name, ["boot", "swap"], labels=nightly)
    selector = {"matchLabels": nightly}
    template = {"repository": "main", "pvcSelector": selector, "vmSelector": selector}
    home.make("Schedule", "nightly", schedule="0 0 1 1 *", template=template, keep={"last": 1})
    home.condition("Schedule", "nightly", "Ready", "Scheduled")
    long_ago = datetime.now(UTC) - timedelta(days=1000)
    home.api.patch(
        "Schedule", "nightly", home.name, status={"lastScheduleTime": long_ago.isoformat()}
    )

    first, full = next_backup(home)
    assert first.endswith("0101-0000")
    assert home.names("Backup") == [first]  # one for all the missed times
    assert sorted(full) == ["pvc/disk", "pvc/files", "vm/db"]
    assert full["pvc/disk"]["bytesRead"] == 16 * MIB
    assert full["vm/db"]["consistency"] == "frozen"
    assert cluster.peers.events == [("freeze", home.name, "db", 60), ("unfreeze", home.name, "db")]

    storage.write(disk, b"changed", 5 * MIB)
    home.annotate("Schedule", "nightly", "run")
    second, incremental = next_backup(home, first)
    assert incremental["pvc/disk"]["tracking"] == incremental["vm/db"]["tracking"] == "used"
    assert incremental["pvc/disk"]["bytesRead"] <= BLOCK + SPOT_CHECKS
    home.gone("Backup", first)
    claims = ["boot", "disk", "files", "scratch", "swap"]
    home.assert_tidy(claims, bases=["boot", "disk", "swap"])
    minio.configure(monkeypatch)
    with Repository.open(home.url, KeyFile(home.key)) as repository:
        assert {each.id for each in repository.snapshots()} == {
            each["snapshot"] for each in incremental.values()
        }
        assert "db.vm.json" in repository.find(f"vm:east/{home.name}/db").attachments
    expected = {name: home.read(name) for name in ("boot", "disk", "swap")}
    files = files_in(home, "files")

    def restore_in_place():
        storage.write(disk, b"ruin" * 1000, MIB)
        home.pod("user", "disk")
        home.make("Restore", "undo", backup=second, only=["pvc/disk"], overwrite=True)
        home.until("Restore", "undo", "message", "waiting, because the pod user uses the PVC disk")
        assert home.read("disk") != expected["disk"]
        home.delete("Pod", "user")
        home.gone("Pod", "user")
        home.annotate("Restore", "undo", "look-again")
        assert home.ended("Restore", "undo")["items"][0]["bytesWritten"] == BLOCK
        assert home.read("disk") == expected["disk"]

    def refuse_to_overwrite():
        home.make("Restore", "clash", backup=second, only=["pvc/files"])
        assert "give overwrite: true" in home.ended("Restore", "clash", "Failed")["message"]
        home.make("Restore", "typo", backup=second, overwrite=True, rename={"pvcs": {"dsk": "new"}})
        assert "rename names dsk" in home.ended("Restore", "typo", "Failed")["message"]

    def prune_and_restore_elsewhere_beside_damage():
        """The Repository is all that it shares with `home`, as in another cluster."""
        home.annotate("Repository", "main", "prune")
        assert home.condition("Repository", "main", "Pruned", "Pruned")["status"] == "True"
        bucket, prefix = home.url.split("/")[2:]
        damaged = f"/{bucket}/{prefix}/snapshots/{'0' * 32}/{'7' * 16}-1000-{'0' * 32}"
        assert minio.request("PUT", damaged, b"not a record")[0] == 200
        away = tenants().connect(like=home)
        away.condition("Repository", "main", "AllReadable", "Damage")
        [found] = wait_for(lambda: away.names("Backup"), "the imported Backup")
        assert found.startswith(second)
        rename = {"pvcs": {"disk": "copy"}}
        away.make(
            "Restore", "all", backup=found, storageClassName="late", rename=rename, createVms=True
        )
        away.ended("Restore", "all")
        away.delete("Restore", "all")
        away.gone("Restore", "all")
        assert [away.read(name) for name in ("boot", "copy", "swap")] == list(expected.values())
        assert files_in(away, "files") == files == {"letter": (b"dear", 1234)}
        copy = away.get("PersistentVolumeClaim", "copy")
        assert (copy["metadata"]["labels"], copy["spec"]["storageClassName"]) == (nightly, "late")
        assert "ownerReferences" not in copy["metadata"]
        machine = away.get("VirtualMachine", "db")["spec"]
        assert machine == home.get("VirtualMachine", "db")["spec"] | {"runStrategy": "Halted"}
        away.assert_tidy(["boot", "copy", "files", "swap"], bases=[])

    together(restore_in_place, refuse_to_overwrite, prune_and_restore_elsewhere_beside_damage)
    assert max(cluster.kubelet.most_at_once.values()) <= 2
    assert {"Started", "Completed"} <= {each["reason"] for each in home.all("Event")}
    metrics = operator.get("/metrics")
    assert f'runs_total{{kind="Backup",namespace="{home.name}",phase="Completed"}} 2.0' in metrics

    home.delete("PersistentVolumeClaim", "swap")
    wait_for(lambda: home.bases() == ["boot", "disk"], "a base to go with its PVC")
    home.delete("Repository", "main")
    home.gone("Repository", "main")
    home.assert_tidy(claims[:-1], bases=[])
