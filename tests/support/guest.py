"""A Linux guest, for what must not touch this machine's kernel. `guest-run` says what it sees.

`run` runs one command there. As a plugin, this runs tests there: each that has the mark
`guest(*programs)`. One guest runs all those of a directory that were selected, and each reports its
own result here, where none of its fixtures is made.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from tests.support.programs import require

_SCRIPT = Path(__file__).with_name("guest-run")
_PROGRAMS = ("qemu-system-x86_64", "busybox", "cpio", "depmod", "socat", "xz", "apt-get")
_RESULTS = os.environ.get("GUEST_RESULTS")
_GUESTS = pytest.StashKey[dict]()
_SECONDS_PER_TEST = 600  # the first also waits for the kernel's download and the boot

IS_INSIDE = _RESULTS is not None
"""Whether this is a pytest that the plugin started in a guest."""


def _cache():
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("GUEST_CACHE") or cache / "blockhaul-tests")


def kernel():
    """The directory of the unpacked kernel, which the first boot downloads."""
    folder = _cache() / os.environ.get("GUEST_KERNEL", "linux-image-amd64")
    if not (folder / "ready").exists():
        run(["true"]).check_returncode()
    return folder


@contextlib.contextmanager
def started(command, *, share=None, forward=(), timeout=300, memory=1024, **options):
    """The guest's process, which ends with the context. `options` go to `Popen`.

    Only writes below `share` reach this machine. The guest reaches each port in `forward` of
    127.0.0.1 at 10.0.2.100.
    """
    require(*_PROGRAMS)
    variables = {
        **os.environ,
        "GUEST_CACHE": str(_cache()),
        "GUEST_SHARE": str(share or ""),
        "GUEST_TIMEOUT": str(timeout),
        "GUEST_MEM": str(memory),
    }
    ports = [word for port in forward for word in ("--forward", str(port))]
    argv = [_SCRIPT, *ports, "--", *map(str, command)]
    with subprocess.Popen(argv, env=variables, stdin=subprocess.DEVNULL, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def run(command, **options):
    """Boot, run `command` and return its `CompletedProcess`. A boot takes some 15 seconds."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with started(command, **pipes, **options) as process:
        output = process.communicate()
    return subprocess.CompletedProcess(command, process.returncode, *output)


class _Guest:
    """A pytest in a guest, and the results that it has written so far."""

    def __init__(self, config, tests):
        with contextlib.ExitStack() as stack:
            share = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            self._log, self._results = share / "log", share / "results"
            self._results.touch()
            self._reports = []
            command = [
                *("env", f"GUEST_RESULTS={self._results}", "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1"),
                *(f"CI={os.environ.get('CI', '')}", "AWS_EC2_METADATA_DISABLED=true"),
                *(sys.executable, "-m", "pytest", "-p", "timeout", "-p", "no:cacheprovider"),
                *("--basetemp=/run/pytest", "-o", "tmp_path_retention_policy=failed", "--tb=short"),
                *tests,
            ]
            log = stack.enter_context(self._log.open("wb"))
            options = {"cwd": config.rootpath, "stdout": log, "stderr": log}
            self._process = stack.enter_context(
                started(command, share=share, timeout=3600, memory=2048, **options)
            )
            config.add_cleanup(stack.pop_all().close)

    def reports(self, test):
        """Wait for those of its setup, call and teardown."""
        while True:
            has_ended = self._process.poll() is not None
            whole_lines = self._results.read_text().split("\n")[:-1]
            self._reports += map(json.loads, whole_lines[len(self._reports) :])
            reports = [each for each in self._reports if each["test"] == test]
            if reports and reports[-1]["when"] == "teardown":
                return reports
            if has_ended:
                log = self._log.read_text(errors="replace")[-5000:]
                pytest.fail(f"the guest ended before this test did:\n{log}", pytrace=False)
            time.sleep(0.1)


class _StandIn(pytest.Item):
    """Passes, fails or skips as the test of the same name does in the guest."""

    def __init__(self, *, original, **arguments):
        super().__init__(**arguments)
        self.inner_id = original.nodeid  # xdist will add its group to ours
        self._location = original.reportinfo()
        self.own_markers = [*original.own_markers]
        self.add_marker(pytest.mark.timeout(_SECONDS_PER_TEST))

    def reportinfo(self):
        return self._location

    def runtest(self):
        require(*self.get_closest_marker("guest").args)
        guests, directory = self.config.stash.setdefault(_GUESTS, {}), self.path.parent
        if directory not in guests:
            stand_ins = (item for item in self.session.items if isinstance(item, _StandIn))
            tests = [item.inner_id for item in stand_ins if item.path.parent == directory]
            guests[directory] = _Guest(self.config, tests)
        reports = guests[directory].reports(self.inner_id)
        self.add_report_section("call", "in the guest", reports[-1]["output"])
        if failures := [each["text"] for each in reports if each["outcome"] == "failed"]:
            pytest.fail("\n".join(failures), pytrace=False)
        if reasons := [each["text"] for each in reports if each["outcome"] == "skipped"]:
            pytest.skip(reasons[0])


def pytest_configure(config):
    config.addinivalue_line("markers", "guest(*programs): runs in a Linux guest, and needs those")
    if IS_INSIDE:
        config.addinivalue_line("markers", "xdist_group: the guest does without that plugin")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for position, item in enumerate(items):
        if item.get_closest_marker("guest") and not IS_INSIDE:
            items[position] = _StandIn.from_parent(item.parent, name=item.name, original=item)


def pytest_runtest_logreport(report):
    if IS_INSIDE:
        record = {
            "test": report.nodeid,
            "when": report.when,
            "outcome": report.outcome,
            "text": report.longreprtext,
            "output": report.capstdout + report.capstderr,
        }
        with open(_RESULTS, "a") as results:
            results.write(json.dumps(record) + "\n")
