"""What a server serves. Every method is safe to call from many threads and connections."""

from abc import abstractmethod
from uuid import UUID

from blockhaul.volumes.base import WritableVolume


class Disk(WritableVolume):
    """A volume with what the protocols ask of one. Ranges may have any alignment.

    A write is seen by every read that starts after it returns, and `flush` covers the writes of
    all connections. A failure is a BlockhaulError or an OSError, and ends only that request.
    """

    read_only: bool
    """If so, a server refuses every change itself."""

    identity: UUID
    """The same whenever the same source is served with the same overlay or target."""

    @abstractmethod
    def compare_and_write(self, expected: memoryview, data: memoryview, offset: int) -> bool:
        """Write `data` if the range holds `expected`, with no other change in between."""

    def read_at_once(self, buffer: memoryview, offset: int) -> bool:
        """Read, unless that would wait for storage or for another request."""
        if read := self.instant_reader(offset, len(buffer)):
            read(buffer, offset)
        return read is not None

    def write_at_once(self, data: memoryview, offset: int) -> bool:
        """Write, unless that would wait for storage or for another request."""
        if is_in_memory := self.instant_reader(offset, len(data)) is not None:
            self.write(data, offset)
        return is_in_memory
