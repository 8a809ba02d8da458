"""The chart, as Helm renders it and a real API server takes it."""

import itertools
import subprocess

import pytest
import yaml

import blockhaul
from blockhaul.cli.arguments import parse
from tests.support.kube.cluster import CHART
from tests.support.programs import require

pytestmark = pytest.mark.slow

HUB = "hub.enabled=true,hub.adminSecret=admin,"
GATEWAY = "gateway.enabled=true,gateway.tenantsSecret=tenants,"
SMALL = (
    f"{HUB}hub.insecure=true,{GATEWAY}gateway.insecure=true,gateway.claim=store,gateway.replicas=1"
)
LARGE = (
    f"{HUB}hub.tlsSecret=tls,hub.replicas=3,hub.database=postgresql://hub@db:5432/hub,"
    f"hub.databaseSecret=db,hub.webhookSecret=hook,{GATEWAY}gateway.tlsSecret=tls,"
    "gateway.store=s3://bucket/prefix,gateway.storeSecret=s3,gateway.service.type=LoadBalancer,"
    "operator.clusterName=east,operator.spokeSecret=spoke,operator.movers.cpus=0.5,"
    "operator.movers.nodeSelector.role=backup,operator.movers.tolerations={storage},"
    "image.repository=registry:5000/team/blockhaul,image.pullSecrets={registry},"
    "operator.env[0].name=TZ,operator.env[0].value=UTC"
)


def helm(*arguments):
    require("helm")
    return subprocess.run(["helm", *arguments], capture_output=True, text=True)


def rendered(values, kind):
    done = helm("template", "backups", CHART, "--set", values)
    assert done.returncode == 0, done.stderr
    found = (each for each in yaml.safe_load_all(done.stdout) if each and each["kind"] == kind)
    return {each["metadata"]["name"].removeprefix("backups-blockhaul-"): each for each in found}


@pytest.mark.parametrize("values", [SMALL, LARGE], ids=["small", "large"])
def test_helm_lint_passes(values):
    done = helm("lint", "--strict", CHART, "--set", values)
    assert done.returncode == 0, done.stdout


@pytest.mark.xdist_group("kubernetes")
@pytest.mark.parametrize("values", [SMALL, LARGE], ids=["small", "large"])
def test_a_server_side_dry_run_passes_under_the_restricted_pod_standard(cluster, values):
    namespace = cluster.namespace(**{"pod-security.kubernetes.io/warn": "restricted"})
    where = ["--namespace", namespace, "--include-crds", "--set", values]
    manifests = cluster.run("helm", "template", "backups", CHART, *where).stdout
    options = ["--server-side", "--force-conflicts", "--dry-run=server", "--warnings-as-errors"]
    applied = cluster.run("kubectl", "apply", *options, "--filename=-", stdin=manifests).stdout
    assert applied.count("deployment.apps/") == 3


@pytest.mark.parametrize("values", [SMALL, LARGE], ids=["small", "large"])
def test_each_command_takes_its_arguments_and_finds_its_files_and_ports(values):
    deployments = rendered(values, "Deployment")
    assert deployments.keys() == {"operator", "hub", "gateway"}
    for deployment in deployments.values():
        [container] = deployment["spec"]["template"]["spec"]["containers"]
        parse([*container["command"][1:], *container["args"]])
        given = [each.rpartition("=")[2] for each in container["args"]]
        mounts = tuple(each["mountPath"] for each in container["volumeMounts"])
        assert all(each.startswith(mounts) for each in given if each.startswith("/"))
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            assert f"0.0.0.0:{container[probe]['httpGet']['port']}" in given


def test_replicas_get_a_budget_and_a_lone_one_on_a_pvc_is_replaced_after_it_ends():
    assert rendered(LARGE, "PodDisruptionBudget").keys() == {"operator", "hub", "gateway"}
    strategies = {
        name: each["spec"].get("strategy") for name, each in rendered(SMALL, "Deployment").items()
    }
    assert strategies == {
        "operator": None,
        "hub": {"type": "Recreate"},
        "gateway": {"type": "Recreate"},
    }


def test_monitors_name_ports_that_the_pods_have():
    deployments = rendered(LARGE, "Deployment")
    monitors = rendered(f"{LARGE},metrics.podMonitor=true", "PodMonitor")
    for name, deployment in deployments.items():
        template = deployment["spec"]["template"]
        [endpoint] = monitors[name]["spec"]["podMetricsEndpoints"]
        ports = {
            each["name"]: each["containerPort"]
            for each in template["spec"]["containers"][0]["ports"]
        }
        assert (
            str(ports[endpoint["port"]])
            == template["metadata"]["annotations"]["prometheus.io/port"]
        )
        assert endpoint.get("scheme") == ("https" if name == "hub" else None)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ("operator.replica=3", "replica"),
        ("operator.movers.perNode=0", "perNode"),
        (f"{SMALL},hub.replicas=2", "cannot share SQLite"),
        (f"{SMALL},hub.insecure=false", "set either hub.tlsSecret"),
        (f"{SMALL},hub.adminSecret=", "hub.adminSecret"),
        (f"{LARGE},hub.database=postgresql://hub:secret@db/hub", "put that in hub.databaseSecret"),
        (f"{LARGE},hub.database=host=db password=secret", "put that in hub.databaseSecret"),
        (f"{LARGE},gateway.store=/tmp", "does not last"),
        ("image.repository=registry:5000/blockhaul:0.1.0", "repository"),
        ("image.tag=20260301", "tag"),  # from a file it would come out as 2.0260301e+07
        ("image.pullSecrets[0].name=registry", "pullSecrets"),
        ("operator.movers.tolerations[0].key=storage", "tolerations"),
        (f"{LARGE},gateway.claim=too", "set either gateway.store or gateway.claim"),
        (f"{LARGE},gateway.tlsSecret=", "set either gateway.tlsSecret"),
    ],
    ids=itertools.count(),
)
def test_wrong_values_are_refused(values, cause):
    done = helm("template", CHART, "--set", values)
    assert done.returncode
    assert cause in done.stderr


def test_the_chart_has_the_package_s_version():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == blockhaul.__version__
