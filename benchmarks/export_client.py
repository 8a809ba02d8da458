"""export_client.py nbd|nvme ADDRESS PATTERN SIZE DEPTH SECONDS FILE: keep requests in flight.

One loop drives both protocols, each with a struct and a send for a request, and buffered reads.
It prints how many were answered, and in what time. Then it checks some against FILE.
"""

import contextlib
import itertools
import os
import random
import socket
import struct
import sys
import time
from collections.abc import Iterator

from blockhaul.wire import nbd
from blockhaul.wire.nbd import Option
from tests.support import nvme

CHECKS = 200
NBD_REQUEST, NBD_REPLY = struct.Struct(">IHHQQI"), struct.Struct(">4xIQ")
CAPSULE, NVME_REPLY = struct.Struct("<BBBBIBBHI24xI3xBQI12x"), struct.Struct("<B7xH10xHH")


class Nbd:
    def __init__(self, address: str, stack: contextlib.ExitStack) -> None:
        host, _, port = address.rpartition(":")
        self._socket = stack.enter_context(socket.create_connection((host, int(port)), 20))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._reader = stack.enter_context(self._socket.makefile("rb"))
        self._cookies = itertools.count()
        self._open: dict[int, tuple[memoryview, bool]] = {}
        flags = nbd.Greeting.decode(self._reader.read(nbd.GREETING_SIZE)).flags
        self._socket.sendall(flags.to_bytes(4) + nbd.OptionHeader(Option.EXPORT_NAME, 0).encode())
        self.size = nbd.ExportInfo.decode(self._reader.read(10)).size

    def start(self, buffer: memoryview, offset: int, is_write: bool) -> None:
        self._open[cookie := next(self._cookies)] = buffer, is_write
        request = NBD_REQUEST.pack(0x25609513, 0, is_write, cookie, offset, len(buffer))
        self._socket.sendall(request + buffer if is_write else request)

    def reap(self) -> memoryview:
        error, cookie = NBD_REPLY.unpack(self._reader.read(NBD_REPLY.size))
        buffer, is_write = self._open.pop(cookie)
        if error or not (is_write or self._reader.readinto(buffer) == len(buffer)):
            sys.exit(f"a request failed with error {error}")
        return buffer


class Nvme:
    """The tests' initiator only connects, since its checks would cost more than a request does."""

    def __init__(self, address: str, stack: contextlib.ExitStack) -> None:
        ((nqn, _, _),) = nvme.discover(address)
        queue = stack.enter_context(nvme.Host(address, nqn)).io_queue()
        self._socket, self.size = queue.socket, queue.size
        self._reader = stack.enter_context(self._socket.makefile("rb"))
        self._free = list(range(128))
        self._open: dict[int, memoryview] = {}

    def start(self, buffer: memoryview, offset: int, is_write: bool) -> None:
        """A write must fit into its capsule."""
        self._open[cid := self._free.pop()] = buffer
        size = len(buffer)
        kind = (72, 72 + size, nvme.WRITE) if is_write else (0, 72, nvme.READ)
        sgl, blocks = 1 if is_write else 0x5A, size // 512 - 1
        capsule = CAPSULE.pack(4, 0, 72, *kind, 0x40, cid, 1, size, sgl, offset // 512, blocks)
        self._socket.sendall(capsule + buffer if is_write else capsule)

    def reap(self) -> memoryview:
        while True:
            kind, data_cid, cid, status = NVME_REPLY.unpack(self._reader.read(NVME_REPLY.size))
            if kind != 7:
                break
            self._reader.readinto(self._open[data_cid])
        if kind != 5 or status:
            sys.exit(f"a request failed with a PDU of type {kind} and status {status:#x}")
        self._free.append(cid)
        return self._open.pop(cid)


def offsets(pattern: str, volume_size: int, size: int) -> Iterator[int]:
    rng, count = random.Random(0), volume_size // size
    for number in itertools.count():
        yield size * (rng.randrange(count) if pattern.startswith("rand") else number % count)


def load(
    client: Nbd | Nvme, pattern: str, size: int, depth: int, seconds: float
) -> tuple[int, float]:
    places, is_write = offsets(pattern, client.size, size), pattern.endswith("write")
    buffers = [memoryview(bytearray(os.urandom(size))) for _ in range(depth)]
    start, count = time.perf_counter(), depth
    for buffer in buffers:
        client.start(buffer, next(places), is_write)
    while time.perf_counter() < start + seconds:
        client.start(client.reap(), next(places), is_write)
        count += 1
    for _ in buffers:
        client.reap()
    return count, time.perf_counter() - start


def main(
    protocol: str, address: str, pattern: str, size: int, depth: int, seconds: float, path: str
) -> None:
    with contextlib.ExitStack() as stack:
        client = {"nbd": Nbd, "nvme": Nvme}[protocol](address, stack)
        print(*load(client, pattern, size, depth, seconds))
        file, is_write = stack.enter_context(open(path, "rb")), pattern.endswith("write")
        for offset in itertools.islice(offsets("random", client.size, size), CHECKS):
            client.start(memoryview(bytearray(os.urandom(8) * (size // 8))), offset, is_write)
            if client.reap().obj != os.pread(file.fileno(), size, offset):
                sys.exit(f"the export differs from its source at offset {offset}")


if __name__ == "__main__":
    kinds = str, str, str, int, int, float, str
    main(*(kind(word) for kind, word in zip(kinds, sys.argv[1:], strict=True)))
