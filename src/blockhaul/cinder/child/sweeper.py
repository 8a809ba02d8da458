"""Pruning after deletes. A note on the disk stands for each until a prune has seen to it."""

import logging
import os
import threading
import time
from collections import defaultdict
from pathlib import Path
from urllib.parse import quote, unquote

from blockhaul.api import BlockhaulError, Budget, NoRepositoryError, Observer, PruneResult
from blockhaul.cinder.child.repositories import Repositories
from blockhaul.runtime.diskio import sync_directory
from blockhaul.runtime.pool import Threads
from blockhaul.runtime.units import duration_text, size_text

LOG = logging.getLogger(__name__)

_FIRST_PAUSE = 1.0  # deletes come in crowds
_LONGEST_PAUSE_FOR_BACKUPS = 300.0
_LONGEST_PAUSE = 6 * 3600.0
_REST = 4  # times as long as a prune took, so that a stream of deletes does not hog a seat


class _Logged(Observer):
    def __init__(self, repository: str) -> None:
        self._repository = repository

    def warning(self, message: str) -> None:
        LOG.warning("prune of %s: %s", self._repository, message)


class Sweeper:
    def __init__(
        self, notes: str, repositories: Repositories, budget: Budget, seats: Threads
    ) -> None:
        self._notes = Path(notes)
        self._repositories = repositories
        self._budget = budget
        self._seats = seats
        self._woken = threading.Event()
        self._due: dict[str, float] = {}
        self._pauses: dict[str, float] = {}
        self._rested = 0.0

    def note(self, repository: str) -> None:
        """Call it once something is forgotten."""
        try:
            self._notes.mkdir(parents=True, exist_ok=True)
            (self._notes / f"{quote(repository, safe='')}+{os.urandom(8).hex()}").touch()
            sync_directory(self._notes)
        except OSError as error:
            raise BlockhaulError(
                f"cannot write to {self._notes}: {error.strerror}; let cinder-backup write there"
            ) from error
        self._due.pop(repository, None)
        self._pauses.pop(repository, None)
        self._woken.set()

    def run(self) -> None:
        while True:
            time.sleep(max(_FIRST_PAUSE, self._rested - time.monotonic()))
            self._woken.clear()
            waits = [self._visit(*each) for each in self._noted().items()]
            self._woken.wait(min(waits, default=_LONGEST_PAUSE))

    def _noted(self) -> dict[str, list[Path]]:
        noted = defaultdict(list)
        for note in self._notes.glob("*+*"):
            noted[unquote(note.name.rpartition("+")[0])].append(note)
        return noted

    def _visit(self, repository: str, notes: list[Path]) -> float:
        """Returns the seconds until it needs another visit."""
        if (wait := self._due.get(repository, 0) - time.monotonic()) > 0:
            return wait
        longest = _LONGEST_PAUSE
        try:
            result = self._seats.submit(self._prune, repository).result()
            if result and result.waiting_for:
                longest = _LONGEST_PAUSE_FOR_BACKUPS
                problem = f"it waits for {result.waiting_for[0]}"
            elif result and (result.deferred or result.damaged_packs):
                self._pauses[repository] = _LONGEST_PAUSE
                problem = ", ".join(each.reason for each in result.deferred) or "packs are damaged"
            else:
                for note in notes:
                    note.unlink(missing_ok=True)
                self._pauses.pop(repository, None)
                return _LONGEST_PAUSE
        except Exception as error:  # this thread must outlive any of them
            problem = str(error)
        pause = min(2 * self._pauses.get(repository, _FIRST_PAUSE), longest)
        self._pauses[repository], self._due[repository] = pause, time.monotonic() + pause
        level = logging.INFO if longest < _LONGEST_PAUSE else logging.WARNING
        LOG.log(level, "prune of %s goes on in %s: %s", repository, duration_text(pause), problem)
        return pause

    def _prune(self, name: str) -> PruneResult | None:
        try:
            repository = self._repositories.open(name, _Logged(name))
        except NoRepositoryError:
            return None
        with repository:
            result = repository.prune(grace=0, budget=self._budget)
        self._rested = time.monotonic() + min(_REST * result.seconds, _LONGEST_PAUSE_FOR_BACKUPS)
        if result.bytes_freed:
            LOG.info("prune of %s freed %s", name, size_text(result.bytes_freed))
        return result
