"""Noticing that an unfinished target was changed between two exports, by samples of it."""

from itertools import islice

from blake3 import blake3

from blockhaul.export.grains import Grains
from blockhaul.runtime.buffers import KIB
from blockhaul.volumes.base import Volume

_SAMPLE = 64 * KIB
_SPREAD = 128
_GAPS = 16


def seal_of(target: Volume, grains: Grains, size: int) -> bytes:
    """Any other restore would fill the place where the copy stopped, so that is among them."""
    gaps = (extent.offset for extent, is_set in grains.runs(0, size) if not is_set)
    spread = (size * step // _SPREAD for step in range(_SPREAD))
    digest, buffer = blake3(), memoryview(bytearray(_SAMPLE))
    for number in sorted({at // _SAMPLE for at in (*islice(gaps, _GAPS), *spread, size - 1)}):
        sample = buffer[: size - number * _SAMPLE]
        target.read_into(sample, number * _SAMPLE)
        digest.update(sample)
    return digest.hexdigest().encode()
