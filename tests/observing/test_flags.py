import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest

from blockhaul.runtime.addresses import parse_host_and_port
from tests.cli.harness import CONTENT, REPO, command, spawn
from tests.observing.reading import Exposed, read_trace

FILE = ("--metrics-file", "b.prom")


@pytest.mark.slow
def test_the_file_is_readable_by_all_and_keeps_earlier_names_and_commands(cli):
    Path("disk2").write_bytes(b"more")
    mask = os.umask(0o077)
    try:
        assert cli("backup", "disk", "--name", "db", *FILE).status == 0
        assert cli("backup", "--each", "disk*", "--jobs", "2", *FILE).status == 0
        assert cli("verify", *FILE).status == 0
    finally:
        os.umask(mask)
    seen = Exposed("b.prom")
    assert len(seen.names) == 3
    assert all(seen.last("success", name=name) > 0 for name in seen.names)
    assert seen.last("success", "command", command="verify") > 0
    assert seen.total("bytes_total", kind="new") == len(CONTENT) - 256 * 1024 + 4
    assert Path("b.prom").stat().st_mode & 0o777 == 0o644


@pytest.mark.parametrize("naming", [(), ("--name", "db")])
def test_a_repository_that_does_not_open_is_a_failure_of_the_name(cli, naming):
    cli("backup", "disk", *naming, *FILE)
    success = Exposed("b.prom").last("success")
    Path("repo").rename("elsewhere")
    assert cli("backup", "disk", *naming, *FILE).status == 10
    seen = Exposed("b.prom")
    assert len(seen.names) == 1
    assert seen.last("failure") > seen.last("success") == success > 0
    assert seen.last("failure", "command") > seen.last("success", "command")


def test_a_dry_run_is_not_the_command_s_success(cli):
    assert cli("prune", "--dry-run", *FILE).status == 0
    commands = {sample.labels.get("command") for sample in Exposed("b.prom").samples}
    assert commands == {None, "prune --dry-run"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--metrics-listen", "http"), "[HOST:]PORT"),
        (("--metrics-listen", "70000"), "[HOST:]PORT"),
        (("--metrics-file", "missing/b.prom"), "cannot write metrics"),
        (("--metrics-file", "disk"), "not a file of blockhaul's"),
        (("--metrics-file", "repo"), "not a file of blockhaul's"),
        (("--trace", "disk"), "is no trace"),
        (("--trace", "missing/t.json"), "cannot write a trace"),
        (("--trace", "b.prom", *FILE), "the same file"),
    ],
)
def test_a_bad_value_is_refused_before_the_job(cli, flags, message):
    assert cli("backup", "disk", *flags).failed(2, message)
    assert (cli("snapshots", "--json").json, Path("disk").read_bytes()) == ([], CONTENT)


def test_a_port_in_use_is_refused(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        outcome = cli("backup", "disk", "--metrics-listen", str(taken.getsockname()[1]))
    assert outcome.failed(2, "in use")


def test_only_loopback_is_served_unless_a_host_is_given():
    assert (
        parse_host_and_port("9877", "") == parse_host_and_port(":9877", "") == ("127.0.0.1", 9877)
    )
    assert parse_host_and_port("[::1]:9877", "") == ("::1", 9877)


def test_a_trace_has_threads_stages_requests_and_counters_and_no_secret(cli):
    hook = ("--pre-command", "true hunter2")
    for _ in range(2):  # the second replaces the first
        assert cli("backup", "disk", "--name", 'd"b', *hook, "--trace", "t.json").status == 0
    events = read_trace("t.json")
    assert {"backup", "hash", "put", "get", "CPU", "MiB/s"} <= {event["name"] for event in events}
    assert [e["args"] for e in events if e["name"] == "backup"] == [{"name": 'd"b'}]
    content = Path("t.json").read_bytes()
    assert b"hunter2" not in content
    assert Path("key").read_bytes().strip() not in content


@pytest.mark.slow
def test_the_stages_of_other_processes_are_counted(cli):
    size = 16 << 20
    Path("disk").write_bytes(os.urandom(size))
    assert spawn("backup", "disk", *REPO, *FILE, "--cpus", "2", "--processes", "2").status == 0
    seen = Exposed("b.prom")
    assert seen.total("stage_bytes_total", stage="compress") == size
    assert seen.total("stage_cpu_seconds_total", stage="hash") > 0


@pytest.mark.slow
def test_a_job_without_the_flags_imports_none_of_it(cli):
    barred = "prometheus_client", "blockhaul.runtime.observing.textfile"
    prelude = f"import sys; sys.modules.update(dict.fromkeys({barred}))"
    assert spawn("backup", "disk", *REPO, prelude=prelude).status == 0


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_backup_leaves_a_trace_and_no_success(cli, number):
    stall = (
        "import time; from blockhaul.repository.leases import Lease\n"
        "Lease.commit = lambda *_: (open('stalled', 'x'), time.sleep(60))"
    )
    argv = command("backup", "disk", *REPO, *FILE, "--trace", "t.json", prelude=stall)
    with subprocess.Popen(argv, stderr=subprocess.DEVNULL) as process:
        while not (Path("stalled").exists() and b'"put"' in Path("t.json").read_bytes()):
            assert process.poll() is None
            time.sleep(0.05)
        process.send_signal(number)
    seen = Exposed("b.prom")
    assert seen.last("start", "command") > seen.last("success", "command") == 0
    assert (seen.last("failure", "command") > 0) == (number == signal.SIGTERM)
    assert "put" in {event["name"] for event in read_trace("t.json")}
