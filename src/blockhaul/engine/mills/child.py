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

from blockhaul.engine.mills.messages import LONGEST_MESSAGE, Hash, Hashed, Seal, Sealed, Spent
from blockhaul.repository.blobs import BLOB_OVERHEAD, blob_nonce, hash_blob, seal_blob
from blockhaul.repository.compression import Compressor
from blockhaul.runtime.buffers import is_zero
from blockhaul.runtime.shared_memory import map_region


class _Mill:
    def __init__(self, memory: memoryview) -> None:
        self._memory = memory
        self._compressor = Compressor()
        self._marks = perf_counter(), thread_time()

    def answer(self, request: Hash | Seal) -> Hashed | Sealed:
        self._marks = perf_counter(), self._marks[1]
        return self._hash(request) if isinstance(request, Hash) else self._seal(request)

    def _hash(self, request: Hash) -> Hashed:
        data, size = self._memory[request.place :][: request.length], request.block_size
        blocks = (data[start : start + size] for start in range(0, len(data), size))
        ids = [None if is_zero(block) else hash_blob(request.key, block) for block in blocks]
        return Hashed(ids, self._lap(Spent()))

    def _seal(self, request: Seal) -> Sealed:
        cipher, reply, used = AESGCM(request.key), Sealed([], Spent(), Spent()), 0
        for ordinal, (blob_id, place, length) in enumerate(request.blocks, request.ordinal):
            if reply.lengths and used + length + BLOB_OVERHEAD > request.room:
                break
            codec, payload = self._compressor.compress(self._memory[place:][:length], request.level)
            self._lap(reply.compressing)
            out = self._memory[request.place + used :][: len(payload) + BLOB_OVERHEAD]
            nonce = blob_nonce(request.nonce_prefix, ordinal)
            seal_blob(cipher, nonce, blob_id, codec, payload, out)
            self._lap(reply.sealing)
            reply.lengths.append(len(out))
            used += len(out)
        return reply

    def _lap(self, spent: Spent) -> Spent:
        before, self._marks = self._marks, (perf_counter(), thread_time())
        spent.seconds += self._marks[0] - before[0]
        spent.cpu += self._marks[1] - before[1]
        return spent


def _serve(memory_fd: int, fd: int) -> None:
    decoder: msgspec.msgpack.Decoder[Hash | Seal] = msgspec.msgpack.Decoder(Hash | Seal)
    try:
        mill, channel = _Mill(map_region(memory_fd)), socket.socket(fileno=fd)
        while message := channel.recv(LONGEST_MESSAGE):
            channel.send(msgspec.msgpack.encode(mill.answer(decoder.decode(message))))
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
