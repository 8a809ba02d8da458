"""One attempt at an order: its progress, its end on SIGTERM, its report and its exit status."""

import faulthandler
import logging
import os
import signal
import threading

from msgspec.structs import replace

from blockhaul import api
from blockhaul.kubernetes import orders
from blockhaul.kubernetes.mover.move import ApiServerError, Move, MoveGoneError
from blockhaul.kubernetes.mover.tasks import carry_out
from blockhaul.runtime.backoff import INCURABLE
from blockhaul.runtime.errors import DeniedError
from blockhaul.runtime.logs import logging_to_stderr
from blockhaul.runtime.repeating import repeating

# The Job's retries come at once, and with the same Secret.
_FOR_GOOD = (*INCURABLE, api.NoRepositoryError, DeniedError)
_SIGNALS = {signal.SIGTERM, signal.SIGINT}
_SECONDS_TO_STOP = 20  # the kubelet kills after 30

_log = logging.getLogger(__name__)


@logging_to_stderr()
def main() -> int:
    """It takes over the process, before any thread has started."""
    stopper = Stopper()
    # A handler would wait for the main thread, and break into whatever that is doing.
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    threading.Thread(target=stopper.await_signal, name="blockhaul-signals", daemon=True).start()
    try:
        return attempt(Move(), stopper)
    except api.BlockhaulError as error:
        _log.error("%s", _note(str(error)))
    return 1


class Stopper:
    """Cancels the job, and ends the process if that is stuck in a disk, a store or a library."""

    def __init__(self) -> None:
        self.cancellation = api.Cancellation()

    def await_signal(self) -> None:
        signal.sigwait(_SIGNALS)
        self.stop("the mover was told to stop")

    def stop(self, why: str) -> None:
        if not self.cancellation.is_cancelled:
            last_resort = threading.Timer(_SECONDS_TO_STOP, self._give_up)
            last_resort.daemon = True
            last_resort.start()
            _log.warning("%s", why)
            self.cancellation.cancel()

    def _give_up(self) -> None:
        _log.error("its job did not stop within %d s. These were its threads:", _SECONDS_TO_STOP)
        faulthandler.dump_traceback()
        os._exit(1)


def attempt(move: Move, stopper: Stopper) -> int:
    try:
        if (order := move.order()) is None:
            return 0
        watcher = Watcher(move, stopper, len(getattr(order.task, "volumes", ())))
        with repeating("report", watcher.report, lambda: orders.REPORT_EVERY):
            result = carry_out(order, move.namespace, watcher)
    except (MoveGoneError, api.CancelledError):
        raise
    except api.BlockhaulError as error:
        _log.error("%s", message := _note(str(error)))
        failure = orders.Failure(reason=orders.reason_for(type(error)), message=message)
        is_final = isinstance(error, _FOR_GOOD)
        move.report(orders.Report(error=failure), insist=is_final)
        return orders.FAILED_FOR_GOOD if is_final else 1
    result = replace(result, warnings=watcher.warnings)
    move.report(orders.Report(progress=watcher.so_far(), result=result))
    _log.info("done")
    return 0


class Watcher(api.Observer):
    """Gathers what the jobs of one order say. Each of its `members` is a phase."""

    def __init__(self, move: Move, stopper: Stopper, members: int) -> None:
        self.cancellation = stopper.cancellation
        self._stopper = stopper
        self.warnings: list[str] = []
        self._move = move
        self._members = members
        self._phases: dict[str, api.Progress] = {}

    def progress(self, progress: api.Progress) -> None:
        self._phases[progress.phase] = progress

    def warning(self, message: str) -> None:
        _log.warning("%s", message := _note(message))
        if len(self.warnings) < orders.MAX_NOTES and message not in self.warnings:
            self.warnings.append(message)

    def note(self, message: str) -> None:
        _log.info("%s", _note(message))

    def so_far(self) -> orders.Progress | None:
        if not (phases := list(self._phases.values())):
            return None
        total = sum(each.total for each in phases) if len(phases) >= self._members else None
        return orders.Progress(done=sum(each.done for each in phases), total=total)

    def report(self) -> None:
        """Also with no progress, since that is how it learns that its Move is gone."""
        try:
            self._move.report(orders.Report(progress=self.so_far()), insist=False)
        except MoveGoneError as error:
            self._stopper.stop(str(error))
        except ApiServerError as error:
            _log.warning("%s", _note(str(error)))


def _note(message: str) -> str:
    return orders.clipped(message, orders.MAX_NOTE_LENGTH)
