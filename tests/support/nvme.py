"""An NVMe/TCP initiator, for tests and benchmarks, since Linux cannot send fused commands.

It needs no pytest, and shares no code with the target, so that a mistake cannot cancel itself out.

    with Host(target.address, nqn) as host:
        queue = host.io_queue()
        queue.write(0, bytes(512))
        for block in (0, 8):  # several in flight
            queue.start_read(block, memoryview(bytearray(4096)))
        first, second = queue.reap(), queue.reap()

A queue is for one thread. A status is written 0xTCC: its type, then its code.
"""

import contextlib
import itertools
import socket
import struct
import time
import uuid
from collections import deque
from dataclasses import dataclass

from fastcrc import crc32

DISCOVERY = "nqn.2014-08.org.nvmexpress.discovery"
HOST_NQN = "nqn.2026-01.com.example:host"
FLUSH, WRITE, READ, COMPARE, WRITE_ZEROES, DATASET = 0x00, 0x01, 0x02, 0x05, 0x08, 0x09
GET_LOG, IDENTIFY, ABORT, SET_FEATURES, GET_FEATURES = 0x02, 0x06, 0x08, 0x09, 0x0A
EVENT_REQUEST, KEEP_ALIVE, FABRICS = 0x0C, 0x18, 0x7F
FUA = 1 << 30
CAP, VS, CC, CSTS = 0x00, 0x08, 0x14, 0x1C
ENABLED = 0x460001


class StatusError(Exception):
    def __init__(self, call):
        super().__init__(f"status {call.status:#x}")
        self.status, self.result = call.status, call.result


class TerminatedError(ConnectionError):
    """The target said why it ends the connection."""

    def __init__(self, fault, detail):
        super().__init__(f"fault {fault} at {detail}")
        self.fault, self.detail = fault, detail


@dataclass(eq=False, slots=True)
class Call:
    cid: int
    out: bytes = b""
    into: memoryview | None = None
    received: int = 0
    is_asked: bool = False  # for its data, by an R2T
    is_withheld: bool = False  # its data waits for `Queue.send_data`
    tag: int = 0
    status: int | None = None
    may_retry: bool = True
    result: int = 0
    head: int = 0

    def checked(self):
        if self.status:
            raise StatusError(self)
        return self


def crc(data):
    return struct.pack("<I", crc32.iscsi(data))


def greeting(digests=0, alignment=0):
    return struct.pack("<BBBBIHBBI112x", 0, 0, 128, 0, 128, 0, alignment, digests, 0)


def entry(opcode, cid, nsid=0, words=(), *, length=0, sgl=0x5A, fuse=0, address=0):
    """The 64 bytes of a command. `words` start at dword 10."""
    fields = opcode, 0x40 | fuse, cid, nsid, address, length, sgl
    return struct.pack("<BBHI16xQI3xB6I", *fields, *words, *[0] * (6 - len(words)))


def pdu(kind, body, data=b"", *, digests=0, flags=0, padding=0):
    """`body` is the header past its first 8 bytes."""
    has_digest = bool(digests & 2 and data)
    start = 8 + len(body) + 4 * (digests & 1) + padding
    flags |= digests & 1 | 2 * has_digest
    length = start + len(data) + 4 * has_digest
    header = struct.pack("<BBBBI", kind, flags, 8 + len(body), start if data else 0, length) + body
    header += crc(header) if digests & 1 else b""
    return b"".join([header, bytes(padding), data, crc(data) if has_digest else b""])


def data_pdu(cid, tag, offset, data, *, last=True, **options):
    return pdu(
        6, struct.pack("<HHII4x", cid, tag, offset, len(data)), data, flags=4 * last, **options
    )


def blocks(first, count, flags=0):
    return first & 0xFFFF_FFFF, first >> 32, count - 1 | flags


class Queue:
    """One connection. `digests` has 1 for headers and 2 for data."""

    def __init__(self, address, *, digests=0, alignment=0, timeout=60):
        host, _, port = address.rpartition(":")
        self.socket = socket.create_connection((host.strip("[]"), int(port)), timeout)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._reader = self.socket.makefile("rb")
        self.digests, self._alignment = digests, 4 * (alignment + 1)
        self.in_capsule = 8192
        self.block_size = 512
        self.nsid = 1
        self._qid = 0
        self._cids = itertools.cycle(range(0x1000, 0xFFFF))
        self._calls = {}
        self._done = deque()
        try:
            self.socket.sendall(greeting(digests, alignment))
            *fields, self.piece = struct.unpack("<BBBBIHBBI112x", self._read(128))
            assert fields == [1, 0, 128, 0, 128, 0, 0, digests]
        except BaseException:
            self.close()
            raise

    def close(self):
        self._reader.close()
        self.socket.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def start(self, opcode, words=(), *, nsid=None, out=b"", into=None, withhold=False, **fields):
        """Send a command. `withhold` leaves its data out of the capsule, and to `send_data`."""
        call, capsule = self.prepare(opcode, words, nsid, out, into, withhold, **fields)
        self.socket.sendall(capsule)
        return call

    def prepare(self, opcode, words=(), nsid=None, out=b"", into=None, withhold=False, **fields):
        """As `start`, but the caller sends the capsule."""
        cid = next(cid for cid in self._cids if cid not in self._calls)
        call = self._calls[cid] = Call(cid, out, into, is_withheld=withhold)
        inline = out if len(out) <= self.in_capsule and not withhold else b""
        fields = {"length": len(out or into or b""), "sgl": 1 if inline else 0x5A, **fields}
        command = entry(opcode, cid, self.nsid if nsid is None else nsid, words, **fields)
        return call, pdu(4, command, inline, digests=self.digests)

    def send_data(self, call):
        self.wait_until_asked(call)
        for offset in range(0, len(call.out), self.piece):
            piece = call.out[offset : offset + self.piece]
            options = {"last": offset + len(piece) == len(call.out), "digests": self.digests}
            self.socket.sendall(data_pdu(call.cid, call.tag, offset, piece, **options))

    def wait_until_asked(self, call):
        while not call.is_asked:
            self.receive()

    def reap(self):
        """The next call to be complete."""
        while not self._done:
            self.receive()
        return self._done.popleft()

    def wait(self, call):
        while call.status is None:
            self.receive()
        self._done.remove(call)
        return call

    def status(self, *arguments, **options):
        return self.wait(self.start(*arguments, **options)).status

    def run(self, *arguments, **options):
        return self.wait(self.start(*arguments, **options)).checked()

    def fetch(self, size, opcode, words, **options):
        buffer = bytearray(size)
        assert self.run(opcode, words, into=memoryview(buffer), **options).received == size
        return bytes(buffer)

    def receive(self):
        """One PDU."""
        header = self._read(24)
        kind, flags, header_length, start, length = struct.unpack_from("<BBBBI", header)
        if kind == 3:
            self._read(length - 24)
            raise TerminatedError(*struct.unpack_from("<HI", header, 8))
        assert (header_length, flags & 1) == (24, self.digests & 1)
        end = 24 + 4 * (flags & 1)
        if flags & 1:
            assert self._read(4) == crc(header)
        if kind == 5:
            result, head, qid, cid, status = struct.unpack_from("<QHHHH", header, 8)
            call = self._calls.pop(cid)
            call.status, call.may_retry = status >> 1 & 0x7FF, not status >> 15
            call.result, call.head = result, head
            assert (length, call.status or qid) == (end, call.status or self._qid)
            self._done.append(call)
            return
        cid, tag, offset, size = struct.unpack_from("<HHII", header, 8)
        call = self._calls[cid]
        if kind == 9:
            assert (length, offset, size, call.is_asked) == (end, 0, len(call.out), False)
            call.is_asked, call.tag = True, tag
            if not call.is_withheld:
                self.send_data(call)
            return
        assert (kind, offset, start % self._alignment) == (7, call.received, 0)
        assert (flags & 2, length) == (self.digests & 2, start + size + 2 * (flags & 2))
        self._read(start - end)
        part = call.into[offset : offset + size]
        if self._reader.readinto(part) != size:
            raise ConnectionResetError
        if flags & 2:
            assert self._read(4) == crc(part)
        call.received += size

    def _read(self, size):
        if len(data := self._reader.read(size)) < size:
            raise ConnectionResetError
        return data

    def connect(self, nqn, host, host_id, *, qid=0, cntlid=0xFFFF, keep_alive_ms=0, depth=128):
        """Returns the controller's id."""
        data = struct.pack("<16sH238x256s256s256x", host_id, cntlid, nqn.encode(), host.encode())
        self._qid = qid
        words = qid << 16, depth - 1, keep_alive_ms
        return self.run(FABRICS, words, nsid=1, out=data).result & 0xFFFF

    def get_property(self, offset):
        return self.run(FABRICS, (int(offset == CAP), offset), nsid=4).result

    def set_property(self, offset, value):
        self.run(FABRICS, (0, offset, value), nsid=0)

    def identify(self, cns, nsid=0):
        return self.fetch(4096, IDENTIFY, (cns,), nsid=nsid)

    def log(self, page, size, offset=0):
        high, low = divmod(size // 4 - 1, 1 << 16)
        return self.fetch(size, GET_LOG, (page | low << 16, high, offset), nsid=0)

    def span(self, block, size, flags=0):
        return blocks(block, size // self.block_size, flags)

    def start_read(self, block, buffer):
        return self.start(READ, self.span(block, len(buffer)), into=buffer)

    def start_write(self, block, data, flags=0, **options):
        return self.start(WRITE, self.span(block, len(data), flags), out=data, **options)

    def start_compare(self, block, data, **options):
        return self.start(COMPARE, self.span(block, len(data)), out=data, **options)

    def read(self, block, count=1):
        return self.fetch(count * self.block_size, READ, blocks(block, count))

    def write(self, block, data, flags=0):
        self.wait(self.start_write(block, data, flags)).checked()

    def flush(self):
        self.run(FLUSH)

    def deallocate(self, *ranges):
        """Each range is a first block and a count."""
        data = b"".join(struct.pack("<IIQ", 0, count, first) for first, count in ranges)
        self.run(DATASET, (len(ranges) - 1, 4), out=data)

    def compare_and_write(self, block, expected, data, flags=0):
        """The statuses of both commands."""
        pair = [
            self.prepare(COMPARE, self.span(block, len(expected)), out=expected, fuse=1),
            self.prepare(WRITE, self.span(block, len(data), flags), out=data, fuse=2),
        ]
        self.socket.sendall(b"".join(capsule for _, capsule in pair))
        return tuple(self.wait(call).status for call, _ in pair)


class Host:
    """An enabled controller. It sends no keep-alive by itself. `options` go to each Queue."""

    def __init__(self, address, nqn, *, name=HOST_NQN, host_id=None, keep_alive_ms=0, **options):
        self._address, self._options = address, options
        self.names = nqn, name, host_id or uuid.uuid4().bytes
        self._qids = itertools.count(1)
        with contextlib.ExitStack() as stack:
            self.admin = stack.enter_context(Queue(address, **options))
            self.id = self.admin.connect(*self.names, keep_alive_ms=keep_alive_ms, depth=32)
            self.admin.set_property(CC, ENABLED)
            assert self.admin.get_property(CSTS) == 1
            self.controller = self.admin.identify(1)
            self._stack = stack.pop_all()
        self.max_transfer = 4096 << self.controller[77]

    def io_queue(self, nsid=1):
        queue = self._stack.enter_context(Queue(self._address, **self._options))
        queue.connect(*self.names, qid=next(self._qids), cntlid=self.id)
        namespace = self.admin.identify(0, nsid)
        queue.nsid, queue.block_size = nsid, 1 << namespace[130]
        queue.size = struct.unpack_from("<Q", namespace)[0] * queue.block_size
        queue.in_capsule = 16 * struct.unpack_from("<I", self.controller, 1792)[0] - 64
        return queue

    def close(self):
        self._stack.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def discover(address, **options):
    """The NQN, address and port of each subsystem."""
    with Host(address, DISCOVERY, **options) as host:
        (count,) = struct.unpack_from("<Q", host.admin.log(0x70, 1024), 8)
        records = [host.admin.log(0x70, 1024, 1024 * (n + 1)) for n in range(count)]
    return [
        (each[256:512].rstrip(b"\0").decode(), each[512:768].decode().rstrip(), int(each[32:64]))
        for each in records
    ]


def count_up(queue, block, times):
    """Add 1 to the number in a block, so many times. Returns how often another was quicker."""
    misses = 0
    for _ in range(times):
        while True:
            old = queue.read(block)
            new = (int.from_bytes(old, "little") + 1).to_bytes(len(old), "little")
            if (statuses := queue.compare_and_write(block, old, new)) == (0, 0):
                break
            assert statuses == (0x285, 0x009)
            misses += 1
            time.sleep(0.003)  # or most of the work would be in vain
    return misses
