"""Writes small Kopia repositories, for the settings and the damage that no sample has."""

import base64
import functools
import gzip
import hashlib
import hmac
import json
import math
import struct
import zlib

import lz4.frame
import zstandard
from blake3 import blake3
from cryptography.hazmat.primitives.ciphers.aead import AESGCM, ChaCha20Poly1305

from blockhaul.importers.kopia import open_kopia
from tests.support.stores import FaultyStore, MemoryStore

SECRET, MASTER, SALT = bytes(range(32)), b"m" * 32, b"u" * 32
TIME = "2024-01-02T03:04:05.5Z"
AES, CHACHA = "AES256-GCM-HMAC-SHA256", "CHACHA20-POLY1305-HMAC-SHA256"
HASHES = {
    "BLAKE2B-256": lambda d: hashlib.blake2b(d, key=SECRET, digest_size=32).digest(),
    "BLAKE2B-256-128": lambda d: HASHES["BLAKE2B-256"](d)[:16],
    "BLAKE2S-128": lambda d: hashlib.blake2s(d, key=SECRET, digest_size=16).digest(),
    "BLAKE2S-256": lambda d: hashlib.blake2s(d, key=SECRET).digest(),
    "BLAKE3-256": lambda d: blake3(d, key=SECRET).digest(),
    "BLAKE3-256-128": lambda d: blake3(d, key=SECRET).digest(16),
    "HMAC-SHA224": lambda d: hmac.digest(SECRET, d, "sha224"),
    "HMAC-SHA256": lambda d: hmac.digest(SECRET, d, "sha256"),
    "HMAC-SHA256-128": lambda d: hmac.digest(SECRET, d, "sha256")[:16],
    "HMAC-SHA3-224": lambda d: hmac.digest(SECRET, d, "sha3_224"),
    "HMAC-SHA3-256": lambda d: hmac.digest(SECRET, d, "sha3_256"),
}
COMPRESSORS = {
    0x1000: gzip.compress,
    0x1103: zstandard.ZstdCompressor(write_content_size=False).compress,
    0x1202: lambda d: b"\xff\6\0\0S2sTwO\1" + (len(d) + 4).to_bytes(3, "little") + bytes(4) + d,
    0x1301: gzip.compress,
    0x1400: lz4.frame.compress,
    0x1502: lambda d: zlib.compress(d, wbits=-15),
}
# By overhead: the data shards, the parity shards and the largest shard.
SHARDS = {1: (254, 2, 1024), 2: (164, 2, 512), 5: (128, 2, 128), 10: (128, 4, 64)}


def _hkdf(key, salt, info):
    return hmac.digest(hmac.digest(salt, key, "sha256"), info + b"\1", "sha256")


@functools.cache
def _password_key():
    return hashlib.pbkdf2_hmac("sha256", b"sample", SALT, 600_000)


def _text(data):
    return base64.b64encode(data).decode()


def add_parity(data, percent):
    """The layout alone: the parity and the CRCs are filler."""
    count, parity, largest = SHARDS[percent]
    data = len(data).to_bytes(4) + data
    if len(data) <= 8 * (count + parity):
        count, parity, largest = 6, 2, len(data)
    shard = min(math.ceil(len(data) / count), largest)
    blocks = math.ceil(len(data) / (count * shard))
    data = data.ljust(count * shard, b"\0")
    shards = (b"CRC!" + data[at : at + shard] for at in range(0, len(data), shard))
    return b"P" * (blocks * parity * (4 + shard)) + b"".join(shards)


class Writer:
    """Uses a bucket's flat layout."""

    def __init__(self, compressor=0, **settings):
        self.store = FaultyStore(memory := MemoryStore())
        self.memory = memory
        self.compressor = compressor
        self.format = {
            "version": 3,
            "hash": "BLAKE2B-256-128",
            "encryption": AES,
            "secret": _text(SECRET),
            "masterKey": _text(MASTER),
            "epochParameters": {"Enabled": True},
        } | settings
        self._packs = {"p": bytearray(), "q": bytearray()}
        self._records = {}
        self._flushes = 0

    def seal(self, data, digest):
        cipher = AESGCM if self.format["encryption"] == AES else ChaCha20Poly1305
        key = hmac.digest(_hkdf(MASTER, b"encryption", b""), digest[-16:], "sha256")
        sealed = bytes(12) + cipher(key).encrypt(bytes(12), data, digest[-16:])
        percent = self.format.get("eccOverheadPercent")
        return add_parity(sealed, percent) if percent else sealed

    def content(self, data, letter="", *, deleted=False, stored=None):
        digest = HASHES[self.format["hash"]](data)
        body = data if stored is None else stored
        if self.compressor:
            body = self.compressor.to_bytes(4) + COMPRESSORS[self.compressor](body)
        sealed = self.seal(body, digest)
        pack = self._packs["q" if letter else "p"]
        self._records[(letter.encode() or b"\0") + digest] = (
            struct.pack(">II", 0, len(pack) | deleted << 31)
            + len(data).to_bytes(3)
            + len(sealed).to_bytes(3)
            + bool(letter).to_bytes(2)
        )
        pack += sealed
        return letter + digest.hex()

    def table(self, parts):
        entries, start = [], 0
        for object_id, length in parts:
            entries.append({"s": start, "l": length, "o": object_id})
            start += length
        table = {"stream": "kopia:indirect", "entries": entries}
        return "I" + self.content(json.dumps(table).encode(), "x")

    def file(self, name, data, **fields):
        return {"name": name, "type": "f", "size": len(data), "obj": self.content(data)} | fields

    def directory(self, name, entries):
        listing = json.dumps({"stream": "kopia:directory", "entries": entries}).encode()
        return {"name": name, "type": "d", "mode": "0755", "obj": self.content(listing, "k")}

    def manifest(self, record, **options):
        data = gzip.compress(json.dumps({"entries": [record]}).encode(), mtime=0)
        return self.content(data, "m", **options)

    def snapshot(self, root, name="one", *, deleted=False, **fields):
        data = {"source": {"host": "h", "path": "/p"}, "startTime": TIME, "rootEntry": root}
        record = {"id": name, "modified": TIME, "labels": {"type": "snapshot"}}
        self.manifest(record | {"data": data | fields}, deleted=deleted)

    def flush(self):
        """Returns the index, unencrypted."""
        self._flushes += 1
        names = [f"{letter}{self._flushes:032x}" for letter in "pq"]
        for name in names:
            self.memory.put(name, bytes(self._packs[name[0]]))
            self._packs[name[0]].clear()
        key_size = len(next(iter(self._records), bytes(255)))
        index = struct.pack(">BBHIIBI", 2, key_size, 16, len(self._records), 2, 1, self._flushes)
        index += b"".join(key + entry for key, entry in sorted(self._records.items()))
        at = len(index) + 16
        index += struct.pack(">BIBIIBB", 33, at, 33, at + 33, self.compressor, 2, 0)
        index += "".join(names).encode()
        digest = hashlib.sha256(index).digest()
        self.memory.put(f"xn0_{digest.hex()}-s1-c1", self.seal(index, digest))
        self._records.clear()
        return index

    def open(self, **fields):
        self.flush()
        key = _password_key()
        sealed = bytes(12) + AESGCM(_hkdf(key, SALT, b"AES")).encrypt(
            bytes(12), json.dumps({"format": self.format}).encode(), _hkdf(key, SALT, b"CHECKSUM")
        )
        description = {
            "uniqueID": _text(SALT),
            "keyAlgo": "pbkdf2-sha256-600000",
            "encryption": "AES256_GCM",
            "encryptedBlockFormat": _text(sealed),
        }
        self.memory.put("kopia.repository", json.dumps(description | fields).encode())
        return open_kopia(self.store, lambda: "sample")
