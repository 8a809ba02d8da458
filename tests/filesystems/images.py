"""Disk images made by the real tools, and short ways to read them back."""

import os
import subprocess

import pytest

from blockhaul import Observer, VolumeError, open_source
from tests.files.trees import KIB, MIB, every_kind, fill, noise, set_xattr, sparse
from tests.support.programs import require
from tests.support.rig import own_budget

BLOCK = 64 * KIB
MANY = {f"many/{'long name ' * 8}{number}": b"%d" % number for number in range(300)}


def tool(*words, stdin=""):
    require(words[0])
    done = subprocess.run(words, input=os.fsencode(stdin), capture_output=True)
    assert done.returncode == 0, done.stderr
    return os.fsdecode(done.stdout)


def blank(path, size):
    sparse(path, size, {})
    return path


def patch(image, offset, data):
    with open(image, "r+b") as file:
        os.pwrite(file.fileno(), data, offset)


def flip(image, offset):
    with open(image, "r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1]), offset)


def awkward(root, *, socket=True):
    """Every kind of entry, and all that the libraries read wrongly."""
    root.mkdir()
    every_kind(root, socket=socket)
    fill(root, MANY | {"\ufeffmarked": b"a name that starts with a BOM", "short": noise(100)})
    os.symlink(b"\xff" + b"long/" * 190, root / "long-link")
    set_xattr(root / "short", "user.long", noise(300))
    sparse(root / "hole-last", 2 * MIB, {0: noise(48 * KIB)})
    sparse(root / "scattered", 4 * MIB, {at * 8 * KIB: noise(4 * KIB, at) for at in range(400)})
    return root


def ext(image, source=None, *options, size=16 * MIB, kind="ext4"):
    blank(image, size)
    tool("mke2fs", "-qF", "-t", kind, *(("-d", source) if source else ()), *options, image)
    return image


def ext_of(directory, files, *options, **more):
    directory.mkdir(exist_ok=True)
    fill(directory / "source", files)
    return ext(directory / "ext.img", directory / "source", *options, **more)


def debugfs(image, *requests):
    return tool("debugfs", "-w", "-f", "-", image, stdin="\n".join(requests))


def xfs_of(directory, files, *options):
    """Paths may lie in directories, and have no spaces."""
    tree = {}
    for number, (path, content) in enumerate(files.items()):
        *folders, name = path.split("/")
        place = tree
        for folder in folders:
            place = place.setdefault(folder, {})
        place[name] = directory / f"content-{number}"
        place[name].write_bytes(content)

    def lines(folder):
        for name, inside in folder.items():
            if isinstance(inside, dict):
                yield from (f"{name} d--750 1 2", *lines(inside))
            else:
                yield f"{name} -u-641 3 70000 {inside}"
        yield "$"

    prototype = directory / "prototype"
    prototype.write_bytes(os.fsencode("\n".join(["none", "0 0", "d--755 0 0", *lines(tree), ""])))
    image = blank(directory / "xfs.img", 310 * MIB)  # groups of no power of two
    tool("mkfs.xfs", "-qf", "-p", prototype, *options, image)
    return image


def xfs_db(image, *commands):
    return tool("xfs_db", "-x", *(word for each in commands for word in ("-c", each)), image)


def ntfs_of(directory, files, *options):
    """A name with a colon is a stream of the file before it."""
    image = blank(directory / "ntfs.img", 16 * MIB)
    tool("mkntfs", "-qQF", *options, image)
    for path, content in files.items():
        name, _, stream = path.partition(":")
        (directory / "content").write_bytes(content)
        words = "env", "LC_ALL=C.UTF-8", "ntfscp", "-q", *(("-N", stream) if stream else ())
        tool(*words, image, directory / "content", name)
    return image


def save(rig, *images):
    sources = [open_source(image) for image in images]
    return rig.repo.backup(sources, name="vm", budget=own_budget())


def names(rig, path="", **options):
    return [os.fsdecode(file.path) for file in rig.repo.files("vm", path, **options)]


def extract(rig, target, *paths, **options):
    return rig.repo.restore("vm", target, paths=paths or "/", budget=own_budget(), **options)


def contents(root):
    files = (path for path in root.rglob("*") if path.is_file() and not path.is_symlink())
    return {str(path.relative_to(root)): path.read_bytes() for path in files}


def refusals(rig, target, *paths):
    """The warnings of a restore that leaves something out, and so must fail."""
    heard = []

    class Listener(Observer):
        def warning(self, message):
            heard.append(message)

    with pytest.raises(VolumeError, match="could not be read, and the rest is"):
        extract(rig, target, *paths, observer=Listener())
    return "\n".join(heard)
