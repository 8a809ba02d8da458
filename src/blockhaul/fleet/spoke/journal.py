"""What a spoke remembers: an order before its work starts, and a report before it is sent."""

import asyncio
import hashlib
import logging
from pathlib import Path

import msgspec

from blockhaul.fleet.protocol import Order, Report
from blockhaul.runtime.newfile import TEMPORARY_PREFIX, NewFile

_MOST_CLOSED = 1000
_log = logging.getLogger(__name__)


class Entry(msgspec.Struct, frozen=True):
    order: Order
    starts: int = 1
    """Of this attempt. More than one if the spoke ended while it ran."""
    report: Report | None = None
    closed: float | None = None
    """When the hub took the report. It is still kept, for an order that comes again."""


class Journal:
    """In memory only, so any job may be one that an earlier process began."""

    misses_nothing = False

    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}

    async def put(self, entry: Entry) -> None:
        """Raises OSError if it is not durable. It is then still remembered by this process."""
        self.entries.pop(entry.order.job, None)
        self.entries[entry.order.job] = entry
        dropped = []
        if len(self.entries) > _MOST_CLOSED:
            closed = [job for job, each in self.entries.items() if each.closed]
            dropped = [self.entries.pop(job).order.job for job in closed[:-_MOST_CLOSED]]
        await self._store(entry, dropped)

    async def _store(self, entry: Entry, dropped: list[str]) -> None:
        pass


class DirectoryJournal(Journal):
    """A file for each job."""

    misses_nothing = True

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        for path in sorted(folder.glob("*.json"), key=lambda path: path.stat().st_mtime_ns):
            try:
                entry = msgspec.json.decode(path.read_bytes(), type=Entry)
                self.entries[entry.order.job] = entry
            except (OSError, ValueError, RecursionError) as error:
                self.misses_nothing = False
                _log.warning("the record of a job is unreadable (%s); remove %s", error, path)

    async def _store(self, entry: Entry, dropped: list[str]) -> None:
        def store() -> None:
            write_durably(self._path_of(entry.order.job), msgspec.json.encode(entry))
            for job in dropped:
                self._path_of(job).unlink(missing_ok=True)

        await asyncio.to_thread(store)

    def _path_of(self, job: str) -> Path:
        return self._folder / f"{hashlib.sha256(job.encode()).hexdigest()[:32]}.json"


def remove_unfinished(folder: Path) -> None:
    """What a kill left of `write_durably`. Only for the spoke that holds the directory."""
    for path in folder.glob(f"{TEMPORARY_PREFIX}*"):
        path.unlink()


def write_durably(path: Path, content: bytes) -> None:
    with NewFile(path, 0o600) as new:
        new.file.write(content, 0)
        new.publish(replace=True)
