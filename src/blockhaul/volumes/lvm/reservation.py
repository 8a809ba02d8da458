"""Borrowing a pool's one metadata snapshot. Ours is always released, and no other ever is.

A receipt holds the place and checksum of the snapshot that we reserved. Whoever removes the
receipt releases the snapshot, if it is still that one: our guard, or else the next job.
"""

import contextlib
import fcntl
import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from blockhaul.runtime.guard import Guard
from blockhaul.volumes.file import explained
from blockhaul.volumes.lvm import commands
from blockhaul.volumes.lvm.commands import Sleep
from blockhaul.volumes.lvm.mappings import MapError

PATIENCE = 10.0  # seconds, for another program's snapshot
_STATE = Path("/run/blockhaul-lvm")
_POLL = 0.05
_REFUSED, _LOST = 3, 4

_HELD = """
exec 2>/dev/null
held() {
    set -- $("$DMSETUP" status --noflush "$POOL")
    echo "$7" $(dd if="$METADATA" bs=4096 skip="$7" count=1 iflag=direct | cksum)
}
"""
_RESERVE = f"""{_HELD}
true >"$RECEIPT" || exit
"$DMSETUP" message "$POOL" 0 reserve_metadata_snap || {{ rm "$RECEIPT"; exit {_REFUSED}; }}
held >"$RECEIPT" || {{ rm "$RECEIPT"; "$DMSETUP" message "$POOL" 0 release_metadata_snap; exit 1; }}
"""
_RELEASE = f"""{_HELD}
[ -e "$RECEIPT" ] || exit {_LOST}
read -r ours <"$RECEIPT"
now=$(held)
rm "$RECEIPT" && [ "$ours" = "$now" ] || exit {_LOST}
"$DMSETUP" message "$POOL" 0 release_metadata_snap
"""


@dataclass(frozen=True)
class PoolDevices:
    name: str  # of the thin-pool target, for dmsetup
    metadata: Path


@contextlib.contextmanager
def metadata_snapshot(pool: PoolDevices, sleep: Sleep) -> Iterator[None]:
    """If the context ends without an exception, the snapshot was ours throughout."""
    with _turn(pool, sleep) as receipts:
        for stale in list(receipts.glob("receipt-*")):  # its job was killed, and its guard too
            _guard(pool, stale, ":").finish()
        guard = _reserve(pool, receipts, sleep)
        try:
            yield
        finally:
            status = guard.finish()
        if status == _LOST:
            raise MapError("another program released our snapshot of the pool's metadata")
        if status:
            raise MapError(f"the pool's metadata snapshot was not released; {_how(pool)}")


@contextlib.contextmanager
def _turn(pool: PoolDevices, sleep: Sleep) -> Iterator[Path]:
    directory = _STATE / pool.name
    with explained(f"create a lock in {_STATE}"):
        _STATE.mkdir(mode=0o700, exist_ok=True)
        directory.mkdir(exist_ok=True)
        lock = (directory / "lock").open("w")
    with lock:
        while True:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                sleep(_POLL)
        yield directory


def _reserve(pool: PoolDevices, receipts: Path, sleep: Sleep) -> Guard:
    deadline = time.monotonic() + PATIENCE
    for _ in range(3):  # between a refusal and our look, the holder may have let go
        with contextlib.ExitStack() as stack:
            guard = _guard(pool, receipts / f"receipt-{secrets.token_hex(8)}", _RESERVE)
            stack.callback(guard.finish)
            if not (status := guard.first_status()):
                stack.pop_all()
                return guard
        if status != _REFUSED:
            raise MapError(f"a file cannot be written in {receipts}")
        while _is_held(pool):
            if time.monotonic() > deadline:
                raise MapError(
                    "another program holds the pool's metadata snapshot; "
                    f"if it has ended, {_how(pool)}"
                )
            sleep(5 * _POLL)
    raise MapError("the pool refuses a snapshot of its metadata; see the kernel log")


def _guard(pool: PoolDevices, receipt: Path, first: str) -> Guard:
    variables = {
        "DMSETUP": commands.find("dmsetup"),
        "POOL": pool.name,
        "METADATA": str(pool.metadata),
        "RECEIPT": str(receipt),
    }
    return Guard(first, _RELEASE, variables)


def _is_held(pool: PoolDevices) -> bool:
    status = commands.run("ask the pool", "dmsetup", "status", "--noflush", pool.name)
    return "".join(status.split()[6:7]).isdigit()


def _how(pool: PoolDevices) -> str:
    return f"run `dmsetup message {pool.name} 0 release_metadata_snap`"
