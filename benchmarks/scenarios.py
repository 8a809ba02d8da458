"""What each scenario does, once. A docstring here is printed above the scenario's table."""

import json
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path

from benchmarks import workloads
from benchmarks.bench import Bench, Key, Samples, check_restore, fresh_directory
from benchmarks.files import BLOCK, GIB, KIB, MIB, TIB, fingerprint
from benchmarks.measure import BenchmarkError, Command, Sample, run
from benchmarks.tools import (
    BLOCKHAUL,
    PASSWORD,
    Blockhaul,
    Borg,
    Cinder,
    Floor,
    Kopia,
    Restic,
    Site,
)
from benchmarks.workloads import LEAF, PAGE

US = Blockhaul()


def random(bench: Bench) -> Samples:
    """2 GiB of random data, to a directory."""
    source = bench.workloads.random()
    yield from bench.round_trips("random", source, US, Floor(), Restic(), Borg(), Kopia())


def usr(bench: Bench) -> Samples:
    """An ext4 image of /usr, to a directory."""
    source = bench.workloads.usr()
    yield from bench.round_trips("usr", source, US, Floor(), Restic(), Borg(), Kopia())


def s3(bench: Bench) -> Samples:
    """The random data and the image of /usr, to MinIO on the same cores."""
    for case, source in (("random", bench.workloads.random()), ("usr", bench.workloads.usr())):
        yield from bench.round_trips(case, source, US, Restic(), Kopia(), s3=True)


def cinder(bench: Bench) -> Samples:
    """10 GB holding 3 GB of random data in runs of 4 MiB, to MinIO. Cinder does not encrypt, and
    its times are those of the driver's call alone."""
    drivers = [Cinder(bench.cinder_python, compression) for compression in ("zlib", "zstd")]
    yield from bench.round_trips("10 GB", bench.workloads.cinder(), US, *drivers, s3=True)


def sparse(bench: Bench) -> Samples:
    """2 GiB in aligned runs of 4 MiB across 1 TiB of holes, and the same bytes as a dense file."""
    cases = [("dense", bench.workloads.random), ("sparse", bench.workloads.sparse)]
    for case, source in bench.rotated(cases):
        yield from bench.round_trips(case, source(), US)


def sparse_20(bench: Bench) -> Samples:
    """20 GiB in aligned runs of 4 MiB across 1 TiB of holes, and the same bytes as a dense file.
    The cache is always cold."""
    size, data = bench.workloads.scaled(TIB), bench.workloads.scaled(20 * GIB)
    bench.workloads.make_room(data * 202 // 100)
    for case, length in bench.rotated([("dense", data), ("sparse", size)]):
        source = workloads.scattered(bench.scratch / "volume.img", length, data)
        expected = fingerprint(source)
        with replace(bench, warm=False).trial(US) as trial:
            yield Key(case, "backup", US.label), trial.backup(source)
            source.unlink()  # the restore needs its space
            yield Key(case, "restore", US.label), trial.restore(expected)


def zeros(bench: Bench) -> Samples:
    """Loop devices, beside bare direct reads of them. One lies over 8 GiB of zeros on the disk.
    The other lies over 64 GiB of holes, so that a read only clears memory. The cache is always
    cold. The floor is a bare read that also tests the bytes. The CPU times leave out the kernel's
    loop threads."""
    for case, gib, make in (("disk", 8, workloads.written_zeros), ("memory", 64, workloads.holes)):
        size = bench.workloads.scaled(gib * GIB)
        backing = make(bench.scratch / "zeros.img", size)
        cold = replace(bench, warm=False)
        with workloads.loop_device(backing) as device, cold.trial(US) as trial:
            read_it = [sys.executable, "-m", "benchmarks.bare_read", device]
            for label, words in (("bare read", []), ("floor", ["test"])):
                for threads in ("1", "2", "4"):
                    sample, _ = trial.time(Command([*read_it, threads, *words]), device, "none")
                    yield Key(case, "read", f"{label} x{threads}"), sample
            yield Key(case, "backup", US.label), trial.backup(device)
            assert trial.last
            if (read := json.loads(trial.last.output)["bytes_read"]) < size:
                raise BenchmarkError(f"the backup read only {read} of the device's {size} bytes")
            trial.restore(fingerprint(backing))


def changed(bench: Bench) -> Samples:
    """100 scattered blocks given by --changed, to MinIO, with blockhaul's cache deleted. Both
    volumes hold a distinct 4 KiB page in every 32 MiB, so every leaf of their maps exists."""
    for case, nominal in bench.rotated([("10 GiB", 10 * GIB), ("1 TiB", TIB)]):
        size = bench.workloads.scaled(nominal, LEAF)
        source = workloads.full_map(bench.scratch / "volume.img", size)
        with bench.trial(US, s3=True) as trial:
            yield Key(case, "full backup", US.label), trial.backup(source)
            offsets = workloads.pick(size, BLOCK, 100, "changed")
            workloads.write_random(source, offsets, BLOCK, "changed")
            extents = bench.scratch / "changed.json"
            extents.write_text(json.dumps([{"offset": at, "length": BLOCK} for at in offsets]))
            shutil.rmtree(trial.site.home)
            trial.site.home.mkdir()
            sample = trial.backup(source, "--parent", source.name, "--changed", extents)
            yield Key(case, "incremental", US.label), sample
            trial.restore(fingerprint(source))


def pages(bench: Bench) -> Samples:
    """The second backup of the random data, after 0.1% of its 4 KiB pages changed at random, to a
    directory. A size after a name is the block or chunk size. Cinder does not encrypt."""
    original = bench.workloads.random()
    size = original.stat().st_size
    offsets = workloads.pick(size, PAGE, max(1, size // PAGE // 1000), "pages")
    ours = [Blockhaul(block * KIB) for block in (16, 64, 256, 1024, 4096)]
    peers = [Restic(), Borg(BLOCK), Borg(), Kopia(), Cinder(bench.cinder_python, "zstd")]
    case = f"{len(offsets) * PAGE / MIB:.2f} MiB changed"
    for tool in bench.in_turn(*ours, *peers):
        source = shutil.copyfile(original, bench.scratch / "volume.img")
        with bench.trial(tool) as trial:
            trial.backup(source)
            workloads.write_random(source, offsets, PAGE, "pages")
            yield Key(case, "incremental", tool.label), trial.backup(source)
            trial.restore(fingerprint(source))


def clone(bench: Bench) -> Samples:
    """The random data backed up under a second name, when fresh and after 100 incrementals that
    each changed 1% of its blocks. Each clone starts with an empty cache, in a repository that
    holds no other clone. This runs through the Python API, so its times leave out start-up."""
    from blockhaul import Budget, Extent, Password, Repository

    source = shutil.copyfile(bench.workloads.random(), bench.scratch / "volume.img")
    size = source.stat().st_size
    origin, secret = bench.scratch / "origin", Password(PASSWORD)

    def use_cache(directory: Path) -> None:
        os.environ["BLOCKHAUL_CACHE_DIR"] = str(directory / "cache")

    def clones(case: str, indexed_blocks: int) -> Samples:
        expected = fingerprint(source)
        small = Budget(index_memory=8 * indexed_blocks // 64)  # a hint takes 8 bytes
        for step, budget in (("default budget", Budget()), ("1/64 of the index", small)):
            with fresh_directory(bench.scratch / "trial") as root:
                site = Site(root)
                # Objects are written once, so links make a true copy.
                shutil.copytree(origin, site.repository, copy_function=os.link)
                use_cache(root)
                before = site.stored()
                with Repository.open(str(site.repository), secret) as repository:
                    result = repository.backup(source, name="clone", budget=budget)
                    sample = Sample(result.seconds, stored=site.stored() - before)
                    repository.restore("clone", site.restored)
                check_restore(site.restored, expected, US.label)
                yield Key(case, step, US.label), sample

    use_cache(bench.scratch)
    with Repository.create(str(origin), secret, block_size=BLOCK) as repository:
        result = repository.backup(source, name="origin")
    yield Key("origin", "backup", US.label), Sample(result.seconds, stored=result.bytes_uploaded)
    blocks = size // BLOCK
    yield from clones("fresh", blocks)

    use_cache(bench.scratch)
    count = max(1, round(blocks / 100))
    with Repository.open(str(origin), secret) as repository:
        for day in range(100):
            offsets = workloads.pick(size, BLOCK, count, f"day {day}")
            workloads.write_random(source, offsets, BLOCK, f"day {day}")
            extents = [Extent(offset, BLOCK) for offset in offsets]
            repository.backup(source, name="origin", parent="origin", changed=extents)
    yield from clones("100 incrementals", blocks + 100 * count)


def latency(bench: Bench) -> Samples:
    """The random data to MinIO, through a relay that holds back each reply by 0 or by 50 ms."""
    for delay in bench.rotated([0, 50]):
        source = bench.workloads.random()
        yield from bench.round_trips(f"{delay} ms", source, US, s3=True, delay=delay / 1000)


def memory(bench: Bench) -> Samples:
    """Peak memory on 2 cores. 2 GiB and 20 GiB of distinct blocks that compress to an eighth each
    go to a directory that already holds as much again. Then 2 GiB of random data goes to MinIO,
    which is slow enough to fill the upload buffers."""

    def steps(case: str, source: Path, earlier: Path | None) -> Samples:
        with bench.trial(US, s3=earlier is None) as trial:
            if earlier:
                run(US.backup(trial.site, earlier, 0))
                earlier.unlink()
            yield Key(case, "backup", US.label), trial.backup(source)
            yield Key(case, "restore", US.label), trial.restore(fingerprint(source))
            verify = US.command(trial.site, "verify", "--read-data")
            yield (
                Key(case, "verify", US.label),
                trial.time(verify, trial.site.repository, "none")[0],
            )

    bench.workloads.make_room(bench.workloads.scaled(28 * GIB))
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:2])  # children inherit it; the default budget follows it
    try:
        for gib in (2, 20):
            size = bench.workloads.scaled(gib * GIB)
            earlier = workloads.compressible(bench.scratch / "earlier.img", size, "earlier")
            source = workloads.compressible(bench.scratch / "volume.img", size, "volume")
            yield from steps(f"{gib} GiB", source, earlier)
        yield from steps("random, MinIO", bench.workloads.random(), None)
    finally:
        os.sched_setaffinity(0, cores)


def startup(bench: Bench) -> Samples:
    """`blockhaul --help` and `python -c "import asyncio"` in turn, 20 times."""
    commands = {
        US.label: Command([BLOCKHAUL, "--help"]),
        "python": Command([sys.executable, "-c", "import asyncio"]),
    }
    for command in commands.values():
        run(command)  # writes the bytecode
    for _ in range(20):
        for label, command in commands.items():
            yield Key("startup", "start", label), run(command).sample
