"""Moving the backups of Cinder's own drivers into blockhaul, while the services run.

The old driver restores a backup to a file. That is backed up and read back, then the row is
switched in one update, and only then does the old driver delete. A note on the disk bridges those
last two steps, so a run can be stopped anywhere and started again, even beside another.
"""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from cinder import context
from msgspec.structs import replace
from oslo_config import cfg

from blockhaul.cinder import DRIVER_NAME, legacy, rows
from blockhaul.cinder.engine import Engine
from blockhaul.cinder.messages import BackUp, Discard
from blockhaul.cinder.options import state_directory
from blockhaul.cinder.rows import Kept, Row
from blockhaul.runtime.errors import BlockhaulError
from blockhaul.runtime.newfile import NewFile

_OLD_FIELDS = ("service", "service_metadata")


def old_backups() -> list[tuple[Row, str]]:
    """With their drivers. A child comes before its parent, whose row and data it needs."""
    found = {row.id: (row, name) for row in rows.find() if (name := legacy.driver_name(row))}

    def depth(row: Row) -> int:
        count = 0
        while row.parent_id in found and count < len(found):
            row, count = found[row.parent_id][0], count + 1
        return count

    return sorted(found.values(), key=lambda each: (each[0].volume_id, -depth(each[0])))


class Migration:
    def __init__(self, engine: Engine, scratch: str | None) -> None:
        self._engine = engine
        self._scratch = scratch
        self._notes = Path(state_directory("migrating"))
        self._context = context.get_admin_context()

    def unfinished(self) -> list[str]:
        """The backups whose old data an earlier run may not have deleted."""
        return sorted(note.stem for note in self._notes.glob("*.json"))

    def move(self, row: Row, driver: str) -> str:
        """Returns what was done."""
        if row.status != "available":
            raise BlockhaulError(f"it is {row.status}; wait until it is available, or delete it")
        for child in rows.find(parent_id=row.id):
            if legacy.driver_name(child) or child.id in self.unfinished():
                raise BlockhaulError(f"backup {child.id} builds on it; move or delete that first")
        kept = Kept(rows.repository_for(row))
        with self._restored(row, driver) as (descriptor, metadata):
            order = BackUp(
                place=kept.place(row),
                volume_id=row.volume_id,
                tags=rows.tags_of(row),
                metadata=metadata,
                taken=row.data_timestamp or row.created_at,
                verify=True,
            )
            done = self._engine.run(order, descriptor)
        old = {field: row[field] for field in _OLD_FIELDS}
        self._notes.mkdir(parents=True, exist_ok=True)
        with NewFile(self._notes / f"{row.id}.json", 0o600) as note:
            note.file.write(json.dumps({**old, "service": driver}).encode(), 0)
            note.publish(replace=True)
        kept = replace(kept, snapshot=done.snapshot)
        new = {"service": DRIVER_NAME, "service_metadata": kept.text()}
        row.conditional_update(new, {**old, "status": "available"})
        self.finish(row.id)
        # Not by that update's answer, which is False if it was retried after it had succeeded.
        if (now := rows.current(row.id)) is None or rows.kept_by(now) != kept:
            # If another run has moved it, that run's snapshot is now the only copy.
            self._engine.run(Discard(kept.place(row), spare_others=True))
            raise BlockhaulError("it was restored, deleted or moved meanwhile; run this again")
        return done.summary.partition(";")[0]

    def finish(self, backup_id: str) -> None:
        """Delete the old data, if the row no longer needs it."""
        note, row = self._notes / f"{backup_id}.json", rows.current(backup_id)
        if row and rows.kept_by(row):
            row.update(json.loads(note.read_bytes()))  # in memory alone
            legacy.delete(row, row.service, self._context)
        note.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _restored(self, row: Row, driver: str) -> Iterator[tuple[int, str | None]]:
        """The old driver is made to believe that this is a restore to a new volume."""
        old, metadata = legacy.load(driver, self._context), [None]
        old.put_metadata = lambda volume_id, text: metadata.append(text)
        # The Ceph driver stops at the volume's size, and an encrypted image is a little longer.
        if "restore_discard_excess_bytes" in cfg.CONF:
            cfg.CONF.set_override("restore_discard_excess_bytes", False)
        volume = SimpleNamespace(id="migration", name="migration", size=row.size + 1)
        old.db = SimpleNamespace(volume_get=lambda *_: volume)
        request: Any = rows.current(row.id) or row
        request.status, request.refresh = "restoring", lambda: None
        with tempfile.TemporaryFile(dir=self._scratch) as file:
            old.restore(request, volume.id, file, True)
            file.flush()
            # It skips zeros, even the last ones.
            os.ftruncate(file.fileno(), max(row.size << 30, file.tell(), file.seek(0, os.SEEK_END)))
            yield file.fileno(), metadata[-1]
