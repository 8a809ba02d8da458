"""A pending snapshot as a volume that is written once, in any order, and cannot be read."""

import base64
import hashlib
import threading
from collections.abc import Iterator

from blockhaul.runtime.errors import VolumeError
from blockhaul.runtime.job import Job
from blockhaul.runtime.pool import Pool
from blockhaul.volumes.base import WritableVolume
from blockhaul.volumes.ebs.client import BLOCK, IN_FLIGHT, Caller
from blockhaul.volumes.ebs.ledger import Ledger
from blockhaul.volumes.ebs.refusals import RefusedError
from blockhaul.volumes.ebs.snapshots import until_it_appears

REJECTION_PATIENCE = 30.0  # seconds; a block that is cut short or damaged on its way is "invalid"


class SnapshotWriter(WritableVolume):
    """A put that fails stops the job, whose pool then reports it."""

    def __init__(
        self, caller: Caller, snapshot_id: str, size: int, job: Job, pool: Pool, ledger: Ledger
    ) -> None:
        self.size = size
        self._caller = caller
        self._id = snapshot_id
        self._job = job
        self._pool = pool
        self._ledger = ledger
        self._in_flight = 0
        self._landed = threading.Condition()

    def read_into(self, buffer: memoryview, offset: int) -> None:
        raise VolumeError(f"EBS snapshot {self._id} is pending; read it once it is completed")

    def write(self, data: memoryview, offset: int) -> None:
        while data:
            index, start = divmod(offset, BLOCK)
            part, data = data[: BLOCK - start], data[BLOCK - start :]
            offset += len(part)
            if block := part if len(part) == BLOCK else self._ledger.add_part(index, start, part):
                self._add(index, bytes(block))

    def zero(self, offset: int, length: int) -> None:
        zeros = memoryview(bytes(BLOCK))
        for start in range(offset, offset + length, BLOCK):
            self.write(zeros[: offset + length - start], start)

    def flush(self) -> None:
        with self._landed:
            self._landed.wait_for(lambda: not self._in_flight)
        self._job.check()

    def finish(self, *, write_zeros: bool) -> tuple[int, str]:
        """Put all that is left. Returns the number of blocks, and their aggregate checksum."""
        for index, block in self._ledger.take_incomplete():
            self._add(index, bytes(block))
        if next(self._ledger.digests(), None) is None:
            self._add(0, bytes(BLOCK))  # AWS does not say whether a snapshot may have no block
        count, aggregate = 0, hashlib.sha256()
        for digest in self._fill_gaps() if write_zeros else (d for _, d in self._ledger.digests()):
            aggregate.update(digest)
            count += 1
        self.flush()
        return count, base64.b64encode(aggregate.digest()).decode()

    def _fill_gaps(self) -> Iterator[bytes]:
        """Yields every block's digest, in order."""
        zeros, count = bytes(BLOCK), self.size // BLOCK
        zeros_digest = hashlib.sha256(zeros).digest()
        self._job.begin("zeros", (count - sum(1 for _ in self._ledger.digests())) * BLOCK)
        written = self._ledger.digests()
        following = next(written, None)
        for index in range(count):
            if following and following[0] == index:
                yield following[1]
                following = next(written, None)
                continue
            self._send(index, zeros, zeros_digest)
            self._job.count(zeroed=BLOCK)
            self._job.advance(BLOCK)
            yield zeros_digest

    def _add(self, index: int, block: bytes) -> None:
        digest = hashlib.sha256(block).digest()
        self._ledger.add_digest(index, digest)
        self._send(index, block, digest)

    def _send(self, index: int, block: bytes, digest: bytes) -> None:
        def land(_: object) -> None:
            with self._landed:
                self._in_flight -= 1
                self._landed.notify_all()

        with self._landed:
            self._landed.wait_for(lambda: self._in_flight < IN_FLIGHT)
            self._job.check()
            put = self._pool.submit(self._put, index, block, digest)
            self._in_flight += 1
        put.add_done_callback(land)  # by then, a failure has stopped the job

    def _put(self, index: int, block: bytes, digest: bytes) -> None:
        self._caller.call(
            "ebs:PutSnapshotBlock",
            self._id,
            patience=_patience,
            SnapshotId=self._id,
            BlockIndex=index,
            BlockData=block,
            DataLength=BLOCK,
            Checksum=base64.b64encode(digest).decode(),
            ChecksumAlgorithm="SHA256",
        )


def _patience(error: RefusedError) -> float:
    return REJECTION_PATIENCE if error.code == "ValidationException" else until_it_appears(error)
