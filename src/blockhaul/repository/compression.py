"""Compression that costs next to nothing on data that will not compress."""

import functools
import struct
import threading
from itertools import pairwise
from typing import Literal

import zstandard

from blockhaul.repository.blobs import RAW, ZSTD
from blockhaul.repository.config import MAX_BLOCK_SIZE
from blockhaul.runtime.buffers import KIB, Bytes
from blockhaul.runtime.errors import UsageError

Level = Literal["off"] | int
Compression = Literal["auto"] | Level

AUTO_LEVEL = 1
MIN_LEVEL, MAX_LEVEL = -7, 19

_LARGE_BLOCK = 256 * KIB
_MOST_TABLE_LOG = 19

_SLICES = 16
_SLICE_SIZE = 256
_FAILURES_TO_SAMPLE_SMALL = 8
_FULL_TRY_EVERY = 32  # a sample cannot see repeats that lie far apart


def check_compression(setting: Compression) -> None:
    is_level = type(setting) is int and MIN_LEVEL <= setting <= MAX_LEVEL and setting != 0
    if not is_level and setting not in ("auto", "off"):
        raise UsageError(
            f"compression must be auto, off, or a zstd level from {MIN_LEVEL} to {MAX_LEVEL} "
            f"other than 0, not {setting!r}"
        )


def starting_level(setting: Compression) -> Level:
    return AUTO_LEVEL if setting == "auto" else setting


class Compressor(threading.local):
    """After a blob that did not shrink, it tries a sample of the next first. State is by thread."""

    def __init__(self, setting: Compression = "auto") -> None:
        self._default = starting_level(setting)
        self._made_for = AUTO_LEVEL, False
        self._zstd = self._sampler = zstandard.ZstdCompressor(AUTO_LEVEL)
        self._failures = 0

    def compress(self, plain: Bytes, level: Level | None = None) -> tuple[bytes, Bytes]:
        """The codec and the payload."""
        level = level or self._default
        if level == "off":
            return RAW, plain
        if self._failures and not self._may_shrink(plain, level):
            self._failures += 1
            return RAW, plain
        packed = self._context(level, len(plain)).compress(plain)
        if _pays(len(packed), len(plain)):
            self._failures = 0
            return ZSTD, packed
        self._failures += 1
        return RAW, plain

    def _context(self, level: int, size: int) -> zstandard.ZstdCompressor:
        if level == AUTO_LEVEL:
            return self._sampler
        wanted = level, size > _LARGE_BLOCK
        if wanted != self._made_for:
            self._made_for, self._zstd = wanted, _context_within_memory(*wanted)
        return self._zstd

    def _may_shrink(self, plain: Bytes, level: int) -> bool:
        if self._failures % _FULL_TRY_EVERY:
            return self._looks_compressible(plain)
        return level <= AUTO_LEVEL or _pays(len(self._sampler.compress(plain)), len(plain))

    def _looks_compressible(self, plain: Bytes) -> bool:
        stride = len(plain) // _SLICES
        if stride >= 4 * _SLICE_SIZE:
            sample: Bytes = b"".join(_slices(stride).unpack_from(plain))
        elif stride >= _SLICE_SIZE and self._failures >= _FAILURES_TO_SAMPLE_SMALL:
            sample = plain[len(plain) // 2 :][: 2 * _SLICE_SIZE]
        else:
            return True
        return _pays(len(self._sampler.compress(sample)), len(sample))


def _context_within_memory(level: int, is_large: bool) -> zstandard.ZstdCompressor:
    """zstd sizes its tables by the input, up to 48 MiB. These never pass 4 MiB."""
    if not is_large:
        return zstandard.ZstdCompressor(level)
    usual = zstandard.ZstdCompressionParameters.from_level(level, source_size=MAX_BLOCK_SIZE)
    logs = {name: min(getattr(usual, name), _MOST_TABLE_LOG) for name in ("hash_log", "chain_log")}
    capped = zstandard.ZstdCompressionParameters.from_level(
        level, source_size=MAX_BLOCK_SIZE, **logs
    )
    return zstandard.ZstdCompressor(compression_params=capped)


@functools.lru_cache(16)
def _slices(stride: int) -> struct.Struct:
    """The slices drift through a page, to meet the zeros that pad small files."""
    starts = [n * stride + n * _SLICE_SIZE % (stride - _SLICE_SIZE) for n in range(_SLICES)]
    gaps = [later - start - _SLICE_SIZE for start, later in pairwise(starts)]
    return struct.Struct("".join(f"{gap}x{_SLICE_SIZE}s" for gap in [0, *gaps]))


def _pays(packed: int, plain: int) -> bool:
    return packed < plain - plain // 64
