"""Kopia's indexes, compressors, hashes and error correction, each alone."""

import json
import random
import struct

import pytest

from blockhaul.importers.base import UnsupportedError
from blockhaul.importers.kopia.compression import decompress_as
from blockhaul.importers.kopia.ecc import Ecc
from blockhaul.importers.kopia.index import Entry, Index
from blockhaul.importers.kopia.index_blobs import choose_by_epoch, choose_legacy
from blockhaul.importers.kopia.keys import Keys
from blockhaul.importers.kopia.s2 import decode_block
from blockhaul.runtime.errors import DamageError
from tests.importers.kopia_writer import AES, COMPRESSORS, SHARDS, add_parity

HASH = "ab" * 16
# Literals, a copy with each width of distance, and repeats with each width of length.
S2_BLOCK = (
    b"\xe6\x82\x04\x04ab\x01\x02\x0e\x02\x00\x0f\x02\x00\x00\x00"
    b"\x09\x00\x15\x00\x02\x19\x00\x00\x00\x1d\x00\x40\x00\x00"
)


@pytest.mark.parametrize(
    ("name", "key", "data", "start"),
    [  # RFC 4231, and the test vectors of BLAKE2 and BLAKE3
        ("HMAC-SHA224", b"\x0b" * 20, b"Hi There", "896fb1128abbdf196832107cd49df33f"),
        ("HMAC-SHA256-128", b"\x0b" * 20, b"Hi There", "b0344c61d8db38535ca8afceaf0bf12b"),
        ("BLAKE2S-256", bytes(range(32)), b"", "48a8997da407876b3d79c0d92325ad3b"),
        (
            "BLAKE3-256",
            b"whats the Elvish word for friend",
            b"",
            "92b2b75604ed3c761f9d6f62392c8a92",
        ),
    ],
)
def test_hashes_match_published_vectors(name, key, data, start):
    assert Keys(name, key, AES, b"k", None).hash(data).hex().startswith(start)


def test_s2_decodes_every_kind_of_copy():
    assert decode_block(S2_BLOCK) == b"ab" * ((14 + 6 + 10 + 260 + 65604) // 2)


@pytest.mark.parametrize("compressor", COMPRESSORS)
def test_no_stream_grows_past_its_limit(compressor):
    stream = COMPRESSORS[compressor](bytes(100_000))
    assert decompress_as(compressor, stream, 100_000, "it") == bytes(100_000)
    with pytest.raises(DamageError, match="larger"):
        decompress_as(compressor, stream, 99_999, "it")


def test_an_unknown_compressor_is_named():
    with pytest.raises(UnsupportedError, match="0x1600"):
        decompress_as(0x1600, b"", 1, "it")


@pytest.mark.parametrize("percent", SHARDS)
def test_parity_comes_off_on_both_sides_of_each_threshold(percent):
    count, parity, shard = SHARDS[percent]
    ecc = Ecc("REED-SOLOMON-CRC32", percent)
    for middle in (8, 8 * (count + parity), count * shard, 2 * count * shard):
        for size in range(middle - 8, middle + 8):
            data = random.Random(size).randbytes(size)
            assert ecc.strip(memoryview(add_parity(data, percent))) == data


def test_the_longest_records_of_an_index_carry_high_bits():
    key = b"\0" + bytes.fromhex(HASH)
    data = struct.pack(">BBHIIBI", 2, 17, 19, 1, 1, 2, 100) + key
    data += struct.pack(">II", 5, 9) + b"\1\2\3\4\5\6" + b"\0\0\1\0\x78"
    data += struct.pack(">BIIBBIBB", 2, len(data) + 17, 0, 2, 0, 0x1100, 2, 0) + b"p1"
    index = Index(16)
    index.add(data, "it")
    assert index.find(key) == Entry(105, True, "p1", 9, 0x8040506, 0x7010203)


def blob(start, count=1):
    return f"{start}_{HASH}-s1-c{count}"


def test_epochs_use_the_furthest_range_and_only_finished_sets():
    used = [blob("xr0_1"), blob("xr2_3"), blob("xs4"), blob("xn5"), blob("xn6"), blob("xn8")]
    unused = [blob("xr0_2"), blob("xr0_5", 2), blob("xn4"), blob("xs5", 2), blob("xs6")]
    assert sorted(choose_by_epoch(["xe7", "xw1", *used, *unused])) == sorted(used)


def test_a_set_that_lost_a_member_and_its_sources_is_damage():
    with pytest.raises(DamageError, match="xs0"):
        choose_by_epoch(["xe3", blob("xs0", 2)])


def test_only_a_finished_compaction_hides_its_inputs():
    old, new, log = "n" + "1" * 32, "n" + "2" * 32, "m" + HASH
    text = json.dumps({"inputMetadata": [{"id": old}], "outputMetadata": [{"id": new}]}).encode()
    assert choose_legacy([old, new, log], lambda _: text) == [new]
    assert choose_legacy([old, log], lambda _: text) == [old]
