"""A disk in memory that can be made slow or faulty, and the names that the tests share."""

import threading
import time
import uuid

from blockhaul.export.disk import Disk
from blockhaul.runtime.buffers import MIB

NQN = "nqn.2026-01.com.example:disks"
OTHER_NQN = "nqn.2026-01.com.example:other"


class MemoryDisk(Disk):
    def __init__(self, content=bytes(4 * MIB), *, read_only=False, is_instant=False):
        self.content = bytearray(content)
        self.size = len(content)
        self.read_only = read_only
        self.identity = uuid.uuid4()
        self.calls = []
        self.failures = {}  # by the call's name
        self.gate = threading.Event()
        self.gate.set()
        self._is_instant = is_instant
        self._lock = threading.Lock()

    def _enter(self, name, offset=0, length=0):
        self.calls.append(name)
        assert self.gate.wait(30)
        assert offset + length <= self.size
        if name in self.failures:
            raise self.failures[name]

    def instant_reader(self, offset, length):
        return self.read_into if self._is_instant else None

    def read_into(self, buffer, offset):
        self._enter("read", offset, len(buffer))
        with self._lock:
            buffer[:] = self.content[offset : offset + len(buffer)]

    def write(self, data, offset):
        self._enter("write", offset, len(data))
        with self._lock:
            self.content[offset : offset + len(data)] = data

    def zero(self, offset, length):
        self._enter("zero", offset, length)
        with self._lock:
            self.content[offset : offset + length] = bytes(length)

    def flush(self):
        self._enter("flush")

    def compare_and_write(self, expected, data, offset):
        self._enter("compare_and_write", offset, len(data))
        with self._lock:
            if matches := self.content[offset : offset + len(data)] == expected:
                self.content[offset : offset + len(data)] = data
        return matches


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def ending_of(queue):
    """The error with which the target closes a connection."""
    try:
        while True:
            queue.receive()
    except ConnectionError as error:
        return error
