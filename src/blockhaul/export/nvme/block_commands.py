"""What the I/O commands ask of a disk. All is checked before any of it is done."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from blockhaul.export.failures import is_expected, is_full
from blockhaul.export.nvme.subsystems import Namespace, Subsystem
from blockhaul.wire.nvme import commands
from blockhaul.wire.nvme.commands import Command, CommandError, Io, Status

_DEALLOCATE = 1 << 2
_OPCODES = frozenset(Io)
_TRANSFERS = frozenset({Io.READ, Io.WRITE, Io.COMPARE})
READ, WRITE = int(Io.READ), int(Io.WRITE)  # looking a member up is slow


class Access(NamedTuple):
    """A command that is fit to run."""

    namespaces: Sequence[Namespace]  # one, but for a flush of all
    offset: int = 0
    length: int = 0
    transfer: int = 0  # the bytes of data that it moves


def check(command: Command, subsystem: Subsystem) -> Access:
    opcode = command.opcode
    if opcode not in _OPCODES:
        is_connect = command.fabrics_type == commands.Fabrics.CONNECT
        raise CommandError(Status.SEQUENCE_ERROR if is_connect else Status.INVALID_OPCODE)
    if (namespace := subsystem.by_nsid.get(command.nsid)) is None:
        if opcode == Io.FLUSH and command.nsid == commands.ALL_NAMESPACES:
            return Access(subsystem.namespaces)
        raise CommandError(Status.INVALID_NAMESPACE)
    if opcode != READ and namespace.disk.read_only and _changes_data(command):
        raise CommandError(Status.WRITE_PROTECTED)
    if opcode not in _TRANSFERS:
        return _check_others(command, namespace)
    offset, length = _in_bytes(namespace, command.first_block, command.block_count)
    if length > commands.MAX_TRANSFER:
        raise CommandError(Status.INVALID_FIELD)
    if command.sgl_length != length:
        raise CommandError(Status.SGL_LENGTH)
    if opcode == READ and command.sgl_type != commands.SGL_TRANSPORT:
        raise CommandError(Status.SGL_TYPE)
    return Access((namespace,), offset, length, length)


def _check_others(command: Command, namespace: Namespace) -> Access:
    if command.opcode == Io.FLUSH:
        return Access((namespace,))
    if command.opcode == Io.WRITE_ZEROES:
        return Access((namespace,), *_in_bytes(namespace, command.first_block, command.block_count))
    # Linux sends room for 256 ranges, however few there are.
    if not _ranges_size(command) <= command.sgl_length <= commands.MAX_IN_CAPSULE:
        raise CommandError(Status.SGL_LENGTH)
    return Access((namespace,), transfer=command.sgl_length)


def execute(command: Command, access: Access, data: memoryview, *, caches_writes: bool) -> None:
    """`data` is the host's, or for a read the buffer to fill."""
    namespace = access.namespaces[0]
    match command.opcode:
        case Io.READ:
            namespace.volume.read_into(data, access.offset)
        case Io.COMPARE:
            stored = bytearray(access.length)
            namespace.volume.read_into(memoryview(stored), access.offset)
            if stored != data:
                raise CommandError(Status.COMPARE_FAILURE)
        case Io.WRITE:
            namespace.disk.write(data, access.offset)
        case Io.WRITE_ZEROES:
            namespace.disk.zero(access.offset, access.length)
        case Io.DATASET_MANAGEMENT:
            ranges = commands.decode_ranges(data[: _ranges_size(command)])
            extents = [_in_bytes(namespace, first, count) for first, count in ranges if count]
            for offset, length in extents if command.cdw11 & _DEALLOCATE else ():
                namespace.disk.zero(offset, length)
    if command.opcode == Io.FLUSH or must_be_durable(command, caches_writes):
        flush(access.namespaces)


def compare_and_write(
    write: Command, access: Access, expected: memoryview, data: memoryview, *, caches_writes: bool
) -> bool:
    if not access.namespaces[0].disk.compare_and_write(expected, data, access.offset):
        return False
    if must_be_durable(write, caches_writes):
        flush(access.namespaces)
    return True


def flush(namespaces: Iterable[Namespace]) -> None:
    for namespace in namespaces:
        if not namespace.disk.read_only:
            namespace.disk.flush()


def status_of(error: Exception, command: Command) -> Status:
    """For a disk's failure."""
    if not is_expected(error):
        return Status.INTERNAL_ERROR
    if command.opcode in (Io.READ, Io.COMPARE):
        return Status.READ_ERROR
    return Status.CAPACITY_EXCEEDED if is_full(error) else Status.WRITE_FAULT


def _changes_data(command: Command) -> bool:
    if command.opcode == Io.DATASET_MANAGEMENT:
        return bool(command.cdw11 & _DEALLOCATE)
    return command.opcode in (Io.WRITE, Io.WRITE_ZEROES)


def must_be_durable(command: Command, caches_writes: bool) -> bool:
    """A read that forces unit access must not return what a crash could take back."""
    return command.forces_unit_access or (not caches_writes and _changes_data(command))


def _ranges_size(command: Command) -> int:
    return commands.RANGE_SIZE * ((command.cdw10 & 0xFF) + 1)


def _in_bytes(namespace: Namespace, first: int, count: int) -> tuple[int, int]:
    if first + count > namespace.blocks:
        raise CommandError(Status.OUT_OF_RANGE)
    return first * namespace.block_size, count * namespace.block_size
