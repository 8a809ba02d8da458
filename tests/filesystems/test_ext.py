import io
import os
import re
import shutil
import tarfile

import pytest

from blockhaul import VolumeError
from tests.files.trees import KIB, MIB, noise, sparse, state
from tests.filesystems.images import (
    MANY,
    awkward,
    contents,
    debugfs,
    ext,
    ext_of,
    extract,
    flip,
    names,
    patch,
    refusals,
    save,
    tool,
)

SLOW = pytest.mark.slow


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return awkward(tmp_path_factory.mktemp("ext") / "source")


def as_mke2fs_copies(root):
    """It keeps whole seconds, and makes the root itself."""
    found = state(root)
    for each in found.values():
        each["mtime"] = each["mtime"] // 10**9 % 2**32
    return {name: each for name, each in found.items() if name not in (".", "lost+found")}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("ext4", "-b 4096"),
        pytest.param(
            "ext4", "-b 1024 -O orphan_file,metadata_csum_seed,fast_commit,large_dir", marks=SLOW
        ),
        pytest.param(
            "ext4",
            "-b 1024 -g 256 -N 512 -O meta_bg,^resize_inode,^flex_bg,^has_journal",
            marks=SLOW,
        ),
        pytest.param(
            "ext4",
            "-b 1024 -g 256 -N 512 -O meta_bg,^resize_inode,^sparse_super,^has_journal",
            marks=SLOW,
        ),
        pytest.param(
            "ext4", "-b 4096 -C 16384 -O bigalloc,sparse_super2,casefold,project", marks=SLOW
        ),
        pytest.param("ext4", "-b 65536 -N 1000 -O ^has_journal,^64bit", marks=SLOW),
        pytest.param("ext3", "-b 4096", marks=SLOW),
        pytest.param("ext2", "-b 1024 -I 128", marks=SLOW),
    ],
)
def test_every_kind_of_entry_comes_back(rig, source, tmp_path, kind, options):
    image = ext(tmp_path / "disk", source, *options.split(), size=48 * MIB, kind=kind)
    tool("sh", "-c", 'e2fsck -fyD "$0"; test $? -le 1', image)  # large directories get an index
    save(rig, image)
    extract(rig, tmp_path / "out")
    assert as_mke2fs_copies(tmp_path / "out") == as_mke2fs_copies(source)
    assert (tmp_path / "out/hole-last").stat().st_blocks * 512 <= 64 * KIB


@SLOW
def test_the_tar_stream_holds_the_same(rig, source, tmp_path):
    save(rig, ext(tmp_path / "disk", source, "-b", "4096"))
    result = extract(rig, stream := io.BytesIO())
    assert "cannot hold the socket socket;" in result.warnings[0]
    (tmp_path / "all.tar").write_bytes(stream.getvalue())
    (tmp_path / "out").mkdir()
    tool("tar", "-xpf", tmp_path / "all.tar", "--numeric-owner", "-C", tmp_path / "out")
    with tarfile.open(tmp_path / "all.tar") as archive:
        header = archive.getmember("short").pax_headers["SCHILY.xattr.user.long"]
    assert os.fsencode(header) == noise(300)
    found, wanted = as_mke2fs_copies(tmp_path / "out"), as_mke2fs_copies(source)
    del wanted["socket"]
    for each in *found.values(), *wanted.values():
        del each["xattrs"]
    assert found == wanted


def test_data_in_the_inode_and_xattrs_outside_it_come_back(rig, tmp_path):
    files = {f"small/{size}": noise(size) for size in (1, 60, 61, 120)}
    image = ext_of(tmp_path, files, "-b", "1024", "-O", "inline_data,ea_inode")
    (tmp_path / "value").write_bytes(noise(1000))
    debugfs(image, f"ea_set -f {tmp_path}/value small/1 user.large", f"symlink link {'x' * 90}")
    save(rig, image)
    extract(rig, tmp_path / "out")
    assert contents(tmp_path / "out") == files
    assert os.readlink(tmp_path / "out/link") == "x" * 90
    assert [file.xattrs for file in rig.repo.files("vm", "small/1")] == [
        {b"user.large": noise(1000)}
    ]


@pytest.mark.parametrize("kind", ["ext4", "ext2"])
def test_a_huge_sparse_file_costs_only_its_data(rig, tmp_path, kind):
    (tmp_path / "source").mkdir()
    parts = {0: noise(4096), (5 << 30) + 8192: noise(4096, 1)}
    sparse(tmp_path / "source/huge", 6 << 30, parts)
    save(rig, ext(tmp_path / "disk", tmp_path / "source", "-b", "4096", kind=kind))
    assert extract(rig, tmp_path / "out", "huge", dry_run=True).bytes_written == 8192
    assert extract(rig, tmp_path / "out", "huge").bytes_written == 8192
    with open(tmp_path / "out/huge", "rb") as file:
        assert file.seek(0, os.SEEK_END) == 6 << 30
        assert {at: os.pread(file.fileno(), 4096, at) for at in parts} == parts


def test_times_and_flags_that_mke2fs_does_not_set_are_read(rig, tmp_path):
    image = ext_of(tmp_path, {"dir/file": b"x"})
    stamp = "sif dir/file mtime_lo 5", f"sif dir/file mtime_extra {999 << 2 | 1}"
    debugfs(image, *stamp, "sif dir flags 0x200a0000")  # as chattr +TP
    save(rig, image)
    assert [file.mtime_ns for file in rig.repo.files("vm", "dir")] == [(2**32 + 5) * 10**9 + 999]


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ("feature needs_recovery", "journal needs replay.*blockhaul export"),
        ("feature dirdata", "features 0x1000.*blockhaul export"),
        ("ssv blocks_count 99999", "damaged .it claims"),
    ],
)
def test_a_filesystem_that_cannot_be_trusted_is_refused(rig, tmp_path, request_, message):
    debugfs(image := ext_of(tmp_path, {"file": b"x"}), request_)
    save(rig, image)
    with pytest.raises(VolumeError, match=message):
        extract(rig, tmp_path / "out", "file")
    assert not (tmp_path / "out").exists()


def test_a_filesystem_with_recorded_errors_is_read_with_a_warning(rig, tmp_path):
    debugfs(image := ext_of(tmp_path, {"file": b"x"}), "ssv state 3")
    save(rig, image)
    assert "needing e2fsck" in extract(rig, tmp_path / "out", "file").warnings[0]


def test_encrypted_files_are_refused_by_name_and_the_rest_is_restored(rig, tmp_path):
    image = ext_of(tmp_path, {"plain": b"x", "secret": b"y", "vault/inside": b"z"})
    debugfs(image, "sif secret flags 0x80800", "sif vault flags 0x80800")
    save(rig, image)
    heard = refusals(rig, tmp_path / "out")
    assert re.findall("cannot read (.*): it is encrypted", heard) == ["/secret", "/vault"]
    assert contents(tmp_path / "out") == {"plain": b"x"}
    refusals(rig, stream := io.BytesIO())
    assert b"plain" in stream.getvalue()
    assert not stream.getvalue().endswith(bytes(1024))


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    """An image, and the offsets of its structures."""
    directory = tmp_path_factory.mktemp("sample")
    (directory / "source").mkdir()
    sparse(directory / "source/file", 64 * KIB, {at * 8 * KIB: b"x" for at in range(8)})
    image = ext_of(
        directory, {"dir/inside": b"x", "other": b"y"}, "-b", "1024", "-O", "^has_journal", size=MIB
    )
    text = debugfs(
        image, f"ea_set file user.long {'v' * 300}", "stat file", "imap file", "bmap dir 0"
    )
    inode = re.search(r"at block (\d+), offset (\w+)", text)
    return image, {
        "superblock": 1024,
        "inode": int(inode[1]) * KIB + int(inode[2], 16),
        "extents": int(re.search(r"\(ETB0\):(\d+)", text)[1]) * KIB,
        "xattrs": int(re.search(r"File ACL: (\d+)", text)[1]) * KIB,
        "directory": int(text.split()[-1]) * KIB,
    }


@pytest.mark.parametrize("what", ["inode", "extents", "xattrs", "directory"])
@pytest.mark.parametrize(
    "harm",
    [lambda image, at: flip(image, at + 32), lambda image, at: patch(image, at, bytes(256))],
    ids=["flipped", "zeroed"],
)
def test_damage_costs_only_the_path_that_it_is_in(rig, sample, tmp_path, what, harm):
    harm(image := shutil.copy(sample[0], tmp_path), sample[1][what])
    save(rig, image)
    lost = "dir" if what == "directory" else "file"
    assert f"cannot read /{lost}: the filesystem is damaged" in refusals(rig, tmp_path / "out")
    assert {path.split("/")[0] for path in contents(tmp_path / "out")} == {
        "dir",
        "file",
        "other",
    } - {lost}


def test_a_damaged_superblock_is_named(rig, sample, tmp_path):
    flip(image := shutil.copy(sample[0], tmp_path), sample[1]["superblock"] + 32)
    save(rig, image)
    with pytest.raises(VolumeError, match="superblock fails its checksum"):
        names(rig)


def test_a_loop_of_directories_and_a_name_that_leads_out_are_refused(rig, tmp_path):
    image = ext_of(
        tmp_path, {"a/b/file": b"x", "c/..-..-out": b"y"}, "-O", "^metadata_csum", size=MIB
    )
    debugfs(image, "link a a/b/again")
    patch(image, image.read_bytes().index(b"..-..-out"), b"../../out")
    save(rig, image)
    heard = refusals(rig, tmp_path / "target")
    assert "/a/b/again: the filesystem is damaged (a directory has two names)" in heard
    assert "/c: the filesystem is damaged (a directory holds an impossible name)" in heard
    assert contents(tmp_path / "target") == {"a/b/file": b"x"}
    assert not (tmp_path / "out").exists()


def test_a_large_directory_is_listed_in_order(rig, tmp_path):
    save(rig, ext_of(tmp_path, MANY))
    assert names(rig, "/many/") == sorted(MANY)
