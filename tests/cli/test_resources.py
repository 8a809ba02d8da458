"""--cpus, the limits, --background, and `blockhaul limit`."""

import contextlib
import json
import math
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from blockhaul import UsageError
from blockhaul.runtime.units import parse_cpus, parse_rate
from tests.cli.harness import MIB, REPO, command, holds
from tests.support.programs import require, unavailable
from tests.support.volumes import noise


@pytest.mark.parametrize(
    ("text", "rate"),
    [
        *((each, 20 * MIB) for each in ("20MiB/s", "20M", " 20 MB/s ", "20mib/S", "20MBps")),
        *((each, 12.5e6) for each in ("100Mbit/s", "100 mbit", "100Mbps", "0.1Gbit/s")),
        ("4096B/s", 4096),
        ("Off", math.inf),
    ],
)
def test_rates_are_read_as_people_write_them(text, rate):
    assert parse_rate(text) == rate


@pytest.mark.parametrize(
    "text", ["", "fast", "-1M", "0", "0Mbit/s", "10Mb/s", "10Mb", "1M/min", "1e9", "inf", "5000"]
)
def test_an_unclear_rate_is_refused(text):
    with pytest.raises(UsageError):
        parse_rate(text)


def test_cpus_are_a_count_a_fraction_or_a_list():
    assert [parse_cpus(each) for each in ("2", ".5", "0-2, 8", "5-5")] == [
        2,
        0.5,
        {0, 1, 2, 8},
        {5},
    ]
    for wrong in ("", "3-1", "1,", "all", "-1", "50%"):
        with pytest.raises(UsageError):
            parse_cpus(wrong)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--cpus", "0"), "must be 0.01 to"),
        (("--cpus", "0,9999"), "names core 9999"),
        (("--limit-upload", "10B"), "at least 1,024 bytes a second"),
        (("--limit-iops", "0"), "write off"),
        (("--cpus", "1", "--processes", "2"), "a core and 64 MiB for each"),
    ],
)
def test_a_wrong_resource_is_named(cli, options, message):
    assert cli("backup", "disk", *options).failed(2, message)


def test_more_memory_than_the_cgroup_allows_is_warned_of(cli, monkeypatch):
    monkeypatch.setattr("blockhaul.cli.resources.memory_limit", lambda: 200 * MIB)
    assert "cgroup allows 200.0 MiB" in cli("backup", "disk", "--memory", "1G").err
    assert "cgroup" not in cli("backup", "disk", "--memory", "128M").err


@contextlib.contextmanager
def crawling_backup(*options):
    """It would take hours. It is at work once this yields."""
    Path("disk").write_bytes(noise(16 * MIB))
    words = command(*REPO, "backup", "disk", "--limit-upload", "1K", *options)
    # Linux shares the CPU between sessions first, so other tests do not starve --background.
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, start_new_session=True) as process:
        try:
            while not any(Path("repo/data").glob("*")):
                assert process.poll() is None
                time.sleep(0.02)
            yield process
        finally:
            process.kill()


@pytest.mark.slow
def test_a_running_job_takes_new_limits_whole_or_not_at_all(cli, bare):
    with crawling_backup("--cpus", "0.5") as job:
        pid = str(job.pid)
        assert "1.0 KiB/s" in bare("limit", pid).out
        assert bare("limit", pid, "--cpus", "2", "--limit-upload", "off").failed(1, "unchanged")
        (changed,) = bare("limit", pid, "--cpus", "1", "--limit-iops", "900", "--json").json
        limits = {"upload": 1024, "download": None, "read": None, "iops": 900, "cpus": 1}
        assert changed == {"pid": job.pid, "command": "backup", "limits": limits, "error": None}
        assert bare("limit", pid, "--limit-upload", "off").status == 0
        assert job.wait(120) == 0
    assert cli("restore", "latest", "copy").status == 0
    assert holds("copy", noise(16 * MIB))
    assert bare("limit", pid).failed(1, "no blockhaul job")


@pytest.mark.slow
def test_all_jobs_are_listed_and_changed(cli):
    """In a network namespace of its own, where there are no other jobs."""
    require("unshare")
    if subprocess.run(["unshare", "-rn", "true"]).returncode:
        unavailable("no network namespace can be made")
    script = """
        for name in a b; do "$@" backup disk --name $name --limit-upload 1K $REPO >&2 & done
        until [ "$("$@" limit | grep -c backup)" = 2 ]; do :; done
        "$@" limit --all --limit-upload off --json && wait
    """
    words = ["unshare", "-rn", "sh", "-c", script, "sh", sys.executable, "-m", "blockhaul"]
    changed = json.loads(subprocess.check_output(words, env=os.environ | {"REPO": " ".join(REPO)}))
    assert [each["limits"]["upload"] for each in changed] == [None, None]
    assert len(cli("snapshots", "--json").json) == 2


def test_a_change_needs_a_job_to_be_named(bare):
    assert bare("limit", "--limit-read", "1M").failed(2, "give the PID")


@pytest.mark.slow
def test_background_and_pinning_reach_every_thread_and_ctrl_c_ends_a_wait(cli):
    core = min(os.sched_getaffinity(0))
    with crawling_backup("--background", "--cpus", f"{core}-{core}") as job:
        threads = [thread.id for thread in psutil.Process(job.pid).threads()]
        assert len(threads) > 3
        assert all(os.sched_getaffinity(thread) == {core} for thread in threads)
        threads.remove(next(t for t in threads if os.sched_getscheduler(t) != os.SCHED_IDLE))
        for thread in threads:  # all but the one that starts hooks
            assert os.sched_getscheduler(thread) == os.SCHED_IDLE
            assert psutil.Process(thread).ionice().ioclass == psutil.IOPRIO_CLASS_IDLE
        job.terminate()
        assert job.wait(120) == 130


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_that_does_not_wake_the_main_thread_still_ends_a_wait(cli, number):
    with crawling_backup() as job:
        main, before = psutil.Process(job.pid), None
        while before != (before := main.num_ctx_switches()) or main.status() != "sleeping":
            time.sleep(0.3)
        os.kill(main.threads()[-1].id, number)  # Linux gives it to the thread that is named
        assert job.wait(20) == 130


@pytest.mark.slow
def test_hooks_keep_the_usual_priority_in_the_background(cli):
    hooks = "--pre-command", "nice >pre", "--post-command", "nice >post"
    words = command(*REPO, "backup", "disk", "--background", *hooks)
    subprocess.run(words, check=True, start_new_session=True)
    assert int(Path("pre").read_text()) == int(Path("post").read_text()) == os.nice(0)


@pytest.mark.slow
def test_worker_processes_end_with_a_killed_parent(cli):
    with crawling_backup("--cpus", "2", "--processes", "2") as job:
        children = psutil.Process(job.pid).children()
    assert len(children) == 2
    for child in children:
        with contextlib.suppress(psutil.NoSuchProcess):
            while child.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.02)
