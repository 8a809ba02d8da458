"""An EBS snapshot as a source: the one with an id, or the newest of a volume.

Nothing is kept on AWS, and nothing is removed. The snapshot is chosen and checked only at the
capture, since the pre-command may be what makes it.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence

from blockhaul.runtime.errors import VolumeError
from blockhaul.volumes.claims import claim_on_host
from blockhaul.volumes.ebs.client import Aws, Caller
from blockhaul.volumes.ebs.refusals import RefusedError
from blockhaul.volumes.ebs.snapshots import (
    DESCRIBE,
    check_may_describe,
    describe,
    newest_of,
    wait_until_completed,
)
from blockhaul.volumes.ebs.spelling import is_volume_id, parse_source
from blockhaul.volumes.ebs.volume import SnapshotVolume, size_by_listing
from blockhaul.volumes.source import Capture, CapturedVolume, Request, Source


class EbsSource(Source):
    def __init__(self, locator: str) -> None:
        self._id = parse_source(locator)
        self._why_no_volume = "is a copy or an import, which belongs to no volume"
        self._parent_tokens: Sequence[str] = ()

    @functools.cached_property
    def _aws(self) -> Aws:
        return Aws()

    @functools.cached_property
    def _volume_id(self) -> str | None:
        if is_volume_id(self._id):
            return self._id
        with contextlib.closing(Caller(self._aws)) as caller:
            try:
                return describe(caller, self._id).volume_id
            except RefusedError as error:
                if error.is_denied:
                    self._why_no_volume = f"cannot be traced to its volume without {DESCRIBE}"
                elif error.is_missing:
                    self._why_no_volume = "was not there before the pre-command"
                else:
                    raise
        return None

    @property
    def identity(self) -> str:  # type: ignore[override]
        """What successive snapshots share, so that each finds its parent."""
        return f"ebs:{self._volume_id or self._id}"

    @contextlib.contextmanager
    def claim(self, request: Request) -> Iterator[None]:
        with claim_on_host(request.owner, self.identity):
            if is_volume_id(self._id):  # before the pre-command pauses anything
                with contextlib.closing(Caller(self._aws, request.sleep, request.warn)) as caller:
                    check_may_describe(caller, self._id)
                self._parent_tokens = request.parent_tokens()
            yield

    @contextlib.contextmanager
    def capture(self, request: Request) -> Iterator[Capture]:
        with contextlib.closing(Caller(self._aws, request.sleep, request.warn)) as caller:
            is_newest = is_volume_id(self._id)
            volume = self._open_newest(caller, request) if is_newest else self._open(caller)
            with contextlib.closing(volume):
                if self._volume_id is None and request.name == self.identity:
                    request.warn(
                        f"{self._id} {self._why_no_volume}, so the next snapshot's backup will "
                        "not find this one as its parent; give them one --name"
                    )
                name = self._volume_id or "volume"  # it must last from one snapshot to the next
                captured = CapturedVolume(
                    name, volume, token=volume.token, changes_since=volume.changes_since
                )
                yield Capture([captured], held=True)

    def _open(self, caller: Caller) -> SnapshotVolume:
        try:
            snapshot = describe(caller, self._id)
        except RefusedError as error:
            if not error.is_denied:
                raise
            return SnapshotVolume(caller, self._id, size_by_listing(caller, self._id))
        snapshot.check_usable()
        if snapshot.state == "pending":
            raise VolumeError(
                f"EBS snapshot {self._id} is pending, and only a completed one can be read; "
                f"run `aws ec2 wait snapshot-completed --snapshot-ids {self._id}` first"
            )
        return SnapshotVolume(caller, self._id, snapshot.size, snapshot.data_size)

    def _open_newest(self, caller: Caller, request: Request) -> SnapshotVolume:
        snapshot = newest_of(caller, self._id)
        if snapshot is None:
            raise VolumeError(
                f"this account has no snapshot of {self._id} in {caller.region}; make one with "
                "`aws ec2 create-snapshot`, as a --pre-command if you like"
            )
        snapshot.check_usable()

        def prepare() -> None:
            # Its content was fixed when it was started, so the post-command need not wait too.
            if snapshot.state == "pending":
                request.warn(f"EBS snapshot {snapshot.id} is pending; waiting until it completes")
                wait_until_completed(caller, snapshot.id)

        volume = SnapshotVolume(caller, snapshot.id, snapshot.size, snapshot.data_size, prepare)
        if volume.token in self._parent_tokens:
            volume.close()
            # Backing it up anew would hide from `--stale` that the snapshots have stopped.
            raise VolumeError(
                f"the newest snapshot of {self._id} is still {snapshot.id} of "
                f"{snapshot.started:%Y-%m-%d %H:%M %Z}, which is backed up already; check what "
                "should have made a newer one"
            )
        return volume
