"""The shipped rules and dashboard, against a real Prometheus, promtool and node_exporter."""

import contextlib
import json
import re
import socket
import subprocess
import time
import urllib.parse
import urllib.request
from pathlib import Path

import pytest

from tests.cli.harness import REPO, command
from tests.observing.reading import Exposed
from tests.support.programs import require

DEPLOY = Path(__file__).resolve().parents[2] / "deploy"
RULES = DEPLOY / "prometheus" / "alerts.yml"
DASHBOARD = DEPLOY / "grafana" / "blockhaul.json"
NAME = 'd"b\\ é'


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


@contextlib.contextmanager
def running(*argv):
    with subprocess.Popen(argv, stdin=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


def fetch(url):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(url, timeout=30) as reply:
        return reply.read()


def until(ask):
    deadline = time.monotonic() + 90
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            if answer := ask():
                return answer
        time.sleep(0.2)
    return ask() or pytest.fail("no data came")


def promtool(*argv, **options):
    done = subprocess.run(["promtool", *argv], capture_output=True, **options)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()


def test_the_rules_dashboard_and_manual_name_only_metrics_that_are_emitted(cli):
    cli("backup", "disk", "--metrics-file", "b.prom")
    emitted = {sample.name for sample in Exposed("b.prom").samples}
    emitted.add("blockhaul_rdma_bytes_total")  # only once a transport is used, as in tests/rdma
    for path in RULES, DASHBOARD, DEPLOY.parent / "docs" / "metrics.md":
        used = set(re.findall(r"\bblockhaul_\w+\b", path.read_text()))
        assert used
        assert {name for name in used if f"{name}_count" not in emitted} <= emitted


@pytest.mark.slow
def test_every_rule_has_a_unit_test_that_passes():
    require("promtool")
    tests = RULES.with_name("alerts_test.yml")
    promtool("check", "rules", RULES)
    promtool("test", "rules", tests)
    firing = re.findall(r"alertname: (\w+)\n", tests.read_text())
    assert set(firing) == set(re.findall(r"- alert: (\w+)", RULES.read_text()))


@pytest.mark.slow
def test_prometheus_scrapes_a_running_job_and_answers_every_panel(cli):
    require("prometheus", "promtool", "prometheus-node-exporter")
    for file in "a.prom", "b.prom":  # node_exporter must accept the same name in two files
        assert cli("backup", "disk", "--name", NAME, "--metrics-file", file).status == 0
    promtool("check", "metrics", input=Path("a.prom").read_bytes())
    job, node, server = (free_address() for _ in range(3))
    targets = {"live": job, "node": node}
    scrapes = [{"job_name": k, "static_configs": [{"targets": [v]}]} for k, v in targets.items()]
    timing = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config = {"global": timing, "scrape_configs": scrapes, "rule_files": [str(RULES)]}
    Path("prometheus.yml").write_text(json.dumps(config))

    def query(text):
        url = f"http://{server}/api/v1/query?{urllib.parse.urlencode({'query': text})}"
        result = json.loads(fetch(url))["data"]["result"]
        return [each for each in result if each["value"][1] != "NaN"]

    hook = "until [ -e go ]; do [ -e repo ] && kill -0 $PPID || exit 1; sleep 0.1; done"
    backup = ("backup", "disk", *REPO, "--name", "live", "--pre-command", hook)
    exporter = ("--collector.disable-defaults", "--collector.textfile")
    with (
        running(*command(*backup, "--metrics-listen", job)) as process,
        running(
            "prometheus-node-exporter",
            *exporter,
            "--collector.textfile.directory=.",
            f"--web.listen-address={node}",
        ),
        running(
            "prometheus",
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=tsdb",
            f"--web.listen-address={server}",
        ),
    ):
        alive = 'blockhaul_backup_last_alive_timestamp_seconds{job="live", name="live"}'
        until(lambda: query(f"changes({alive}[1m]) > 0"))
        promtool("check", "metrics", input=fetch(f"http://{job}/metrics"))
        Path("go").touch()
        assert process.wait(60) == 0
        found = until(lambda: query("blockhaul_backup_last_success_timestamp_seconds > 0"))
        assert [each["metric"]["name"] for each in found] == [NAME, NAME]
        assert query("node_textfile_scrape_error == 0")
        cli("backup", "disk", "--name", "new", "--parent", "none", "--metrics-file", "a.prom")
        alerts = until(lambda: query('ALERTS{alertname="BlockhaulBackupFailed"}'))
        assert [each["metric"]["name"] for each in alerts] == ["new"]
        for panel in json.loads(DASHBOARD.read_text())["panels"]:
            for target in panel["targets"]:
                text = target["expr"].replace("$instance", ".*")
                assert query(text.replace("$__rate_interval", "2m")), panel["title"]
