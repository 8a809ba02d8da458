"""Backups, forgets, undos, restores and prunes as real processes on MinIO, some of them killed.

A victim sends itself SIGKILL after its nth write, while its other threads are at theirs. Seeds fix
what each lane does, and the machine decides how the lanes interleave.
"""

import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.cli.harness import spawn
from tests.simulation.audit import Audit, id_of
from tests.simulation.disks import BLOCKS, SIZE, VALUES
from tests.support.volumes import PAGE, noise

_ROUNDS = 4
_ATTEMPTS = 8  # of a backup that is killed or fenced
_DYING = """
import itertools, os
from blockhaul.stores.s3.store import S3Store
writes = itertools.count(1)
def dying(write):
    def method(self, name, *rest, **options):
        write(self, name, *rest, **options)
        if "probes/" not in name and next(writes) == {nth}:
            os.kill(os.getpid(), 9)
    return method
S3Store.put, S3Store.delete = dying(S3Store.put), dying(S3Store.delete)
"""


class Site:
    def __init__(self, location):
        self._repository = ("-r", location, "--key-file", "key", "--json")
        self.contents = {}  # by tag
        self.owed, self.forgotten = set(), set()
        self.kills = []
        self.backups_ended = threading.Event()

    def run(self, *argv, dies_at=0):
        """The command's JSON, or None if it was killed or lost a fair race."""
        outcome = spawn(*self._repository, *argv, prelude=_DYING.format(nth=dies_at), timeout=120)
        if outcome.status == -signal.SIGKILL:
            self.kills.append(argv[0])
        elif outcome.status:
            fair = ("for dead", "backup's checkpoint", "too late", "already pruned")
            assert any(reason in outcome.err for reason in fair), outcome.err
        return None if outcome.status else outcome.json

    def back_up(self, name):
        choice, state, saved = random.Random(name), dict.fromkeys(BLOCKS, 0), []
        for turn in range(_ROUNDS):
            state |= {number: choice.choice(VALUES) for number in choice.sample(BLOCKS, 3)}
            with open(name, "wb") as disk:
                disk.truncate(SIZE)
                for number, value in state.items():
                    disk.seek(number * PAGE)
                    disk.write(noise(PAGE, f"{number} {value}"))
            self.contents[tag := f"{name}-{turn}"] = Path(name).read_bytes()
            options = ("--tag", tag, "--checkpoint-every", "0")
            deaths = [choice.randint(2, 9) * (turn % 2)] + [0] * _ATTEMPTS
            attempts = (self.run("backup", name, *options, dies_at=nth) for nth in deaths)
            if result := next(filter(None, attempts), None):
                saved.append(result["snapshot"])
                self.owed.add(saved[-1])
                if len(saved) > 1:
                    self._forget(saved[-2], undo=len(saved) == 3)
                if turn % 2:
                    self.check_restore(saved[-1], tag, f"{tag}.early")

    def check_restore(self, snapshot, tag, path):
        assert self.run("restore", snapshot, path)
        assert Path(path).read_bytes() == self.contents[tag]

    def _forget(self, snapshot, *, undo):
        self.owed.remove(snapshot)
        assert self.run("forget", snapshot)
        if not undo:
            self.forgotten.add(snapshot)
        elif self.run("forget", "--undo", snapshot):
            self.owed.add(snapshot)

    def prune(self, dead_after="0", dies_at=0):
        options = ("--grace", "0", "--max-unused", "0", "--dead-after", dead_after)
        return self.run("prune", *options, dies_at=dies_at)

    def keep_pruning(self):
        choice = random.Random(0)
        while not self.backups_ended.is_set():
            self.prune(choice.choice(["0", "3s", "3s"]), choice.choice([0, 1, 2, 4, 8]))


def download(minio, location):
    client, (bucket, prefix) = minio.client(), location.removeprefix("s3://").split("/")
    pages = client.get_paginator("list_objects_v2").paginate(Bucket=bucket)
    keys = [each["Key"] for page in pages for each in page["Contents"]]
    bodies = {key: client.get_object(Bucket=bucket, Key=key)["Body"].read() for key in keys}
    return {key.removeprefix(f"{prefix}/"): body for key, body in bodies.items()}


@pytest.mark.slow
def test_killed_backups_and_prunes_lose_nothing_and_leave_no_garbage(
    minio, s3_location, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    site = Site(s3_location)
    site.run("init", "--block-size", str(PAGE))
    with ThreadPoolExecutor(3) as lanes:
        pruning = lanes.submit(site.keep_pruning)
        try:
            list(lanes.map(site.back_up, ["a", "b"]))
        finally:
            site.backups_ended.set()
        pruning.result()
    site.prune(dies_at=2)
    assert site.prune()
    assert {"backup", "prune"} <= set(site.kills)

    audit = Audit(objects := download(minio, s3_location), "key")
    for name in sorted(objects, reverse=True):  # the newest prune comes last
        audit.on_put(name)
    # A killed prune's probe stays for an hour.
    assert [each for each in audit.garbage() if not each.startswith("probes/")] == []
    left = {id_of(name): record["tags"][0] for name, record in audit.counting().items()}
    assert site.owed
    assert site.owed <= left.keys()
    assert site.forgotten
    assert site.forgotten.isdisjoint(left)
    for snapshot, tag in left.items():
        site.check_restore(snapshot, tag, tag)
