"""A value that is read from files, and again when they change. A bad change leaves it as it was."""

import logging
import os
from collections.abc import Callable
from typing import Generic, TypeVar

from blockhaul.runtime.errors import UsageError

File = str | os.PathLike[str]
WillRead = Callable[[File], None]
REFRESH_EVERY = 0.5

_Value = TypeVar("_Value")
_Stamp = tuple[int, ...]
_log = logging.getLogger(__name__)


class Watched(Generic[_Value]):
    def __init__(self, what: str, read: Callable[[WillRead], _Value]) -> None:
        """`read` calls its argument with each file that it is about to read."""
        self._what = what
        self._read = read
        self._stamps: dict[File, _Stamp] = {}
        self._seen: dict[File, _Stamp] = {}
        self.is_current = True
        self.value = read(self._note)

    def refresh(self, *, force: bool) -> bool:
        """Whether there is a new value. Raises UsageError once for each bad change.

        A change counts when two calls in a row see it, since half a file may be a valid one.
        """
        before, self._seen = self._seen, {path: _stamp(path) for path in self._stamps}
        if not force and (self._seen == self._stamps or self._seen != before):
            return False
        self._stamps = {}
        try:
            self.value = self._read(self._note)
        except UsageError:
            self.is_current = False
            raise
        self.is_current = True
        return True

    def keep_current(self, *, force: bool = False, quietly: bool = False) -> None:
        """A refresh whose outcome goes to the log."""
        try:
            if self.refresh(force=force) and not quietly:
                _log.info("read %s again", self._what)
        except UsageError as error:
            if not quietly:
                _log.warning("%s. Until then, the server keeps what it had", error)

    def _note(self, path: File) -> None:
        self._stamps[path] = _stamp(path)


def _stamp(path: File) -> _Stamp:
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
