"""Scenarios of a repository that is kept for years: ageing, pruning and resuming."""

import json
import shutil
import subprocess
import time

from benchmarks import minio, synthetic, year
from benchmarks.bench import Bench, Key, Samples
from benchmarks.files import files_under, fingerprint
from benchmarks.measure import BenchmarkError, Sample, environment
from benchmarks.relay import Line
from benchmarks.tools import Backup, Blockhaul

US = Blockhaul()


def aged(bench: Bench) -> Samples:
    """The random data after 365 incrementals that each change 1% in runs of 1 MiB, at offsets that
    are multiples of 4 KiB. Each day keeps 7 daily, 4 weekly and 12 monthly snapshots, and prunes.
    The repository then moves to MinIO, and each reply is held back by 50 ms. `live` is the
    distinct blocks of the snapshots that are kept."""
    volume, directory = bench.scratch / "volume.img", bench.scratch / "year"
    shutil.copyfile(bench.workloads.random(), volume)
    start = time.perf_counter()
    live = year.live_through(directory, volume)
    seconds = time.perf_counter() - start
    stored = sum(file.stat().st_size for file in files_under(directory))
    yield Key("aged", "the year", US.label), Sample(seconds, stored=stored)
    yield Key("live", "the year", US.label), Sample(seconds, stored=live)
    expected = fingerprint(volume)
    for case in ("aged", "fresh"):
        with bench.trial(US, s3=True, line=Line(delay=0.05)) as trial:
            assert trial.site.server
            client = trial.site.server.client
            if case == "fresh":
                trial.backup(volume)
            else:
                for found in client.list_objects_v2(Bucket=minio.BUCKET)["Contents"]:
                    client.delete_object(Bucket=minio.BUCKET, Key=found["Key"])
                for file in files_under(directory):
                    key = f"repository/{file.relative_to(directory)}"
                    client.put_object(Bucket=minio.BUCKET, Key=key, Body=file.read_bytes())
                shutil.rmtree(directory)
                trial.last = Backup(volume.name, False, json.dumps({"snapshot": year.NAME}))
            for _ in range(3):
                yield Key(case, "restore", US.label), trial.restore(expected)


def prune(bench: Bench) -> Samples:
    """A prune that drops one volume in ten, in a directory. Maps, index and snapshots are real, and
    the data packs are empty files of the right size, which this prune has no need to read."""
    for case, blocks, snapshots in (
        ("empty", 0, 0),
        ("1 million blocks, 10 snapshots", 10**6, 1),
        ("1 million blocks, 1,000 snapshots", 10**6, 100),
        ("10 million blocks, 10 snapshots", 10**7, 1),
    ):
        with bench.trial(US) as trial:
            site = trial.site
            count = blocks and bench.workloads.scaled(blocks, 1280)
            synthetic.fill(site.repository, count, snapshots)
            command = US.command(site, "prune", "--grace", "0", "--json")
            sample, output = trial.time(command, site.repository / "config", "none")
            result = json.loads(output)
            if result["snapshots_removed"] != snapshots or result["deferred"]:
                raise BenchmarkError(f"the prune did not do its work: {output}")
            sample.requests = sum(result["requests"].values())
            yield Key(case, "prune", US.label), sample


def resume(bench: Bench) -> Samples:
    """The random data to a directory, killed once 90% of it is stored, and then run again."""
    source = bench.workloads.random()
    with bench.trial(US) as trial:
        site, command = trial.site, US.backup(trial.site, source, 0)
        start = time.perf_counter()
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(command.arguments, env=environment(command.env), **quiet) as process:
            while process.poll() is None and site.stored() < 0.9 * source.stat().st_size:
                time.sleep(0.005)
            process.kill()
        if process.returncode != -9:
            raise BenchmarkError("the backup ended before it could be killed")
        killed = Sample(time.perf_counter() - start, stored=site.stored())
        yield Key("random", "killed", US.label), killed
        yield Key("random", "again", US.label), trial.backup(source)
        yield Key("random", "restore", US.label), trial.restore(fingerprint(source))
    with bench.trial(US) as trial:
        yield Key("random", "whole", US.label), trial.backup(source)
