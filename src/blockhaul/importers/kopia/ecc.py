"""Takes Kopia's error correction off an item. Nothing is mended: the cipher finds any damage.

An item is all its parity shards and then its data shards, each after a CRC. The data opens with
its own length. How many shards there are, and how large, follows from the stored size.
"""

from blockhaul.importers.kopia.parsing import unsupported

_CRC_SIZE = 4
_LENGTH_SIZE = 4
_SMALL_DATA, _SMALL_PARITY = 6, 2
_LARGEST_SHARD = {1: 1024, 2: 512, 3: 256, 4: 128, 5: 128, 6: 128}  # by overhead, else 64


def _divide_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


class Ecc:
    def __init__(self, algorithm: str, percent: int) -> None:
        if algorithm != "REED-SOLOMON-CRC32" or percent > 1000:
            raise unsupported(f"error correction {algorithm!r} at {percent}%")
        self._slot = _CRC_SIZE + (shard := _LARGEST_SHARD.get(percent, 64))
        spare = percent - 100 * _CRC_SIZE / shard
        self._data, self._parity = 128, min(int(128 * spare / 100), 128)
        if self._parity < 2:
            self._data, self._parity = min(max(int(200 / spare), 128), 254), 2
        small_shard = _divide_up(2 * _CRC_SIZE * (self._data + self._parity), _SMALL_DATA)
        self._largest_small = (_SMALL_DATA + _SMALL_PARITY) * (_CRC_SIZE + small_shard)

    def strip(self, stored: memoryview) -> memoryview:
        size = len(stored)
        is_small = size <= self._largest_small
        data, parity = (_SMALL_DATA, _SMALL_PARITY) if is_small else (self._data, self._parity)
        slot = max(_divide_up(size, data + parity), _CRC_SIZE + 1)
        if not is_small:
            slot = min(slot, self._slot)
        start = _divide_up(size, (data + parity) * slot) * parity * slot
        joined = bytearray()
        for at in range(start, size, slot):
            joined += stored[at + _CRC_SIZE : at + slot]
        length = int.from_bytes(joined[:_LENGTH_SIZE])
        return memoryview(joined)[_LENGTH_SIZE : _LENGTH_SIZE + length]
