"""A trial: one tool with a fresh repository. Every timed command starts from the same state."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

from benchmarks import files, minio
from benchmarks.measure import BenchmarkError, Command, Sample, run, settle
from benchmarks.relay import Line, relay
from benchmarks.tools import Backup, Floor, Site, Tool
from benchmarks.workloads import Workloads


class Key(NamedTuple):
    case: str
    step: str
    tool: str


Samples = Iterator[tuple[Key, Sample]]
_Rival = TypeVar("_Rival")


def order_of_run(number: int, rivals: list[_Rival]) -> list[_Rival]:
    """Each run starts with the next one, since whichever goes first tends to be slower."""
    first = number % max(1, len(rivals))
    return rivals[first:] + rivals[:first]


@contextlib.contextmanager
def fresh_directory(path: Path) -> Iterator[Path]:
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir(parents=True)
    try:
        yield path
    finally:
        shutil.rmtree(path)


def check_restore(restored: Path, expected: str, tool: str) -> None:
    if files.fingerprint(restored) != expected:
        raise BenchmarkError(f"{tool}'s restore of {restored.name} differs from its source")
    restored.unlink()


@dataclass
class Trial:
    tool: Tool
    site: Site
    warm: bool
    backups: int = 0
    last: Backup | None = None

    def time(self, command: Command, reads: Path, flush: Path | str) -> tuple[Sample, str]:
        stored = self.site.stored()
        os.sync()
        (files.warm if self.warm else files.evict)(reads)
        settle(self.site.root)
        before = self.site.requests()
        finished = run(command, flush)
        after = self.site.requests()
        sample = self.tool.sample(finished)
        if before is not None and after is not None:
            sample.requests = after - before
        if flush == "all":
            sample.stored = self.site.stored() - stored
        return sample, finished.output

    def backup(self, source: Path, *options: str | Path) -> Sample:
        usual = self.tool.backup(self.site, source, self.backups)
        command = Command([*usual.arguments, *options], usual.env, usual.cwd)
        sample, output = self.time(command, source, "all")
        self.backups += 1
        self.last = Backup.of(source, output)
        return sample

    def restore(self, expected: str, *options: str) -> Sample:
        """Restore the last backup, which must have the `expected` fingerprint."""
        assert self.last
        target = self.site.restored / self.last.file_name
        usual = self.tool.restore(self.site, self.last)
        command = Command([*usual.arguments, *options], usual.env, usual.cwd)
        sample, _ = self.time(command, self.site.repository, target)
        check_restore(target, expected, self.tool.label)
        return sample


@dataclass(frozen=True)
class Bench:
    """What a scenario is given, for one of its runs."""

    workloads: Workloads
    scratch: Path
    tools: frozenset[str]
    cinder_python: str | None
    warm: bool
    number: int

    def in_turn(self, *tools: Tool) -> list[Tool]:
        """Those that were asked for and are installed."""
        chosen = [tool for tool in tools if tool.name in self.tools and tool.installed()]
        return self.rotated(chosen)

    def rotated(self, rivals: list[_Rival]) -> list[_Rival]:
        return order_of_run(self.number, rivals)

    @contextlib.contextmanager
    def trial(self, tool: Tool, *, s3: bool = False, line: Line | None = None) -> Iterator[Trial]:
        # A new server each time, since MinIO deletes in the background.
        with contextlib.ExitStack() as stack:
            site = Site(stack.enter_context(fresh_directory(self.scratch / "trial")))
            for directory in (site.repository, site.home, site.restored):
                directory.mkdir()
            if s3:
                server = stack.enter_context(minio.serve(site.repository))
                port = server.port
                if line:
                    port = stack.enter_context(relay(port, line))
                site = Site(site.root, server, port)
            for command in tool.init(site):
                run(command)
            yield Trial(tool, site, self.warm)

    def round_trips(
        self, case: str, source: Path, *tools: Tool, s3: bool = False, delay: float | None = None
    ) -> Samples:
        expected = files.fingerprint(source)
        for tool in self.in_turn(*tools):
            with self.trial(tool, s3=s3, line=None if delay is None else Line(delay)) as trial:
                yield Key(case, "backup", tool.label), trial.backup(source)
                if not isinstance(tool, Floor):
                    yield Key(case, "restore", tool.label), trial.restore(expected)
