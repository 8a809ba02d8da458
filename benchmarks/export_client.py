"""export_client.py nbd|nvme ADDRESS PATTERN SIZE DEPTH SECONDS FILE: keep requests in flight.

One loop drives both protocols, each with a send for a request and buffered reads for its reply.
It prints how many were answered, and in what time. Then it compares reads with FILE.
"""

import contextlib
import itertools
import os
import random
import socket
import sys
import time
from collections.abc import Iterator

from blockhaul.wire import nbd
from blockhaul.wire.nbd import Command, Option
from tests.support import nvme

CHECKS = 200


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
        command = Command.WRITE if is_write else Command.READ
        request = nbd.Request(0, command, cookie, offset, len(buffer)).encode()
        self._socket.sendall(request + buffer if is_write else request)

    def reap(self) -> memoryview:
        error, cookie = nbd.SimpleReply.decode(self._reader.read(nbd.SIMPLE_REPLY_SIZE))
        buffer, is_write = self._open.pop(cookie)
        if error or not (is_write or self._reader.readinto(buffer) == len(buffer)):
            sys.exit(f"a request failed with error {error}")
        return buffer


class Nvme:
    def __init__(self, address: str, stack: contextlib.ExitStack) -> None:
        ((nqn, _, _),) = nvme.discover(address)
        self._queue = stack.enter_context(nvme.Host(address, nqn)).io_queue()
        self.size = self._queue.size

    def start(self, buffer: memoryview, offset: int, is_write: bool) -> None:
        start = self._queue.start_write if is_write else self._queue.start_read
        start(offset // self._queue.block_size, buffer)

    def reap(self) -> memoryview:
        call = self._queue.reap().checked()
        return call.out or call.into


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
        if pattern.endswith("read"):
            file = stack.enter_context(open(path, "rb"))
            for offset in itertools.islice(offsets("random", client.size, size), CHECKS):
                client.start(memoryview(bytearray(size)), offset, False)
                if client.reap().obj != os.pread(file.fileno(), size, offset):
                    sys.exit(f"the export differs from its source at offset {offset}")


if __name__ == "__main__":
    kinds = str, str, str, int, int, float, str
    main(*(kind(word) for kind, word in zip(kinds, sys.argv[1:], strict=True)))
