"""The commands in flight on one connection: they arrive, get their data, and are answered once."""

import time
from dataclasses import dataclass

from blockhaul.export.nvme.link import Link
from blockhaul.runtime.buffers import Bytes
from blockhaul.wire.nvme import commands
from blockhaul.wire.nvme.commands import Command, CommandError, Status
from blockhaul.wire.nvme.inbound import Capsule, Inbound
from blockhaul.wire.nvme.pdus import Fault, ProtocolError

_NO_HEAD = 0xFFFF


@dataclass(slots=True, eq=False)
class Request:
    command: Command
    data: memoryview
    status: Status = Status.SUCCESS
    asked_at: float | None = None
    """When its data was asked for, if that was not in the capsule."""

    def fail(self, status: Status) -> None:
        """The first failure is the one reported."""
        self.status = self.status or status

    def has_data(self) -> bool:
        """Whether `data` is now what the command describes. If not, that must be asked for."""
        command = self.command
        if command.sgl_type == commands.SGL_TRANSPORT:
            return False
        if command.sgl_type != commands.SGL_IN_CAPSULE:
            raise CommandError(Status.SGL_TYPE)
        if command.sgl_offset > len(self.data):
            raise CommandError(Status.SGL_OFFSET)
        if (end := command.sgl_offset + command.sgl_length) > len(self.data):
            raise CommandError(Status.SGL_LENGTH)
        self.data = self.data[command.sgl_offset : end]
        return True


class QueuePair:
    """One thread receives. Any may ask and answer."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self._inbound = Inbound()
        self._open: dict[int, Request] = {}
        self._awaited: dict[int, float] = {}  # since when
        self._id = self._size = self._received = 0

    def greet(self) -> None:
        greeting = self.link.run(self._inbound.greeting())
        with self.link.turn:
            self.link.send([greeting])

    def number(self, connect: commands.Connect) -> None:
        if self._awaited:
            raise ProtocolError("connected while a command waited for its data", Fault.SEQUENCE)
        self._id = connect.queue
        self._size = connect.queue_size if connect.has_flow_control else 0

    def receive(self) -> Request | None:
        """A new request, or one that has got the data asked for. None after a moment of silence."""
        while True:
            if self._awaited:
                self._check_awaited()
            if not self.link.wait():
                return None
            if plain := self._inbound.plain_capsule(self.link.peek()):
                self.link.skip(plain[1])
                return self._admit(plain[0])
            message = self.link.run(self._inbound.next_pdu())
            if message is None:
                continue
            if isinstance(message, Capsule):
                request = self._admit(message)
            else:
                request = self._open[message.cid]
                del self._awaited[message.cid]
            if not message.is_intact:
                request.fail(Status.TRANSIENT_TRANSPORT)
            return request

    def receive_whole(self) -> Request | None:
        """As `receive`, for commands with little data: a request comes once, with all of it."""
        request = self.receive()
        if request is None or request.status or request.asked_at is not None:
            return request
        command = request.command
        code = command.opcode if command.fabrics_type is None else command.fabrics_type
        try:
            if command.fuse:
                raise CommandError(Status.INVALID_FIELD)
            if not (code & 1 and command.sgl_length):  # the lowest bit says that the host sends
                request.data = memoryview(b"")
            elif command.sgl_length > commands.MAX_IN_CAPSULE:
                raise CommandError(Status.SGL_LENGTH)
            elif not request.has_data():
                self.ask(request, memoryview(bytearray(command.sgl_length)))
                return None
        except CommandError as error:
            request.fail(error.status)
        return request

    def ask(self, request: Request, buffer: memoryview) -> None:
        """`receive` returns the request again when `buffer` is full. Do not answer before that."""
        cid, request.data = request.command.cid, buffer
        with self.link.turn:
            request.asked_at = self._awaited[cid] = time.monotonic()
            self.link.send([self._inbound.ask_for(cid, buffer)])

    def answer(
        self, request: Request, data: Bytes = b"", result: int = 0, *, hold: bool = False
    ) -> None:
        """With `hold`, which is for the receiving thread, `data` must never change again."""
        cid, framing, link = request.command.cid, self._inbound.framing, self.link
        pieces = framing.data(cid, data) if data else []
        with link.turn:
            del self._open[cid]  # before the host can know, and use the id again
            head = self._received % self._size if self._size else _NO_HEAD
            pieces.append(framing.response(cid, request.status, result, self._id, head))
            (link.hold if hold else link.send)(pieces)

    def forget(self, request: Request) -> None:
        """Leave it unanswered, as a reset does."""
        del self._open[request.command.cid]

    def _admit(self, capsule: Capsule) -> Request:
        cid = capsule.command.cid
        if cid in self._open:
            raise ProtocolError("gave two commands in flight the same id", Fault.SEQUENCE)
        if len(self._open) > commands.QUEUE_DEPTH:
            raise ProtocolError("sent more commands than a queue holds", Fault.SEQUENCE)
        self._received += 1
        request = self._open[cid] = Request(capsule.command, capsule.data)
        return request

    def _check_awaited(self) -> None:
        oldest = min(self._awaited.copy().values())  # a worker may add to it
        if time.monotonic() - oldest > self.link.timeout:
            raise TimeoutError(f"it did not send a command's data within {self.link.timeout:g} s")
