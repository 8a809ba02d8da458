"""A completed snapshot as a volume. No block is used before its checksum is verified."""

import base64
import bisect
import contextlib
import functools
import hashlib
import threading
from array import array
from collections.abc import Callable, Iterator
from concurrent.futures import Future

from blockhaul.runtime.buffers import GIB, fill_zeros
from blockhaul.runtime.errors import VolumeError
from blockhaul.runtime.lru import Lru
from blockhaul.runtime.pool import Threads
from blockhaul.volumes.base import Extent, Volume
from blockhaul.volumes.ebs.client import BLOCK, IN_FLIGHT, Caller, Reply, having
from blockhaul.volumes.ebs.listing import RENEWALS, Entries, Listing
from blockhaul.volumes.ebs.refusals import PassingError, RefusedError
from blockhaul.volumes.ebs.spelling import SNAPSHOT_ID
from blockhaul.volumes.source import UntrackedError

MAX_CHANGED_RUNS = 4_000_000
_KEPT_BLOCKS = 32


def size_by_listing(caller: Caller, snapshot_id: str) -> int:
    action = "ebs:ListSnapshotBlocks"
    reply = caller.call(action, snapshot_id, SnapshotId=snapshot_id, MaxResults=100)
    _check_geometry(reply, snapshot_id, None)
    return int(reply["VolumeSize"]) * GIB


class _Changes:
    """The runs of blocks that differ from a base. Their listing also has their tokens."""

    def __init__(self, listing: Listing, block_count: int) -> None:
        self.listing = listing
        self._starts, self._ends = array("I"), array("I")
        for run in listing.runs(0, block_count):
            if self._ends and self._ends[-1] == run.start:
                self._ends[-1] = run.stop
                continue
            if len(self._starts) == MAX_CHANGED_RUNS:
                raise UntrackedError(f"it has changed in more than {MAX_CHANGED_RUNS} places")
            self._starts.append(run.start)
            self._ends.append(run.stop)

    def extents(self) -> Iterator[Extent]:
        for start, end in zip(self._starts, self._ends, strict=True):
            yield Extent(start * BLOCK, (end - start) * BLOCK)

    def cover(self, start: int, end: int) -> bool:
        position = bisect.bisect_right(self._starts, start)
        return position > 0 and end <= self._ends[position - 1]


class SnapshotVolume(Volume):
    holes_are_certain = True

    def __init__(
        self,
        caller: Caller,
        snapshot_id: str,
        size: int,
        data_size: int | None = None,
        prepare: Callable[[], None] = lambda: None,
    ) -> None:
        """`prepare` runs before the first request, and returns once the snapshot can be read."""
        self.size = size
        self.token = f"ebs:{caller.region}:{snapshot_id}"
        self._caller = caller
        self._id = snapshot_id
        self._data_size = min(data_size or size, size)
        self._prepare = functools.cache(prepare)
        self._turn = threading.RLock()  # to list
        self._written = Listing(self._list_written, self._turn)
        self._changes: _Changes | None = None
        self._threads = Threads(IN_FLIGHT, "ebs")
        self._lock = threading.Lock()
        self._partly_read: Lru[int, Future[bytes | None]] = Lru(_KEPT_BLOCKS)

    def close(self) -> None:
        self._caller.close()
        self._threads.close(drop_waiting=True)

    def data_size(self) -> int:
        return self._data_size

    def extents(self, offset: int, length: int) -> Iterator[Extent]:
        blocks, changes = _blocks_of(offset, length), self._changes
        if blocks and changes and changes.cover(blocks.start, blocks.stop):
            yield Extent(offset, length)
            return
        for run in self._written.runs(blocks.start, blocks.stop):
            start = max(run.start * BLOCK, offset)
            yield Extent(start, min(run.stop * BLOCK, offset + length) - start)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        parts = []
        for index in _blocks_of(offset, len(buffer)):
            skipped = max(0, offset - index * BLOCK)
            part = buffer[index * BLOCK + skipped - offset :][: BLOCK - skipped]
            parts.append((part, skipped, self._start_fetch(index, keep=len(part) < BLOCK)))
        for part, skipped, fetch in parts:
            if data := fetch.result():
                part[:] = memoryview(data)[skipped : skipped + len(part)]
            else:
                fill_zeros(part)

    def changes_since(self, token: str) -> Iterator[Extent]:
        """A snapshot never changes and its id is never reused, so the id proves the state."""
        if token == self.token:
            return iter(())
        place, _, base = token.rpartition(":")
        if not (place.startswith("ebs:") and SNAPSHOT_ID.fullmatch(base)):
            raise UntrackedError("the parent was not made from an EBS snapshot")
        if place != f"ebs:{self._caller.region}":
            raise UntrackedError(f"the parent was made from {base} in another region")
        listing = Listing(functools.partial(self._list_changed, base), self._turn)
        try:
            self._changes = changes = _Changes(listing, self.size // BLOCK)
        except RefusedError as error:
            if error.reason == "UNRELATED_SNAPSHOTS":
                problem = f"is not of the same lineage as {self._id}"
            elif error.is_missing:
                problem = "has been deleted, or is no longer shared"
            else:
                problem = f"cannot be compared by ebs:ListChangedBlocks ({error.cause})"
            raise UntrackedError(f"the parent's EBS snapshot {base} {problem}") from error
        return changes.extents()

    def _start_fetch(self, index: int, *, keep: bool) -> Future[bytes | None]:
        """A block of which a part is read is kept, since each fetch of it is paid for."""
        with self._lock:
            fetch = self._partly_read.get(index)
            if fetch is None or (fetch.done() and fetch.exception()):
                fetch = self._threads.submit(self._fetch, index)
                if keep:
                    self._partly_read.put(index, fetch)
            return fetch

    def _fetch(self, index: int) -> bytes | None:
        """None for a block that was never written."""
        renewals = 0
        while True:
            with self._token_for(index, alone=renewals >= 2) as (listing, token):
                try:
                    return self._get(index, token)
                except RefusedError as error:
                    if error.reason != "INVALID_BLOCK_TOKEN" or renewals == RENEWALS:
                        raise
            listing.forget(index, token)
            renewals += 1

    @contextlib.contextmanager
    def _token_for(self, index: int, *, alone: bool) -> Iterator[tuple[Listing, str | None]]:
        """Any listing may void earlier tokens. If `alone`, this one is new, and none follows it."""
        if alone:
            with self._turn:
                self._written.forget(index)
                yield self._written, self._written.token(index)
        else:
            yield self._find(index)

    def _find(self, index: int) -> tuple[Listing, str | None]:
        if (changes := self._changes) and changes.cover(index, index + 1):
            try:
                # With no token the block should be gone. The other listing can prove that.
                if token := changes.listing.token(index):
                    return changes.listing, token
            except RefusedError:  # the base was deleted meanwhile
                self._changes = None
        return self._written, self._written.token(index)

    def _get(self, index: int, token: str | None) -> bytes | None:
        def verify(reply: Reply) -> None:
            with contextlib.closing(reply["BlockData"]) as body:
                reply["BlockData"] = data = body.read()
            checksum = base64.b64encode(hashlib.sha256(data).digest()).decode()
            if len(data) != BLOCK or reply.get("Checksum") != checksum:
                raise PassingError(f"block {index} of {self._id} does not match its checksum")

        if token is None:
            return None
        where: Reply = {"SnapshotId": self._id, "BlockIndex": index, "BlockToken": token}
        reply = self._caller.call("ebs:GetSnapshotBlock", self._id, finish=verify, **where)
        return bytes(reply["BlockData"])

    def _list_written(self, paging: Reply) -> tuple[Entries, str | None]:
        self._prepare()
        reply = self._caller.call(
            "ebs:ListSnapshotBlocks",
            self._id,
            finish=having("Blocks", "BlockIndex"),
            SnapshotId=self._id,
            **paging,
        )
        _check_geometry(reply, self._id, self.size)
        entries = [(each["BlockIndex"], each.get("BlockToken")) for each in reply.get("Blocks", ())]
        if not all(token for _, token in entries):
            raise VolumeError(f"EBS listed a block of {self._id} with no token; try again later")
        return entries, reply.get("NextToken")

    def _list_changed(self, base: str, paging: Reply) -> tuple[Entries, str | None]:
        self._prepare()
        pair: Reply = {"FirstSnapshotId": base, "SecondSnapshotId": self._id}
        reply = self._caller.call(
            "ebs:ListChangedBlocks",
            self._id,
            finish=having("ChangedBlocks", "BlockIndex"),
            **pair,
            **paging,
        )
        _check_geometry(reply, self._id, None)
        blocks = reply.get("ChangedBlocks", ())
        entries = [(each["BlockIndex"], each.get("SecondBlockToken")) for each in blocks]
        return entries, reply.get("NextToken")


def _blocks_of(offset: int, length: int) -> range:
    return range(offset // BLOCK, -(-(offset + length) // BLOCK)) if length else range(0)


def _check_geometry(reply: Reply, snapshot_id: str, size: int | None) -> None:
    """This also keeps a reply that is no listing at all from passing for an empty one."""
    block_size, gibibytes = reply.get("BlockSize"), reply.get("VolumeSize")
    if block_size != BLOCK or not gibibytes or gibibytes < 0 or size not in (None, gibibytes * GIB):
        raise VolumeError(
            f"the listing of {snapshot_id} has blocks of {block_size} bytes and a volume of "
            f"{gibibytes} GiB, which cannot be right; check that the endpoint is that of EBS"
        )
