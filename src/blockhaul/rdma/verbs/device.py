"""The ports of this machine's RDMA devices, and which one to use."""

from typing import Any, NamedTuple

from blockhaul.rdma.addresses import Address, plain
from blockhaul.rdma.errors import UnavailableError
from blockhaul.rdma.verbs.library import ffi, load

_MOST_GIDS = 1024


class Port(NamedTuple):
    """One address of a port that is up. Its device stays open for as long as this is held."""

    context: Any
    number: int
    gid_index: int
    gid: bytes
    lid: int
    mtu: int
    address: Address | None
    """On Ethernet, a GID is an IP address. On InfiniBand it is not."""


def find_ports(local: Address | None) -> list[Port]:
    """All, or those with the address `local`. The likeliest to be routed come first."""
    lib, count = load(), ffi.new("int *")
    ports: list[Port] = []
    if devices := lib.ibv_get_device_list(count):
        for device in devices[0 : count[0]]:
            if context := lib.ibv_open_device(device):
                ports += _ports_of(ffi.gc(context, lib.ibv_close_device))
        lib.ibv_free_device_list(devices)
    if not (ports := [port for port in ports if local in (None, port.address)]):
        where = f" at {local}" if local else ""
        raise UnavailableError(f"libibverbs finds no active port{where}; see `ibv_devinfo -v`")
    return sorted(ports, key=_rank)


def _ports_of(context: Any) -> list[Port]:
    lib, ports = load(), []
    entries, state = (
        ffi.new("struct ibv_gid_entry[]", _MOST_GIDS),
        ffi.new("struct ibv_port_attr *"),
    )
    count = lib._ibv_query_gid_table(context, entries, _MOST_GIDS, 0, ffi.sizeof(entries[0]))
    for entry in entries[0 : max(count, 0)]:
        is_ethernet = entry.gid_type == lib.IBV_GID_TYPE_ROCE_V2
        usable = is_ethernet or entry.gid_type == lib.IBV_GID_TYPE_IB
        failed = lib.ibv_query_port(context, entry.port_num, state)
        if usable and not failed and state.state == lib.IBV_PORT_ACTIVE:
            gid = bytes(entry.gid.raw)
            place = context, entry.port_num, entry.gid_index, gid, state.lid, state.active_mtu
            ports.append(Port(*place, plain(gid) if is_ethernet else None))
    return ports


def _rank(port: Port) -> tuple[bool, int]:
    return (port.address.is_link_local, port.address.version) if port.address else (False, 0)
