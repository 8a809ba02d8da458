"""What the API server refuses under the chart: bad specs, and what exceeds someone's rights."""

import copy
import os
import subprocess
import sys

import pytest

from tests.kubernetes.operator.rig import IMAGE, pretending
from tests.support.kube.api import Api, ApiError, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("kubernetes")]

PLACE = {"url": "s3://bucket/prefix", "endpoint": "http://127.0.0.1:1", "secretName": "keys"}
PLAIN = {"repository": "main", "pvcs": ["disk"]}
HOOKED = PLAIN | {"hooks": [{"podSelector": {}, "pre": ["id"]}]}


def refusal(api, kind, namespace, name="asked", **fields):
    """Of a dry run. It is empty if the object would be made."""
    body = {"kind": kind, "apiVersion": api._resource(kind)[0], "metadata": {"name": name}}
    path = api.path(kind, namespace) + "?dryRun=All&fieldValidation=Strict"
    return refused(api.request, "POST", path, body | fields)


def refused(action, *arguments, **fields):
    try:
        action(*arguments, **fields)
    except ApiError as error:
        return str(error)
    return ""


def test_a_wrong_spec_is_refused_with_its_cause(tenants):
    home, daily = tenants(), {"schedule": "@daily", "template": PLAIN}
    exists = {"matchExpressions": [{"key": "a", "operator": "Exists", "values": ["b"]}]}
    for kind, spec, cause in [
        ("Repository", PLACE | {"url": "/etc"}, "spec.url"),
        ("Repository", PLACE | {"secretName": "other/keys"}, "spec.secretName"),
        ("Repository", PLACE | {"endpoint": "https://user:word@host"}, "spec.endpoint"),
        ("Repository", PLACE | {"limits": {"image": "mine"}}, "unknown field"),
        ("Backup", {"repository": "main"}, "give pvcSelector"),
        ("Backup", PLAIN | {"repository": "../other/main"}, "spec.repository"),
        ("Backup", PLAIN | {"pvcs": ["other/disk"]}, "spec.pvcs"),
        ("Backup", PLAIN | {"freezeTimeout": "0s"}, "spec.freezeTimeout"),
        ("Backup", PLAIN | {"tags": ["schedule=east/other/nightly"]}, "are the operator's"),
        ("Backup", PLAIN | {"hooks": [{"podSelector": {}}]}, "needs pre or post"),
        ("Backup", PLAIN | {"pvcSelector": exists}, "take none"),
        ("Schedule", daily | {"schedule": "* * * * * *"}, "spec.schedule"),
        ("Schedule", daily | {"keep": {}}, "would keep nothing"),
        ("Restore", {"backup": "a", "snapshot": "b"}, "give either backup"),
        ("Restore", {"backup": "a", "namespace": "other"}, "unknown field"),
    ]:
        assert cause in refusal(home.user, kind, home.name, spec=spec), (kind, spec)
    assert refusal(home.user, "Schedule", home.name, spec=daily) == ""
    home.back_up("fixed", pvcs=["disk"])
    change = home.user.patch, "Backup", "fixed", home.name
    assert "only deletionPolicy" in refused(*change, spec=HOOKED)
    assert refused(*change, spec={"deletionPolicy": "Forget"}) == ""
    home.delete("Backup", "fixed")


def test_a_user_gains_no_right_through_the_operator(tenants):
    home, other = tenants(), tenants()
    clerk = home.account("clerk", role="blockhaul-edit")
    home.await_right(clerk, "blockhaul.io", "backups")
    wait_for(lambda: refusal(clerk, "Backup", home.name, spec=HOOKED), "the policy")

    def ask(kind, spec):
        return refusal(clerk, kind, home.name, spec=spec)

    def grant(*right):
        home.grant("clerk", *right)
        home.await_right(clerk, *right)

    assert ask("Backup", PLAIN) == ask("Backup", PLAIN | {"vms": ["db"], "freeze": "Never"}) == ""
    assert "allowed to exec" in ask("Backup", HOOKED)
    assert "allowed to exec" in ask("Schedule", {"schedule": "@daily", "template": HOOKED})
    assert "allowed to freeze" in ask("Backup", PLAIN | {"vmSelector": {}})
    assert "allowed to get it" in ask("Repository", PLACE)
    assert "create PVCs" in ask("Restore", {"backup": "a"})
    grant("", "persistentvolumeclaims", "create")
    grant("", "secrets", "get")
    assert "create pods" in ask("Repository", PLACE)
    assert ask("Restore", {"backup": "a"}) == ""
    assert "delete them" in ask("Restore", {"backup": "a", "overwrite": True})
    assert "create VirtualMachines" in ask("Restore", {"backup": "a", "createVms": True})
    home.make("Schedule", "theirs", schedule="@yearly", template=PLAIN)
    change = {"template": HOOKED}
    assert "allowed to exec" in refused(clerk.patch, "Schedule", "theirs", home.name, spec=change)

    # A Move picks a mover's volumes, and a status its snapshots. No user writes either.
    assert "403" in refusal(home.user, "Move", home.name, spec={})
    assert "403" in refused(home.user.patch, "Schedule", "theirs", home.name, status={})
    assert "403" in refused(home.user.list, "Backup", other.name)
    assert "403" in refusal(home.user, "Restore", other.name, spec={"backup": "a"})


def test_the_operator_and_the_movers_can_do_no_more_than_their_work(operator, tenants, cluster):
    def client(account, namespace):
        return Api(
            cluster.api.server, cluster.api.ca_file, cluster.api.token_of(account, namespace)
        )

    jobs, mover = [], pretending(cluster.api)
    cluster.kubelet.pretend = lambda *given: jobs.extend(home.all("Job")) or mover(*given)
    operator.start()
    home, other = tenants(), tenants()
    home.connect().claim("disk", storageClassName="hollow")
    home.until("Repository", "main", "id")
    api = client("blockhaul-operator", "blockhaul")
    assert "403" in refused(api.get, "Secret", "keys", home.name)
    assert "403" in refusal(api, "Pod", home.name, spec={})
    assert "only what it made" in refused(api.delete, "PersistentVolumeClaim", "disk", home.name)
    subjects = [{"kind": "ServiceAccount", "name": "user", "namespace": home.name}]
    binding = {"subjects": subjects, "roleRef": {"kind": "ClusterRole", "name": "blockhaul-mover"}}
    assert "their account" in refusal(api, "RoleBinding", other.name, "blockhaul-mover", **binding)

    def job_with(container=(), **pod):
        spec = copy.deepcopy(jobs[0]["spec"]["template"]["spec"]) | pod
        spec["containers"][0].update(container)
        return refusal(api, "Job", home.name, spec={"template": {"spec": spec}})

    escalating = {"allowPrivilegeEscalation": True}
    assert job_with() == ""
    assert "ValidatingAdmissionPolicy 'blockhaul-operator'" in job_with({"image": "mine"})
    assert "only unprivileged movers" in job_with({"command": ["sh"]})
    assert "only unprivileged movers" in job_with({"securityContext": escalating})
    assert "only unprivileged movers" in job_with(serviceAccountName="default")

    movers = client("blockhaul-mover", home.name)
    assert movers.get("Move", "any", home.name) is None
    for kind, namespace in (
        ("Move", other.name),
        ("VolumeSnapshot", other.name),
        ("Secret", home.name),
    ):
        assert "403" in refused(movers.get, kind, "any", namespace)

    # What another namespace calls `main` and `disk` is not found from here.
    other.back_up("theirs", pvcs=["disk"])
    other.until("Backup", "theirs", "message", "there is no Repository main")
    other.delete("Backup", "theirs")


def test_the_operator_does_not_start_without_its_policy(operator, cluster):
    kind, name = "ValidatingAdmissionPolicyBinding", "blockhaul-users"
    binding = cluster.api.get(kind, name)
    cluster.api.delete(kind, name)
    try:
        command = [
            sys.executable,
            "-m",
            "blockhaul",
            "operator",
            "--metrics-listen=0",
            "--mover-image",
            IMAGE,
        ]
        given = {"KUBECONFIG": str(cluster.kubeconfig_of("blockhaul-operator", "blockhaul"))}
        done = subprocess.run(command, env=os.environ | given, capture_output=True, text=True)
    finally:
        marks = {key: binding["metadata"][key] for key in ("labels", "annotations")}
        cluster.api.create(kind, name, metadata=marks, spec=binding["spec"])
    assert done.returncode == 1
    assert f"error: there is no {kind} {name}" in done.stderr
