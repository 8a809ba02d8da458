"""Restoring into a new snapshot. It is completed only if every block of it has been accepted."""

import contextlib
import uuid
from collections.abc import Iterator

from blockhaul.runtime.buffers import GIB
from blockhaul.runtime.errors import VolumeError
from blockhaul.runtime.job import Job
from blockhaul.runtime.pool import Pool
from blockhaul.volumes.backend import Target, TargetRules
from blockhaul.volumes.ebs.client import BLOCK, IN_FLIGHT, Aws, Caller, Reply
from blockhaul.volumes.ebs.ledger import Ledger
from blockhaul.volumes.ebs.refusals import RefusedError
from blockhaul.volumes.ebs.snapshots import (
    check_may_describe,
    describe,
    until_it_appears,
    wait_until_completed,
)
from blockhaul.volumes.ebs.spelling import NewSnapshot, parse_target
from blockhaul.volumes.ebs.writer import SnapshotWriter

_MAX_GIB = 65536
_IDLE_MINUTES = 60  # with no put, after which EBS cancels a snapshot
_SUBJECT = "a new snapshot"


@contextlib.contextmanager
def open_target(locator: str, size: int, rules: TargetRules, job: Job) -> Iterator[Target]:
    options = parse_target(locator)
    gibibytes = max(1, -(-size // GIB))
    if gibibytes > _MAX_GIB:
        raise VolumeError(
            f"an EBS snapshot holds at most 64 TiB and the volume has {size} bytes; "
            "choose another target"
        )
    with contextlib.closing(Caller(Aws(), job.sleep, job.warn)) as caller:
        check_may_describe(caller, _SUBJECT)  # or else its completion could not be seen
        if padding := gibibytes * GIB - size:
            job.warn(
                f"an EBS snapshot's size is whole GiB, so {padding} bytes of zeros follow the "
                f"volume, to make {gibibytes} GiB"
            )
        if rules.dry_run:
            yield Target(None, is_new=True)
            return
        started = _start(caller, gibibytes, options)
        snapshot_id = started["SnapshotId"]
        abandoned = (
            f"EBS snapshot {snapshot_id} was not completed, and cannot be used. EBS cancels it in "
            f"{_IDLE_MINUTES} minutes; delete it then"
        )
        with (
            _warning_on_failure(job, abandoned),
            contextlib.closing(Ledger()) as ledger,
            Pool(job, IN_FLIGHT, "ebs") as pool,
        ):
            if started.get("BlockSize") != BLOCK:
                raise VolumeError(
                    f"{snapshot_id} takes blocks of {started.get('BlockSize')} bytes, not {BLOCK}; "
                    "check that the endpoint is that of EBS"
                )
            writer = SnapshotWriter(caller, snapshot_id, gibibytes * GIB, job, pool, ledger)
            target = Target(writer, is_new=True)
            yield target
            # What an encrypted snapshot lacks is read as noise, and an account may encrypt all.
            write_zeros = (
                options.write_zeros
                or options.encrypted
                or bool(started.get("KmsKeyArn"))
                or describe(caller, snapshot_id, is_new=True).may_be_encrypted
            )
            count, checksum = writer.finish(write_zeros=write_zeros)
        unconfirmed = (
            f"all of EBS snapshot {snapshot_id} was written, but it was not seen to complete; "
            "use it only if `aws ec2 describe-snapshots` says that it has"
        )
        with _warning_on_failure(job, unconfirmed):
            _complete(caller, snapshot_id, count, checksum)
        target.created = f"ebs:{snapshot_id}"


def _start(caller: Caller, gibibytes: int, options: NewSnapshot) -> Reply:
    wishes = {
        "Description": options.description,
        "Encrypted": options.encrypted,
        "KmsKeyArn": options.kms_key,
        "Tags": [{"Key": key, "Value": value} for key, value in options.tags.items()],
    }
    given: Reply = {name: value for name, value in wishes.items() if value}
    token = str(uuid.uuid4())  # so that a repeated request starts no second snapshot
    started = caller.call(
        "ebs:StartSnapshot",
        _SUBJECT,
        VolumeSize=gibibytes,
        ClientToken=token,
        Timeout=_IDLE_MINUTES,
        **given,
    )
    if not started.get("SnapshotId"):
        raise VolumeError("ebs:StartSnapshot gave no id; check that the endpoint is that of EBS")
    return started


def _complete(caller: Caller, snapshot_id: str, count: int, checksum: str) -> None:
    try:
        caller.call(
            "ebs:CompleteSnapshot",
            snapshot_id,
            patience=until_it_appears,
            SnapshotId=snapshot_id,
            ChangedBlocksCount=count,
            Checksum=checksum,
            ChecksumAlgorithm="SHA256",
            ChecksumAggregationMethod="LINEAR",
        )
    except RefusedError as error:
        # If the reply to an attempt that worked was lost, the snapshot's state will show it.
        if not (error.was_repeated and error.code == "ValidationException"):
            raise
    wait_until_completed(caller, snapshot_id)


@contextlib.contextmanager
def _warning_on_failure(job: Job, message: str) -> Iterator[None]:
    try:
        yield
    except BaseException:
        job.warn(message)
        raise
