"""A real libvirtd of the tests' own, in session mode, with its own directories and socket."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.sax.saxutils import escape, quoteattr

import pytest

from tests.support.programs import require, unavailable
from tests.support.qemu import traces, until

_NOBODY = 65534
_REAPER = Path(__file__).with_name("reaper.py")


class Libvirtd:
    def __init__(self, root):
        self.root = root
        self.socket = root / "run/libvirt/libvirt-sock"
        self.uri = f"qemu+unix:///session?socket={self.socket}"
        self.variables = {"LIBVIRT_DEFAULT_URI": self.uri, "LIBVIRT_AUTOSTART": "0"}
        self.variables["XDG_CONFIG_HOME"] = str(root / "config")
        for name in ("run", "config/libvirt", "cache"):
            (root / name).mkdir(parents=True)
        settings = 'stdio_handler = "file"\nsecurity_driver = "none"\nmax_core = 0\n'
        (root / "config/libvirt/qemu.conf").write_text(settings)

    def start(self):
        def answers():
            assert self.process.poll() is None, (self.root / "log").read_text()
            return self.socket.exists() and self.try_virsh("list").returncode == 0

        environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(self.root),
            "XDG_RUNTIME_DIR": str(self.root / "run"),
            "XDG_CACHE_HOME": str(self.root / "cache"),
            **self.variables,
        }
        # As root it would take the system's directories, so it is made to see itself as nobody.
        disguise = ["unshare", f"--map-user={_NOBODY}", f"--map-group={_NOBODY}"]
        if os.geteuid() == 0 and subprocess.run([*disguise, "true"]).returncode:
            unavailable("root cannot make a user namespace here")
        with (self.root / "log").open("a") as log:
            argv = [sys.executable, "-I", _REAPER, *disguise * (os.geteuid() == 0), "libvirtd"]
            self.process = subprocess.Popen(argv, env=environment, stdout=log, stderr=log)
        until(answers)

    def stop(self):
        self.process.terminate()
        self.process.wait()

    def try_virsh(self, *arguments, text=""):
        argv = ["virsh", "--connect", self.uri, "--quiet", *map(str, arguments)]
        environment = os.environ | self.variables
        return subprocess.run(argv, input=text, capture_output=True, text=True, env=environment)

    def virsh(self, *arguments, text=""):
        done = self.try_virsh(*arguments, text=text)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def remove_all_domains(self):
        for uuid in self.virsh("list", "--all", "--uuid").split():
            self.try_virsh("destroy", uuid)
            options = [
                "--checkpoints-metadata",
                "--snapshots-metadata",
                "--managed-save",
                "--nvram",
            ]
            self.try_virsh("undefine", uuid, *options)


def disk_xml(target, path, kind="qcow2", extra=""):
    return (
        f"<disk type='file'><driver name='qemu' type='{kind}' discard='unmap'/>"
        f"<source file={quoteattr(str(path))}/><target dev='{target}' bus='virtio'/>"
        f"<alias name='ua-{target}'/>{extra}</disk>"
    )


class Vm:
    """A domain. With no operating system, the monitor's `qemu-io` writes as the guest would."""

    def __init__(self, daemon, name, devices, *, boot="", memory=16, machine="pc", features=""):
        self.daemon, self.name, self.locator = daemon, name, f"libvirt:{name}"
        xml = (
            f"<domain type='qemu'><name>{escape(name)}</name><memory unit='MiB'>{memory}</memory>"
            f"<os><type arch='x86_64' machine='{machine}'>hvm</type>{boot}</os>"
            f"<features>{features}</features><devices><controller type='usb' model='none'/>"
            f"<memballoon model='none'/>{devices}</devices></domain>"
        )
        daemon.virsh("define", "/dev/stdin", text=xml)
        lines = daemon.virsh("list", "--all", "--uuid", "--name").splitlines()
        self.uuid = next(line[:36] for line in lines if line[37:] == name)

    def virsh(self, command, *arguments, text=""):
        return self.daemon.virsh(command, self.uuid, *arguments, text=text)

    def call(self, command, arguments=None):
        request = json.dumps({"execute": command, "arguments": arguments or {}})
        return json.loads(self.virsh("qemu-monitor-command", request))["return"]

    def io(self, target, command):
        line = f'qemu-io -d /machine/peripheral/ua-{target}/virtio-backend "{command}"'
        assert not self.call("human-monitor-command", {"command-line": line})

    def checkpoints(self):
        return sorted(self.virsh("checkpoint-list", "--name").split())

    def traces(self):
        return traces(self.call)

    def has_job(self):
        return self.daemon.try_virsh("backup-dumpxml", self.uuid).returncode == 0

    def crash(self):
        pid = self.daemon.root / f"run/libvirt/qemu/run/{self.name}.pid"
        os.kill(int(pid.read_text()), signal.SIGKILL)
        until(lambda: self.virsh("domstate") == "shut off")


@pytest.fixture(scope="session")
def libvirtd_process():
    require("libvirtd", "virsh", "qemu-system-x86_64", "qemu-img", "unshare")
    with contextlib.ExitStack() as stack:
        root = Path(tempfile.mkdtemp(prefix="lv", dir="/tmp"))  # a socket's path must be short
        stack.callback(shutil.rmtree, root)
        daemon = Libvirtd(root)
        daemon.start()
        stack.callback(daemon.stop)
        yield daemon


@pytest.fixture
def libvirt_settings(libvirtd_process, monkeypatch):
    """Points blockhaul at the tests' daemon, and at an empty scratch directory."""
    daemon = libvirtd_process
    daemon.scratch = Path(tempfile.mkdtemp(dir=daemon.root))
    for name, value in (daemon.variables | {"BLOCKHAUL_SCRATCH_DIR": daemon.scratch}).items():
        monkeypatch.setenv(name, str(value))


@pytest.fixture
def libvirtd(libvirtd_process, libvirt_settings):
    yield libvirtd_process
    libvirtd_process.remove_all_domains()
