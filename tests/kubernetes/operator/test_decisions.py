"""What the operator decides without a cluster."""

import asyncio
import json
from collections import Counter
from datetime import UTC, datetime, timedelta
from unittest.mock import AsyncMock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from blockhaul import BlockhaulError, UsageError
from blockhaul.cli.main import main
from blockhaul.kubernetes import orders
from blockhaul.kubernetes.operator import (
    definitions,
    hub_leftovers,
    kinds,
    manifests,
    occupancy,
    tags,
)
from blockhaul.kubernetes.operator.clones import CloneClasses
from blockhaul.kubernetes.operator.slots import admit
from blockhaul.kubernetes.operator.snapshots import began_empty, choose_class


def at(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


def test_the_charts_crds_are_those_of_the_types():
    stored = {each.name: each.read_text() for each in definitions.DIRECTORY.iterdir()}
    made = {name: definitions.text_of(each) for name, each in definitions.definitions().items()}
    assert stored == made, "run `python -m blockhaul.kubernetes.operator.definitions`"


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({}, True),
        ({"dataSource": {"name": "golden"}}, False),
        ({"dataSourceRef": {"name": "of-a-populator"}}, False),
        ({"volumeName": "pvc-of-another-claim"}, False),
    ],
)
def test_only_a_volume_that_was_made_for_its_claim_from_nothing_began_empty(spec, expected):
    claim = {"metadata": {"uid": "12-ab"}, "spec": {"volumeName": "pvc-12-ab"} | spec}
    assert began_empty(claim) is expected


def move(namespace, age=0, slot=None, task="backup"):
    labels = {kinds.TASK: task} | ({} if slot is None else {kinds.SLOT: slot})
    return {
        "metadata": {"namespace": namespace, "labels": labels, "creationTimestamp": str(9 - age)}
    }


def test_a_free_slot_goes_to_the_namespace_with_fewest_movers_and_there_to_a_restore():
    waiting = [move("busy", age=9), move("calm", age=5), move("calm", task="restore")]
    admitted = list(admit([move("busy", slot="0"), *waiting], capacity=3, per_node=2))
    assert admitted == [(waiting[2], "1"), (waiting[0], "0")]


@settings(max_examples=30)
@given(st.integers(1, 4), st.integers(1, 4), st.lists(st.integers(0, 99), max_size=20))
def test_no_slot_has_more_movers_than_there_are_nodes(nodes, per_node, endings):
    running = []
    for ending in endings:
        admitted = admit([*running, *[move("a")] * 20], nodes * per_node, per_node)
        running += [move("a", slot=slot) for _, slot in list(admitted)]
        assert set(Counter(kinds.labels_of(m)[kinds.SLOT] for m in running).values()) == {nodes}
        running.pop(ending % len(running))


def test_a_snapshot_class_is_the_drivers_own_and_never_one_that_retains():
    def made(name, driver="ceph", policy="Delete", default="false"):
        notes = {"snapshot.storage.kubernetes.io/is-default-class": default}
        metadata = {"name": name, "annotations": notes}
        return {"metadata": metadata, "driver": driver, "deletionPolicy": policy}

    classes = [made("keeps", policy="Retain", default="true"), made("ebs", "ebs"), made("plain")]
    assert choose_class(classes, "ceph", None) == "plain"
    assert choose_class([*classes, made("usual", default="true")], "ceph", None) == "usual"
    with pytest.raises(BlockhaulError, match="named keeps"):
        choose_class(classes, "ceph", "keeps")
    with pytest.raises(BlockhaulError, match="several"):
        choose_class([*classes, made("second")], "ceph", None)


def test_a_clone_is_made_in_a_like_class_that_keeps_nothing_and_has_no_volume_to_spare():
    def made(name, policy="Delete", pool="ssd"):
        return {"metadata": {"name": name}, "reclaimPolicy": policy, "parameters": {"pool": pool}}

    classes = [made("slow", pool="hdd"), made("kept", "Retain"), made("plain"), made("twin")]
    spare = {"storageClassName": "plain", "volumeMode": "Block", "capacity": {"storage": "1Ki"}}
    choose = CloneClasses(classes, [{"spec": spare}]).choose
    assert choose("twin", "Block", 1025) == choose("plain", "Block", 1024) == "twin"
    assert choose("kept", "Block", 1025) == choose("plain", "Filesystem", 1) == "plain"
    with pytest.raises(UsageError, match="retains volumes"):
        CloneClasses(classes[:2], []).choose("kept", "Block", 1)
    with pytest.raises(UsageError, match="does not exist"):
        choose("gone", "Block", 1)


def test_a_pod_uses_the_pvcs_of_its_ephemeral_volumes_too():
    volumes = [{"persistentVolumeClaim": {"claimName": "a"}}, {"name": "b", "ephemeral": {}}, {}]
    pod = {"metadata": {"name": "db"}, "spec": {"volumes": volumes}}
    assert list(occupancy.claims_of(pod)) == ["a", "db-b"]


@pytest.mark.parametrize(
    ("text", "size"),
    [("1Gi", 1 << 30), ("1G", 10**9), ("1.5Ki", 1536), ("2k", 2000), ("1e3", 1000), ("1500m", 2)],
)
def test_a_quantity_is_read_as_kubernetes_does(text, size):
    assert manifests.quantity(text) == size


def test_a_restored_object_keeps_the_users_marks_and_none_that_a_controller_acts_on():
    notes = ["k8s.io/CloneRequest", "pv.kubernetes.io/bind-completed", "cdi.kubevirt.io/storage.x"]
    labels = {"app": "db", "app.kubernetes.io/name": "db"}
    metadata = {"labels": labels | {kinds.MANAGED: "true"}, "annotations": dict.fromkeys(notes, "")}
    metadata |= {"namespace": "other", "finalizers": ["stay"]}
    restored = manifests.read(json.dumps({"metadata": metadata})).metadata_as("new")
    assert restored == {"name": "new", "labels": labels, "annotations": {}}
    with pytest.raises(BlockhaulError, match="manifest"):
        manifests.read('{"spec": []}')


@pytest.mark.parametrize("name", ["db", "clone"])
def test_a_restored_vm_is_halted_on_its_new_disks_and_a_clone_gets_its_own_identity(name):
    domain = {"firmware": {"uuid": "1"}, "devices": {"interfaces": [{"macAddress": "2"}]}}
    volumes = [{"dataVolume": {"name": "boot"}}, {"cloudInitNoCloud": {}}]
    spec = {"running": True, "dataVolumeTemplates": [{}], "instancetype": {"revisionName": "3"}}
    spec["template"] = {"spec": {"domain": domain, "volumes": volumes}}
    old = manifests.read(
        manifests.stored_form(kinds.VM, {"metadata": {"name": "db"}, "spec": spec})
    )
    blank = {"firmware": {}, "devices": {"interfaces": [{}]}}
    machine = {
        "domain": domain if name == "db" else blank,
        "volumes": [{"persistentVolumeClaim": {"claimName": "new"}}, volumes[1]],
    }
    expected = {"runStrategy": "Halted", "instancetype": {}, "template": {"spec": machine}}
    assert manifests.restored_vm(old, name, {"boot": "new"})["spec"] == expected


def test_a_name_from_a_repository_becomes_one_that_kubernetes_takes():
    assert tags.imported_name("main", "backup=a/b/-Odd\x1b" + "x" * 200).startswith("dd-xxx")
    assert len(tags.imported_name("main", "backup=a/b/" + "x" * 200)) == 63
    assert tags.imported_name("main", "backup=").startswith("backup-")
    assert tags.item_name("vm:east/shop/db") == "vm/db"
    assert tags.item_name("pvc:east/shop/../db") is tags.item_name("host:/etc") is None


def test_pages_of_a_listing_hold_each_backup_whole_and_once(monkeypatch):
    monkeypatch.setattr(orders, "PAGE_SIZE", 8)
    common = {"name": "", "time": at("2026-01-01"), "members": [], "consistency": ""}
    stored = [
        orders.Stored(id=str(n), tags=["long", f"backup={n % 5}"], **common) for n in range(15)
    ]
    pages = [orders.page_of("", [*stored, orders.Stored(id="", tags=[], **common)], "")]
    while pages[-1].more:
        pages.append(orders.page_of("", stored, pages[-1].snapshots[-1].backup))
    held = ["".join(each.backup[-1] for each in page.snapshots) for page in pages]
    assert held == ["000111", "222333", "444"]
    assert pages[0].snapshots[0].tags == ["backup=0"]  # a user's 8 KiB of tags would not fit


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--cluster-name", "East/1"], "--cluster-name takes"),
        (["--movers-per-node", "0"], "from 1 to 1000"),
        (["--mover-cpus", "nan"], "--mover-cpus must"),
        (["--mover-memory", "1M"], "256M"),
        (["--mover-node-selector", "a,b"], "KEY=VALUE"),
        (["--spoke-config", "absent.toml"], "cannot read absent.toml"),
        (["--spoke-config", "spoke.toml"], "openssl rand"),
        ([], "check KUBECONFIG"),
    ],
)
def test_a_wrong_option_is_wrong_usage(options, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KUBECONFIG", "absent")
    (tmp_path / "spoke.toml").write_text('hub = "http://127.0.0.1:1"\nnamespaces = ["*"]')
    (tmp_path / "credential").write_text("short")
    assert main(["operator", "--mover-image", "image", *options]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("owner", "days", "left"), [("hub-1", 29, 1), ("hub-1", 31, None), ("", 31, None)]
)
def test_only_a_restore_that_the_hub_left_behind_expires(owner, days, left):
    made = (datetime.now(UTC) - timedelta(days)).isoformat()
    body = {"metadata": {"labels": {kinds.OWNER: owner}, "creationTimestamp": made}}
    cluster = AsyncMock()
    seconds = asyncio.run(hub_leftovers.expire(cluster, kinds.RESTORE, body))
    assert (seconds and round(seconds / 86400)) == left
    assert cluster.delete.called == (bool(owner) and left is None)
