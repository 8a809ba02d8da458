"""Filesystems and LVM volumes as Linux, ntfs-3g and lvm2 leave them. One guest makes all."""

import os
import struct
from pathlib import Path

import pytest

from blockhaul import UsageError, VolumeError
from tests.files.trees import KIB, MIB, noise, state
from tests.filesystems.images import (
    awkward,
    contents,
    ext_of,
    extract,
    flip,
    names,
    refusals,
    save,
    tool,
)
from tests.support import guest
from tests.support.programs import require

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("filled-by-linux"),
    pytest.mark.timeout(900),
]

TEXT = (
    b"".join(b"line %d\n" % number for number in range(30_000))
    + noise(100 * KIB)
    + bytes(200 * KIB)
    + b"end"
)
INNER = {"file": noise(3 * MIB)}
XATTRS = {b"user.%d" % number: noise(200, number) for number in range(60)}


def reparse_point(tag, data):
    return "0x" + (struct.pack("<IHH", tag, len(data), 0) + data).hex()


def link_data(target, flags):
    name = target.encode("utf-16-le")
    return struct.pack("<4H", 0, len(name), len(name) + 2, len(name)) + flags + (name + b"\0\0") * 2


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    require("mkfs.xfs", "mkntfs", "ntfs-3g", "lvm", "setfattr", "sfdisk")
    share = tmp_path_factory.mktemp("made")
    tree = awkward(share / "tree", socket=False)
    os.utime(tree / "short", ns=(0, 2**33 * 10**9 + 1))
    tool(
        "tar",
        "-cSf",
        share / "tree.tar",
        "--format=pax",
        "--acls",
        "--xattrs",
        "--xattrs-include=user.*",
        "-C",
        tree,
        ".",
    )
    ext_of(share, INNER, "-O", "^has_journal", size=4 * MIB).rename(share / "inner")
    (share / "noise").write_bytes(noise(MIB))
    (share / "text").write_bytes(TEXT)
    values = XATTRS | {b"user.huge": noise(9000)}
    lines = (f"{name.decode()}=0x{value.hex()}\n" for name, value in values.items())
    (share / "xattrs").write_text("# file: /run/mnt/xattrs\n" + "".join(lines))
    (share / "junction").write_text(reparse_point(0xA0000003, link_data("\\??\\C:\\Users", b"")))
    (share / "symlink").write_text(reparse_point(0xA000000C, link_data("Users\\me", b"\1\0\0\0")))
    (share / "deduplicated").write_text(reparse_point(0x80000013, bytes(16)))
    done = guest.run([Path(__file__).with_name("fill-images.sh")], share=share, timeout=600)
    assert done.returncode == 0, done.stderr
    return share


@pytest.mark.parametrize("image", ["ext4", "ext4-frozen", "xfs", "xfs-frozen"])
def test_all_comes_back_exactly_from_an_unmounted_or_frozen_filesystem(rig, made, tmp_path, image):
    save(rig, made / image)
    extract(rig, tmp_path / "out", "tree")
    assert state(tmp_path / "out/tree") == state(made / "tree")
    assert (tmp_path / "out/tree/scattered").stat().st_blocks * 512 < 2 * MIB
    (file,) = rig.repo.files("vm", "unwritten")
    assert file.xattrs == {b"security.selinux": b"system_u:object_r:etc_t:s0"}
    extract(rig, tmp_path / "more", "unwritten")
    assert (tmp_path / "more/unwritten").read_bytes() == bytes(MIB)


@pytest.mark.parametrize("image", ["ext4-mounted", "xfs-mounted"])
def test_a_mounted_filesystem_points_to_export(rig, made, image):
    save(rig, made / image)
    with pytest.raises(VolumeError, match=r"journal needs replay.*blockhaul export"):
        names(rig)


def test_a_tree_of_xattrs_is_read_and_a_huge_one_is_refused_by_name(rig, made, tmp_path):
    save(rig, made / "xfs")
    assert [file.xattrs for file in rig.repo.files("vm", "xattrs")] == [XATTRS]
    with open(tmp_path / "tar", "wb") as stream:
        assert "/xattrs: not all of it, since its xattr user.huge" in refusals(
            rig, stream, "xattrs"
        )


def test_ntfs_links_holes_and_compression_come_back(rig, made, tmp_path):
    save(rig, made / "ntfs")
    heard = refusals(rig, out := tmp_path / "out")
    assert heard.startswith(
        "cannot read /deduplicated: it is a reparse point of the type 0x80000013"
    )
    assert contents(out) == {
        "Users/me/first": b"linked\n",
        "second": b"linked\n",
        "case/a/file": b"small\n",
        "case/A/file": b"capital\n",
        "packed/text": TEXT,
        "holes": (bytes(2 * MIB) + noise(MIB)[: 64 * KIB]).ljust(8 * MIB, b"\0"),
    }
    assert TEXT[:4096] not in (made / "ntfs").read_bytes()
    assert (out / "holes").stat().st_blocks * 512 == 64 * KIB
    assert (out / "second").samefile(out / "Users/me/first")
    assert (out / "second").stat().st_mtime_ns == 1234567890_123456700
    targets = [os.readlink(out / name) for name in ("interix", "symlink", "junction")]
    assert targets == ["Users/me", "Users/me", "C:/Users"]
    sizes = [file.size for case in "aA" for file in rig.repo.files("vm", f"case/{case}/file")]
    assert sizes == [6, 8]


@pytest.mark.parametrize("name", ["root", "grown", "striped"])
def test_a_logical_volume_is_read_across_its_segments_and_disks(rig, made, tmp_path, name):
    save(rig, made / "first", made / "second")
    extract(rig, tmp_path / "out", f"/vg-0/{name}", member="first")
    assert contents(tmp_path / "out/vg-0" / name) == INNER


def test_a_volume_group_takes_the_place_of_its_partition(rig, made):
    save(rig, made / "first", made / "second")
    assert names(rig, member="first") == ["p1", "vg-0"]
    assert names(rig, member="second") == ["vg-0"]
    volumes = [f"vg-0/{name}" for name in ("grown", "nothing", "root", "snap", "striped")]
    assert names(rig, "vg-0", member="second") == volumes
    with pytest.raises(UsageError, match="--member"):
        names(rig)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("p2", "look in /vg-0"),
        ("vg-0/snap", "is an LVM snapshot.*blockhaul export"),
        ("vg-0/nothing", "of the type zero.*blockhaul export"),
        ("vg-0/striped", "which is not in this snapshot"),
    ],
)
def test_a_logical_volume_that_cannot_be_read_says_why(rig, made, path, message):
    save(rig, made / "first")
    with pytest.raises(VolumeError, match=message):
        names(rig, path)


def test_damaged_lvm_metadata_leaves_its_partition_in_sight(rig, made, tmp_path):
    tool("cp", made / "first", disk := tmp_path / "disk")
    flip(disk, disk.read_bytes().rindex(b"extent_count"))
    save(rig, disk)
    assert names(rig) == ["p1", "p2"]
    with pytest.raises(VolumeError, match="/p2: its LVM metadata is damaged"):
        names(rig, "p2")
