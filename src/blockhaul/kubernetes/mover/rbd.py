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
    def __init__(self, handle: str, request: api.Request) -> None:
        self._handle = handle
        self._request = request

    def mark_allocated(self, marks: Marks) -> None:
        target = _Handle.parse(self._handle)
        with self._clones(target) as clones:
            _mark(marks, *clones.allocated(clones.find(_USUAL_PREFIX, target.uuid)))

    def mark_changes(self, base_handle: str, marks: Marks) -> None:
        base, target = _Handle.parse(base_handle), _Handle.parse(self._handle)
        if (base.cluster, base.pool_id) != (target.cluster, target.pool_id):
            raise api.UntrackedError("the VolumeSnapshot of the last backup is in another pool")
        with self._clones(target) as clones:
            names = (clones.find(_USUAL_PREFIX, each.uuid) for each in (base, target))
            _mark(marks, *clones.changes(*names))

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
