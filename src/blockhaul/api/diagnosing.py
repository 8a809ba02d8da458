"""Finding out what would set the pace of a backup."""

from typing import TYPE_CHECKING

from blockhaul.api.jobs import Jobs
from blockhaul.repository.compression import Compression
from blockhaul.runtime.budget import Budget
from blockhaul.runtime.job import Observer
from blockhaul.volumes.locator import SourceLike, open_source

if TYPE_CHECKING:
    from blockhaul.engine.doctor.diagnosis import Diagnosis


class Diagnosing(Jobs):
    def doctor(
        self,
        source: SourceLike | None = None,
        *,
        compression: Compression = "auto",
        duration: float = 3.0,
        budget: Budget | None = None,
        observer: Observer | None = None,
    ) -> "Diagnosis":
        """Measure the source, the CPU, uploads and downloads, for about `duration` seconds each.

        It puts up to 256 MiB of probe objects, and deletes them.
        """
        from blockhaul.engine.doctor.diagnosis import diagnose

        opened = None if source is None else open_source(source)
        with self._job(budget, observer) as repo:
            return diagnose(repo, opened, compression, duration)
