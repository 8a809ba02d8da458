"""Changed blocks of a ceph-csi volume, from Ceph itself."""

import contextlib
import re
from collections.abc import Iterator
from typing import NamedTuple

from blockhaul import api
from blockhaul.api.rbd import CephLogin, Clones, open_clones
from blockhaul.kubernetes.mover.access import configure_ceph
from blockhaul.kubernetes.mover.marks import Marks

_HANDLE = re.compile(r"0001-([0-9a-f]{4})-(.*)-([0-7][0-9a-f]{15})-([0-9a-f-]{36})")
_USUAL_PREFIX = "csi-snap-"
_HEAD = 4096  # bytes


class _Handle(NamedTuple):
    cluster: str
    pool_id: int
    uuid: str

    @classmethod
    def parse(cls, text: str) -> "_Handle":
        parts = _HANDLE.fullmatch(text)
        if parts is None or int(parts[1], 16) != len(parts[2].encode()):
            raise api.UntrackedError(f"{text!r:.140} is not a handle of ceph-csi")
        return cls(parts[2], int(parts[3], 16), parts[4])


class RbdTracker:
    def __init__(self, handle: str, device: api.Volume, request: api.Request) -> None:
        self._handle = handle
        self._device = device
        self._request = request

    def mark_allocated(self, marks: Marks) -> None:
        target = _Handle.parse(self._handle)
        with self._clones(target) as clones:
            _mark(marks, *clones.allocated(self._image(clones, target)))

    def mark_changes(self, base_handle: str, marks: Marks) -> None:
        base, target = _Handle.parse(base_handle), _Handle.parse(self._handle)
        if (base.cluster, base.pool_id) != (target.cluster, target.pool_id):
            raise api.UntrackedError("the VolumeSnapshot of the last backup is in another pool")
        with self._clones(target) as clones:
            old = clones.find(_USUAL_PREFIX, base.uuid)
            _mark(marks, *clones.changes(old, self._image(clones, target)))

    def _image(self, clones: Clones, target: _Handle) -> str:
        """Behind a header of LUKS every offset is shifted, and the sizes need not show that."""
        name = clones.find(_USUAL_PREFIX, target.uuid)
        head = bytearray(min(_HEAD, self._device.size))
        self._device.read_into(memoryview(head), 0)
        if not head.startswith(clones.head(name, len(head))):
            raise api.UntrackedError("the device does not begin as its RBD image does")
        return name

    @contextlib.contextmanager
    def _clones(self, handle: _Handle) -> Iterator[Clones]:
        warn, sleep = self._request.warn, self._request.sleep
        try:
            conf, user, namespace = configure_ceph()
            login = CephLogin(conf, user)
            with open_clones(login, handle.pool_id, namespace, warn=warn, sleep=sleep) as clones:
                yield clones
        except (api.VolumeError, api.UsageError) as error:
            raise api.UntrackedError(f"Ceph could not be asked: {error}") from error


def _mark(marks: Marks, size: int, extents: list[api.Extent]) -> None:
    marks.fit(size)
    for extent in extents:
        marks.add(*extent)
