"""NBD from both ends, NVMe/TCP from a target's, and an overlay's files."""

import contextlib
import functools
import io
import struct
import uuid

import msgspec

from blockhaul.export.grains import GRAIN, Grains, boot_id, map_size
from blockhaul.export.listening import Listening
from blockhaul.export.nbd import NbdServer
from blockhaul.export.nvme import Namespace, NvmeTarget, Subsystem
from blockhaul.export.nvme.controllers import Controllers
from blockhaul.export.overlay import Record, read_record
from blockhaul.runtime.buffers import KIB, MIB
from blockhaul.runtime.errors import VolumeError
from blockhaul.volumes.nbd.handshake import RefusedError, negotiate
from blockhaul.wire import nbd
from blockhaul.wire.nbd import ChunkType, Command, Option, Reply
from blockhaul.wire.nbd_replies import Exchange, Replies
from blockhaul.wire.nvme import commands, pdus
from blockhaul.wire.nvme.inbound import Inbound
from tests.export.nvme.rig import NQN, MemoryDisk
from tests.export.nvme.traffic import admin_traffic, io_traffic
from tests.fuzz.peers import Peer
from tests.fuzz.registry import saved, target
from tests.support import nvme
from tests.support.volumes import SparseVolume

SIZE = 64 * KIB
HOST = commands.Host("nqn.2026-01.com.example:host", bytes(16))
MESSAGES = (
    nbd.Greeting(3),
    nbd.OptionHeader(7, 6),
    nbd.OptionReply(7, 3, 12),
    nbd.ExportInfo(1 << 40, 3),
    nbd.BlockSizes(512, 4096, 1 << 25),
    nbd.Request(1, 6, 2, 3, 4),
    nbd.SimpleReply(5, 9),
    nbd.Chunk(True, 2, 9, 12),
    nbd.Failure(28, "no"),
    nbd.Status(1, [(512, 3), (1, 0)]),
    nbd.Context(1, "a:b"),
)


@target(*(bytes([n]) + each.encode() for n, each in enumerate(MESSAGES)), rounds=200)
def nbd_message(data):
    kind = type(MESSAGES[sum(data[:1]) % len(MESSAGES)])
    message = kind.decode(data[1:])
    assert kind is nbd.Failure or kind.decode(message.encode()) == message  # its text is cut


def option(kind, payload=b""):
    return nbd.OptionHeader(kind, len(payload)).encode() + payload


def option_reply(option, kind=Reply.ACK, payload=b""):
    return nbd.OptionReply(option, kind, len(payload)).encode() + payload


def client_sessions():
    query = nbd.encode_context_query("disk", [nbd.ALLOCATION])
    requests = b"".join(
        nbd.Request(flags, command, 7, 512, length).encode()
        + b"w" * length * (command == Command.WRITE)
        for command, flags, length in [
            (Command.READ, 0, 40 * KIB),
            (Command.WRITE, 0, 9),
            (Command.WRITE, 1, 9),
            (Command.READ, 0, 9),
            (Command.TRIM, 0, 9),
            (Command.WRITE_ZEROES, 2, 9),
            (Command.BLOCK_STATUS, 0, 9),
            (Command.FLUSH, 0, 0),
            (Command.DISCONNECT, 0, 0),
        ]
    )
    modern = [option(Option.LIST), option(Option.STRUCTURED_REPLY)]
    modern += [option(Option.LIST_META_CONTEXT, query), option(Option.SET_META_CONTEXT, query)]
    modern += [option(Option.GO, nbd.encode_go("disk", [nbd.Info.NAME]))]
    starts = b"".join(modern), option(Option.EXPORT_NAME, b"disk")
    return [(3).to_bytes(4) + start + requests for start in starts]


class CheckedDisk(MemoryDisk):
    """A server turns any exception into an error reply, so a request that got by is noted."""

    def __init__(self):
        super().__init__(bytes(SIZE), is_instant=True)
        self.strays = []

    def _enter(self, name, offset=0, length=0):
        if not 0 <= offset <= offset + length <= self.size:
            self.strays.append((name, offset, length))
        super()._enter(name, offset, length)
        self.calls.clear()


@functools.cache
def servers():
    """They listen no longer, and are handed each connection."""
    disk, warnings = CheckedDisk(), []
    listening = Listening("127.0.0.1:0", warn=warnings.append)
    subsystems = [Subsystem(NQN, [Namespace(disk)])]
    made = NbdServer({"disk": disk}, listening), NvmeTarget(subsystems, listening)
    for server in made:
        server.close()
        server._listener.warn = lambda message: None
        server._listener.warn_of_disk = disk.strays.append
    return *made, subsystems, disk


def serve(server, data):
    strays = servers()[-1].strays
    strays.clear()
    try:
        with contextlib.suppress(ConnectionError):  # the input has ended
            server._serve(Peer(data), "a peer")
    finally:
        assert not strays


@target(client_sessions)
def nbd_server(data):
    serve(servers()[0], data)


class Server:
    """What a client's handshake takes for a stream."""

    def __init__(self, data):
        self._data = io.BytesIO(data)

    def fill(self, view):
        if self._data.readinto(view) < len(view):
            raise VolumeError("it closed the connection")

    def take(self, length):
        self.fill(data := bytearray(length))
        return data

    def send(self, data):
        pass


def server_sessions():
    def chunk(done, kind, cookie, payload):
        return nbd.Chunk(done, kind, cookie, len(payload)).encode() + payload

    export, context = nbd.ExportInfo(SIZE, 1).encode(), nbd.Context(1, nbd.ALLOCATION).encode()
    modern = [
        nbd.Greeting(3).encode(),
        option_reply(Option.STRUCTURED_REPLY),
        option_reply(Option.SET_META_CONTEXT, Reply.META_CONTEXT, context),
        option_reply(Option.SET_META_CONTEXT),
        option_reply(Option.GO, Reply.INFO, b"\0\0" + export),
        option_reply(Option.GO, Reply.INFO, b"\0\3" + nbd.BlockSizes().encode()),
        option_reply(Option.GO),
        nbd.data_header(False, 1, 8, 8) + b"d" * 8,
        chunk(True, ChunkType.BLOCK_STATUS, 2, nbd.Status(1, [(16, 3)]).encode()),
        chunk(True, ChunkType.HOLE, 1, struct.pack(">QI", 0, 8)),
        chunk(True, ChunkType.ERROR, 3, nbd.Failure(5, "no").encode()),
    ]
    old = [nbd.Greeting(2).encode(), export, nbd.SimpleReply(0, 1).encode(), b"d" * 16]
    old += [nbd.SimpleReply(22, 2).encode(), nbd.SimpleReply(0, 3).encode()]
    return [b"".join(modern), b"".join(old)]


@target(server_sessions, rounds=100, memory=nbd.MAX_PAYLOAD + MIB)
def nbd_client(data):
    stream = Server(data)
    try:
        export = negotiate(stream, "disk", [nbd.ALLOCATION], None)
    except RefusedError as error:
        raise VolumeError(str(error)) from None
    replies = Replies(structured=export.structured, contexts=export.contexts.values())
    read = Exchange(Command.READ, 0, 16, memoryview(bytearray(b"\xa5" * 16)))
    for exchange in read, Exchange(Command.BLOCK_STATUS, 0, 16), Exchange(Command.FLUSH):
        replies.request(exchange)
    for _ in range(3):
        for buffer in replies.next_reply():
            stream.fill(buffer)
    assert read.failure or 0xA5 in data or 0xA5 not in read.buffer  # all of it was filled


def host_sessions():
    def connect(digests, nqn, queue):
        controller = 1 if queue else commands.ANY_CONTROLLER
        data = struct.pack("<16xH238x256s256s256x", controller, nqn.encode(), HOST.nqn.encode())
        command = nvme.entry(nvme.FABRICS, 99, 1, (queue << 16, 31), length=len(data), sgl=1)
        return [nvme.greeting(digests), nvme.pdu(4, command, data, digests=digests)]

    enable = nvme.pdu(4, nvme.entry(nvme.FABRICS, 98, 0, (0, nvme.CC, nvme.ENABLED)))
    discover = nvme.pdu(4, nvme.entry(nvme.GET_LOG, 97, 0, (0x1FF_0070,), length=2048))
    sessions = [
        *([*connect(digests, NQN, 1), *io_traffic(digests)] for digests in (0, 0, 3)),
        [*connect(0, NQN, 0), enable, *admin_traffic(0)],
        [*connect(0, commands.DISCOVERY_NQN, 0), enable, discover],
    ]
    return map(b"".join, sessions)


@target(host_sessions, rounds=40, memory=16 * MIB)  # a queue has 8 MiB of room
def nvme_target(data):
    _, server, subsystems, _ = servers()
    server._controllers = controllers = Controllers(subsystems, lambda message: None)
    controllers._last_id = 0
    admin = commands.Connect(0, 32, True, 0, commands.ANY_CONTROLLER, NQN, HOST)
    with controllers.joined(admin, None, "a peer") as controller:
        controller.is_enabled = True
        try:
            serve(server, data)
        except pdus.ProtocolError as error:
            last_words = error.encode()
        else:
            return
    assert 24 <= len(last_words) <= 152  # the standard's limit
    raise VolumeError("the target ended the connection")


@target(lambda: io_traffic(0), rounds=200)
def nvme_short_cut(data):
    """It takes only what the decoder reads the same."""
    if plain := Inbound().plain_capsule(memoryview(data)):
        steps, stream = Inbound().next_pdu(), io.BytesIO(data)
        try:
            while True:
                stream.readinto(next(steps))
        except StopIteration as stop:
            decoded = stop.value
        assert plain == (decoded, stream.tell())


def record_seeds():
    texts = dict.fromkeys(["repository", "snapshot", "name", "spelling", "member", "root"], "ab")
    return [msgspec.json.encode(Record(identity=uuid.UUID(int=1), size=SIZE, **texts))]


@target(record_seeds)
def overlay_record(data):
    record = read_record(saved(data, "overlay.json").parent)
    assert read_record(saved(msgspec.json.encode(record), "overlay.json").parent) == record
    assert map_size(record.size) > 0


@target(b"\xff\x0f\0\x81", bytes(4095) + b"\x80\1")
def overlay_map(data):
    """Bits past the end of the disk count for nothing."""
    size = 8 * 4097 * GRAIN - 1
    length, half = map_size(size), len(data) // 2
    data = data[: length - 4 * KIB]
    durable = SparseVolume(length, {0: data[:half]})
    recent = SparseVolume(length, {0: data, length - 4 * KIB: boot_id()})
    is_set = int.from_bytes(data[:4097], "little")
    missing = (8 * 4097 - is_set.bit_count()) * GRAIN - (not is_set >> 8 * 4097 - 1)
    assert Grains(size, durable, recent).count_missing(size) == missing
