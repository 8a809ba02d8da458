"""A stand-in for the SnapshotMetadata sidecar: gRPC over TLS, with the API server judging tokens.

It finds changes by comparing the snapshots' bytes, and has a protobuf codec of its own.
"""

import base64
import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import grpc
from grpc import StatusCode

from tests.support.kube.api import dig
from tests.support.kube.csi import CONTENT, DRIVER, SNAPSHOT
from tests.support.kube.storage import differences

AUDIENCE = "snapshot-metadata.test"
FIXED, VARIABLE = 1, 2

_FIELDS = {
    "GetMetadataAllocated": ("token", "namespace", "target", "start", "most"),
    "GetMetadataDelta": ("token", "namespace", "base", "target", "start", "most"),
}


@dataclass
class Call:
    token: str = ""
    namespace: str = ""
    base: str | None = None
    target: str = ""
    start: int = 0
    most: int = 0


def decode_call(method, data):
    stream, fields = iter(data), {}

    def number(first):
        return first if first < 128 else first & 127 | number(next(stream)) << 7

    for tag in stream:
        value = number(next(stream))
        if tag & 7 == 2:
            value = bytes(next(stream) for _ in range(value)).decode()
        fields[_FIELDS[method][(tag >> 3) - 1]] = value
    return Call(**fields)


def encode_reply(kind, capacity, ranges):
    def number(value):
        value &= (1 << 64) - 1
        return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + number(value >> 7)

    pairs = (b"\x08" + number(offset) + b"\x10" + number(size) for offset, size in ranges)
    listed = b"".join(b"\x1a" + number(len(pair)) + pair for pair in pairs)
    return b"\x08" + number(kind) + b"\x10" + number(capacity) + listed


@contextlib.contextmanager
def serve(certificate, answer):
    """Yields the address. `answer(call, context)` yields encoded replies."""
    handlers = {
        method: grpc.unary_stream_rpc_method_handler(answer, functools.partial(decode_call, method))
        for method in _FIELDS
    }
    service = grpc.method_handlers_generic_handler("snapshotmetadata.SnapshotMetadata", handlers)
    pair = certificate.private_key_pem.bytes(), certificate.cert_chain_pems[0].bytes()
    with ThreadPoolExecutor(4) as threads:
        server = grpc.server(threads, [service])
        port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([pair]))
        server.start()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            server.stop(0).wait()


class MetadataService:
    def __init__(self, plane, storage, stack):
        self._api, self._storage = plane.api, storage
        self.address = stack.enter_context(serve(plane.certificate, self._answer))
        self.ca_cert = base64.b64encode(plane.ca_file.read_bytes()).decode()
        self.reset()

    def reset(self):
        self.kind = VARIABLE
        self.cut_after = None
        """Each stream breaks after this many replies, of two ranges each."""
        self.calls = []
        self.announce()

    def announce(self):
        spec = {"address": self.address, "audience": AUDIENCE, "caCert": self.ca_cert}
        if not self._api.get("SnapshotMetadataService", DRIVER):
            self._api.create("SnapshotMetadataService", DRIVER, spec=spec)

    def withdraw(self):
        """As a driver without changed-block tracking."""
        self._api.delete("SnapshotMetadataService", DRIVER)

    def _answer(self, call, context):
        self.calls.append(call)
        self._authorize(call, context)
        snapshot = self._api.get(SNAPSHOT, call.target, call.namespace)
        if not dig(snapshot, "status.readyToUse"):
            context.abort(StatusCode.UNAVAILABLE, "the VolumeSnapshot is missing or not ready")
        content = self._api.get(CONTENT, snapshot["status"]["boundVolumeSnapshotContentName"])
        target, storage = content["status"]["snapshotHandle"], self._storage
        if call.base and call.base not in storage.sources:
            context.abort(StatusCode.NOT_FOUND, "the base snapshot does not exist")
        if call.base and storage.sources[call.base] != storage.sources[target]:
            context.abort(StatusCode.INVALID_ARGUMENT, "the snapshots are of different volumes")
        unit = 64 << 10 if self.kind == FIXED else 4096
        # As ceph-csi did until 2026, it leaves out what a clone has inherited.
        base = call.base or storage.origins.get(storage.sources[target])
        before = storage.read(base) if base in storage.images else b""
        spans = differences(before, storage.read(target), unit)
        if self.kind == FIXED:
            spans = [(at, at + unit) for start, end in spans for at in range(start, end, unit)]
        ranges = [(start, end - start) for start, end in spans if end > call.start]
        for count, first in enumerate(range(0, len(ranges), 2)):
            if count == self.cut_after:
                context.abort(StatusCode.DEADLINE_EXCEEDED, "the stream has lasted too long")
            yield encode_reply(self.kind, storage.sizes[target], ranges[first : first + 2])

    def _authorize(self, call, context):
        asked = {"token": call.token, "audiences": [AUDIENCE]}
        review = self._api.create("TokenReview", "", spec=asked)["status"]
        if not review.get("authenticated") or AUDIENCE not in review.get("audiences", ()):
            context.abort(StatusCode.UNAUTHENTICATED, "unauthenticated user")
        right = {"verb": "get", "group": "snapshot.storage.k8s.io", "resource": "volumesnapshots"}
        asked = {
            "user": review["user"]["username"],
            "groups": review["user"]["groups"],
            "resourceAttributes": right | {"namespace": call.namespace},
        }
        if not self._api.create("SubjectAccessReview", "", spec=asked)["status"]["allowed"]:
            context.abort(StatusCode.PERMISSION_DENIED, "the user may not get VolumeSnapshots")
