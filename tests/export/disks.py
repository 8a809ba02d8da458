"""Short ways to use a disk, and an export in a process of its own."""

import contextlib
import json
import subprocess
import time

from blockhaul import Observer
from blockhaul.volumes.nbd.uri import parse_uri
from blockhaul.volumes.nbd.volume import connect
from tests.cli.harness import command


def read(volume, offset=0, length=None):
    buffer = bytearray(b"\xa5" * (volume.size - offset if length is None else length))
    volume.read_into(memoryview(buffer), offset)
    return bytes(buffer)


def write(offset, data, *volumes):
    for volume in volumes:
        volume.write(memoryview(data), offset)


def by_extents(volume):
    """What a client sees that skips the holes."""
    seen = bytearray(volume.size)
    for extent in volume.extents(0, volume.size):
        seen[extent.offset : extent.end] = read(volume, *extent)
    return bytes(seen)


class Heard(Observer):
    def __init__(self):
        self.warnings = []

    def warning(self, message):
        self.warnings.append(message)

    def __contains__(self, words):
        return any(words in message for message in self.warnings)


@contextlib.contextmanager
def exported(*argv, prelude=""):
    """The process, with the JSON that it prints once it serves as `served`. It ends by kill -9."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    argv = command("export", "--json", *map(str, argv), prelude=prelude)
    with subprocess.Popen(argv, stdin=subprocess.DEVNULL, **pipes) as process:
        try:
            text = "".join(iter(lambda: process.stdout.readline() or "}\n", "}\n"))
            process.served = json.loads(text + "}")
            assert "error" not in process.served, process.served
            yield process
        finally:
            process.kill()


def stop(process):
    """Its exit status and its messages, after a SIGTERM."""
    process.terminate()
    messages = process.communicate(timeout=60)[1]
    return process.returncode, messages


def client_of(process):
    uri = parse_uri(process.served["uri"])
    return connect(uri.address, uri.export, label=uri.label, sleep=time.sleep)
