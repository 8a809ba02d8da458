"""A directory with a spoke's file, a repository and a disk, and its real engine with no hub."""

import asyncio
import itertools
import random

from blockhaul import KeyFile, Repository
from blockhaul.fleet.protocol import Backup, Limits, Order
from blockhaul.fleet.spoke.engine import Running
from blockhaul.fleet.spoke.real import RealEngine
from blockhaul.fleet.spoke.settings import read_spoke_file

HEAD = 'hub = "http://127.0.0.1:1"\nstate = "state"\n'
MAIN = '[repositories.main]\nlocation = "repo"\nkey-file = "key"\n'
DISKS = '[[sources]]\nmatch = "disks/*"\n'
OUT = '[[targets]]\nmatch = "out/*"\n'
CONTENT = random.Random(1).randbytes(40_000)


class Site:
    def __init__(self, folder):
        self.folder = folder
        self.disk = folder / "disks/a.img"
        self.out = folder / "out"
        self.disk.parent.mkdir()
        self.out.mkdir()
        self.disk.write_bytes(CONTENT)
        self._jobs = (f"job{number}" for number in itertools.count())
        self.configure(DISKS + OUT)

    def create(self, name="repo"):
        key = KeyFile.generate(self.folder / "key")
        return Repository.create(self.folder / name, key, block_size=16 << 10)

    def configure(self, rest, *, top="", main=""):
        (path := self.folder / "spoke.toml").write_text(HEAD + top + MAIN + main + rest)
        self.settings = read_spoke_file(str(path))
        self.engine = RealEngine(self.settings, "site")

    def discover(self):
        return asyncio.run(self.engine.discover("session"))

    def order(self, task, job=None, key="1"):
        return Order(job or next(self._jobs), 1, task, Limits(), key)

    def run(self, task, job=None):
        return asyncio.run(self.engine.run(self.order(task, job), Running()))

    def committed(self, task, job, key="1"):
        return asyncio.run(self.engine.committed(self.order(task, job, key), Running()))

    def backup_task(self, source=None, **options):
        source = source or self.disk
        return Backup("main", str(source), f"site:{source}", **options)
