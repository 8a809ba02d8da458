"""A connection to a cluster, on which no wait is endless.

Reads and writes have Ceph's own time-out. Watches, locks and connecting ignore it, so all such
calls are made in order on one thread, which the caller can stop waiting for. Closing comes last
on that thread, so no handle is freed under a call that is still running. It is a daemon, unlike
those of `runtime.pool`, since a call that never ends must not keep the process alive.
"""

import contextlib
import errno
import math
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from blockhaul.runtime.errors import VolumeError
from blockhaul.runtime.text import path_text
from blockhaul.volumes.rbd.library import CephError, ffi, load, text
from blockhaul.volumes.rbd.settings import CephLogin, EarlyArguments, configure, new_client

_Result = TypeVar("_Result")

_POLL_SECONDS = 0.1
_NO_ANSWER = "the cluster does not answer, so see `ceph status`"
_NO_MONITOR = "no monitor answers, so check mon_host in the Ceph configuration, and the network"
_NOT_CONFIGURED = "check that the Ceph configuration (CEPH_CONF) names the monitors and a keyring"


@contextlib.contextmanager
def connect(
    sleep: Callable[[float], None] = time.sleep, login: CephLogin | None = None
) -> Iterator["Cluster"]:
    """`sleep` raises once the job is stopped."""
    with contextlib.closing(Cluster(sleep, login)) as cluster:
        cluster.connect()
        yield cluster


class Cluster:
    def __init__(self, sleep: Callable[[float], None], login: CephLogin | None = None) -> None:
        self.library = load()
        self.sleep = sleep
        self.closing = contextlib.ExitStack()
        self.fsid = ""
        self._early = (
            login.arguments() if login else EarlyArguments.parse(os.environ.get("CEPH_ARGS", ""))
        )
        self.handle = new_client(self._early)
        self.closing.callback(self.library.rados_shutdown, self.handle)
        self._patience = 10.0
        self._is_stalled = False
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="blockhaul-ceph", daemon=True).start()

    def connect(self) -> None:
        timeouts = configure(self.handle, self._early)
        # One call is many requests, and may first wait out a dead client's lock.
        self._patience = 2 * timeouts.request
        action = f"connect to Ceph as {path_text(self._early.user)}"
        connecting = self.submit(lambda: int(self.library.rados_connect(self.handle)))
        if not self._wait(connecting, timeouts.connect, cancellable=True):
            raise CephError(action, errno.ETIMEDOUT, _NO_MONITOR)
        if code := -connecting.result():
            steps = {errno.ETIMEDOUT: _NO_MONITOR, errno.EPERM: None, errno.EACCES: None}
            raise CephError(action, code, steps.get(code, _NOT_CONFIGURED))
        fsid = ffi.new("char[64]")
        self.check(self.library.rados_cluster_fsid(self.handle, fsid, len(fsid)), action)
        self.fsid = text(fsid)

    @property
    def client_id(self) -> int:
        return int(self.library.rados_get_instance_id(self.handle))

    def check(self, result: int, action: str) -> int:
        if result == -errno.ETIMEDOUT:
            self._is_stalled = True
            raise CephError(action, -result, _NO_ANSWER)
        if result < 0:
            raise CephError(action, -result)
        return result

    def run(self, action: str, work: Callable[[], _Result], *, is_long: bool = False) -> _Result:
        """Work that `is_long` grows with an image, and only each of its requests is timed."""
        call = self.submit(work)
        if not self._wait(call, math.inf if is_long else self._patience, cancellable=True):
            raise CephError(action, errno.ETIMEDOUT, _NO_ANSWER)
        return call.result()

    def tidy(self, action: str, work: Callable[[], object], *, is_long: bool = False) -> None:
        """Runs even in a job that was stopped. It is not waited for once the cluster is silent."""
        call = self.submit(work)
        seconds = 0 if self._is_stalled else math.inf if is_long else self._patience
        if not self._wait(call, seconds, cancellable=False):
            raise CephError(action, errno.ETIMEDOUT, _NO_ANSWER)
        call.result()

    def submit(self, work: Callable[[], _Result]) -> Future[_Result]:
        future: Future[_Result] = Future()

        def call() -> None:
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

        self._calls.put(call)
        return future

    def close(self) -> None:
        # Nothing that matters is left to do, and a connection that was never made may not end.
        self._is_stalled |= not self.fsid
        try:
            with contextlib.suppress(VolumeError):
                self.tidy("leave the cluster", self.closing.close)
        finally:
            self._calls.put(None)

    def _serve(self) -> None:
        while call := self._calls.get():
            call()

    def _wait(self, call: Future[Any], seconds: float, *, cancellable: bool) -> bool:
        deadline = time.monotonic() + seconds
        while not wait([call], min(seconds, _POLL_SECONDS)).done:
            if time.monotonic() >= deadline:
                self._is_stalled = True
                return False
            if cancellable:
                self.sleep(0)
        return True
