"""What a controller tells its host: the answers to Identify and Get Log Page."""

from collections.abc import Callable

from blockhaul.export.nvme.controllers import Controller
from blockhaul.wire.nvme import commands, pages
from blockhaul.wire.nvme.commands import Command, CommandError, Status
from blockhaul.wire.nvme.pages import Identify, Log

_LOGS: dict[int, bytes] = {
    Log.ERRORS: bytes(64),
    Log.HEALTH: pages.health(),
    Log.FIRMWARE: pages.firmware(),
    Log.CHANGED_NAMESPACES: bytes(4096),
    Log.EFFECTS: pages.effects(),
}


def identify(controller: Controller, command: Command) -> bytes:
    subsystem, kind, nsid = controller.subsystem, command.cdw10 & 0xFF, command.nsid
    last_nsid = max(subsystem.by_nsid, default=0)
    if kind == Identify.CONTROLLER:
        return pages.controller(subsystem.nqn, controller.id, subsystem.serial, last_nsid)
    if controller.is_discovery or kind not in tuple(Identify):
        raise CommandError(Status.INVALID_FIELD)
    if kind == Identify.COMMAND_SET_CONTROLLER:
        if command.cdw11 >> 24:
            raise CommandError(Status.INVALID_FIELD)
        return bytes(pages.IDENTIFY_SIZE)  # no limits on zeroing and deallocating
    if kind == Identify.ACTIVE_NAMESPACES:
        if nsid >= commands.ALL_NAMESPACES - 1:
            raise CommandError(Status.INVALID_NAMESPACE)
        return pages.namespace_list(each for each in subsystem.by_nsid if each > nsid)
    if (namespace := subsystem.by_nsid.get(nsid)) is None:
        if kind == Identify.NAMESPACE and 0 < nsid <= last_nsid:
            return bytes(pages.IDENTIFY_SIZE)
        raise CommandError(Status.INVALID_NAMESPACE)
    if kind == Identify.DESCRIPTORS:
        return pages.descriptors(namespace.identity)
    return pages.namespace(
        namespace.blocks, namespace.block_size, namespace.identity, namespace.disk.read_only
    )


def log_page(controller: Controller, command: Command, discovery: Callable[[], bytes]) -> bytes:
    kind = command.cdw10 & 0xFF
    if controller.is_discovery and kind == Log.DISCOVERY:
        page = discovery()
    elif not controller.is_discovery and kind in _LOGS:
        page = _LOGS[kind]
    else:
        raise CommandError(Status.INVALID_LOG_PAGE)
    length = 4 * ((command.cdw10 >> 16 | (command.cdw11 & 0xFFFF) << 16) + 1)
    offset = command.cdw12 | command.cdw13 << 32
    if offset % 4 or offset > len(page) or length > commands.MAX_TRANSFER:
        raise CommandError(Status.INVALID_FIELD)
    return page[offset : offset + length].ljust(length, b"\0")
