"""What blockhaul writes is what docs/format.md says, as read by an independent reader."""

import os
import random

import msgpack
import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from blockhaul.cli.main import main
from tests.files.trees import every_kind, fill
from tests.format.reader import Reader, ReadError, derive

BLOCK = 16 * 1024


class Repository:
    def __init__(self, home):
        self.home, self.path, self.key = home, home / "repository", home / "key"
        self.run("init", "--block-size", "16K")

    def run(self, *args, key=None):
        argv = [*args, "-q", "-r", self.path, "--key-file", key or self.key]
        assert main([str(arg) for arg in argv]) == 0

    def backup(self, *args, key=None, **volumes):
        for name, content in volumes.items():
            (self.home / name).write_bytes(content)
        self.run("backup", *(self.home / name for name in volumes), "--name", "vm", *args, key=key)

    def restore(self, snapshot):
        self.run("restore", snapshot, self.home / "restored")
        return (self.home / "restored").read_bytes()

    def reader(self):
        return Reader(self.path, key_file=self.key)


@pytest.fixture
def repository(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return Repository(tmp_path)


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def contents(reader):
    return [{m["name"]: reader.read(m) for m in s["members"]} for s in reader.snapshots()]


def seal(reader, name, record):
    salt = os.urandom(16)
    cipher = AESGCM(derive("object key", reader.keyring["metadata_key"] + salt))
    return salt + cipher.encrypt(bytes(12), msgpack.packb(record), reader.id + name.encode())


def test_a_password_reads_every_member_of_a_backup_and_its_incremental(repository):
    first = {
        "empty": b"",
        "zeros": bytes(BLOCK + 1),
        "odd": noise(3 * BLOCK + 17),
        "text": b"compressible " * 200_000,
    }
    second = first | {"odd": first["odd"][:BLOCK] + bytes(BLOCK) + noise(2 * BLOCK + 5, 1)}
    repository.backup("--tag", "daily", **first)
    repository.backup(**second)
    password = repository.home / "password"
    password.write_text("cafe\u0301 au lait\n", encoding="utf-8")
    repository.run("key", "add", "--new-password-file", password)

    reader = Reader(repository.path, password="caf\u00e9 au lait")

    assert contents(reader) == [first, second]
    old, new = reader.snapshots()
    assert (old["name"], old["tags"], old["attachments"]) == ("vm", ["daily"], {})
    assert (old["parent"], new["parent"]) == (None, old["id"])


def test_a_sparse_volume_with_a_map_of_three_levels_yields_its_blocks(repository):
    blocks = {n * BLOCK: noise(BLOCK, n) for n in (0, 127, 128, 128**2 - 1)}
    blocks[128**2 * BLOCK] = b"tail"
    with open(repository.home / "sparse", "wb") as file:
        for offset, block in blocks.items():
            file.seek(offset)
            file.write(block)
    repository.run("backup", repository.home / "sparse")

    reader = repository.reader()

    assert dict(reader.blocks(reader.snapshots()[0]["members"][0])) == blocks


@pytest.mark.slow
def test_a_tree_and_a_stream_are_read_from_their_listings(repository):
    every_kind(tree := repository.home / "tree")
    fill(tree, {f"many/{n}": b"%d" % n for n in range(400)} | {"large": noise(16 << 20)})
    repository.run("backup", tree, "--command", "printf dump", "--name", "both")

    reader = repository.reader()
    member, stream = reader.snapshots()[0]["members"]
    files = reader.files(member)

    assert member["level"] > 1
    assert len(files[b"large"]["chunks"]) > 32
    assert {tree / os.fsdecode(path) for path in files} == {tree, *tree.rglob("*")}
    for name, entry in files.items():
        status = (path := tree / os.fsdecode(name)).lstat()
        expected = status.st_mode, status.st_uid, status.st_gid, status.st_mtime_ns, status.st_rdev
        assert (
            tuple(entry[field] for field in ("mode", "uid", "gid", "mtime", "device")) == expected
        )
        if path.is_symlink():
            assert entry["target"] == os.readlink(bytes(path))
        elif path.is_file():
            assert entry["content"] == path.read_bytes()
    assert files[b"program"]["link"] == files[b"a/second"]["link"] == b"a/second"
    assert files[b"program"]["xattrs"] == {b"user.empty": b"", b"user.k": b"\0\xff"}
    assert reader.files(stream)[b""]["content"] == b"dump"


def test_what_a_write_only_key_backs_up_only_a_full_key_reads(repository):
    key, volume = repository.home / "agent.key", noise(2 * BLOCK)
    repository.run("key", "add", "--write-only", "--new-key-file", key)
    repository.backup(key=key, disk=volume)

    assert contents(repository.reader()) == [{"disk": volume}]
    with pytest.raises(ReadError, match="write-only"):
        contents(Reader(repository.path, key_file=key))


def test_index_files_name_exactly_the_blocks_of_the_data_packs(repository):
    # Enough blocks for a second page of hints.
    volume = b"".join(n.to_bytes(4, "big") * (BLOCK // 4) for n in range(1, 1101))
    repository.backup(disk=volume)
    repository.backup(disk=volume + noise(BLOCK))

    reader = repository.reader()

    indexed = [row for name in reader.index_files() for row in reader.index(name)[1]]
    packed = [
        (id, bytes.fromhex(name.split("/")[2].removesuffix(".0")), ordinal, offset, length)
        for name in reader.packs("data")
        for ordinal, _, id, offset, length in reader.table(name)
    ]
    assert len(packed) == 1101
    assert sorted(indexed) == sorted(packed)


def test_both_readers_follow_a_pack_to_its_next_generation(repository):
    volume = noise(3 * BLOCK)
    repository.backup(disk=volume)
    reader = repository.reader()
    for old in reader.packs("data") + reader.packs("meta"):
        new, blobs, rows = old.removesuffix("0") + "1", b"", []
        # Reversed, so that the offsets in references no longer hold.
        for ordinal, kind, id, offset, length in reversed(reader.table(old)):
            rows.append([ordinal, kind, id, len(blobs), length])
            blobs += reader.get(old, offset, length)
        table = seal(reader, new, rows)
        (repository.path / new).write_bytes(blobs + table + len(table).to_bytes(4, "big"))
        (repository.path / old).unlink()

    assert contents(reader) == [{"disk": volume}]
    assert repository.restore("vm") == volume


def test_both_readers_pass_over_a_snapshot_that_a_verdict_leaves_out(repository):
    repository.backup(disk=b"stays")
    repository.backup(disk=b"goes")
    reader = repository.reader()
    stays, goes = (snapshot["id"] for snapshot in reader.snapshots())
    steps = {"plan": {"drop": [goes], "packs": []}, "verdict": {"stay": [stays]}, "done": {}}
    (repository.path / "prunes/9999999998").mkdir(parents=True)
    for step, record in steps.items():
        name = f"prunes/9999999998/{step}"
        (repository.path / name).write_bytes(seal(reader, name, record))

    assert contents(reader) == [{"disk": b"stays"}]
    assert repository.restore("vm") == b"stays"
