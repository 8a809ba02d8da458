"""Cutting files by content, so that an insertion changes only the chunks around it."""

from pyfastcdc import FastCDC

from blockhaul.repository.keyring import Keyring
from blockhaul.runtime.buffers import KIB, MIB

LEAST_CHUNK, USUAL_CHUNK, MOST_CHUNK = 64 * KIB, 256 * KIB, MIB


def seed_of(keyring: Keyring) -> int:
    return int.from_bytes(keyring.hash_key("chunker")[:8]) >> 1


class Chunker:
    """For one thread."""

    def __init__(self, seed: int) -> None:
        self._cutter = FastCDC(USUAL_CHUNK, min_size=LEAST_CHUNK, max_size=MOST_CHUNK, seed=seed)

    def sizes(self, data: memoryview) -> list[int]:
        """Unless the file or its data ends there too, the last is to be cut again with more."""
        if len(data) <= LEAST_CHUNK:
            return [len(data)] if data else []
        return [chunk.length for chunk in self._cutter.cut_buf(data)]
