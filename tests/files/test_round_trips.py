"""What is restored is what was backed up."""

import errno
import io
import os
import subprocess
import tarfile

import pytest

from blockhaul import StreamSource, UsageError
from tests.files.trees import (
    KIB,
    MIB,
    ODD_NAMES,
    back_up,
    every_kind,
    fill,
    noise,
    paths,
    restore,
    rsync_differences,
    sparse,
    state,
    unprivileged,
)
from tests.support.programs import require


def check_every_kind(rig, tree, out):
    every_kind(tree)
    assert not back_up(rig, tree).problems
    for overwrite in False, True:
        assert restore(rig, out, overwrite=overwrite).warnings == ()
        assert state(out) == state(tree)
        assert rsync_differences(tree, out) == b""
        assert (out / "holes").stat().st_blocks * 512 <= 64 * KIB


@pytest.mark.slow
def test_every_kind_of_entry_comes_back(rig, tree, out):
    check_every_kind(rig, tree, out)


@pytest.mark.slow
def test_every_kind_of_entry_comes_back_for_a_user_who_is_not_root(rig):
    with unprivileged(rig) as home:
        check_every_kind(rig, home / "tree", home / "out")


def test_a_read_only_file_with_xattrs_is_restored_over_itself_by_its_owner(rig):
    with unprivileged(rig) as home:
        fill(home, {"tree/file": b"x"})
        os.setxattr(home / "tree/file", "user.k", b"v")
        os.chmod(home / "tree/file", 0o444)
        back_up(rig, home / "tree")
        restore(rig, home / "out")
        assert restore(rig, home / "out", overwrite=True).warnings == ()
        assert state(home / "out") == state(home / "tree")


@pytest.mark.skipif(os.geteuid() != 0, reason="it needs two users")
def test_a_user_gets_anothers_files_with_a_warning_and_without_set_id_bits(rig, tree):
    every_kind(tree)
    back_up(rig, tree)
    with unprivileged(rig) as home:
        warnings = restore(rig, home / "out").warnings
        assert any("the owner could not be set" in warning for warning in warnings)
        assert (home / "out/program").stat().st_mode & 0o7777 == 0o755
        assert (home / "out/zlink").read_bytes() == b"x"


@pytest.mark.slow
def test_gnu_tar_unpacks_every_kind_of_entry(rig, tree, out):
    require("tar")
    every_kind(tree, socket=False)
    back_up(rig, tree)
    out.mkdir()
    words = ["tar", "-xp", "--xattrs", "--xattrs-include=*", "--numeric-owner", "-C", out]
    subprocess.run(words, input=rig.streamed("tree"), check=True, capture_output=True)
    assert state(out) == state(tree)
    assert rsync_differences(tree, out) == b""


def test_tar_leaves_a_socket_out_with_a_warning(rig, tree):
    os.mknod(tree / "socket", 0o140600)
    back_up(rig, tree)
    (warning,) = restore(rig, stream := io.BytesIO()).warnings
    assert "socket" in warning
    with tarfile.open(fileobj=io.BytesIO(stream.getvalue())) as archive:
        assert archive.getnames() == ["."]


def test_names_that_are_not_text_stay_apart_and_can_be_chosen(rig, tree, out):
    fill(tree, {name: name for name in ODD_NAMES})
    back_up(rig, tree)
    assert [file.path for file in rig.repo.files("tree")] == sorted(ODD_NAMES)
    restore(rig, out, paths=[b"\x81"])
    assert {path.name: path.read_bytes() for path in out.iterdir()} == {"\udc81": b"\x81"}


def test_the_second_name_of_a_file_is_restored_alone(rig, tree, out):
    every_kind(tree)
    back_up(rig, tree)
    restore(rig, out, paths="program")
    assert os.listdir(out) == ["program"]
    assert state(out)["program"] == state(tree)["program"] | {"first name": "program"}


def test_a_filesystem_without_xattrs_is_backed_up_whole(rig, tree, out, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EOPNOTSUPP, "not supported")

    fill(tree, {"a/small": b"x", "large": noise(5 * MIB)})
    with monkeypatch.context() as patch:
        patch.setattr(os, "listxattr", refuse)
        result = back_up(rig, tree)
    assert (result.problems, result.warnings) == ((), ())
    restore(rig, out)
    assert state(out) == state(tree)


def test_a_default_acl_above_the_target_reaches_nothing_in_it(rig, tree, tmp_path):
    require("setfacl")
    fill(tree, {"a/b": b"x", "c": b"y"})
    back_up(rig, tree)
    subprocess.run(["setfacl", "-m", "d:u:4321:rwx", tmp_path], check=True)
    restore(rig, tmp_path / "out")
    assert state(tmp_path / "out") == state(tree)
    restore(rig, tmp_path / "part", paths=["a/b", "c"])
    assert state(tmp_path / "part") | {".": None} == state(tree) | {".": None}


def test_paths_may_be_longer_than_path_max(rig, tree, out):
    def bottom(root, *, make):
        fd = os.open(root, os.O_RDONLY)
        for _ in range(30):
            if make:
                os.mkdir("d" * 200, dir_fd=fd)
            above, fd = fd, os.open("d" * 200, os.O_RDONLY, dir_fd=fd)
            os.close(above)
        return fd

    fd = bottom(tree, make=True)
    with open(f"/proc/self/fd/{fd}/file", "wb") as file:
        file.write(b"far down")
    os.symlink("file", "link", dir_fd=fd)
    os.link("file", tree / "top", src_dir_fd=fd)
    os.close(fd)
    assert not back_up(rig, tree).problems
    restore(rig, out)
    fd = bottom(out, make=False)
    assert os.stat("link", dir_fd=fd).st_ino == (out / "top").stat().st_ino
    os.close(fd)
    assert (out / "top").read_bytes() == b"far down"


@pytest.mark.parametrize("size", [64 * KIB, 64 * KIB + 1, MIB + 1, 4 * MIB, 4 * MIB + 1, 13 * MIB])
def test_a_file_of_any_size_comes_back(rig, tree, out, size):
    fill(tree, {"before": b"1", "file": noise(size), "later": b"2"})
    back_up(rig, tree)
    restore(rig, out)
    assert state(out) == state(tree)


def test_holes_are_neither_read_nor_written(rig, tree, out):
    size, parts = 1 << 40, {n << 33: noise(4096, n) for n in range(1, 100)}
    sparse(tree / "thin", size, parts)
    sparse(tree / "void", size, {})
    assert back_up(rig, tree).bytes_read < 8 * MIB
    restore(rig, out)
    for name in "thin", "void":
        status = (out / name).stat()
        assert status.st_size == size
        assert status.st_blocks * 512 < 8 * MIB
    with open(out / "thin", "rb") as file:
        for offset, data in parts.items():
            assert os.pread(file.fileno(), 4098, offset - 1) == b"\0" + data + b"\0"


def test_an_empty_directory_and_an_empty_stream_come_back(rig, tree, out):
    back_up(rig, tree)
    restore(rig, out)
    assert (state(out), paths(rig)) == (state(tree), [])
    rig.backup(StreamSource(io.BytesIO()), "stream")
    assert rig.streamed("stream") == b""


def test_chosen_paths_come_with_the_directories_above_them(rig, tree, out):
    fill(tree, dict.fromkeys(["a/b/c", "a/b/d/e", "a/bb", "a.b", "z"], b"x"))
    back_up(rig, tree)
    restore(rig, out, paths=["/a/b/", "a/b/c", "./z"])
    whole, part = state(tree), state(out)
    del part["."]
    assert part == {name: whole[name] for name in ["a", "a/b", "a/b/c", "a/b/d", "a/b/d/e", "z"]}


@pytest.mark.parametrize("path", ["missing", "../tree", "a/../a", "a\0"])
def test_a_path_that_the_tree_lacks_is_refused_before_any_write(rig, tree, out, path):
    fill(tree, {"a": b"x"})
    back_up(rig, tree)
    with pytest.raises(UsageError):
        restore(rig, out, paths=["a", path])
    assert not out.exists()


def test_several_members_each_get_their_name(rig, tree, out, tmp_path):
    fill(tmp_path, {"tree/a": b"1", "other/tree/b": b"2", "disk": b"3"})
    sources = [tree, tmp_path / "other/tree", tmp_path / "disk", StreamSource(io.BytesIO(b"4"))]
    members = rig.repo.backup(sources, name="all").snapshot.members
    assert [member.kind for member in members] == ["tree", "tree", "volume", "stream"]
    restore(rig, out, "all")
    first, second, disk, stream = (out / member.name for member in members)
    assert (state(first), state(second)) == (state(tree), state(sources[1]))
    assert (disk.read_bytes(), stream.read_bytes()) == (b"3", b"4")
    with pytest.raises(UsageError, match="--member"):
        restore(rig, tmp_path / "one", "all", paths="b")
    restore(rig, tmp_path / "one", "all", member=members[1].name, paths="b")
    assert os.listdir(tmp_path / "one") == ["b"]
