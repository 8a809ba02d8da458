"""A repository in memory, with short ways to back up, restore and look behind the API."""

import contextlib
import io
import os
import tempfile
from pathlib import Path

from blockhaul import Budget, KeyFile, Repository, RetryPolicy, Source
from blockhaul.repository.repo import open_repo
from blockhaul.runtime.job import Job
from tests.support.stores import FaultyStore, MemoryStore
from tests.support.volumes import PAGE, PlainSource, SparseVolume

BLOCK = PAGE
NO_RETRIES = RetryPolicy(faults=0, throttling=0)


def own_budget():
    """Tests start jobs inside others, which on one `Budget` would wait for each other."""
    return Budget(cpus=2, memory=256 << 20)


def new_secret():
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "key")
        path.write_text(os.urandom(32).hex())
        return KeyFile(path)


class Rig:
    """`memory` holds the objects, and `store` is what the repository sees of it."""

    def __init__(self, block_size=BLOCK, *, retry=NO_RETRIES, like=None, **listing):
        self.memory = MemoryStore(**listing)
        self.store = FaultyStore(self.memory)
        self.secret = like.secret if like else new_secret()
        if like:
            self.memory.objects.update(like.memory.objects)
            self.memory.times.update(like.memory.times)
            self.repo = Repository.open(self.store, self.secret, retry=retry)
        else:
            self.repo = Repository.create(
                self.store, self.secret, block_size=block_size, retry=retry
            )
        self.repo.keys()  # the first job is charged for the opening
        self.store.log.clear()

    def inside(self):
        """The repository layer, past the log and the faults."""
        return open_repo(self.memory, NO_RETRIES, Job(), lambda: self.secret)

    def backup(self, source, name="disk", **options):
        source = source if isinstance(source, Source) else PlainSource(source, name)
        return self.repo.backup(source, name=name, **{"budget": own_budget(), **options})

    def restored(self, snapshot, member=None):
        """What `SparseVolume.content` gives for a restore."""
        target = SparseVolume(self.repo.volume(snapshot, member=member).size)
        self.repo.restore(snapshot, target, member=member, overwrite=True, budget=own_budget())
        return target.content()

    def streamed(self, snapshot, member=None):
        stream = io.BytesIO()
        self.repo.restore(snapshot, stream, member=member, budget=own_budget())
        return stream.getvalue()

    def ids(self):
        return [snapshot.id for snapshot in self.repo.snapshots()]

    @contextlib.contextmanager
    def new_objects(self, prefix=""):
        """A list that is filled, at the end, with the names of what was added."""
        before, added = set(self.memory.objects), []
        yield added
        added += [name for name in self.memory.names(prefix) if name not in before]
