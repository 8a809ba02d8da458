"""Changed blocks from a driver's SnapshotMetadata service.

A stream is drained before any data is read, since the service ends it after ten minutes. One that
is cut goes on from its last range. A reply that breaks the API's rules spoils the whole answer.
"""

import base64
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import wait
from itertools import islice
from pathlib import Path
from typing import Any

import grpc

from blockhaul.api import UntrackedError
from blockhaul.kubernetes import orders
from blockhaul.kubernetes.mover import csi_messages as messages
from blockhaul.kubernetes.mover.marks import Marks
from blockhaul.runtime.backoff import pauses
from blockhaul.runtime.pool import Threads

_NAME = "the SnapshotMetadata service"
_RETRIES = 3  # in a row that bring nothing new
_CALL_SECONDS = 900
_RANGES_IN_A_REPLY = 4096
_LOOK_UP_EVERY = 0.1
_REFUSALS = (
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.NOT_FOUND,
    grpc.StatusCode.OUT_OF_RANGE,
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.UNIMPLEMENTED,
)


class CsiTracker:
    def __init__(
        self,
        service: orders.MetadataService,
        namespace: str,
        snapshot: str,
        sleep: Callable[[float], None],
    ) -> None:
        """`sleep` raises once the job is stopped."""
        self._service = service
        self._namespace = namespace
        self._snapshot = snapshot
        self._sleep = sleep

    def mark_allocated(self, marks: Marks) -> None:
        if not self._service.knows_holes:
            marks.add(0, marks.size)
            return
        request = messages.AllocatedRequest(snapshot_name=self._snapshot)
        self._drain("GetMetadataAllocated", request, _Ranges(marks))

    def mark_changes(self, base_handle: str, marks: Marks) -> None:
        request = messages.DeltaRequest(
            base_snapshot_id=base_handle, target_snapshot_name=self._snapshot
        )
        self._drain("GetMetadataDelta", request, _Ranges(marks))

    def _drain(self, method: str, request: Any, ranges: "_Ranges") -> None:
        request.namespace, request.max_results = self._namespace, _RANGES_IN_A_REPLY
        patience = _patience()
        while not ranges.is_at_the_end:
            request.starting_offset, request.security_token = ranges.end, _token()
            try:
                return self._call(method, request, ranges)
            except grpc.RpcError as error:
                code = error.code()
                if ranges.end > request.starting_offset:
                    patience = _patience()
                elif code not in _REFUSALS and (pause := next(patience, None)):
                    self._sleep(pause)
                else:
                    details = (error.details() or "").replace(request.security_token, "TOKEN")
                    raise UntrackedError(f"{_NAME} gave {code.name}: {details:.300}") from None
        return None

    def _call(self, method: str, request: Any, ranges: "_Ranges") -> None:
        # The channel closes first, and so ends the call that the thread waits for.
        with Threads(1, "csi") as thread, self._channel() as channel:
            call: Any = channel.unary_stream(
                f"/{messages.SERVICE}/{method}",
                type(request).SerializeToString,
                messages.Reply.FromString,
            )
            replies = call(request, timeout=_CALL_SECONDS)
            taking = thread.submit(ranges.take, replies)
            while not wait([taking], _LOOK_UP_EVERY).done:
                self._sleep(0)
            taking.result()

    def _channel(self) -> grpc.Channel:
        try:
            authority = base64.b64decode(self._service.ca_cert)
        except ValueError:
            authority = b""
        if b"BEGIN CERTIFICATE" not in authority:  # with none, gRPC would trust the public ones
            raise UntrackedError(f"the caCert of {_NAME} is no certificate in PEM")
        address = self._service.address.removeprefix("dns:///")
        credentials = grpc.ssl_channel_credentials(authority)
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        return grpc.secure_channel(f"dns:///{address}", credentials, options)


def _patience() -> Iterator[float]:
    return islice(pauses(2, 8), _RETRIES)


def _token() -> str:
    """Read for each call, since the kubelet renews it."""
    try:
        return Path(orders.AUDIENCE_TOKEN).read_text().strip()
    except OSError as error:
        raise UntrackedError(f"the token for {_NAME} cannot be read: {error.strerror}") from error


class _Ranges:
    """One answer, which may take many streams."""

    def __init__(self, marks: Marks) -> None:
        self.end = 0
        self._marks = marks
        self._capacity: int | None = None

    @property
    def is_at_the_end(self) -> bool:
        return self._capacity is not None and self.end >= self._capacity

    def take(self, replies: Iterable[Any]) -> None:
        position, kind = 0, None  # the first range of a stream may begin before its start
        for reply in replies:
            if self._capacity is None:
                self._marks.fit(reply.volume_capacity_bytes)
                self._capacity = reply.volume_capacity_bytes
            kind = kind or reply.block_metadata_type
            is_known = kind in (messages.FIXED_LENGTH, messages.VARIABLE_LENGTH)
            if not is_known or kind != reply.block_metadata_type:
                raise UntrackedError(f"{_NAME} gave ranges of an unknown or changing type")
            if reply.volume_capacity_bytes != self._capacity:
                raise UntrackedError(f"{_NAME} gave two sizes for one snapshot")
            for each in reply.block_metadata:
                offset, length = each.byte_offset, each.size_bytes
                if length <= 0 or not position <= offset < self._capacity:
                    raise UntrackedError(
                        f"{_NAME} gave {length} bytes at {offset}, out of order or out of bounds"
                    )
                self._marks.add(offset, length)  # a last block of fixed length may jut out
                position = offset + length
                self.end = max(self.end, position)
