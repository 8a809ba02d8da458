"""`blockhaul export`. A signal is how it is meant to end."""

import argparse
import contextlib
import os
import signal
import time
from collections.abc import Callable, Sequence

from blockhaul.api import UsageError
from blockhaul.api.exporting import (
    Listening,
    Namespace,
    NbdServer,
    NvmeTarget,
    Subsystem,
    default_nqn,
)
from blockhaul.cli.disks import Disks, Opened
from blockhaul.cli.documents import Document
from blockhaul.cli.output import print_json, print_lines, say
from blockhaul.cli.progress import Reporter
from blockhaul.cli.resources import budget_of
from blockhaul.cli.statuses import DONE, INTERRUPTED
from blockhaul.export.listening import checked_address
from blockhaul.export.nvme import NamespaceEntry, SubsystemEntry, read_layout
from blockhaul.export.nvme.subsystems import BLOCK_SIZES, check_nqn
from blockhaul.runtime.addresses import check_free
from blockhaul.runtime.buffers import TIDY_EVERY, give_back_memory, limit_heaps

_Served = tuple[Document, list[str]]


def export(arguments: argparse.Namespace) -> int:
    limit_heaps()
    layout = _layout(arguments)
    with contextlib.ExitStack() as stack:
        meters = getattr(arguments, "meters", ())
        reporter = stack.enter_context(Reporter(quiet=arguments.quiet, meters=meters))
        listening = _listening(arguments, layout, reporter.warning)
        entries = [entry for subsystem in layout for entry in subsystem.namespaces]
        disks = Disks(arguments, entries, reporter, stack)
        opened = [[disks.open(entry) for entry in each.namespaces] for each in layout]
        if arguments.nbd:
            document, lines = _serve_nbd(arguments, opened[0][0], listening, stack)
        else:
            document, lines = _serve_nvme(layout, opened, listening, stack)
        try:
            if arguments.json:
                print_json(document)
            else:
                print_lines(*lines)
            while True:
                time.sleep(TIDY_EVERY)
                give_back_memory()
        except KeyboardInterrupt:
            signal.alarm(0)  # a flush may take long, and a second signal still ends it at once
    return _conclude([each for group in opened for each in group])


def _layout(arguments: argparse.Namespace) -> Sequence[SubsystemEntry]:
    """One disk is a subsystem of one namespace, whose name may be left empty."""
    if arguments.subsystems:
        return read_layout(arguments.subsystems)
    for nqn in filter(None, [arguments.nqn, *arguments.allow_host]):
        check_nqn(nqn)
    block_size = BLOCK_SIZES[0] if arguments.block_size is None else arguments.block_size
    if block_size not in BLOCK_SIZES:
        raise UsageError(f"--block-size cannot be {block_size}; choose 512 or 4096")
    entry = NamespaceEntry(
        source=arguments.source,
        member=arguments.member,
        writable=arguments.writable,
        overlay=arguments.overlay,
        restore_to=arguments.restore_to,
        nsid=1,
        block_size=block_size,
    )
    return [SubsystemEntry(arguments.nqn or "", (entry,), tuple(arguments.allow_host))]


def _listening(
    arguments: argparse.Namespace, layout: Sequence[SubsystemEntry], warn: Callable[[str], None]
) -> Listening:
    """It is checked before a disk is opened, which may take hours or create a target."""
    given = {"max_connections": arguments.max_connections, "timeout": arguments.client_timeout}
    settings = {name: value for name, value in given.items() if value is not None}
    if not all(value > 0 for value in settings.values()):
        raise UsageError("--max-connections and --client-timeout must be above 0")
    # A list of cores has pinned the whole process already.
    cores = sorted(os.sched_getaffinity(0))[: budget_of(arguments).cores]
    listening = Listening(
        arguments.nbd or arguments.nvme,
        allow=arguments.allow,
        insecure=arguments.insecure,
        cores=cores if isinstance(arguments.cpus, int | float) else (),
        warn=warn,
        **settings,
    )
    if arguments.nbd:
        has_guard, guard = bool(arguments.tls_certificates), "--tls-certificates DIR"
    else:
        has_guard = all(subsystem.hosts for subsystem in layout)
        guard = "`hosts` in each subsystem" if arguments.subsystems else "--allow-host NQN"
    address = checked_address(listening, has_guard=has_guard, guard=guard)
    if arguments.nvme and isinstance(address, str):
        raise UsageError("--nvme takes HOST:PORT, such as 127.0.0.1:4420, and not a socket")
    if arguments.tls_certificates is not None:
        from blockhaul.export.nbd.tls import load_context  # slow to import

        load_context(arguments.tls_certificates)
    check_free(address)
    return listening


def _serve_nbd(
    arguments: argparse.Namespace, opened: Opened, listening: Listening, stack: contextlib.ExitStack
) -> _Served:
    disks = {arguments.export_name or "": opened.disk}
    server = NbdServer(disks, listening, tls_certificates=arguments.tls_certificates)
    stack.callback(server.close)
    document = {"address": server.address, "uri": server.uri, "disks": [opened.document()]}
    return {"protocol": "nbd"} | document, [f"serving {server.uri}", f"  {opened}"]


def _serve_nvme(
    layout: Sequence[SubsystemEntry],
    opened: Sequence[Sequence[Opened]],
    listening: Listening,
    stack: contextlib.ExitStack,
) -> _Served:
    subsystems, documents, lines = [], [], []
    for subsystem, group in zip(layout, opened, strict=True):
        nqn, namespaces = subsystem.nqn or default_nqn(group[0].disk), []
        lines.append(f"  {nqn}")
        for each in group:
            nsid, block_size = each.entry.nsid, each.entry.block_size
            namespaces.append(
                Namespace(each.disk, nsid=nsid, block_size=block_size, uuid=each.entry.uuid)
            )
            documents.append(each.document() | {"nqn": nqn, "nsid": nsid, "block_size": block_size})
            lines.append(f"    {nsid}: {each}")
        subsystems.append(Subsystem(nqn, namespaces, hosts=subsystem.hosts))
    server = NvmeTarget(subsystems, listening)
    stack.callback(server.close)
    document = {"protocol": "nvme", "address": server.address, "uri": None, "disks": documents}
    return document, [f"serving NVMe/TCP on {server.address}", *lines]


def _conclude(opened: Sequence[Opened]) -> int:
    status = DONE
    for backed in (each.backed for each in opened if each.backed and each.backed.overlay):
        if backed.restore is None:
            say(f"the writes are in {backed.overlay}; `blockhaul commit` makes a snapshot of that")
        elif not backed.restore.is_done:
            say(
                f"warning: {backed.restore.target} is not whole, so do not use it by itself; "
                "the same command goes on with it"
            )
            status = INTERRUPTED
    return status
