"""A repository of each format version, as that version wrote it. Never write one again."""

import io
import os
import shutil
from hashlib import shake_128
from pathlib import Path

import pytest

from blockhaul import KeyFile, Password, Repository, StreamSource, WriteOnlyError, WrongSecretError
from blockhaul.repository.locks import recorded_date
from tests.format.reader import Reader, ReadError
from tests.support.rig import BLOCK
from tests.support.volumes import PlainSource, SparseVolume

FROZEN = Path(__file__).parent / "frozen"
PASSWORD = "frozen pässword"


def random_bytes(label, size):
    return shake_128(label).digest(size)


def volumes():
    """The members of each snapshot, oldest first."""
    first = SparseVolume(
        (1 << 40) + 777,
        {0: random_bytes(b"raw", BLOCK), 5 << 30: b"text " * 7000, 1 << 40: b"\xff" * 777},
    )
    second = first.copy()
    second.write(random_bytes(b"changed", 100), 5 << 30)
    second.zero(0, BLOCK)
    machine = {"system": first, "empty": SparseVolume(0), "zeros": SparseVolume(1 << 20)}
    return [{"disk": first}, {"disk": second}, machine]


@pytest.fixture(params=["1"])
def folder(request, tmp_path):
    return shutil.copytree(FROZEN / request.param, tmp_path / "copy")


@pytest.fixture
def repository(folder):
    with Repository.open(folder / "repository", KeyFile(folder / "full.key")) as opened:
        yield opened


def restored(repository, snapshot, member):
    target = SparseVolume(member.size)
    repository.restore(snapshot, target, member=member.name, overwrite=True)
    return target.content()


def test_every_snapshot_restores_and_verifies(repository):
    snapshots = repository.snapshots()
    assert [(s.name, s.tags, s.attachments) for s in snapshots] == [
        ("disk", ("first",), ()),
        ("disk", (), ()),
        ("machine", (), ("domain.xml",)),
    ]
    assert snapshots[1].parent == snapshots[0].id
    for snapshot, members in zip(snapshots, volumes(), strict=True):
        found = {m.name: restored(repository, snapshot, m) for m in snapshot.members}
        assert found == {name: volume.content() for name, volume in members.items()}
    assert repository.verify(read_data=True).ok


def test_attachments_restore(repository, tmp_path):
    repository.restore("machine", tmp_path / "out")
    assert (tmp_path / "out" / "domain.xml").read_bytes() == b"<domain/>"


def test_the_password_opens_it_and_the_write_only_key_cannot_read(folder, repository):
    with Repository.open(folder / "repository", Password(PASSWORD)) as opened:
        assert opened.id == repository.id
    with Repository.open(folder / "repository", KeyFile(folder / "write-only.key")) as opened:
        assert len(opened.snapshots()) == 3
        with pytest.raises(WriteOnlyError):
            opened.volume("disk")


def test_a_new_backup_builds_on_it(repository):
    old = repository.find("disk")
    result = repository.backup(PlainSource(volumes()[1]["disk"]), name="disk")
    assert (result.snapshot.parent, result.bytes_new) == (old.id, 0)
    assert result.snapshot.members[0].root == old.members[0].root


def generation(number):
    """Each keeps the first block, and has a second of its own."""
    return SparseVolume.of(random_bytes(b"kept", 16384) + random_bytes(b"%d" % number, 16384))


def test_what_forget_pin_prune_copy_and_verify_wrote_still_holds(tmp_path):
    folder = shutil.copytree(FROZEN / "1-pruned", tmp_path / "copy")
    assert [path.suffix for path in folder.glob("repository/data/*/*")].count(".1") == 1
    with Repository.open(folder / "repository", KeyFile(folder / "full.key")) as repository:
        (pinned,), (copied,) = repository.snapshots("disk"), repository.snapshots("machine")
        (forgotten,) = repository.snapshots(forgotten=True)
        assert pinned.pinned
        assert pinned.verified
        assert copied.original
        repository.undo_forget(forgotten)
        repository.prune(grace=0, max_unused=0)
        for number, snapshot in enumerate((pinned, forgotten), 1):
            assert (
                restored(repository, snapshot, snapshot.members[0]) == generation(number).content()
            )
        assert restored(repository, copied, copied.members[0]) == volumes()[2]["system"].content()
        assert repository.verify(read_data=True).ok


def test_a_download_of_a_locked_bucket_restores_and_its_removed_key_stays_out(tmp_path):
    folder = shutil.copytree(FROZEN / "1-locked", tmp_path / "copy")
    with Repository.open(folder / "repository", KeyFile(folder / "full.key")) as repository:
        assert (repository.object_lock, repository.object_lock_mode) == (86400, "governance")
        assert repository.storage_class == "REDUCED_REDUNDANCY"
        assert len(repository.keys()) == 1
        assert recorded_date(repository._repo.store, repository._repo.sealer) == 1798651472
        repository.restore("disk", stream := io.BytesIO())
    assert stream.getvalue() == b"locked " * 3000
    with pytest.raises(WrongSecretError):
        Repository.open(folder / "repository", KeyFile(folder / "removed.key"))
    with pytest.raises(ReadError):
        Reader(folder / "repository", key_file=folder / "removed.key")


def frozen_files():
    """`large` has leaves of chunks, and `many` gives the listing a second level."""
    large = b"".join(bytes([1 + n % 2]) * (1 << 20) for n in range(36))
    files = {b"\xe9": b"odd", b"empty": b"", b"holes": bytes(1 << 20) + b"end", b"large": large}
    return files | {b"many/%d" % n: b"%d" % (n % 3) for n in range(150)}


def frozen_stream():
    return b"".join(random_bytes(b"%d" % n, 4) + b" row" * 75 for n in range(4000))


@pytest.mark.slow
def test_a_tree_and_a_stream_still_restore(tmp_path):
    folder, out = shutil.copytree(FROZEN / "1-files", tmp_path / "copy"), tmp_path / "out"
    with Repository.open(folder / "repository", KeyFile(folder / "full.key")) as repository:
        repository.restore("tree", out)
        repository.restore("stream", stream := io.BytesIO())
        (linked,) = repository.files("tree", "linked")
        assert repository.verify(read_data=True).ok
    assert stream.getvalue() == frozen_stream()
    assert (linked.uid, linked.gid, linked.xattrs) == (12, 34, {b"user.k": b"\0\xff"})
    assert (linked.mode, linked.mtime_ns) == (0o104755, 1_234_567_890_123_456_789)
    assert (out / "linked").samefile(out / "\udce9")
    assert (os.readlink(out / "symlink"), (out / "fifo").is_fifo()) == ("empty", True)
    reader = Reader(folder / "repository", key_file=folder / "full.key")
    files = reader.files(reader.snapshots()[0]["members"][0])
    for path, content in frozen_files().items():
        assert (out / os.fsdecode(path)).read_bytes() == files[path]["content"] == content


def test_a_stream_is_still_cut_where_it_was(tmp_path):
    """Or else the first backup after an upgrade would store every large file again."""
    folder = shutil.copytree(FROZEN / "1-files", tmp_path / "copy")
    with Repository.open(folder / "repository", KeyFile(folder / "full.key")) as repository:
        old = repository.find("stream")
        new = repository.backup(StreamSource(io.BytesIO(frozen_stream())), name="stream")
    assert (new.bytes_new, new.snapshot.members[0].root) == (0, old.members[0].root)
