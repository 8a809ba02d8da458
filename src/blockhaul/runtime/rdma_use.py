"""Which of a job's bytes went by RDMA, from its counts: `rdma DIRECTION TRANSPORT`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class RdmaUse:
    """The rest of what a job moved to or from an S3 store went over HTTP."""

    transports: tuple[str, ...] = ()
    bytes_uploaded: int = 0
    bytes_downloaded: int = 0
    fallbacks: int = 0
    """Transfers that failed by RDMA, and were made again over HTTP."""

    @classmethod
    def of(cls, counts: Mapping[str, int]) -> Self:
        moved = list(moved_by_rdma(counts))
        return cls(
            tuple(sorted({transport for _, transport, _ in moved})),
            sum(size for direction, _, size in moved if direction == "uploaded"),
            sum(size for direction, _, size in moved if direction == "downloaded"),
            counts.get("rdma_fallbacks", 0),
        )


def moved_by_rdma(counts: Mapping[str, int]) -> Iterator[tuple[str, str, int]]:
    """Each direction and transport, with its bytes."""
    for name, size in list(counts.items()):
        if name.startswith("rdma "):
            _, direction, transport = name.split()
            yield direction, transport, size
