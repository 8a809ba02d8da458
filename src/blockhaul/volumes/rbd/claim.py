"""Keeping two runs off one image, from whatever hosts.

A run watches the object that holds the image's id, and asks all its watchers who they are. Only
a live process answers, so a claim ends with its process and nothing is stored. That object is not
the header, so a claim does not make the image look in use.
"""

import contextlib
import errno
import os
import struct
from collections.abc import Iterator
from typing import Any

from blockhaul.runtime.errors import BusyError, VolumeError
from blockhaul.volumes.rbd.library import ffi
from blockhaul.volumes.rbd.place import Place

EVERY_OWNER = "*"

_ANSWER_MILLISECONDS = 3000  # waited in full only while a dead run's watch lingers
_ASKING, _HOLDING, _DONE = "asking", "holding", "done"


@contextlib.contextmanager
def claim_in_cluster(place: Place, image: str, owner: str, busy: BusyError) -> Iterator[None]:
    """Raises `busy` if a live run has the claim."""
    claim, cluster = _Claim(place, image, owner), place.cluster
    try:
        cluster.run(claim.action, claim.watch)
        # Whoever sees nobody may go on. Of two that ask at once, the later client gives way.
        while rivals := cluster.run(claim.action, claim.rivals):
            if any(state == _HOLDING or client < cluster.client_id for client, state in rivals):
                raise busy
            cluster.sleep(0.02)
        claim.state = _HOLDING
        yield
    finally:
        claim.state = _DONE


class _Claim:
    def __init__(self, place: Place, image: str, owner: str) -> None:
        self.state = _ASKING
        self.action = f"claim {place.describe(image)}"
        self._place = place
        self._cluster = place.cluster
        self._library = place.cluster.library
        self._object = os.fsencode(f"rbd_id.{image}")
        self._owner = owner
        self._cookie: int | None = None
        self._on_notify = ffi.callback("on_notify", self._answer)
        self._on_error = ffi.callback("void(void *, uint64_t, int)", self._lapsed)
        self._cluster.closing.callback(self._unwatch)

    def watch(self) -> None:
        self._unwatch()
        if self.state != _DONE:
            cookie = ffi.new("uint64_t *")
            result = self._library.rados_watch2(
                self._place.handle, self._object, cookie, self._on_notify, self._on_error, ffi.NULL
            )
            self._cluster.check(result, self.action)
            self._cookie = cookie[0]

    def rivals(self) -> list[tuple[int, str]]:
        """The client id and the state of each live run that this one may not overlap."""
        reply, size = ffi.new("char **"), ffi.new("size_t *")
        result = self._library.rados_notify2(
            self._place.handle, self._object, b"", 0, _ANSWER_MILLISECONDS, reply, size
        )
        answers = bytes(ffi.buffer(reply[0], size[0])) if size[0] else b""
        self._library.rados_buffer_free(reply[0])
        if result != -errno.ETIMEDOUT or not answers:  # or else only some watcher was silent
            self._cluster.check(result, self.action)
        rivals = []
        for client, answer in _acknowledgements(answers):
            state, _, owner = answer.partition(" ")
            collides = owner == self._owner or EVERY_OWNER in (owner, self._owner)
            if collides and state in (_ASKING, _HOLDING) and client != self._cluster.client_id:
                rivals.append((client, state))
        return rivals

    def _answer(self, _: Any, notice: int, cookie: int, *rest: Any) -> None:
        answer = f"{self.state} {self._owner}".encode()
        self._library.rados_notify_ack(
            self._place.handle, self._object, notice, cookie, answer, len(answer)
        )

    def _lapsed(self, *details: Any) -> None:
        """The OSD has dropped the watch, as after a break in the network."""
        self._cluster.submit(self.watch)

    def _unwatch(self) -> None:
        cookie, self._cookie = self._cookie, None
        if cookie is not None:
            self._library.rados_unwatch2(self._place.handle, cookie)
            self._library.rados_watch_flush(self._cluster.handle)


def _acknowledgements(reply: bytes) -> list[tuple[int, str]]:
    """The layout is documented with `rados_notify2`. An answer that is cut may be a rival's."""
    answers, position = [], 4
    with contextlib.suppress(struct.error):
        for _ in range(*struct.unpack_from("<I", reply)):
            client, _cookie, length = struct.unpack_from("<QQI", reply, position)
            position += 20 + length
            answers.append((client, reply[position - length : position].decode(errors="replace")))
        if position <= len(reply):
            return answers
    raise VolumeError("Ceph's list of who is using the image is cut short; run this again")
