"""Image files, changed with QEMU's own tools."""

import json
import subprocess
import time

from tests.sources.contract import Disk
from tests.support.programs import require


def qemu(tool, *arguments):
    require(f"qemu-{tool}")
    for _ in range(100):
        done = subprocess.run([f"qemu-{tool}", *map(str, arguments)], capture_output=True)
        if b'" lock' not in done.stderr:
            break
        time.sleep(0.05)  # the server of a killed run takes a moment to end
    assert done.returncode == 0, done.stderr + done.stdout
    return done.stdout


def content_of(path, kind="qcow2"):
    raw = path.with_name("converted")
    qemu("img", "convert", "-f", kind, "-O", "raw", path, raw)
    content = raw.read_bytes()
    raw.unlink()
    return content


class Qcow2(Disk):
    is_held = False

    def __init__(self, path, *options, size=Disk.size):
        self.path, self.size, self.locator = path, size, f"qcow2:{path}"
        qemu("img", "create", "-f", "qcow2", *options, path, size)

    def io(self, command):
        qemu("io", "-f", "qcow2", "-d", "unmap", "-t", "unsafe", "-c", command, self.path)

    def write(self, data, offset):
        (source := self.path.with_name("written")).write_bytes(data)
        self.io(f"write -s {source} {offset} {len(data)}")
        source.unlink()

    def zero(self, offset, length):
        self.io(f"write -z {offset} {length}")

    def discard(self, offset, length):
        self.io(f"discard {offset} {length}")

    def resize(self, size, *options):
        qemu("img", "resize", "--shrink", *options, "-f", "qcow2", self.path, size)

    def read(self, offset, length):
        return content_of(self.path)[offset : offset + length]

    def bitmap(self, action, name):
        qemu("img", "bitmap", action, "-f", "qcow2", self.path, name)

    def info(self):
        return json.loads(qemu("img", "info", "-U", "--output=json", "-f", "qcow2", self.path))

    def leftovers(self):
        return sorted(b["name"] for b in self.info()["format-specific"]["data"].get("bitmaps", []))
