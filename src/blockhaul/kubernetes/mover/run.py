"""One attempt at an order: its progress, its end on SIGTERM, its report and its exit status."""

import contextlib
import logging
import re
import signal
import threading
from collections.abc import Iterator

from msgspec.structs import replace

from blockhaul import api
from blockhaul.kubernetes import orders
from blockhaul.kubernetes.mover.move import ApiServerError, Move, MoveGoneError
from blockhaul.kubernetes.mover.tasks import carry_out
from blockhaul.runtime.errors import DeniedError

_FOR_GOOD = (
    api.DamageError,
    api.NewerFormatError,
    api.NoRepositoryError,
    api.NoSnapshotError,
    api.UsageError,
    api.WriteOnlyError,
    api.WrongSecretError,
    DeniedError,
)
_CONTROL = re.compile("[\0-\x1f\x7f-\x9f\ud800-\udfff]")

log = logging.getLogger("blockhaul.mover")


def main() -> int:
    logging.basicConfig(format="%(levelname)s %(message)s")
    log.setLevel(logging.INFO)
    # The first process of a container gets no signal that it has no handler for.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return attempt(Move())
    except api.BlockhaulError as error:
        log.error("%s", _note(str(error)))
    except KeyboardInterrupt:
        log.error("the mover was told to stop")
    return 1


def attempt(move: Move) -> int:
    try:
        if (order := move.order()) is None:
            return 0
        watcher = Watcher(move, len(getattr(order.task, "volumes", ())))
        with watcher.reporting():
            result = carry_out(order, move.namespace, watcher)
    except MoveGoneError:
        raise
    except api.BlockhaulError as error:
        log.error("%s", message := _note(str(error)))
        reason = type(error).__name__.strip("_").removesuffix("Error")
        failure = orders.Failure(reason=reason, message=message)
        is_final = isinstance(error, _FOR_GOOD)
        move.report(orders.Report(error=failure), insist=is_final)
        return orders.FAILED_FOR_GOOD if is_final else 1
    result = replace(result, warnings=watcher.warnings)
    move.report(orders.Report(progress=watcher.so_far(), result=result))
    log.info("done")
    return 0


class Watcher(api.Observer):
    """Gathers what the jobs of one order say. Each of its `members` is a phase."""

    cancellation: api.Cancellation

    def __init__(self, move: Move, members: int) -> None:
        self.cancellation = api.Cancellation()
        self.warnings: list[str] = []
        self._move = move
        self._members = members
        self._phases: dict[str, api.Progress] = {}

    def progress(self, progress: api.Progress) -> None:
        self._phases[progress.phase] = progress

    def warning(self, message: str) -> None:
        log.warning("%s", message := _note(message))
        if len(self.warnings) < orders.MAX_NOTES and message not in self.warnings:
            self.warnings.append(message)

    def note(self, message: str) -> None:
        log.info("%s", _note(message))

    def so_far(self) -> orders.Progress | None:
        if not (phases := list(self._phases.values())):
            return None
        total = sum(each.total for each in phases) if len(phases) >= self._members else None
        return orders.Progress(done=sum(each.done for each in phases), total=total)

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        ended = threading.Event()
        thread = threading.Thread(target=self._report, args=[ended], daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
        thread.join()  # or an older progress might follow the result

    def _report(self, ended: threading.Event) -> None:
        """Also with no progress, since that is how it learns that its Move is gone."""
        while not ended.wait(orders.REPORT_EVERY):
            try:
                self._move.report(orders.Report(progress=self.so_far()), insist=False)
            except MoveGoneError:
                self.cancellation.cancel()
            except ApiServerError as error:
                log.warning("%s", _note(str(error)))


def _note(message: str) -> str:
    """A file's name may hold anything, and ends up in a log and in a status."""
    return _CONTROL.sub("?", message)[: orders.MAX_NOTE_LENGTH]
