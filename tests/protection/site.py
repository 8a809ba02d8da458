"""A bucket with its administrator, and a user who runs the command line against it."""

import contextlib
import json
import os
import random
import time
from datetime import datetime
from pathlib import Path

from blockhaul import KeyFile, RetryPolicy
from blockhaul.cli.main import main
from blockhaul.repository.marks import Mark, put_mark
from blockhaul.repository.repo import open_repo
from blockhaul.runtime.job import Job
from blockhaul.stores.s3.store import S3Store
from tests.cli.harness import KIB, Outcome

POLICIES = Path(__file__).parents[2] / "deploy/iam"
DAY = 86400


class Site:
    def __init__(self, server, monkeypatch, capsys, *, lock=False, versions=False):
        self.server, self._monkeypatch, self._capsys = server, monkeypatch, capsys
        self.s3 = server.client()
        self.bucket = f"test-{os.urandom(6).hex()}"
        self.location = f"s3://{self.bucket}/repo"
        self.s3.create_bucket(Bucket=self.bucket, ObjectLockEnabledForBucket=lock)
        if versions:
            self.set_versioning("Enabled")
        server.configure(monkeypatch)
        self._random = random.Random(0)
        self.contents = {}

    def set_versioning(self, status):
        self.s3.put_bucket_versioning(
            Bucket=self.bucket, VersioningConfiguration={"Status": status}
        )

    def policy(self, name):
        text = (POLICIES / f"{name}.json").read_text()
        return json.loads(text.replace("BUCKET", self.bucket).replace("PREFIX", "repo"))

    def act_as(self, name, *, without=()):
        policy = self.policy(name)
        for statement in policy["Statement"]:
            statement["Action"] = [each for each in statement["Action"] if each not in without]
        self.server.restrict(self._monkeypatch, policy)

    def run(self, *argv, key="key"):
        status = main([*argv, "-r", self.location, "--key-file", key])
        return Outcome(status, *self._capsys.readouterr())

    def ok(self, *argv, **options):
        outcome = self.run(*argv, "--json", **options)
        assert outcome.status == 0, outcome
        return outcome.json

    def init(self, lock, mode="governance"):
        return self.ok("init", "--object-lock", lock, "--object-lock-mode", mode)

    def backup(self, name="db"):
        """Of all new content. Returns the snapshot's id."""
        content = self._random.randbytes(300 * KIB)
        Path("disk").write_bytes(content)
        snapshot = self.ok("backup", "disk", "--name", name)["snapshot"]
        self.contents[snapshot] = content
        return snapshot

    @contextlib.contextmanager
    def inside(self):
        """The repository layer."""
        with contextlib.closing(S3Store(self.location, timeout=30)) as store:
            yield open_repo(store, RetryPolicy(), Job(), lambda: KeyFile("key"))

    def mark(self, snapshot, state):
        with self.inside() as repo:
            assert put_mark(repo, snapshot, Mark(), state)

    def restores(self, snapshot, *options):
        self.ok("restore", snapshot, "out", "--overwrite", *options)
        return Path("out").read_bytes() == self.contents[snapshot]

    def at(self, name, **more):
        return {"Bucket": self.bucket, "Key": f"repo/{name}", **more}

    def versions(self, prefix="", kind="Versions"):
        reply = self.s3.list_object_versions(Bucket=self.bucket, Prefix=f"repo/{prefix}")
        return [each | {"name": each["Key"][5:]} for each in reply.get(kind, [])]

    def names(self, prefix=""):
        return [each["name"] for each in self.versions(prefix)]

    def markers(self):
        return self.versions(kind="DeleteMarkers")

    def locks(self, prefix=""):
        """Until when each object is locked; 0 if it is not."""
        heads = {name: self.s3.head_object(**self.at(name)) for name in self.names(prefix)}
        dates = {name: head.get("ObjectLockRetainUntilDate") for name, head in heads.items()}
        return {name: date.timestamp() if date else 0 for name, date in dates.items()}

    def set_lock(self, name, until):
        """As an administrator may, in governance mode."""
        retention = {"Mode": "GOVERNANCE", "RetainUntilDate": int(until)}
        self.s3.put_object_retention(
            **self.at(name, Retention=retention, BypassGovernanceRetention=True)
        )

    def let_lapse(self, names):
        until = max(map(self._lock_briefly, names))
        time.sleep(max(0, until + 0.1 - time.time()))

    def _lock_briefly(self, name):
        while True:
            try:
                self.set_lock(name, until := int(time.time()) + 2)
                return until
            except self.s3.exceptions.ClientError:
                if time.time() < until:  # or else the date had passed by the time it arrived
                    raise


def moment():
    """A time for --as-of that lies after all that was written, and before all that will be."""
    time.sleep(0.01)
    now = datetime.now().isoformat(timespec="microseconds")
    time.sleep(0.01)
    return now
