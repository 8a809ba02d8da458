"""A mill's main program. It serves each socket on a thread, and ends when its parent closes one."""

import os
import signal
import socket
import sys
import threading
import traceback
from time import perf_counter, thread_time

import msgspec
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from blockhaul.engine.files.milling import cut_files, write_files
from blockhaul.engine.mills.messages import (
    Gather,
    Gathered,
    Hash,
    Hashed,
    Order,
    Seal,
    Sealed,
    Spent,
    Write,
    Written,
    receive,
    send,
)
from blockhaul.repository.blobs import BLOB_OVERHEAD, blob_nonce, hash_blob, seal_blob
from blockhaul.repository.compression import Compressor
from blockhaul.runtime.buffers import is_zero
from blockhaul.runtime.shared_memory import map_region
from blockhaul.trees.excludes import WalkRules
from blockhaul.trees.local import LocalTree


class _Mill:
    def __init__(self, memory: memoryview) -> None:
        self._memory = memory
        self._compressor = Compressor()
        self._marks = perf_counter(), thread_time()

    def answer(self, request: Order, fds: list[int]) -> msgspec.Struct:
        self._marks = perf_counter(), self._marks[1]
        try:
            match request:
                case Hash():
                    return self._hash(request)
                case Seal():
                    return self._seal(request)
                case Gather():
                    return self._gather(request, *fds)
                case Write():
                    return self._write(request, *fds)
        finally:
            for fd in fds:
                os.close(fd)

    def _gather(self, request: Gather, root: int) -> Gathered:
        buffer = self._memory[request.place :]
        readings = LocalTree(root, WalkRules()).read_small(request.items, buffer)
        reading = self._lap(Spent())
        cuts = cut_files(request.key, request.seed, buffer, request.items, readings)
        return Gathered(readings, cuts, reading, self._lap(Spent()))

    def _write(self, request: Write, root: int) -> Written:
        refusals: list[tuple[bytes, str]] = []
        data = self._memory[request.place :]
        failure = write_files(root, request.entries, data, lambda *each: refusals.append(each))
        return Written(refusals, failure, self._lap(Spent()))

    def _hash(self, request: Hash) -> Hashed:
        data, size = self._memory[request.place :][: request.length], request.block_size
        blocks = (data[start : start + size] for start in range(0, len(data), size))
        ids = [None if is_zero(block) else hash_blob(request.key, block) for block in blocks]
        return Hashed(ids, self._lap(Spent()))

    def _seal(self, request: Seal) -> Sealed:
        cipher, reply, used = AESGCM(request.key), Sealed([], Spent(), Spent()), 0
        start, compressing = perf_counter(), 0.0
        for ordinal, (blob_id, place, length) in enumerate(request.blocks, request.ordinal):
            if reply.lengths and used + length + BLOB_OVERHEAD > request.room:
                break
            before, plain = perf_counter(), self._memory[place : place + length]
            codec, payload = self._compressor.compress(plain, request.level)
            compressing += perf_counter() - before
            out = self._memory[request.place + used :][: len(payload) + BLOB_OVERHEAD]
            nonce = blob_nonce(request.nonce_prefix, ordinal)
            seal_blob(cipher, nonce, blob_id, codec, payload, out)
            reply.lengths.append(len(out))
            used += len(out)
        # The CPU's clock is a system call, so its time is shared out by the wall's.
        share, whole = compressing / (perf_counter() - start), self._lap(Spent())
        reply.compressing = Spent(whole.seconds * share, whole.cpu * share)
        reply.sealing = Spent(whole.seconds * (1 - share), whole.cpu * (1 - share))
        return reply

    def _lap(self, spent: Spent) -> Spent:
        before, self._marks = self._marks, (perf_counter(), thread_time())
        spent.seconds += self._marks[0] - before[0]
        spent.cpu += self._marks[1] - before[1]
        return spent


def _serve(memory_fd: int, fd: int) -> None:
    decoder: msgspec.msgpack.Decoder[Order] = msgspec.msgpack.Decoder(Order)
    try:
        mill, channel = _Mill(map_region(memory_fd)), socket.socket(fileno=fd)
        while True:
            message, fds = receive(channel)
            send(channel, mill.answer(decoder.decode(message), fds))
    except ConnectionError:
        pass
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def main(memory_fd: int, *channel_fds: int) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # the parent decides how the backup ends
        signal.signal(number, signal.SIG_IGN)
    for fd in channel_fds:
        threading.Thread(target=_serve, args=(memory_fd, fd)).start()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
