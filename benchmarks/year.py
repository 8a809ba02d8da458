"""A year in the life of a volume and its repository, lived through with the API."""

import random
import time
from pathlib import Path
from unittest import mock

from benchmarks import workloads
from benchmarks.files import MIB
from benchmarks.tools import PASSWORD
from blockhaul import Extent, Keep, Password, Repository, RetryPolicy
from blockhaul.engine.catalog import find_snapshot
from blockhaul.repository.map_reader import MapReader, NodeReader
from blockhaul.repository.repo import open_repo
from blockhaul.runtime.job import Job
from blockhaul.stores.directory import DirectoryStore

NAME = "volume"
DAYS = 365
_DAY = 86400 * 10**9


def live_through(directory: Path, volume: Path, **backup_options) -> int:
    """Returns the bytes of the distinct blocks in the snapshots that are left."""
    size, rng, today = volume.stat().st_size, random.Random("year"), time.time_ns()
    runs_a_day = size / MIB / 100
    with Repository.create(directory, Password(PASSWORD)) as repository:
        last = None
        for day in range(DAYS + 1):
            count = round(runs_a_day * day) - round(runs_a_day * (day - 1)) if last else 0
            offsets = [rng.randrange(0, size - MIB + 1, 4096) for _ in range(count)]
            workloads.write_random(volume, offsets, MIB, f"day {day}")
            changed = [Extent(offset, MIB) for offset in offsets] if last else None
            with mock.patch("time.time_ns", return_value=today - (DAYS - day) * _DAY):
                last = repository.backup(
                    volume, name=NAME, parent=last, changed=changed, **backup_options
                ).snapshot
            repository.forget_by_rules(Keep(daily=7, weekly=4, monthly=12), everything=True)
            repository.prune(grace=0)
        return _distinct_bytes(directory, [each.id for each in repository.snapshots()])


def _distinct_bytes(directory: Path, snapshots: list[str]) -> int:
    repo = open_repo(DirectoryStore(directory), RetryPolicy(), Job(), lambda: Password(PASSWORD))
    members = [find_snapshot(repo, each).record.members[0] for each in snapshots]
    ids = {ref.id for each in members for _, ref in MapReader(NodeReader(repo), each).walk(0)}
    return len(ids) * repo.config.block_size
