"""Small trees and streams, and short ways to see what a snapshot of them holds."""

import io
import os
import random
import tarfile
import time

from blockhaul import DirectorySource, StreamSource
from blockhaul.engine.catalog import find_snapshot
from blockhaul.repository.listing_reader import ListingReader
from blockhaul.repository.map_reader import NodeReader
from tests.support.rig import own_budget

KIB, MIB = 1 << 10, 1 << 20


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def plant(root, files):
    """Returns once their stamps are trusted."""
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    time.sleep(0.03)
    return root


def many(count, label="old"):
    return {f"d{n % 7}/f{n:04}": f"{label} {n}".encode() for n in range(count)}


def rewrite(path, offset, data):
    """Its size and mtime stay."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def source_of(what):
    return StreamSource(io.BytesIO(what)) if isinstance(what, bytes) else DirectorySource(what)


def save(rig, what, name="files", **options):
    return rig.backup(source_of(what), name, **options).snapshot


def on_disk(root):
    files = (path for path in root.rglob("*") if path.is_file() and not path.is_symlink())
    return {str(path.relative_to(root)): path.read_bytes() for path in files}


def held(rig, snapshot, member=None):
    with tarfile.open(fileobj=io.BytesIO(rig.streamed(snapshot, member))) as tar:
        return {e.name: tar.extractfile(e).read() for e in tar if e.isfile() or e.islnk()}


def listing_of(rig, snapshot):
    repo = rig.inside()
    return ListingReader(NodeReader(repo), find_snapshot(repo, snapshot.id).record.members[0])


def spoil(rig, ref):
    [name] = (name for name in rig.memory.names("") if ref.pack.hex() in name)
    rig.memory.flip(name, ref.offset + ref.length // 2)


def spoil_chunk(rig, snapshot, path, number=0):
    """Returns the chunk's offset and length."""
    listing = listing_of(rig, snapshot)
    chunks = list(listing.chunks(listing.find(path)))
    spoil(rig, chunks[number].ref)
    return sum(chunk.size for chunk in chunks[:number]), chunks[number].size


def lose(rig, prefix):
    for name in rig.memory.names(prefix):
        rig.memory.delete(name)


def verified(rig, *snapshot, **options):
    return rig.repo.verify(*snapshot, **{"read_data": True, "budget": own_budget(), **options})
