"""Repositories written by the real restic, and ways to read and alter them."""

import base64
import functools
import hashlib
import json
import os
import random
import socket
import stat
import subprocess
import tempfile
from contextlib import chdir, suppress
from pathlib import Path

from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt
from cryptography.hazmat.primitives.poly1305 import Poly1305

from blockhaul.importers.restic.encoding import Key
from tests.support.stores import MemoryStore

PASSWORD = "pässword"
ODD_NAMES = (b"caf\xe9\xff", b'q"\\x41\\', b"\a\n\t\x7f", "é\u00a0\u2028\U000e0001\ufffd".encode())


def restic(repository, *arguments, cwd=None):
    environment = {"PATH": os.environ["PATH"], "RESTIC_PASSWORD": PASSWORD, "TZ": "Asia/Kathmandu"}
    command = ["restic", "--no-cache", "--quiet", "--repo", repository, *arguments]
    subprocess.run(command, cwd=cwd, env=environment, check=True, capture_output=True)


def init(repository, version="2"):
    """As `restic init`, but with a key that takes no time to open."""
    for name, data in _empty_repository(version).items():
        Path(repository, name).parent.mkdir(parents=True, exist_ok=True)
        Path(repository, name).write_bytes(data)


@functools.cache
def _empty_repository(version):
    with tempfile.TemporaryDirectory() as folder:
        restic(folder, "init", "--repository-version", version)
        store = load(Path(folder))
    [name] = store.names("keys/")
    file = json.loads(store.objects.pop(name))
    master = _wrapping_key(file).decrypt(base64.b64decode(file["data"]), name)
    file |= {"N": 2, "p": 1}
    file["data"] = base64.b64encode(seal(_wrapping_key(file), bytes(master))).decode()
    add(store, "keys/", json.dumps(file).encode())
    return store.objects


def _wrapping_key(file):
    scrypt = Scrypt(base64.b64decode(file["salt"]), 64, file["N"], file["r"], file["p"])
    derived = scrypt.derive(PASSWORD.encode())
    return Key(derived[:32], derived[32:48], derived[48:])


def make_tree(root):
    root.mkdir()
    generator = random.Random(0)
    (root / "large").write_bytes(generator.randbytes(3 << 20) + bytes(2 << 20))
    (root / "empty").touch()
    for number in range(40):
        (root / f"d{number}").mkdir()
        (root / f"d{number}" / "file").write_bytes(generator.randbytes(100) * number)
    for name in ODD_NAMES:
        (root / os.fsdecode(name)).write_bytes(name)
    (root / "raw-link").symlink_to(os.fsdecode(b"to\xff\xfe"))
    (root / "link").symlink_to('a\\n"é')
    os.link(root / "d1" / "file", root / "hard")
    os.mkfifo(root / "fifo")
    with chdir(root), socket.socket(socket.AF_UNIX) as listener:
        listener.bind("socket")
    with suppress(PermissionError):
        os.mknod(root / "char", stat.S_IFCHR | 0o600, os.makedev(240, 3))
        os.mknod(root / "block", stat.S_IFBLK | 0o600, os.makedev(240, 70000))
    with suppress(OSError):
        os.setxattr(root / "large", "user.binary", b"\0\xff")
        os.setxattr(root / "d2", "user.empty", b"")
    (root / "empty").chmod(0o6751)
    (root / "d3").chmod(0o1777)
    os.utime(root / "empty", ns=(0, 1_234_567_890_000_000_001))
    os.utime(root / "hard", ns=(0, -1_500_000_000))


def on_disk(directory, prefix=b""):
    found = {}
    for entry in os.scandir(os.fsencode(directory)):
        status, path = entry.stat(follow_symlinks=False), prefix + entry.name
        if stat.S_ISSOCK(status.st_mode):  # restic leaves them out
            continue
        data = b""
        if stat.S_ISREG(status.st_mode):
            with open(entry.path, "rb") as file:
                data = file.read()
        elif stat.S_ISDIR(status.st_mode):
            found |= on_disk(entry.path, path + b"/")
        xattrs = {
            os.fsencode(name): os.getxattr(entry.path, name, follow_symlinks=False)
            for name in os.listxattr(entry.path, follow_symlinks=False)
        }
        target = os.readlink(entry.path) if entry.is_symlink() else b""
        facts = (status.st_mode, status.st_uid, status.st_gid, status.st_mtime_ns, status.st_rdev)
        found[path] = (*facts, target, xattrs, hashlib.sha256(data).hexdigest())
    return found


def walk(archive, directory, prefix=b""):
    for node in archive.children(directory):
        yield prefix + node.name, node
        if stat.S_ISDIR(node.mode):
            yield from walk(archive, node, prefix + node.name + b"/")


def in_archive(archive, snapshot):
    found = {}
    for path, node in walk(archive, archive.root(snapshot)):
        data = b""
        if stat.S_ISREG(node.mode):
            data = b"".join(archive.read(list(archive.pieces(node))))
        assert len(data) == node.size
        facts = (node.mode, node.uid, node.gid, node.mtime, node.device)
        found[path] = (*facts, node.target, node.xattrs, hashlib.sha256(data).hexdigest())
    return found


def load(repository):
    store = MemoryStore()
    for path in repository.rglob("*"):
        if path.is_file():
            store.put(str(path.relative_to(repository)), path.read_bytes())
    return store


def seal(key, plain):
    nonce = os.urandom(16)
    body = Cipher(algorithms.AES(key.cipher), modes.CTR(nonce)).encryptor().update(plain)
    pad = Cipher(algorithms.AES(key.mac_k), modes.ECB()).encryptor().update(nonce)
    return nonce + body + Poly1305.generate_tag(key.mac_r + pad, body)


def add(store, prefix, data):
    name = prefix + hashlib.sha256(data).hexdigest()
    store.put(name, data)
    return name


def add_document(store, key, prefix, document):
    return add(store, prefix, seal(key, json.dumps(document).encode()))
