"""The copy that fills a target while it is served. No failure of it stops the disk."""

import threading
from typing import Self

from blockhaul.engine.reading import PrunedError
from blockhaul.export.live_copy import Attempts
from blockhaul.runtime.backoff import pauses
from blockhaul.runtime.errors import BlockhaulError, CancelledError

_FIRST_PAUSE = 15.0
_LONGEST_PAUSE = 900.0


class LiveRestore:
    """It runs within its context. After a failure it tries again, for as long as that lasts."""

    target: str
    ended_earlier: bool
    """If so, nothing is copied, and the target may have changed in any way since then."""
    error: BaseException | None = None
    """Why the last attempt left something out."""

    def __init__(self, attempts: Attempts, target: str, *, ended_earlier: bool) -> None:
        self.target = target
        self.ended_earlier = ended_earlier
        self._attempts = attempts
        self._ended = threading.Event()
        self._is_whole = False
        self._thread = threading.Thread(target=self._run, name="blockhaul-restore", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._attempts.repo.job.fail(CancelledError("the export was closed"))
        self._thread.join()

    @property
    def is_done(self) -> bool:
        """Whether the target holds the whole disk, durably, and needs the snapshot no more."""
        return self._is_whole

    def wait(self, timeout: float | None = None) -> bool:
        """Until the copy is done or has given up. Returns `is_done`."""
        self._ended.wait(timeout)
        return self._is_whole

    def _run(self) -> None:
        job, pause = self._attempts.repo.job, pauses(_FIRST_PAUSE, _LONGEST_PAUSE)
        try:
            while not self._try():
                job.warn(f"{self.target} is not whole yet: {self.error}. The copy will try again")
                job.sleep(next(pause))
            self.error, self._is_whole = None, True
            if not self.ended_earlier:
                job.note(f"{self.target} is restored; stop the export whenever its client can move")
        except CancelledError:
            pass
        except Exception as error:
            self.error = error
            cause = error if isinstance(error, BlockhaulError) else repr(error)
            job.warn(f"the copy to {self.target} has ended, and it is not whole: {cause}")
        finally:
            self._ended.set()

    def _try(self) -> bool:
        try:
            self._attempts.run()
        except (CancelledError, PrunedError):
            raise
        except BlockhaulError as error:
            self.error = error
            return False
        return True
