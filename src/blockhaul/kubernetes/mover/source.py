"""The PVCs of one order as a source. The operator took their instant, and keeps their bases."""

import contextlib
import os
import stat
from collections.abc import Iterator
from dataclasses import replace

from blockhaul import api
from blockhaul.kubernetes import orders
from blockhaul.kubernetes.mover.tracked import TrackedVolume
from blockhaul.kubernetes.mover.trackers import tracker_for

_HOST = "kubernetes"  # a pod's name is new each time


def check_attached(volume: orders.SourceVolume | orders.TargetVolume) -> int | None:
    """Returns the size of a device."""
    try:
        fd = os.open(volume.path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError as error:
        raise api.VolumeError(
            f"cannot open the PVC for {volume.member}: {error.strerror}; see the pod's Events"
        ) from error
    try:
        if stat.S_ISDIR(os.fstat(fd).st_mode) != (volume.mode == "Filesystem"):
            raise api.UsageError(
                f"the PVC for {volume.member} is not attached in {volume.mode} mode; check that "
                "no webhook changes the mover's pod"
            )
        return os.lseek(fd, 0, os.SEEK_END) if volume.mode == "Block" else None
    finally:
        os.close(fd)


class ClaimsSource(api.Source):
    def __init__(self, task: orders.BackUp, namespace: str, block_size: int) -> None:
        self.identity = f"{_HOST}:{task.name}"
        self._task = task
        self._namespace = namespace
        self._block_size = block_size

    @contextlib.contextmanager
    def capture(self, request: api.Request) -> Iterator[api.Capture]:
        task, volumes, trees = self._task, [], []
        with contextlib.ExitStack() as stack:
            for claim in task.volumes:
                check_attached(claim)
                if claim.mode == "Block":
                    [device] = stack.enter_context(
                        api.open_source(claim.path).capture(request)
                    ).volumes
                    volumes.append(self._tracked(claim, device.volume, request))
                else:
                    directory = api.DirectorySource(claim.path, snapshot_time=task.time)
                    [tree] = stack.enter_context(directory.capture(request)).trees
                    trees.append(replace(tree, name=claim.member))
            yield api.Capture(
                volumes,
                attachments={name: text.encode() for name, text in task.attachments.items()},
                trees=trees,
                held=True,
                frozen=task.frozen,
                hooked=task.hooked,
                time=task.time,
                host=_HOST,
            )

    def _tracked(
        self, claim: orders.SourceVolume, device: api.Volume, request: api.Request
    ) -> api.CapturedVolume:
        tracker = tracker_for(claim, device, self._namespace, request)
        volume = TrackedVolume(claim, device, tracker, self._block_size, request.warn)
        return api.CapturedVolume(
            claim.member, volume, token=volume.token, changes_since=volume.changes_since
        )
