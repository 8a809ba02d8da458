"""Partition tables, what a restore fetches and touches, and the command line."""

import io
import os
import re
import sys
import tarfile

import pytest

from blockhaul import BlockhaulError, DamageError, UsageError, VolumeError
from tests.cli.conftest import bare, cli  # noqa: F401
from tests.files.trees import MIB, fill, noise, state, unprivileged
from tests.filesystems.images import (
    BLOCK,
    blank,
    contents,
    debugfs,
    ext_of,
    extract,
    flip,
    names,
    ntfs_of,
    patch,
    refusals,
    save,
    tool,
    xfs_of,
)

GPT = "label: gpt\n1: start=2048, size=4096\n3: start=8192, size=4096"


def small(directory, files):
    return ext_of(directory, files, "-O", "^has_journal", size=2 * MIB).read_bytes()


@pytest.fixture
def disk(tmp_path):
    """GPT, with ext4 in the first and the third partition."""
    tool("sfdisk", "-q", image := blank(tmp_path / "vm.img", 8 * MIB), stdin=GPT)
    patch(image, MIB, small(tmp_path / "first", {"etc/hosts": b"one", "etc/motd": b"hello"}))
    patch(image, 4 * MIB, small(tmp_path / "third", {"data": b"three"}))
    return image


def test_the_partitions_of_a_gpt_keep_their_numbers(rig, disk, tmp_path):
    save(rig, disk)
    assert names(rig) == ["p1", "p3"]
    assert names(rig, "/p1") == ["p1/etc", "p1/lost+found"]
    assert names(rig, recursive=True)[-3:] == ["p3", "p3/data", "p3/lost+found"]
    extract(rig, tmp_path / "out", "/p3/data", "p1/etc/hosts", "/p3")
    assert contents(tmp_path / "out") == {"p1/etc/hosts": b"one", "p3/data": b"three"}


def test_a_gpt_falls_back_on_its_second_copy(rig, disk, tmp_path):
    flip(disk, 1024 + 33)
    save(rig, disk)
    assert "second is used" in extract(rig, tmp_path / "out", "p1").warnings[0]
    flip(disk, 8 * MIB - 512 + 40)
    save(rig, disk)
    with pytest.raises(VolumeError, match="both copies of its GPT are damaged"):
        names(rig)


def test_logical_partitions_count_from_five_and_swap_is_not_listed(rig, tmp_path):
    table = "2048,2048,S\n4096,,E\n6144,4096\n12288,4096\n18432,2048"
    tool("sfdisk", "-q", image := blank(tmp_path / "vm.img", 12 * MIB), stdin=table)
    tool("mkswap", swap := blank(tmp_path / "swap", MIB))
    patch(image, MIB, swap.read_bytes())
    for number, start in (5, 3), (6, 6):
        patch(image, start * MIB, small(tmp_path / str(number), {"file": b"%d" % number}))
    save(rig, image)
    assert names(rig) == ["p5", "p6", "p7"]
    assert "/p7 is left out" in extract(rig, tmp_path / "out").warnings[0]
    assert contents(tmp_path / "out") == {"p5/file": b"5", "p6/file": b"6"}


@pytest.mark.parametrize(
    "answers", ["g\nn\n1\n256\n767\nw\n", "o\nn\np\n1\n256\n767\nw\n"], ids=["GPT", "MBR"]
)
def test_sectors_of_4096_bytes_are_recognised(rig, tmp_path, answers):
    tool("fdisk", "-b", "4096", image := blank(tmp_path / "vm.img", 4 * MIB), stdin=answers)
    patch(image, MIB, small(tmp_path, {"file": b"x"}))
    save(rig, image)
    assert names(rig, "p1/file") == ["p1/file"]


def test_luks_points_to_export_and_costs_no_other_partition(rig, disk, tmp_path):
    quick = "--type=luks1", "--pbkdf-force-iterations=1000", "--key-file=-"
    tool(
        "cryptsetup",
        "luksFormat",
        "-q",
        *quick,
        locked := blank(tmp_path / "luks", 4 * MIB),
        stdin="key",
    )
    patch(disk, 4 * MIB, locked.read_bytes()[: 2 * MIB])
    save(rig, disk)
    with pytest.raises(VolumeError, match=r"/p3: it is encrypted with LUKS.*blockhaul export"):
        names(rig, "p3")
    assert "/p3: it is encrypted" in refusals(rig, tmp_path / "out")
    assert contents(tmp_path / "out").keys() == {"p1/etc/hosts", "p1/etc/motd"}


def test_an_image_file_that_was_backed_up_as_it_is_says_so(rig, tmp_path):
    tool("qemu-img", "create", "-qf", "qcow2", tmp_path / "image", "1M")
    save(rig, tmp_path / "image")
    with pytest.raises(VolumeError, match="back it up as qcow2:PATH"):
        names(rig)


@pytest.mark.parametrize(
    ("make", "most"),
    [(lambda *both: ext_of(*both, size=64 << 30), 8), (xfs_of, 12), (ntfs_of, 12)],
    ids=["ext4", "XFS", "NTFS"],
)
def test_one_file_costs_its_own_blocks_and_a_few_more(rig, tmp_path, make, most):
    files = {"before": noise(4 * MIB, 1), "wanted": noise(4 * BLOCK), "zafter": noise(4 * MIB, 2)}
    save(rig, make(tmp_path, files))
    rig.store.log.clear()
    assert names(rig, "wanted") == ["wanted"]
    assert len(rig.store.requests("get", "data/")) <= most
    rig.store.log.clear()
    result = extract(rig, tmp_path / "out", "wanted")
    assert contents(tmp_path / "out") == {"wanted": files["wanted"]}
    assert len(rig.store.requests("get", "data/")) <= most + 5
    assert result.bytes_downloaded < (5 + 3) * BLOCK  # the metadata is mostly zeros


@pytest.mark.parametrize("make", [ext_of, xfs_of, ntfs_of], ids=["ext4", "XFS", "NTFS"])
def test_several_chosen_files_keep_their_own_content(rig, tmp_path, make):
    files = {name: noise(BLOCK + seed, seed) for seed, name in enumerate("abc")}
    save(rig, make(tmp_path, files))
    extract(rig, tmp_path / "out", *files)
    assert contents(tmp_path / "out") == files


def test_directories_above_a_path_are_left_as_they_are_and_pass_on_no_acl(rig, disk, tmp_path):
    save(rig, disk)
    fill(out := tmp_path / "out", {"p1/etc/hosts": b"old", "p1/etc/mine": b"kept"})
    tool("setfacl", "-m", "d:u:77:rwx", out / "p1/etc")
    (out / "p1").chmod(0o711)
    with pytest.raises(BlockhaulError, match="--overwrite"):
        extract(rig, out, "p1/etc/hosts")
    before = state(out)
    extract(rig, out, "p1/etc/hosts", overwrite=True)
    after = state(out)
    assert contents(out) == {"p1/etc/hosts": b"one", "p1/etc/mine": b"kept"}
    assert (after["p1"], after["p1/etc"]["xattrs"]) == (before["p1"], before["p1/etc"]["xattrs"])
    assert after["p1/etc/hosts"]["xattrs"] == {}


@pytest.mark.parametrize("kind", ["partitions", "NTFS"])
def test_a_root_with_no_mode_of_its_own_leaves_the_targets_alone(rig, request, tmp_path, kind):
    image = ntfs_of(tmp_path, {"a": b"x"}) if kind == "NTFS" else request.getfixturevalue("disk")
    save(rig, image)
    (out := tmp_path / "out").mkdir()
    out.chmod(0o1750)
    extract(rig, out)
    assert out.stat().st_mode & 0o7777 == 0o1750
    extract(rig, stream := io.BytesIO())
    stream.seek(0)
    with tarfile.open(fileobj=stream) as archive:
        assert archive.getnames()[0] == ("a" if kind == "NTFS" else "p1")


def test_a_user_who_is_not_root_gets_the_files(rig, tmp_path):
    debugfs(
        image := ext_of(tmp_path, {"shut/file": b"x"}),
        "sif shut mode 040500",
        "sif shut/file uid 4321",
    )
    save(rig, image)
    extract(rig, tmp_path / "imports")  # that user may be unable to import modules
    with unprivileged(rig) as home:
        result = extract(rig, home / "out", "shut")
        assert contents(home / "out") == {"shut/file": b"x"}
        (home / "out/shut").chmod(0o700)
    assert "the owner could not be set" in result.warnings[0]


def test_a_link_in_the_target_is_not_followed(rig, disk, tmp_path):
    save(rig, disk)
    for name in "out", "elsewhere":
        (tmp_path / name).mkdir()
    (tmp_path / "out/p3").symlink_to(tmp_path / "elsewhere")
    extract(rig, tmp_path / "out", "p3/data", overwrite=True)
    assert os.listdir(tmp_path / "elsewhere") == []
    assert (tmp_path / "out/p3/data").read_bytes() == b"three"


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        ("/p2", {}, "has no /p2; `blockhaul ls SNAPSHOT /`"),
        ("/p1/etc/hosts/x", {}, "has no /p1/etc/hosts/x"),
        ("/p1/../p3", {}, "without .."),
        ("/p1", {"salvage": True}, "--salvage is for all of a disk"),
    ],
)
def test_wrong_usage_writes_nothing(rig, disk, tmp_path, path, options, message):
    save(rig, disk)
    with pytest.raises(UsageError, match=message):
        extract(rig, tmp_path / "out", "/p3", path, **options)
    assert not (tmp_path / "out").exists()


def test_a_path_through_a_link_says_where_that_leads(rig, tmp_path):
    debugfs(image := ext_of(tmp_path, {"usr/lib/x": b""}), "symlink lib usr/lib")
    save(rig, image)
    with pytest.raises(UsageError, match="/lib is a link to usr/lib"):
        names(rig, "lib/x")


def test_damage_to_the_backup_is_not_blamed_on_the_filesystem(rig, tmp_path):
    save(rig, ntfs_of(tmp_path, {"file": noise(8 * MIB)}))
    pack = max(rig.memory.names("data/"), key=lambda name: len(rig.memory.objects[name]))
    rig.memory.flip(pack, len(rig.memory.objects[pack]) // 2)
    with pytest.raises(DamageError):
        extract(rig, tmp_path / "out", "file")
    assert contents(tmp_path / "out") == {}


@pytest.mark.usefixtures("rig")
def test_the_command_line_lists_and_restores(cli, disk, tmp_path):  # noqa: F811
    cli("backup", str(disk), "--name", "vm")
    assert cli("ls", "vm").out == "p1/\np3/\n"
    assert cli("ls", "vm", "/p3/data", "--json").json[0]["size"] == 5
    assert cli("restore", "vm", "out", "--path", "/p1/etc", "--json").json["bytes_written"] == 8
    assert (tmp_path / "out/p1/etc/motd").read_bytes() == b"hello"
    assert cli("restore", "vm", "rbd:pool/image", "--path", "/p1").failed(2, "to a directory")
    patch(disk, 4 * MIB, b"LUKS\xba\xbe")
    cli("backup", str(disk), "--name", "vm")
    outcome = cli("ls", "vm", "-R")
    assert outcome.failed(1, "1 path of vm.img could not be read")
    assert "p1/etc/hosts\n" in outcome.out
    assert "/p3: it is encrypted with LUKS" in outcome.err


@pytest.mark.parametrize("ticks", [0, (1 << 63) - 1], ids=["1601", "30828"])
def test_times_that_only_windows_has_stop_nothing(rig, cli, tmp_path, ticks):  # noqa: F811
    image = ntfs_of(tmp_path, {})
    (file := tmp_path / "file").write_bytes(b"old")
    os.utime(file, (0, 1234567890))
    tool("ntfscp", "-qt", image, file, "file")
    stored, content = (
        (1234567890 * 10**7 + 116444736 * 10**9).to_bytes(8, "little"),
        image.read_bytes(),
    )
    assert stored in content
    image.write_bytes(content.replace(stored, ticks.to_bytes(8, "little")))
    cli("backup", str(image), "--name", "vm")
    assert re.search(" (160[01]|30828)-.* file", cli("ls", "vm", "--long").out)
    assert cli("restore", "vm", "out", "--path", "/").status == 0
    assert (tmp_path / "out/file").read_bytes() == b"old"
    assert cli("restore", "vm", "/dev/null", "--path", "/").status == 0


def test_without_the_extra_it_says_how_to_install_it(cli, disk, monkeypatch):  # noqa: F811
    monkeypatch.setitem(sys.modules, "pyfsext", None)
    cli("backup", str(disk), "--name", "vm")
    for words in ("ls", "vm", "/p1"), ("ls", "vm", "-R"), ("restore", "vm", "out", "--path", "/p1"):
        assert cli(*words).failed(1, "pip install '.[filesystems]'")


@pytest.mark.slow
def test_a_large_file_is_read_ahead_up_to_its_end_and_no_further(rig, tmp_path):
    files = {name: noise(9 * MIB, seed) for seed, name in enumerate("abc")}
    save(rig, ext_of(tmp_path, files, "-b", "4096", size=48 * MIB))
    for name in files:
        result = extract(rig, tmp_path / name, name)
        assert (tmp_path / name / name).read_bytes() == files[name]
        assert result.bytes_downloaded < 9 * MIB + 4 * BLOCK
