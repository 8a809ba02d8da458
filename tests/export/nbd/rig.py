"""A server on loopback, a disk that can be made slow or faulty, and a client that can misbehave.

The client packs its own messages, so that a wrong number in the codec does not cancel out.
"""

import contextlib
import socket
import struct
import threading
import time
from itertools import count
from typing import NamedTuple
from uuid import UUID

from blockhaul.export.disk import Disk
from blockhaul.export.listening import Listening
from blockhaul.export.nbd import NbdServer
from blockhaul.runtime.addresses import parse_address
from tests.support.volumes import SparseVolume

READ, WRITE, DISCONNECT, FLUSH, TRIM, CACHE, ZERO, STATUS = range(8)
FUA, NO_HOLE, DONT_FRAGMENT, ONE_EXTENT, FAST_ZERO = (1 << bit for bit in range(5))
EXPORT_NAME, ABORT, LIST = 1, 2, 3
STARTTLS, INFO, GO, STRUCTURED, LIST_CONTEXTS, SET_CONTEXTS = range(5, 11)
ACK = 1
UNSUPPORTED, POLICY, INVALID, _, TLS_REQUIRED, UNKNOWN = (1 << 31 | code for code in range(1, 7))
PATIENCE = 60


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


class MemoryDisk(Disk):
    """`before` is called ahead of each call, and `calls` lists those that got past it."""

    def __init__(self, size, writes=(), *, read_only=False, instant=False):
        self.volume = SparseVolume(size, writes)
        self.size, self.read_only, self.identity = size, read_only, UUID(int=1)
        self.instant = instant
        self.calls = []
        self.before = lambda *call: None

    def _note(self, *call):
        self.before(*call)
        self.calls.append(call)

    def read_into(self, buffer, offset):
        self._note("read", offset, len(buffer))
        self.volume.read_into(buffer, offset)

    def instant_reader(self, offset, length):
        return self.read_into if self.instant else None

    def extents(self, offset, length):
        self._note("extents", offset, length)
        return self.volume.extents(offset, length)

    def write(self, data, offset):
        self._note("write", offset, len(data))
        self.volume.write(data, offset)

    def zero(self, offset, length):
        self._note("zero", offset, length)
        self.volume.zero(offset, length)

    def flush(self):
        self._note("flush", 0, 0)

    def compare_and_write(self, expected, data, offset):
        raise AssertionError("NBD has no such command")


class Gate:
    """A disk's `before`, which holds up the calls that are `wanted` until it is opened."""

    def __init__(self, wanted=lambda *call: True):
        self._wanted = wanted
        self._opened = threading.Event()
        self.open = self._opened.set
        self.held = []

    def __call__(self, *call):
        if self._wanted(*call):
            self.held.append(call)
            self._opened.wait(PATIENCE)


class Rig:
    def __init__(self, stack):
        self.stack = stack
        self.warnings = []

    def serve(self, disks, address="127.0.0.1:0", tls=None, **options):
        listening = Listening(address, warn=self.warnings.append, **options)
        disks = disks if isinstance(disks, dict) else {"disk": disks}
        self.server = NbdServer(disks, listening, tls_certificates=tls and str(tls))
        self.stack.callback(self.server.close)
        return self.server

    def dial(self, source=None):
        return self.stack.enter_context(contextlib.closing(Client(self.server.address, source)))

    def connect(self, name="", structured=True):
        return self.dial().greet().go(name, structured)

    def warned(self, words):
        until(lambda: any(words in warning for warning in self.warnings))


def string(text):
    data = text.encode() if isinstance(text, str) else text
    return struct.pack(">I", len(data)) + data


def option(number, payload=b""):
    return b"IHAVEOPT" + struct.pack(">II", number, len(payload)) + payload


def export(name="", *wanted):
    return string(name) + struct.pack(f">H{len(wanted)}H", len(wanted), *wanted)


def contexts(name, *queries):
    return string(name) + struct.pack(">I", len(queries)) + b"".join(map(string, queries))


def request(command, offset=0, length=0, flags=0, cookie=0):
    return struct.pack(">IHHQQI", 0x25609513, flags, command, cookie, offset, length)


class Answer(NamedTuple):
    cookie: int
    error: int
    data: bytes


class Client:
    def __init__(self, address, source=None):
        if isinstance(place := parse_address(address), str):
            self.socket = socket.socket(socket.AF_UNIX)
            self.socket.settimeout(PATIENCE)
            self.socket.connect(place)
        else:
            self.socket = socket.create_connection(place, PATIENCE, source and (source, 0))
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._cookies = count(2**64 - 1, -1)
        self._asked = {}
        self._parts = {}

    def close(self):
        self.socket.close()

    def send(self, data):
        self.socket.sendall(data)

    def take(self, length):
        data = bytearray()
        while len(data) < length:
            if not (more := self.socket.recv(min(length - len(data), 1 << 20))):
                raise ConnectionError("the server closed the connection")
            data += more
        return bytes(data)

    def rest(self):
        """All that arrives before the server closes the connection."""
        data = bytearray()
        with contextlib.suppress(ConnectionError):
            while more := self.socket.recv(1 << 20):
                data += more
        return bytes(data)

    def greet(self, flags=3):
        assert self.take(18) == b"NBDMAGICIHAVEOPT\0\3"
        self.send(struct.pack(">I", flags))
        return self

    def option(self, number, payload=b""):
        """The kind and payload of each reply."""
        self.send(option(number, payload))
        replies = []
        while not replies or ACK < replies[-1][0] < 1 << 31:
            magic, echo, kind, length = struct.unpack(">QIII", self.take(20))
            assert (magic, echo) == (0x3E889045565A9, number)
            replies.append((kind, self.take(length)))
        return replies

    def verdict(self, number, payload=b""):
        return self.option(number, payload)[-1][0]

    def go(self, name="", structured=True):
        if structured:
            assert self.verdict(STRUCTURED) == ACK
            assert self.verdict(SET_CONTEXTS, contexts(name, "base:allocation")) == ACK
        assert self.verdict(GO, export(name)) == ACK
        return self

    def pack(self, command, offset=0, length=0, flags=0, data=b""):
        self._asked[cookie := next(self._cookies)] = command, offset, length or len(data)
        return cookie, request(command, offset, length or len(data), flags, cookie) + data

    def ask(self, *arguments, **named):
        cookie, message = self.pack(*arguments, **named)
        self.send(message)
        return cookie

    def answer(self):
        """The next reply to be complete."""
        while True:
            if (magic := self.take(4)) == b"\x67\x44\x66\x98":
                error, cookie = struct.unpack(">IQ", self.take(12))
                command, _, length = self._asked.pop(cookie)
                return Answer(cookie, error, self.take(length * (command == READ and not error)))
            assert magic == b"\x66\x8e\x33\xef"
            is_last, kind, cookie, length = struct.unpack(">HHQI", self.take(16))
            payload, data = self.take(length), self._parts.setdefault(cookie, bytearray())
            if kind == 1:
                assert int.from_bytes(payload[:8]) == self._asked[cookie][1] + len(data)
            data += payload[{1: 8, 5: 4, 0x8001: 6}[kind] :]
            if is_last:
                del self._asked[cookie], self._parts[cookie]
                return Answer(cookie, int.from_bytes(payload[:4]) * (kind >> 15), bytes(data))

    def call(self, *arguments, **named):
        cookie = self.ask(*arguments, **named)
        answer = self.answer()
        assert answer.cookie == cookie
        return answer

    def read(self, offset, length):
        answer = self.call(READ, offset, length)
        assert not answer.error
        return answer.data

    def runs(self, offset, length, flags=0):
        answer = self.call(STATUS, offset, length, flags)
        assert not answer.error
        return list(struct.iter_unpack(">II", answer.data))
