"""A real QEMU with no operating system. Its monitor's `qemu-io` writes as the guest would."""

import contextlib
import json
import subprocess
import time

from blockhaul.volumes.qemu.qmp import GoneError, session
from tests.support.programs import require


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)
    return result


def qemu_img(*arguments):
    require("qemu-img")
    argv = ["qemu-img", *map(str, arguments)]
    return subprocess.run(argv, check=True, capture_output=True, text=True).stdout


def bitmaps_in(image):
    info = json.loads(qemu_img("info", "-U", "--output=json", image))
    return [each["name"] for each in info["format-specific"]["data"].get("bitmaps", [])]


def blockdev(node, path, kind="qcow2"):
    file = {"driver": "file", "filename": str(path)}
    return {"driver": kind, "node-name": node, "file": file, "discard": "unmap"}


def traces(call):
    """The names of all that blockhaul has in a QEMU, given a way to send it commands."""
    nodes = call("query-named-block-nodes")
    names = [
        *(node["node-name"] for node in nodes),
        *(each.get("name", "") for node in nodes for each in node.get("dirty-bitmaps", [])),
        *(each["id"] for each in call("query-jobs") + call("query-block-exports")),
        *(each["name"] for each in call("qom-list", {"path": "/objects"})),
    ]
    return sorted(name for name in names if name.startswith("blockhaul"))


class Qemu:
    """`socket` is for blockhaul. The test has a monitor of its own."""

    def __init__(self, folder, arguments, program="qemu-system-x86_64"):
        require(program)
        self.folder, self.socket = folder, folder / "qmp"
        self.log = folder / "qemu.log"
        self.argv = [program, *arguments]
        if program != "qemu-storage-daemon":
            self.argv += ["-nodefaults", "-display", "none", "-accel", "tcg", "-m", "16", "-S"]
        for name in ("qmp", "control"):
            self.argv += ["--chardev", f"socket,id={name},path={name},server=on,wait=off"]
            if program == "qemu-storage-daemon":
                self.argv += ["--monitor", name]
            else:
                self.argv += ["-mon", f"{name},mode=control"]
        self._stack = contextlib.ExitStack()

    def start(self):
        def connect():
            assert self.process.poll() is None, self.log.read_text()
            with contextlib.suppress(GoneError):
                return self._stack.enter_context(session(str(self.folder / "control")))

        with self.log.open("w") as log:
            self.process = subprocess.Popen(self.argv, cwd=self.folder, stdout=log, stderr=log)
        self._stack.callback(self.process.wait)
        self._stack.callback(self.process.kill)
        self.call = until(connect).call

    def kill(self):
        self._stack.close()

    def quit(self):
        self.process.terminate()
        self.process.wait()
        self.kill()

    def io(self, device, command):
        line = f'qemu-io -d {device} "{command}"'
        assert not self.call("human-monitor-command", {"command-line": line})
        assert "failed:" not in self.log.read_text()
