"""Orders for the mover's tests, and a SnapshotMetadata service that follows a script."""

import base64
import random
from datetime import UTC, datetime

import trustme

from blockhaul.kubernetes import orders
from tests.support.kube.metadata import serve

KIB, MIB = 1 << 10, 1 << 20
UNTRACKED = orders.Untracked(reason="the driver does not track changes")


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def source_volume(path, **fields):
    usual = {"member": "disk", "mode": "Block", "claim_uid": "uid", "driver": "driver"}
    usual |= {"snapshot": "snapshot", "handle": "first", "tracker": UNTRACKED}
    return orders.SourceVolume(path=str(path), **usual | fields)


def back_up(*volumes, **fields):
    usual = {"name": "apps/disk", "tags": [], "time": datetime.now(UTC), "attachments": {}}
    return orders.BackUp(volumes=list(volumes), **usual | fields)


class ScriptedService:
    def __init__(self, stack):
        authority = trustme.CA()
        self.calls = []
        self.answer = None
        self.tracker = orders.MetadataService(
            address=stack.enter_context(serve(authority.issue_cert("127.0.0.1"), self._answer)),
            audience="audience",
            ca_cert=base64.b64encode(authority.cert_pem.bytes()).decode(),
        )

    def _answer(self, call, context):
        self.calls.append(call)
        yield from self.answer(call, context)
