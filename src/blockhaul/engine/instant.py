"""Taking a backup's sources at one instant, between the user's pre-command and post-command."""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from blockhaul.engine.names import check_members
from blockhaul.runtime.errors import BlockhaulError, CancelledError, UsageError
from blockhaul.runtime.text import host_name
from blockhaul.volumes.source import Capture, CapturedTree, CapturedVolume, Request, Source

_LOOK_UP_EVERY = 0.1


class Hooks:
    """Once entered, the post-command runs: at `release`, on leaving, or when this process dies."""

    def __init__(self, pre: str | None, post: str | None, request: Request, source: str) -> None:
        self._pre, self._post = pre, post
        self._request = request
        self._source = source
        self._stack = contextlib.ExitStack()
        self.post_failure: str | None = None

    @contextlib.contextmanager
    def run(self) -> Iterator[None]:
        with self._stack:
            if self._pre or self._post:
                self._start()
            yield

    def release(self) -> None:
        self._stack.close()

    def _start(self) -> None:
        from blockhaul.runtime.guard import Guard  # subprocess is slow to import

        def finish() -> None:
            # A command may hold a secret, so no message repeats it.
            if status := guard.finish():
                self.post_failure = f"the post-command failed with status {status}"
                self._request.warn(f"{self.post_failure}; check that nothing is left paused")

        variables = {"BLOCKHAUL_SOURCE": self._source, "BLOCKHAUL_NAME": self._request.name}
        variables = {name: value.replace("\0", "") for name, value in variables.items()}
        guard = Guard(self._pre or ":", self._post or ":", variables)
        self._stack.callback(finish)
        try:
            while not guard.first_has_ended(_LOOK_UP_EVERY):
                self._request.sleep(0)  # raises once the job is stopped
            status = guard.first_status()
        except (KeyboardInterrupt, CancelledError):
            guard.stop_first()  # if it hangs, the post-command would never get its turn
            raise
        if status:
            raise BlockhaulError(
                f"the pre-command failed with status {status}, so no snapshot was made; "
                "see its messages"
            )


@dataclass(frozen=True)
class Instant:
    """All sources of a backup, with a name of its own for each member."""

    members: Mapping[str, CapturedVolume | CapturedTree]  # by origin
    attachments: Mapping[str, bytes]
    captures: Sequence[Capture]

    @property
    def frozen(self) -> bool:
        return all(capture.frozen for capture in self.captures)

    @property
    def hooked(self) -> bool:
        return all(capture.hooked for capture in self.captures)

    @property
    def host(self) -> str:
        return next((capture.host for capture in self.captures if capture.host), host_name())

    def moment(self) -> int:
        """In Unix nanoseconds: that of the oldest capture, which by default is now."""
        given = (capture.time.timestamp() for capture in self.captures if capture.time)
        return min([time.time_ns(), *(round(seconds * 10**6) * 1000 for seconds in given)])

    def confirm(self) -> None:
        for capture in self.captures:
            if capture.confirm:
                capture.confirm()


def origin_of(source: Source, volume: CapturedVolume | CapturedTree) -> str:
    return f"{source.identity}#{volume.name}"


@contextlib.contextmanager
def capture_all(sources: Sequence[Source], request: Request, hooks: Hooks) -> Iterator[Instant]:
    """Leave the context without an exception only once the snapshot is committed."""
    with contextlib.ExitStack() as stack:
        for source in sources:
            stack.enter_context(source.claim(request))
        with hooks.run():  # ends before the captures do, whose cleaning up may be slow
            captures = [stack.enter_context(source.capture(request)) for source in sources]
            if all(capture.held for capture in captures):
                hooks.release()
            yield _join(sources, captures)


def _join(sources: Sequence[Source], captures: Sequence[Capture]) -> Instant:
    volumes: dict[str, CapturedVolume | CapturedTree] = {}
    for source, capture in zip(sources, captures, strict=True):
        members: list[CapturedVolume | CapturedTree] = [*capture.volumes, *capture.trees]
        for volume in members:
            if (origin := origin_of(source, volume)) in volumes:
                raise UsageError(f"{source.identity} has two volumes named {volume.name}")
            name, copy, taken = volume.name, 1, {each.name for each in volumes.values()}
            while name in taken:
                copy += 1
                name = f"{volume.name}.{copy}"
            volumes[origin] = replace(volume, name=name)
    attachments = [item for capture in captures for item in capture.attachments.items()]
    check_members(list(volumes.values()), attachments)
    return Instant(volumes, dict(attachments), captures)
