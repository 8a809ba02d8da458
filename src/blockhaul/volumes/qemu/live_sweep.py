"""Removing from QEMU what runs have added to hold a disk still.

A run is alive while it is connected to its export, which the kernel ends with its process.
Run as a program, this clears up after a run that has just been killed.
"""

import contextlib
import itertools
import sys

from blockhaul.runtime.errors import BlockhaulError
from blockhaul.volumes.qemu.live_graph import devices, nodes, run_of
from blockhaul.volumes.qemu.live_server import stop_server_if_idle
from blockhaul.volumes.qemu.qmp import GoneError, Qmp, RefusedError, session


def sweep(qmp: Qmp, ended: str | None = None) -> None:
    """Remove all of the run `ended`, and of every run that is not alive."""
    alive = _remove_exports(qmp, ended)

    def is_dead(name: str, role: str) -> bool:
        return run_of(name, role) not in (None, *alive)

    for node in nodes(qmp):
        if is_dead(node, "probe") or is_dead(node, "pin"):
            qmp.call("blockdev-del", {"node-name": node})
    _cancel_jobs(qmp, {job["id"] for job in qmp.call("query-jobs") if is_dead(job["id"], "job")})
    for device in devices(qmp):
        for top, below in itertools.pairwise(device.chain if device.path else ()):
            if not is_dead(top, "filter"):
                break
            # One at a time: a filter that has another above it lets nothing else write below it.
            qmp.call("qom-set", {"path": device.path, "property": "drive", "value": below})
            _delete(qmp, top)
            _delete(qmp, f"{run_of(top)}-view")
    # A filter under that of a live run cannot be taken out. The last run to end removes both.
    left = [node for node in nodes(qmp) if is_dead(node, "filter") or is_dead(node, "view")]
    while (rest := [node for node in left if not _delete(qmp, node)]) != left:
        left = rest
    with contextlib.suppress(RefusedError):  # qemu-storage-daemon takes no descriptors
        for passed in qmp.call("query-fdsets"):
            if any(is_dead(each.get("opaque", ""), "file") for each in passed["fds"]):
                qmp.call("remove-fd", {"fdset-id": passed["fdset-id"]})
    stop_server_if_idle(qmp)


def _remove_exports(qmp: Qmp, ended: str | None) -> set[str]:
    """Returns the runs that are alive."""

    def exports() -> list[str]:
        return [each["id"] for each in qmp.call("query-block-exports") if run_of(each["id"])]

    alive: set[str] = set()
    for export in sorted(exports(), key=lambda name: not run_of(name, "view")):
        run = run_of(export) or ""
        if run not in alive:
            is_forced = run == ended or not run_of(export, "view")
            try:
                qmp.call(
                    "block-export-del", {"id": export, "mode": "hard" if is_forced else "safe"}
                )
            except RefusedError as error:
                if "in use" in error.reason:
                    alive.add(run)
    qmp.until("remove an export", lambda: all(run_of(name) in alive for name in exports()))
    return alive


def _cancel_jobs(qmp: Qmp, jobs: set[str]) -> None:
    for job in jobs:
        with contextlib.suppress(RefusedError):  # it is ending already
            qmp.call("job-cancel", {"id": job})
    if jobs:
        qmp.until("end a job", lambda: jobs.isdisjoint(j["id"] for j in qmp.call("query-jobs")))


def _delete(qmp: Qmp, node: str) -> bool:
    try:
        qmp.call("blockdev-del", {"node-name": node})
    except RefusedError:
        return False
    return True


def _main(path: str, run: str) -> None:
    try:
        with contextlib.suppress(GoneError), session(path) as qmp:
            sweep(qmp, run)
    except BlockhaulError as error:
        sys.exit(f"blockhaul: cannot clear up after a killed backup: {error}")


if __name__ == "__main__":
    _main(*sys.argv[1:])
