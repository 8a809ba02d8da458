"""Scenarios of directories and streams."""

import contextlib
import os
import random
import shlex
import stat
import threading
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import psutil
from blake3 import blake3

from benchmarks.bench import Bench, Key, Samples, Trial, check_restore, fresh_directory
from benchmarks.files import GIB, KIB, MIB, fingerprint
from benchmarks.measure import BenchmarkError, Command, Sample, UnavailableError
from benchmarks.tools import Backup, Blockhaul, Restic

US, RESTIC = Blockhaul(), Restic()
_ROWS_AT_ONCE = 1000


def small_files(bench: Bench) -> Samples:
    """200,000 files of 0 to 16 KiB, 100 in each directory, to a directory. Every other file is
    random, and the rest shrink by half."""
    dice, source = random.Random("small files"), bench.scratch / "small"
    for number in range(_scaled(bench, 200_000)):
        size = dice.randrange(16 * KIB + 1)
        content = dice.randbytes(size // 2).hex().encode() if number % 2 else dice.randbytes(size)
        _add_file(source, number, content)
    expected = tree_fingerprint(source)
    for tool in bench.in_turn(US, RESTIC):
        with bench.trial(tool) as trial:
            for step in "backup", "unchanged backup":
                yield Key("small files", step, tool.label), _backup(trial, source)
            yield Key("small files", "restore", tool.label), _restore(trial, expected)
            # Just after many files are deleted, ext4 is slow to make new ones for the next tool.
            trial.site.restored.rename(bench.scratch / tool.name)


def usr_tree(bench: Bench) -> Samples:
    """/usr as a tree, to a directory. Below scale 1 it is the largest directory two levels below
    /usr that has at most that share of the bytes."""
    if os.geteuid():
        raise UnavailableError("it needs root, to read all of /usr and to restore its owners")
    source = Path("/usr")
    if bench.workloads.scale < 1:
        most = bench.workloads.scale * _size(source)
        folders = (path for path in source.glob("*/*") if path.is_dir() and not path.is_symlink())
        source = max((size, path) for path in folders if (size := _size(path)) <= most)[1]
    expected = tree_fingerprint(source)
    for tool in bench.in_turn(US, RESTIC):
        with bench.trial(tool) as trial:
            yield Key("usr tree", "backup", tool.label), _backup(trial, source)
            yield Key("usr tree", "restore", tool.label), _restore(trial, expected)


def dump(bench: Bench) -> Samples:
    """1 GiB of a table's rows as text, read from a command, and then the same with 100 rows
    inserted at random places."""
    size = bench.workloads.scaled(GIB)
    old, new = bench.scratch / "old.sql", bench.scratch / "new.sql"
    _write_dumps(old, new, size, _scaled(bench, 100))
    expected = fingerprint(new)
    for tool in bench.in_turn(US, RESTIC):
        with bench.trial(tool) as trial:
            for step, source in (("backup", old), ("with insertions", new)):
                sample, output = trial.time(_from_command(trial, source), source, "all")
                yield Key("dump", step, tool.label), sample
            target = trial.site.restored / "dump"
            command = tool.restore(trial.site, Backup(target.name, False, output))
            sample, _ = trial.time(command, trial.site.repository, target)
            check_restore(target, expected, tool.label)
            yield Key("dump", "restore", tool.label), sample


def one_directory(bench: Bench) -> Samples:
    """A million files in one directory. Every tenth has a few bytes, and the rest are empty. The
    figure is the peak of all the job's processes together, in MiB. restic is left out for time."""
    (source := bench.scratch / "flat").mkdir()
    for number in range(_scaled(bench, 1_000_000)):
        with open(f"{source}/message-{number:012}.eml", "wb", buffering=0) as file:
            if not number % 10:
                file.write(b"%d" % number)
    expected = tree_fingerprint(source)
    with bench.trial(US) as trial:
        for step in "backup", "unchanged backup", "restore":
            with _watching_memory() as totals:
                is_restore = step == "restore"
                sample = (
                    _restore(trial, expected) if is_restore else _backup(trial, source, cache=False)
                )
            yield Key("one directory", step, US.label), replace(sample, figure=max(totals) / MIB)


def file_requests(bench: Bench) -> Samples:
    """256 MiB of random data to MinIO, as files of 4 MiB and as files of 8 KiB."""
    total = bench.workloads.scaled(256 * MIB)
    for case, size in (("few files", 4 * MIB), ("many files", 8 * KIB)):
        with fresh_directory(bench.scratch / "files") as source:
            dice = random.Random("requests")
            for number in range(total // size):
                _add_file(source, number, dice.randbytes(size))
            expected = tree_fingerprint(source)
            for tool in bench.in_turn(US, RESTIC):
                with bench.trial(tool, s3=True) as trial:
                    yield Key(case, "backup", tool.label), _backup(trial, source)
                    yield Key(case, "restore", tool.label), _restore(trial, expected)


def tree_fingerprint(root: Path) -> str:
    """A hash of every entry's path, mode, owner, mtime and content."""
    digest, start = blake3(), len(str(root))
    for path, status in _walk(str(root)):
        fields = path[start:], status.st_mode, status.st_uid, status.st_gid, status.st_mtime_ns
        digest.update(ascii(fields).encode())
        if stat.S_ISLNK(status.st_mode):
            digest.update(os.fsencode(os.readlink(path)))
        elif stat.S_ISREG(status.st_mode) and status.st_size:
            for piece in _pieces(path):
                digest.update(piece)
    return digest.hexdigest()


def _walk(path: str) -> Iterator[tuple[str, os.stat_result]]:
    yield path, (status := os.lstat(path))
    if stat.S_ISDIR(status.st_mode):
        for name in sorted(os.listdir(path)):
            yield from _walk(f"{path}/{name}")


def _pieces(path: str) -> Iterator[bytes]:
    with open(path, "rb", buffering=0) as file:
        while piece := file.read(64 * KIB):
            yield piece


def _size(root: Path) -> int:
    return sum(status.st_size for _, status in _walk(str(root)))


def _scaled(bench: Bench, count: int) -> int:
    return max(1, round(count * bench.workloads.scale))


def _add_file(root: Path, number: int, content: bytes) -> None:
    folder = f"{root}/{number // 10_000}/{number // 100 % 100}"
    if not number % 100:
        os.makedirs(folder)
    with open(f"{folder}/file-{number}", "wb") as file:
        file.write(content)


def _write_dumps(old: Path, new: Path, size: int, insertions: int) -> None:
    dice = random.Random("dump")
    words = [dice.randbytes(dice.randint(1, 4)).hex().encode() for _ in range(2000)]
    notes = [b" ".join(dice.choices(words, k=dice.randint(8, 24))) for _ in range(50_000)]
    places, number = sorted(dice.sample(range(size), insertions), reverse=True), 0
    with old.open("wb") as before, new.open("wb") as after:
        while before.tell() < size:
            rows = b"".join(
                b"%d\t%d\t2024-01-01\t%b\n" % (number + n, dice.getrandbits(24), note)
                for n, note in enumerate(dice.choices(notes, k=_ROWS_AT_ONCE))
            )
            number += _ROWS_AT_ONCE
            before.write(rows)
            while places and places[-1] < before.tell():
                after.write(b"0\t%d\t2024-01-02\tinserted\n" % places.pop())
            after.write(rows)


def _backup(trial: Trial, source: Path, *, cache: bool = True) -> Sample:
    """With `cache`, the source's content is first put in the page cache, or evicted."""
    usual = trial.tool.backup(trial.site, source, trial.backups)
    readers = str(max(2, len(os.sched_getaffinity(0))))
    options = ["--no-scan", "--read-concurrency", readers] if trial.tool is RESTIC else []
    if cache:
        _set_cache(source, warm=trial.warm)
    command = replace(usual, arguments=[*usual.arguments, *options])
    sample, output = trial.time(command, trial.site.home, "all")
    trial.last = Backup(source.name, False, output)
    return sample


def _set_cache(root: Path, *, warm: bool) -> None:
    os.sync()
    with open(os.devnull, "wb") as sink:
        for path, status in _walk(str(root)):
            if stat.S_ISREG(status.st_mode):
                with open(path, "rb", buffering=0) as file:
                    if warm:
                        os.sendfile(sink.fileno(), file.fileno(), 0, status.st_size)
                    else:
                        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _restore(trial: Trial, expected: str) -> Sample:
    assert trial.last
    site = trial.site
    sample, _ = trial.time(trial.tool.restore(site, trial.last), site.repository, "all")
    if tree_fingerprint(site.restored / trial.last.file_name) != expected:
        raise BenchmarkError(f"{trial.tool.label}'s restore of a tree differs from its source")
    return replace(sample, stored=None)


def _from_command(trial: Trial, source: Path) -> Command:
    if trial.tool is US:
        command = shlex.join(["cat", str(source)])
        return US.command(trial.site, "backup", "--command", command, "--name", "dump", "--json")
    usual = RESTIC.backup(trial.site, source, 0)
    options = ["--stdin-filename", "dump", "--stdin-from-command", "--", "cat", source]
    return replace(usual, arguments=[*usual.arguments[:-1], *options])


@contextlib.contextmanager
def _watching_memory() -> Iterator[list[int]]:
    """Samples of what the processes below the stopwatch hold. Shared pages count once."""

    def watch() -> None:
        while not done.wait(0.1):
            with contextlib.suppress(psutil.Error):
                stopwatches = psutil.Process().children()
                job = [each for parent in stopwatches for each in parent.children(recursive=True)]
                totals.append(sum(each.memory_full_info().pss for each in job))

    totals, done = [0], threading.Event()
    (watcher := threading.Thread(target=watch)).start()
    try:
        yield totals
    finally:
        done.set()
        watcher.join()
