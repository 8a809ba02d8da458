"""An I/O queue: one thread receives commands, and workers take them to the disks.

The receiver serves only what is in memory. It never waits for a buffer, since the data that would
free one may be next on its socket. A large command waits as its 64 bytes, and its data is asked for
once there is room.

Fused commands are paired as their capsules arrive, whatever order their data then comes in.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from blockhaul.export.failures import failure_text
from blockhaul.export.nvme import block_commands
from blockhaul.export.nvme.block_commands import READ, WRITE, Access
from blockhaul.export.nvme.controllers import Controller
from blockhaul.export.nvme.queue_pair import QueuePair, Request
from blockhaul.export.request_buffers import Buffers
from blockhaul.runtime.buffers import MIB
from blockhaul.runtime.errors import AtomicLimitError
from blockhaul.runtime.pool import Threads
from blockhaul.wire.nvme.commands import (
    ALL_NAMESPACES,
    FUSE_FIRST,
    FUSE_SECOND,
    MAX_IN_CAPSULE,
    CommandError,
    Io,
    Status,
)

_WORKERS = 16
_ROOM = 8 * MIB  # for the data of commands that are not small
_SMALL = MAX_IN_CAPSULE  # a full queue of these is only 2 MiB
_PARTNER_PATIENCE = 2.0
_FUSED_OPCODES = {FUSE_FIRST: Io.COMPARE, FUSE_SECOND: Io.WRITE}


@dataclass(slots=True, eq=False)
class _Task:
    """A command, or a fused pair. It goes on when it lacks nothing."""

    request: Request
    access: Access
    second: Request | None = None
    lacking: int = 0  # transfers from the host, and the second command
    buffer: memoryview | None = None  # from the pool


class IoQueue:
    def __init__(
        self, pair: QueuePair, controller: Controller, buffers: Buffers, warn: Callable[[str], None]
    ) -> None:
        self._pair = pair
        self._controller = controller
        self._buffers = buffers
        self._warn = warn
        self._workers = Threads(_WORKERS, "nvme")
        self._fetching: dict[Request, _Task] = {}
        self._unpaired: _Task | None = None
        self._lock = threading.Lock()
        self._room = _ROOM
        self._cramped: deque[_Task] = deque()

    def run(self) -> None:
        heard_at = 0.0
        try:
            while True:
                request = self._pair.receive()
                if request is None:
                    if self._unpaired and time.monotonic() - heard_at > _PARTNER_PATIENCE:
                        self._abandon_unpaired()
                    continue
                heard_at = self._controller.heard_at = time.monotonic()
                if request.asked_at is not None:
                    self._supply(self._fetching.pop(request))
                elif self._unpaired or request.command.fuse:
                    self._start_fused(request)
                else:
                    self._start(request)
        except ConnectionError as error:
            raise self._pair.link.failure or error from None

    def drain(self) -> None:
        """Once the link is closed, wait for the requests that are at a disk."""
        self._workers.close(drop_waiting=True)

    def _check(self, request: Request) -> Access:
        try:
            return block_commands.check(request.command, self._controller.subsystem)
        except CommandError as error:
            request.fail(error.status)
            return Access(())

    def _start(self, request: Request) -> None:
        access, is_read = self._check(request), request.command.opcode == READ
        if is_read and not request.status and self._read_at_once(request, access):
            return
        task = _Task(request, access)
        if is_read and not request.status:
            if access.transfer > _SMALL:
                self._find_room(task)
                return
            request.data = memoryview(bytearray(access.transfer))
        self._fetch(task, request, 0 if is_read else access.transfer)
        if not task.lacking:
            self._dispatch(task)

    def _start_fused(self, request: Request) -> None:
        fuse = request.command.fuse
        is_fit = request.command.opcode == _FUSED_OPCODES.get(fuse)
        if self._unpaired and fuse == FUSE_SECOND and is_fit:
            self._pair_up(self._unpaired, request)
            return
        if fuse == FUSE_SECOND and not self._unpaired:
            request.fail(Status.FUSED_MISSING)
        elif fuse and not is_fit:
            request.fail(Status.INVALID_OPCODE if fuse in _FUSED_OPCODES else Status.INVALID_FIELD)
        self._abandon_unpaired()
        if fuse != FUSE_FIRST or not is_fit:
            self._start(request)
            return
        task = self._unpaired = _Task(request, self._check(request), lacking=1)
        if task.access.transfer > _SMALL:
            request.fail(Status.ATOMIC_UNIT_EXCEEDED)
        self._fetch(task, request, task.access.transfer)

    def _pair_up(self, task: _Task, second: Request) -> None:
        self._unpaired, task.second = None, second
        one, other = task.request.command, second.command
        if any(
            getattr(one, f) != getattr(other, f) for f in ("nsid", "first_block", "block_count")
        ):
            task.request.fail(Status.INVALID_FIELD)
        if not task.request.status:
            self._fetch(task, second, self._check(second).transfer)
        self._supply(task)

    def _abandon_unpaired(self) -> None:
        task, self._unpaired = self._unpaired, None
        if task:
            task.request.fail(Status.FUSED_MISSING)
            self._supply(task)

    def _fetch(self, task: _Task, request: Request, size: int) -> None:
        """See to it that the request gets `size` bytes from the host."""
        try:
            if request.status or not size or request.has_data():
                return
        except CommandError as error:
            request.fail(error.status)
            return
        task.lacking += 1
        self._fetching[request] = task
        if size > _SMALL:
            self._find_room(task)
        else:
            self._pair.ask(request, memoryview(bytearray(size)))

    def _supply(self, task: _Task) -> None:
        task.lacking -= 1
        if not task.lacking:
            self._dispatch(task)

    def _dispatch(self, task: _Task) -> None:
        if task.request.status:
            self._finish(task)
        elif not self._write_at_once(task.request, task.access):
            self._workers.submit(self._work, task)

    def _write_at_once(self, request: Request, access: Access) -> bool:
        """If it is small, changes only what is in memory, and needs no flush."""
        command = request.command
        if command.opcode != WRITE or access.length > _SMALL:
            return False
        if block_commands.must_be_durable(command, self._controller.caches_writes):
            return False
        try:
            is_done = access.namespaces[0].disk.write_at_once(request.data, access.offset)
        except Exception:  # a worker tries again, and reports it
            return False
        if is_done:
            self._pair.answer(request, hold=True)
        return is_done

    def _read_at_once(self, request: Request, access: Access) -> bool:
        """What is in memory is not worth a worker."""
        (namespace,), offset, length, _ = access
        if request.command.forces_unit_access or offset + length > namespace.disk.size:
            return False
        is_small = length <= _SMALL
        buffer = memoryview(bytearray(length)) if is_small else self._buffers.take(length)
        try:
            is_done = namespace.disk.read_at_once(buffer, offset)
        except Exception:  # a worker tries again, and reports it
            is_done = False
        if is_done:
            self._pair.answer(request, buffer, hold=is_small)
        if not is_small:
            self._buffers.give(buffer)
        return is_done

    def _find_room(self, task: _Task | None = None, freed: int = 0) -> None:
        """Let large commands go on, in order, as far as there is room."""
        admitted = []
        with self._lock:
            self._room += freed
            if task:
                self._cramped.append(task)
            while self._cramped and self._room >= _cost(self._cramped[0]):
                admitted.append(self._cramped.popleft())
                self._room -= _cost(admitted[-1])
        for each in admitted:
            each.buffer = self._buffers.take(each.access.transfer)
            if each.request.command.opcode == READ:
                each.request.data = each.buffer
                self._workers.submit(self._work, each)
            else:
                self._pair.ask(each.request, each.buffer)

    def _work(self, task: _Task) -> None:
        link = self._pair.link
        try:
            if not link.is_closed:
                self._execute(task)
                self._finish(task)
        except Exception as error:  # the receiver reports it
            link.close(error)

    def _execute(self, task: _Task) -> None:
        request, second, caches = task.request, task.second, self._controller.caches_writes
        write = second if second and not second.status else None
        try:
            if write is None:
                block_commands.execute(
                    request.command, task.access, request.data, caches_writes=caches
                )
            elif not block_commands.compare_and_write(
                write.command, task.access, request.data, write.data, caches_writes=caches
            ):
                request.fail(Status.COMPARE_FAILURE)
        except CommandError as error:
            request.fail(error.status)
        except Exception as error:
            self._blame(task, write or request, error)

    def _blame(self, task: _Task, request: Request, error: Exception) -> None:
        command, access = request.command, task.access
        if isinstance(error, AtomicLimitError):
            task.request.fail(Status.ATOMIC_UNIT_EXCEEDED)
        else:
            request.fail(block_commands.status_of(error, command))
            task.request.fail(Status.FUSED_FAILED)  # nothing says how a pair's comparison went
        text = failure_text(Io(command.opcode).name, access.offset, access.length, error)
        where = f"namespace {command.nsid} of " * (command.nsid != ALL_NAMESPACES)
        self._warn(f"{where}{self._controller.subsystem.nqn}: {text}")

    def _finish(self, task: _Task) -> None:
        request = task.request
        is_read = request.command.opcode == READ and not request.status
        self._pair.answer(request, request.data if is_read else b"")
        if task.second:
            if request.status:
                task.second.fail(Status.FUSED_FAILED)
            self._pair.answer(task.second)
        if task.buffer is not None:
            self._buffers.give(task.buffer)
            self._find_room(freed=_cost(task))


def _cost(task: _Task) -> int:
    return Buffers.cost(task.access.transfer)
