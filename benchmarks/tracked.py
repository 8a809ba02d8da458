"""Scenarios with change tracking. Each volume copies a raw file, which its restore must equal."""

import contextlib
import random
import shutil
import struct
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks import workloads
from benchmarks.bench import Bench, Key, Samples, Trial
from benchmarks.files import GIB, MIB, TIB, data_extents, fingerprint
from benchmarks.measure import BenchmarkError, Command, Sample, UnavailableError, run
from benchmarks.tools import Backup, Blockhaul, Restic
from tests.support.ceph import PROGRAMS, Ceph, run_ceph

US = Blockhaul()
IMAGE = "rbd/volume"


def tracking(bench: Bench) -> Samples:
    """100 GiB holding 4 GiB, after 1% of that changed in runs of 1 MiB, to a directory. blockhaul
    reads a qcow2 and an RBD image, and restic a sparse raw copy. Ceph runs on the same cores."""
    _require("qemu-img", "qemu-io", *PROGRAMS)
    size, data = bench.workloads.scaled(100 * GIB), bench.workloads.scaled(4 * GIB)
    raw, image = bench.scratch / "volume.img", bench.scratch / "volume.qcow2"
    for tool in bench.in_turn(US):
        workloads.scattered(raw, size, data)
        run(Command(["qemu-img", "convert", "-f", "raw", "-O", "qcow2", raw, image]))
        with bench.trial(tool) as trial:
            yield Key("qcow2", "full", tool.label), _backup(trial, f"qcow2:{image}", image)
            _write_to_image(image, raw, _change(raw))
            sample = _backup(trial, f"qcow2:{image}", image, tracked=True)
            yield Key("qcow2", "incremental", tool.label), sample
            trial.restore(fingerprint(raw))
        image.unlink()

        workloads.scattered(raw, size, data)
        with _image_like(raw, bench) as ceph, bench.trial(tool) as trial:
            yield Key("rbd", "full", tool.label), _backup_rbd(trial, ceph)
            _write_to_rbd(ceph, raw, _change(raw))
            yield Key("rbd", "incremental", tool.label), _backup_rbd(trial, ceph, tracked=True)
            trial.restore(fingerprint(raw))
    for tool in bench.in_turn(Restic()):
        workloads.scattered(raw, size, data)
        with bench.trial(tool) as trial:
            yield Key("raw", "full", tool.label), trial.backup(raw)
            _change(raw)
            yield Key("raw", "incremental", tool.label), trial.backup(raw)
            trial.restore(fingerprint(raw))


def rbd(bench: Bench) -> Samples:
    """1 TiB holding 2 GiB, and 1% of that changed in runs of 1 MiB. Both tools read the same
    snapshots, made beforehand, and write durably to the same disk. Our start-up is the time of
    `blockhaul snapshots` on the empty repository."""
    _require(*PROGRAMS)
    size, data = bench.workloads.scaled(TIB), bench.workloads.scaled(2 * GIB)
    raw = workloads.scattered(bench.scratch / "volume.img", size, data)
    with _image_like(raw, bench) as ceph, bench.trial(US) as trial:
        ceph.rbd("snap", "create", f"{IMAGE}@full")
        _write_to_rbd(ceph, raw, _change(raw))
        ceph.rbd("snap", "create", f"{IMAGE}@incremental")
        start = US.command(trial.site, "snapshots")
        yield Key("1 TiB", "start-up", US.label), trial.time(start, ceph.conf, "none")[0]
        output, env = bench.scratch / "exported", {"CEPH_CONF": str(ceph.conf)}
        for step, since in (("full", []), ("incremental", ["--from-snap", "full"])):
            export = ["rbd", "export-diff", "--no-progress", *since, f"{IMAGE}@{step}", output]
            run(Command([*export, "--whole-object"], env))  # so that all meet warm caches in Ceph
            for options in ([], ["--whole-object"]):
                output.unlink()
                sample, _ = trial.time(Command([*export, *options], env), ceph.conf, output)
                sample.stored = output.stat().st_size
                yield Key("1 TiB", step, " ".join(["rbd export-diff", *options])), sample
            output.unlink()
            sample = _backup_rbd(trial, ceph, f"@{step}", tracked=bool(since))
            yield Key("1 TiB", step, US.label), sample
        trial.restore(fingerprint(raw))


def _require(*programs: str) -> None:
    if missing := [program for program in programs if not shutil.which(program)]:
        raise UnavailableError(f"it needs {', '.join(missing)}")


def _data(raw: Path) -> list[range]:
    with raw.open("rb") as file:
        return list(data_extents(file.fileno()))


def _change(raw: Path) -> list[range]:
    places = [at for extent in _data(raw) for at in extent[::MIB] if at + MIB <= extent.stop]
    offsets = sorted(random.Random("changed").sample(places, max(1, round(len(places) / 100))))
    workloads.write_random(raw, offsets, MIB, "changed")
    return [range(offset, offset + MIB) for offset in offsets]


def _pieces(raw: Path, extents: Iterable[range]) -> Iterator[tuple[int, bytes]]:
    with raw.open("rb") as file:
        for extent in extents:
            for offset in extent[:: 4 * MIB]:
                file.seek(offset)
                yield offset, file.read(min(4 * MIB, extent.stop - offset))


def _write_to_image(image: Path, raw: Path, extents: Iterable[range]) -> None:
    piece = raw.with_name("piece")
    for offset, data in _pieces(raw, extents):
        piece.write_bytes(data)
        write = f"write -s {piece.name} {offset} {len(data)}"
        run(Command(["qemu-io", "-f", "qcow2", "-c", write, image], cwd=piece.parent))


def _write_to_rbd(ceph: Ceph, raw: Path, extents: Iterable[range]) -> None:
    diff = raw.with_name("diff")
    with diff.open("wb") as file:
        file.write(b"rbd diff v1\n")
        for offset, data in _pieces(raw, extents):
            file.writelines([struct.pack("<cQQ", b"w", offset, len(data)), data])
        file.write(b"e")
    ceph.rbd("import-diff", "--no-progress", diff, IMAGE, timeout=3600)
    diff.unlink()


@contextlib.contextmanager
def _image_like(raw: Path, bench: Bench) -> Iterator[Ceph]:
    with run_ceph(bench.scratch / "ceph") as ceph:
        ceph.rbd("create", "--size", f"{raw.stat().st_size // MIB}M", IMAGE)
        _write_to_rbd(ceph, raw, _data(raw))
        yield ceph


def _backup_rbd(trial: Trial, ceph: Ceph, snapshot: str = "", *, tracked: bool = False) -> Sample:
    locator = f"rbd:{IMAGE}{snapshot}"
    return _backup(trial, locator, ceph.conf, tracked=tracked, CEPH_CONF=str(ceph.conf))


def _backup(
    trial: Trial, locator: str, reads: Path, *, tracked: bool = False, **env: str
) -> Sample:
    command = US.command(trial.site, "backup", locator, "--json")
    sample, output = trial.time(replace(command, env={**command.env, **env}), reads, "all")
    if tracked and '"tracking": "used"' not in output:
        raise BenchmarkError(f"the backup of {locator} did not use change tracking:\n{output}")
    trial.last = Backup("volume.img", True, output)
    return sample
