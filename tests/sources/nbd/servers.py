"""Real NBD servers, and a scripted one for what they never do."""

import contextlib
import socket
import subprocess
import threading
import time
from itertools import count
from urllib.parse import quote

from blockhaul.wire import nbd
from blockhaul.wire.nbd import Chunk, ChunkType, Command, Option, Reply
from tests.support.programs import require


def unix_uri(path, export="", scheme="nbd", **parameters):
    query = "".join(f"&{k.replace('_', '-')}={quote(str(v))}" for k, v in parameters.items())
    return f"{scheme}+unix:///{quote(export)}?socket={quote(str(path))}{query}"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Servers(contextlib.ExitStack):
    """Each method starts one, and returns its socket's path. `close` stops them all."""

    def __init__(self, folder):
        super().__init__()
        self._paths = (str(folder / f"s{number}") for number in count())

    def nbdkit(self, *arguments, port=None):
        path = next(self._paths)
        where = ["-i", "127.0.0.1", "-p", port] if port else ["-U", path]
        return self._start(
            path, "nbdkit", "--exit-with-parent", "-P", f"{path}.pid", *where, *arguments
        )

    def qemu_nbd(self, *arguments):
        path = next(self._paths)
        return self._start(path, "qemu-nbd", f"--pid-file={path}.pid", "-k", path, *arguments)

    def scripted(self, **script):
        path = next(self._paths)
        self.callback(Scripted(path, **script).close)
        return path

    def _start(self, path, *command):
        require(command[0])
        self.last = server = self.enter_context(subprocess.Popen(list(map(str, command))))
        self.callback(server.terminate)
        while True:
            with contextlib.suppress(FileNotFoundError), open(f"{path}.pid"):
                return path
            assert server.poll() is None
            time.sleep(0.005)


def option_reply(option, kind, body=b""):
    return nbd.OptionReply(option, kind, len(body)).encode() + body


def last_chunk(request, kind, payload):
    return Chunk(True, kind, request.cookie, len(payload)).encode() + payload


def data_reply(request, content):
    return last_chunk(request, ChunkType.DATA, request.offset.to_bytes(8) + content)


def status_reply(request, *runs_by_context):
    payloads = [nbd.Status(*each).encode() for each in enumerate(runs_by_context)]
    chunks = (Chunk(False, ChunkType.BLOCK_STATUS, request.cookie, len(p)) for p in payloads)
    stream = b"".join(chunk.encode() + p for chunk, p in zip(chunks, payloads, strict=True))
    return stream + last_chunk(request, ChunkType.NONE, b"")


class Scripted:
    """Serves one client. `answer` gives the bytes for each request, or None to hang up."""

    def __init__(
        self,
        path,
        *,
        answer=lambda request: b"",
        size=1 << 20,
        flags=1,
        minimum=1,
        contexts=(nbd.ALLOCATION,),
        greeting=None,
        options=None,
    ):
        export = nbd.ExportInfo(size, flags).encode()
        sizes = nbd.BlockSizes(minimum).encode()
        named = [nbd.Context(*each).encode() for each in enumerate(contexts)]
        bodies = {
            Option.STRUCTURED_REPLY: [],
            Option.SET_META_CONTEXT: [(Reply.META_CONTEXT, body) for body in named],
            Option.GO: [(Reply.INFO, b"\0\0" + export), (Reply.INFO, b"\0\3" + sizes)],
        }
        self._options = {
            option: b"".join(option_reply(option, *each) for each in [*replies, (Reply.ACK,)])
            for option, replies in bodies.items()
        }
        self._options |= {Option.EXPORT_NAME: export, **(options or {})}
        self._greeting = nbd.Greeting(3).encode() if greeting is None else greeting
        self._answer = answer
        self._listener = socket.create_server(path, family=socket.AF_UNIX)
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._listener.close()

    def _serve(self):
        with (
            contextlib.suppress(OSError, nbd.ProtocolError),  # the client has left
            self._listener.accept()[0] as client,
            client.makefile("rb") as stream,
        ):
            client.sendall(self._greeting)
            stream.read(4)
            while True:
                option, length = nbd.OptionHeader.decode(stream.read(nbd.OPTION_SIZE))
                stream.read(length)
                refusal = option_reply(option, Reply.UNSUPPORTED)
                client.sendall(reply := self._options.get(option, refusal))
                if option in (Option.GO, Option.EXPORT_NAME) and reply != refusal:
                    break
            while True:
                request = nbd.Request.decode(stream.read(nbd.REQUEST_SIZE))
                stream.read(request.length if request.command == Command.WRITE else 0)
                if request.command == Command.DISCONNECT:
                    return
                if (reply := self._answer(request)) is None:
                    return
                client.sendall(reply)
