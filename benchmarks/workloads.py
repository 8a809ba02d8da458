"""The volumes that are measured. All follow from a seed, except for the content of /usr."""

import contextlib
import hashlib
import os
import random
import shutil
import subprocess
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from benchmarks.files import BLOCK, GIB, KIB, MIB, TIB, allocated
from benchmarks.measure import BenchmarkError, Command, UnavailableError, run

PAGE = 4 * KIB
RUN = 4 * MIB
LEAF = 128 * BLOCK
DISK_LIMIT = 45 * 10**9
_UUID = "b10c4a01-0000-4000-8000-000000000001"


def write_random(path: Path, offsets: Iterable[int], length: int, seed: str) -> None:
    """Write the next `length` bytes of the seed's stream at each offset of an existing file."""
    key = hashlib.sha256(seed.encode()).digest()
    stream = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()
    zeros = bytes(length)
    with path.open("r+b") as file:
        for offset in offsets:
            file.seek(offset)
            file.write(stream.update(zeros))


def create(path: Path, size: int, offsets: Iterable[int], length: int, seed: str) -> Path:
    with path.open("wb") as file:
        file.truncate(size)
    write_random(path, offsets, length, seed)
    return path


def pick(size: int, unit: int, count: int, seed: str) -> list[int]:
    """The offsets of `count` different units of a volume, in order."""
    return sorted(random.Random(seed).sample(range(0, size, unit), count))


def holes(path: Path, size: int) -> Path:
    return create(path, size, [], 0, "")


def written_zeros(path: Path, size: int) -> Path:
    with path.open("wb") as file:
        file.writelines(bytes(RUN) for _ in range(size // RUN))
    return path


def dense(path: Path, size: int) -> Path:
    return create(path, size, range(0, size, RUN), RUN, "data")


def scattered(path: Path, size: int, data: int) -> Path:
    """The bytes of `dense(data)`, in runs that are spread over `size` bytes of holes."""
    return create(path, size, pick(size, RUN, data // RUN, "runs"), RUN, "data")


def full_map(path: Path, size: int) -> Path:
    """One distinct page under every leaf of the map."""
    return create(path, size, range(0, size, LEAF), PAGE, "leaves")


def compressible(path: Path, size: int, seed: str) -> Path:
    """Distinct blocks, each an eighth random and the rest a hole."""
    return create(path, size, range(0, size, BLOCK), BLOCK // 8, seed)


def ext4_image(path: Path, scale: float) -> None:
    """An image of /usr or, at a smaller scale, of the directory in it that is nearest in size."""
    mke2fs = shutil.which("mke2fs") or shutil.which("mke2fs", path="/usr/sbin:/sbin")
    if not mke2fs:
        raise UnavailableError("mke2fs is not installed")
    listing = run(Command(["du", "--block-size=1", "--max-depth=2", "/usr"])).output
    sizes = {name: int(size) for size, name in (line.split("\t") for line in listing.splitlines())}
    tree = min(sizes, key=lambda name: abs(sizes[name] - scale * sizes["/usr"]))
    size = (sizes[tree] * 6 // 5 + 64 * MIB) // MIB
    options = ["-q", "-t", "ext4", "-b", "4096", "-i", "8192", "-U", _UUID]
    arguments = [mke2fs, *options, "-E", f"hash_seed={_UUID}", "-d", tree, path, f"{size}M"]
    run(Command(arguments, {"E2FSPROGS_FAKE_TIME": "1700000000"}))


@contextlib.contextmanager
def loop_device(backing: Path) -> Iterator[Path]:
    # With direct I/O the backing file's zeros stay out of the page cache, so each read is alike.
    attach = ["losetup", "--find", "--show", "--read-only", "--direct-io=on", backing]
    try:
        device = run(Command(attach)).output
    except BenchmarkError as error:
        reason = " ".join(str(error).splitlines()[-2:])
        raise UnavailableError(f"no loop device can be made: {reason}") from error
    try:
        yield Path(device)
    finally:
        subprocess.run(["losetup", "--detach", device], check=True)


class Workloads:
    """The volumes that no scenario changes, kept from one invocation to the next."""

    def __init__(self, directory: Path, scale: float) -> None:
        self._directory = directory
        self.scale = scale
        directory.mkdir(parents=True, exist_ok=True)

    def scaled(self, size: int, unit: int = RUN) -> int:
        return max(1, round(size * self.scale / unit)) * unit

    def random(self) -> Path:
        return self._kept("random", lambda path: dense(path, self.scaled(2 * GIB)))

    def usr(self) -> Path:
        return self._kept("usr", lambda path: ext4_image(path, self.scale))

    def sparse(self) -> Path:
        size, data = self.scaled(TIB), self.scaled(2 * GIB)
        return self._kept("sparse", lambda path: scattered(path, size, data))

    def cinder(self) -> Path:
        size, data = self.scaled(10 * 10**9), self.scaled(3 * 10**9)
        return self._kept("cinder", lambda path: scattered(path, size, data))

    def make_room(self, needed: int) -> None:
        """Delete kept volumes until `needed` more bytes fit. The slowest to remake goes last."""
        for path in sorted(self._directory.iterdir(), key=lambda p: p.name.startswith("usr")):
            if allocated(self._directory) + needed > DISK_LIMIT:
                path.unlink()
        if shutil.disk_usage(self._directory).free < needed:
            raise UnavailableError(f"it needs {needed / GIB:.0f} GiB of free disk")

    def _kept(self, name: str, make: Callable[[Path], object]) -> Path:
        path = self._directory / f"{name}-{self.scale:g}.img"
        if not path.exists():
            partial = path.with_suffix(".partial")
            partial.unlink(missing_ok=True)
            make(partial)
            os.rename(partial, path)
        return path
