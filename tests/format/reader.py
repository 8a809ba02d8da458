"""A reader of a repository in a directory, written from docs/format.md alone.

It shares no code with blockhaul, so it fails when the page and the product part ways.
"""

import re
import stat
import struct
import unicodedata
from pathlib import Path

import msgpack
import zstandard
from blake3 import blake3
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.argon2 import Argon2id

MAGIC = b"blockhaul\n"
FAN_OUT = 128
SEAL_OVERHEAD = 32
HINT = struct.Struct(">6sH")
FILE_FIELDS = "path mode uid gid mtime size target device xattrs link chunks"
ENTRY = struct.Struct(">32s32sIII")


class ReadError(Exception):
    """The repository is damaged, or the secret does not open it."""


def check(condition, message):
    if not condition:
        raise ReadError(message)


def unpack(data):
    return msgpack.unpackb(data, strict_map_key=False)


def derive(purpose, material):
    return blake3(material, derive_key_context=f"blockhaul 1 {purpose}").digest()


def decrypt(key, nonce, data, associated):
    check(len(nonce) == 12, "cut short")
    try:
        return AESGCM(key).decrypt(nonce, data, associated)
    except InvalidTag:
        raise ReadError("bad tag") from None


def wrapping_key(record, password, key_file):
    """None if the key object is for the other kind of secret."""
    salt, cost = record["salt"], record["argon2id"]
    if cost is None and key_file is not None:
        content = Path(key_file).read_bytes().removeprefix(b"\xef\xbb\xbf").strip()
        return derive("key file", salt + content)
    if cost is not None and password is not None:
        return Argon2id(
            salt=salt,
            length=32,
            iterations=cost["iterations"],
            lanes=cost["lanes"],
            memory_cost=cost["memory_kib"],
        ).derive(unicodedata.normalize("NFC", password).encode())
    return None


class Reader:
    def __init__(self, directory, *, password=None, key_file=None):
        self.directory = Path(directory)
        outer = self.enclosed("config")
        check(outer["version"] <= 1, "unknown version")
        self.id = outer["repository"]
        self.keyring, self.key_info = self.unlock(password, key_file)
        self.config = unpack(self.unseal(outer["sealed"], "config"))
        check(all(self.config[f] == outer[f] for f in ("version", "repository")), "altered config")
        check(set(self.config["features"]) <= {"storage-class", "object-lock"}, "unknown feature")

    def names(self, area, pattern):
        paths = (path for path in (self.directory / area).rglob("*") if path.is_file())
        names = (path.relative_to(self.directory).as_posix() for path in paths)
        return sorted(name for name in names if re.fullmatch(f"{area}/{pattern}", name))

    def get(self, name, offset=0, length=-1):
        with open(self.directory / name, "rb") as file:
            file.seek(offset)
            return file.read(length)

    def enclosed(self, name):
        data = self.get(name)
        body, checksum = data[:-32], data[-32:]
        check(body.startswith(MAGIC) and blake3(body).digest() == checksum, f"{name} is damaged")
        return unpack(body[len(MAGIC) :])

    def unseal(self, data, name, key=None):
        key = derive("object key", (key or self.keyring["metadata_key"]) + data[:16])
        return decrypt(key, bytes(12), data[16:], self.id + name.encode())

    def record(self, name):
        return unpack(self.unseal(self.get(name), name))

    def keyed(self, kind, data):
        return blake3(data, key=derive(f"{kind} id", self.keyring["id_key"])).digest()

    def unlock(self, password, key_file):
        for name in self.names("keys", "[0-9a-f]{16}"):
            if (self.directory / f"{name}.removed").exists():
                continue
            try:
                record = self.enclosed(name)
                if not (key := wrapping_key(record, password, key_file)):
                    continue
                keyring = unpack(self.unseal(record["keyring"], name, key))
            except ReadError:
                continue  # One damaged key must not hide the others.
            return keyring, unpack(self.unseal(record["info"], name, keyring["metadata_key"]))
        raise ReadError("the secret opens no key")

    def snapshots(self):
        """The records that count, oldest first, with the `id` and `time` from their names."""
        names = self.names("snapshots", "[0-9a-f]{32}/[0-9a-f]{16}-[0-9]+-[0-9a-f]{32}")
        # The look has to come after the listing. The newest verdict sorts first.
        verdicts = self.names("prunes", "[0-9]{10}/verdict")
        newest = 9_999_999_999 - int(verdicts[0].split("/")[1]) if verdicts else 0
        stay = self.record(verdicts[0])["stay"] if verdicts else []
        found = []
        for name in names:
            _, tag, time, number, id = re.split("[/-]", name)
            if newest > int(number) and id not in stay:
                continue
            record = self.record(name)
            if record["type"] == "snapshot" and not record["partial"]:
                check(self.keyed("name", record["name"].encode())[:16].hex() == tag, "wrong tag")
                found.append(record | {"id": id, "time": 2**63 - 1 - int(time, 16)})
        return sorted(found, key=lambda snapshot: snapshot["time"])

    def blocks(self, member):
        """Yield (offset, bytes) for each block that is not all zeros, in order."""
        size, block_size, top = member["size"], member["block_size"], member["top"]
        check(member["kind"] == "volume", "unknown kind of member")
        check(block_size in [2**n for n in range(14, 23)], "bad block size")
        root = self.keyed("root", struct.pack(">QI", size, block_size) + (top[0] if top else b""))
        check(root == member["root"], "wrong root")
        level = 1
        while FAN_OUT**level * block_size < size:
            level += 1
        count = 0
        for number, reference in self.walk(top, level, 0) if top else ():
            block, offset = self.blob("data", reference), number * block_size
            check(self.keyed("block", block) == reference[0], "wrong block id")
            check(len(block) == min(block_size, size - offset), "wrong block length")
            count += 1
            yield offset, block
        check(count == member["blocks"], "wrong count of blocks")

    def read(self, member):
        volume = bytearray(member["size"])
        for offset, block in self.blocks(member):
            volume[offset : offset + len(block)] = block
        return bytes(volume)

    def walk(self, reference, level, number):
        """Yield (number, reference) for each block at or under a reference."""
        if level == 0:
            yield number, reference
            return
        stated, children = unpack(self.blob("meta", reference))
        check(stated == level, "wrong node level")
        check(list(children) == [s for s in range(FAN_OUT) if s in children], "bad slots")
        content = b"".join(bytes([slot]) + child[0] for slot, child in children.items())
        check(self.keyed("node", bytes([level]) + content) == reference[0], "wrong node id")
        for slot, child in children.items():
            yield from self.walk(child, level - 1, FAN_OUT * number + slot)

    def files(self, member):
        """The entries of a tree or a stream by path, each with its `content`."""
        kind, top = member["kind"], member["top"]
        check(kind in ("tree", "stream"), "unknown kind of member")
        check(self.keyed("listing root", kind.encode() + top[0]) == member["root"], "wrong root")
        rows = []
        for path, entries, chunks in self.leaves(top, member["level"], b""):
            rows += [dict(zip(FILE_FIELDS.split(), entry, strict=False)) for entry in entries]
            check(not chunks or rows[-1]["path"] == path, "chunks of no file")
            rows[-1]["chunks"] += chunks
        order = [row["path"].replace(b"/", b"\0") for row in rows]
        check(order == sorted(set(order)) and order[0] == b"", "wrong order")
        files = {row["path"]: row for row in rows}
        for path, row in files.items():
            if path:
                check(not {b"", b".", b".."} & {*path.split(b"/")} and 0 not in path, "wrong path")
                check(stat.S_ISDIR(files[path.rpartition(b"/")[0]]["mode"]), "in no directory")
            row["content"] = b"".join(self.chunk(*chunk) for chunk in row["chunks"])
            check(len(row["content"]) == row["size"], "the chunks do not add up")
        totals = len(rows), sum(row["size"] for row in rows)
        check(totals == (member["entries"], member["size"]), "wrong totals")
        return files

    def leaves(self, reference, level, path):
        """Yield (first path, entries, chunks) for each leaf of a listing."""

        def cut(chunks):
            return [[size, reference and reference[:1]] for size, reference in chunks]

        stated, children, entries, chunks = unpack(self.blob("meta", reference))
        check(stated == level and bool(children) == (level > 1), "wrong node level")
        check(sum(map(bool, (children, entries, chunks))) == 1, "a node of no one kind")
        hashed = [
            level,
            [[first, size, child[:1]] for first, size, child in children],
            [[*entry[:10], cut(entry[10])] for entry in entries],
            cut(chunks),
        ]
        check(self.keyed("listing", msgpack.packb(hashed)) == reference[0], "wrong node id")
        if level == 1:
            yield path, entries, chunks
        for first, _, child in children:
            yield from self.leaves(child, level - 1, first)

    def chunk(self, size, reference):
        if reference is None:
            return bytes(size)
        data = self.blob("data", reference)
        check(self.keyed("block", data) == reference[0] and len(data) == size, "wrong chunk")
        return data

    def pack_key(self, area, pack):
        material = self.keyring["metadata_key"] + pack
        if area == "data":
            check(self.keyring["data_private"], "the key is write-only")
            private = X25519PrivateKey.from_private_bytes(self.keyring["data_private"])
            material += private.exchange(X25519PublicKey.from_public_bytes(pack))
        return derive(f"{area} pack key", material)

    def blob(self, area, reference):
        id, pack, ordinal, offset, length = reference
        key, folder = self.pack_key(area, pack), f"{area}/{pack.hex()[:2]}"

        def load(name, offset, length):
            data = self.get(name, offset, length)
            payload = decrypt(key, data[1:13], data[13:], id + data[:1])
            check(data[0] in (0, 1), "unknown codec")
            # A stream needs no content size in the frame's header.
            return (
                zstandard.ZstdDecompressor().stream_reader(payload).read() if data[0] else payload
            )

        try:
            return load(f"{folder}/{pack.hex()}.0", offset, length)
        except (FileNotFoundError, ReadError):
            empty_listings = 0
        while empty_listings < 2:
            if not (names := self.names(folder, rf"{pack.hex()}\.[0-9]+")):
                empty_listings += 1
                continue
            newest = max(names, key=lambda name: int(name.split(".")[1]))
            try:
                rows = [row for row in self.table(newest) if row[0] == ordinal]
                check(rows, f"{newest} has no blob {ordinal}")
                return load(newest, *rows[0][3:])
            except FileNotFoundError:
                continue
        raise ReadError(f"pack {pack.hex()} is missing")

    def packs(self, area):
        return self.names(area, r"([0-9a-f]{2})/\1[0-9a-f]{62}\.[0-9]+")

    def table(self, name):
        """A pack's rows of [ordinal, kind, id, offset, length]."""
        end = (self.directory / name).stat().st_size - 4
        start = end - int.from_bytes(self.get(name, max(end, 0)), "big")
        check(start >= 0, f"{name} is cut short")
        rows = unpack(self.unseal(self.get(name, start, end - start), name))
        edges = [0] + [offset + length for *_, offset, length in rows]
        check(edges == [row[3] for row in rows] + [start], f"{name} has gaps")
        return rows

    def index_files(self):
        return self.names("index", "[0-9]+/[0-9a-f]{32}-[0-9]+")

    def index(self, name):
        """An index file's tag in hex, and its rows of (id, pack, ordinal, offset, length)."""
        count, data, at = int(name.split("-")[1]), self.get(name), 0
        pages = {"hints": [], "table": []}
        for part, full, head, row in ("hints", 1024, 0, HINT), ("table", 256, 16, ENTRY):
            for k, first in enumerate(range(0, count, full)):
                length = SEAL_OVERHEAD + head + row.size * min(full, count - first)
                pages[part].append(self.unseal(data[at : at + length], f"{name}#{part}{k}"))
                at += length
        check(at == len(data), f"{name} has the wrong length")
        tags = {page[:16].hex() for page in pages["table"]}
        check(len(tags) == 1, f"{name} has no single tag")
        rows = [row for page in pages["table"] for row in ENTRY.iter_unpack(page[16:])]
        hints = list(HINT.iter_unpack(b"".join(pages["hints"])))
        check(hints == sorted((row[0][:6], i // 256) for i, row in enumerate(rows)), "wrong hints")
        return tags.pop(), rows
