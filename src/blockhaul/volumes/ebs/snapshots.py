"""What EC2 knows of snapshots and the direct APIs do not: their volume, state and encryption."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

from blockhaul.runtime.backoff import pauses
from blockhaul.runtime.buffers import GIB
from blockhaul.runtime.errors import VolumeError
from blockhaul.volumes.ebs.client import Caller, Reply, having
from blockhaul.volumes.ebs.refusals import RefusedError
from blockhaul.volumes.ebs.spelling import is_volume_id

DESCRIBE = "ec2:DescribeSnapshots"

# In seconds.
FIRST_POLL = 1.0
LONGEST_POLL = 15.0
PENDING_PATIENCE = 24 * 3600.0
APPEARANCE_PATIENCE = 180.0  # a snapshot that was just started may be reported missing
_WHOLE = having("Snapshots", "SnapshotId", "VolumeSize", "StartTime", "State")


@dataclass(frozen=True)
class Described:
    id: str
    volume_id: str | None  # None for a copy, an import or a restore
    size: int
    data_size: int | None
    started: datetime
    state: str
    state_message: str
    is_archived: bool
    is_on_outpost: bool
    may_be_encrypted: bool

    def check_usable(self) -> None:
        """It can be read, now or once it is no longer pending."""
        if self.is_archived:
            problem = "is archived; bring it back with `aws ec2 restore-snapshot-tier`"
        elif self.is_on_outpost:
            problem = "is on an Outpost, out of the direct APIs' reach; take one in the region"
        elif self.state in ("recoverable", "recovering"):
            problem = "is in the Recycle Bin; restore it from there, and wait until that ends"
        elif self.state not in ("completed", "pending"):
            problem = f"has failed ({self.state_message or self.state}); delete it and make another"
        else:
            return
        raise VolumeError(f"EBS snapshot {self.id} {problem}")


def until_it_appears(error: RefusedError) -> float:
    return APPEARANCE_PATIENCE if error.is_missing else 0


def describe(caller: Caller, snapshot_id: str, *, is_new: bool = False) -> Described:
    patience = until_it_appears if is_new else lambda error: 0
    reply = caller.call(
        DESCRIBE, snapshot_id, finish=_WHOLE, patience=patience, SnapshotIds=[snapshot_id]
    )
    for snapshot in _parse(reply):
        if snapshot.id == snapshot_id:
            return snapshot
    raise VolumeError(f"EC2 does not list {snapshot_id}; check its id and the region")


def newest_of(caller: Caller, volume_id: str) -> Described | None:
    """In any state: to take an older one in place of a failed one would hide the failure."""

    def snapshots() -> Iterator[Described]:
        query: Reply = {
            "OwnerIds": ["self"],
            "Filters": [{"Name": "volume-id", "Values": [volume_id]}],
            "MaxResults": 1000,
        }
        while True:
            reply = caller.call(DESCRIBE, volume_id, finish=_WHOLE, **query)
            yield from (each for each in _parse(reply) if each.volume_id == volume_id)
            if not reply.get("NextToken"):
                return
            query["NextToken"] = reply["NextToken"]

    return max(snapshots(), key=lambda snapshot: snapshot.started, default=None)


def check_may_describe(caller: Caller, subject: str) -> None:
    try:
        caller.call(DESCRIBE, subject, DryRun=True, OwnerIds=["self"], MaxResults=5)
    except RefusedError as error:
        if error.code != "DryRunOperation":
            raise


def wait_until_completed(caller: Caller, snapshot_id: str) -> None:
    deadline, pause = time.monotonic() + PENDING_PATIENCE, pauses(FIRST_POLL, LONGEST_POLL)
    while (snapshot := describe(caller, snapshot_id, is_new=True)).state == "pending":
        if time.monotonic() >= deadline:
            raise VolumeError(
                f"EBS snapshot {snapshot_id} is still pending after "
                f"{PENDING_PATIENCE / 3600:.0f} h; watch it with `aws ec2 describe-snapshots`"
            )
        caller.sleep(next(pause))
    snapshot.check_usable()


def _parse(reply: Reply) -> Iterator[Described]:
    for item in reply.get("Snapshots", ()):
        yield Described(
            id=item["SnapshotId"],
            volume_id=item["VolumeId"] if is_volume_id(item.get("VolumeId", "")) else None,
            size=item["VolumeSize"] * GIB,
            data_size=item.get("FullSnapshotSizeInBytes"),
            started=item["StartTime"],
            state=item["State"],
            state_message=item.get("StateMessage", ""),
            is_archived=item.get("StorageTier") == "archive",
            is_on_outpost=bool(item.get("OutpostArn")),
            may_be_encrypted=item.get("Encrypted", True),
        )
