"""Making trees, and comparing them without the code under test."""

import contextlib
import errno
import hashlib
import os
import random
import stat
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from blockhaul import DirectorySource
from tests.support.programs import require, unavailable
from tests.support.rig import own_budget

KIB, MIB = 1 << 10, 1 << 20
NOBODY = 65534
ODD_NAMES = [b"\x80", b"\x81", b"a\nb", "\u00e9".encode(), "e\u0301".encode(), b"-", b"n" * 255]


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def fill(root, files):
    for name, content in files.items():
        path = root / os.fsdecode(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def sparse(path, size, parts):
    with open(path, "wb") as file:
        file.truncate(size)
        for offset, data in parts.items():
            os.pwrite(file.fileno(), data, offset)


def settle():
    """A file that changed in the last 20 ms gets no stamp."""
    time.sleep(0.03)


def back_up(rig, root, name="tree", **options):
    rules = {key: options.pop(key) for key in ("exclude", "one_file_system") if key in options}
    return rig.backup(DirectorySource(root, **rules), name, **options)


def restore(rig, target, snapshot="tree", **options):
    return rig.repo.restore(snapshot, target, **{"budget": own_budget(), **options})


def paths(rig, snapshot="tree"):
    return [os.fsdecode(file.path) for file in rig.repo.files(snapshot, recursive=True)]


def state(root):
    """All that a restore must reproduce, by path."""
    found, firsts = {}, {}
    for path in [root, *sorted(root.rglob("*"))]:
        status, name = path.lstat(), str(path.relative_to(root))
        names = os.listxattr(path, follow_symlinks=False)
        found[name] = {
            "mode": status.st_mode,
            "owner": (status.st_uid, status.st_gid),
            "mtime": status.st_mtime_ns,
            "device": status.st_rdev,
            "first name": firsts.setdefault(status.st_ino, name),
            "xattrs": {each: os.getxattr(path, each, follow_symlinks=False) for each in names},
        }
        if stat.S_ISREG(status.st_mode):
            found[name]["content"] = hashlib.sha1(path.read_bytes()).hexdigest()
        elif stat.S_ISLNK(status.st_mode):
            found[name]["target"] = os.readlink(path)
    return found


def rsync_differences(source, copy):
    require("rsync")
    words = ["rsync", "-naHAXc", "--itemize-changes", "--delete", f"{source}/", f"{copy}/"]
    return subprocess.run(words, capture_output=True, check=True).stdout


def set_xattr(path, name, value):
    try:
        os.setxattr(path, name, value, follow_symlinks=False)
    except OSError as error:
        if error.errno != errno.EOPNOTSUPP:
            raise
        unavailable("the temporary directory has no xattrs")


def every_kind(root, *, socket=True):
    """With devices and other owners, if this user may make them."""
    require("setfacl")
    fill(root, {name: name for name in ODD_NAMES})
    fill(root, {"empty": b"", "a/b/c": b"deep", "a.b": b"sorts between", "shut/in": b"x"})
    fill(root, {"middle": noise(700 * KIB), "program": b"#!", "acl/older": b"has no ACL"})
    sparse(root / "holes", 4 * MIB, {MIB: noise(8192)})
    for name in "void", "sticky":
        (root / name).mkdir()
    for name, target in {
        "odd": b"\xe9",
        "absolute": b"/nowhere",
        "up": b"..",
        "to-a": b"a",
    }.items():
        os.symlink(target, root / name)
    os.mkfifo(root / "fifo")
    if socket:
        os.mknod(root / "socket", stat.S_IFSOCK | 0o640)
    if os.geteuid() == 0:
        with contextlib.suppress(PermissionError):
            os.mknod(root / "character", stat.S_IFCHR | 0o600, os.makedev(240, 300))
            os.mknod(root / "block", stat.S_IFBLK | 0o600, os.makedev(240, 1))
        for name in "program", "odd", "a", "fifo":
            os.chown(root / name, 1234, 5678, follow_symlinks=False)
    os.link(root / "program", root / "a/second")
    os.link(root / "shut/in", root / "zlink")
    for name in "program", "a", ".":
        set_xattr(root / name, "user.k", b"\0\xff")
        set_xattr(root / name, "user.empty", b"")
    subprocess.run(["setfacl", "-m", "u:4321:rw", root / "middle"], check=True)
    subprocess.run(["setfacl", "-m", "d:g:4321:rx,u:77:x", root / "acl"], check=True)
    for name, mode in {"program": 0o4755, "sticky": 0o3777, "shut": 0o500, ".": 0o751}.items():
        os.chmod(root / name, mode)
    for number, path in enumerate([*root.rglob("*"), root]):
        when = (number - 2) * 10**16 + 123_456_789  # the first are before 1970
        os.utime(path, ns=(when, when), follow_symlinks=False)


@contextlib.contextmanager
def unprivileged(rig):
    """Yields a directory of a user who is not root, as that user."""
    with tempfile.TemporaryDirectory() as name:
        if os.geteuid():
            yield Path(name)
            return
        with tempfile.TemporaryDirectory() as first:  # that user may be unable to import modules
            back_up(rig, first, "imports", exclude=["x"])
            restore(rig, first, "imports", overwrite=True)
        os.chown(name, NOBODY, NOBODY)
        os.setresgid(NOBODY, NOBODY, 0)
        os.setresuid(NOBODY, NOBODY, 0)
        try:
            yield Path(name)
        finally:
            os.setresuid(0, 0, 0)
            os.setresgid(0, 0, 0)


@contextlib.contextmanager
def mounted(path, size="1m"):
    path.mkdir()
    words = ["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", path]
    if subprocess.run(words, capture_output=True).returncode:
        pytest.skip("a tmpfs cannot be mounted here")
    try:
        yield path
    finally:
        subprocess.run(["umount", path], check=True)
