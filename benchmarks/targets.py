"""The figure that each scenario is meant to reach, worked out from its medians."""

from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks.bench import Key
from benchmarks.files import MIB
from benchmarks.measure import Sample

US = "blockhaul"
PEERS = ("restic", "borg", "kopia")
# The most by which Kopia has been seen to back up faster than restic. It restored more slowly.
KOPIA_OVER_RESTIC = 1.4
SAME_MEMORY = 1.1


@dataclass(frozen=True)
class Target:
    what: str
    measured: float | None
    limit: float
    at_least: bool
    unit: str = "x"

    @property
    def verdict(self) -> str:
        if self.measured is None:
            return "not measured"
        met = self.measured >= self.limit if self.at_least else self.measured <= self.limit
        return "met" if met else "missed"


class Medians(dict[Key, Sample]):
    def value(self, case: str, step: str, tool: str = US, field: str = "wall") -> float | None:
        return getattr(self.get(Key(case, step, tool)), field, None)

    def fastest(self, case: str, step: str, tools: tuple[str, ...]) -> str:
        ran = [k for k in self if (k.case, k.step) == (case, step) and k.tool.startswith(tools)]
        return min(ran, key=lambda key: self[key].wall).tool if ran else "none ran"


Targets = Iterator[Target]


def _ratio(top: float | None, bottom: float | None, factor: float = 1) -> float | None:
    return None if top is None or not bottom else factor * top / bottom


def _speed(m: Medians, case: str, step: str, peer: str, limit: float, role: str = "") -> Target:
    ratio = _ratio(m.value(case, step, peer), m.value(case, step))
    against = f"{role} ({peer})" if role else peer
    return Target(f"{case}: {step} speed against {against}", ratio, limit, True)


def _against_peers(m: Medians, case: str, backup: float, restore: float) -> Targets:
    for step, limit in (("backup", backup), ("restore", restore)):
        yield _speed(m, case, step, m.fastest(case, step, PEERS), limit, "the fastest peer")
    if m.value(case, "backup", "kopia") is None:
        kopia = _ratio(m.value(case, "backup", "restic"), KOPIA_OVER_RESTIC)
        what = f"{case}: backup speed against Kopia, estimated as {KOPIA_OVER_RESTIC}x restic"
        yield Target(what, _ratio(kopia, m.value(case, "backup")), backup, True)


def random(m: Medians) -> Targets:
    yield from _against_peers(m, "random", 3.5, 2)
    ours, floor = (m.value("random", "backup", tool, "cpu") for tool in (US, "floor"))
    yield Target("random: backup CPU against the floor", _ratio(ours, floor), 1.2, False)


def usr(m: Medians) -> Targets:
    yield from _against_peers(m, "usr", 2.5, 1.7)
    ours, restic = (m.value("usr", "backup", tool, "stored") for tool in (US, "restic"))
    yield Target("usr: bytes stored against restic", _ratio(ours, restic), 1.15, False)


def s3(m: Medians) -> Targets:
    for case in ("random", "usr"):
        yield _speed(m, case, "backup", "restic", 2)
        yield _speed(m, case, "restore", "restic", 1.3)


def cinder(m: Medians) -> Targets:
    yield _speed(m, "10 GB", "backup", "cinder zlib", 20)
    yield _speed(m, "10 GB", "backup", "cinder zstd", 8)


def sparse(m: Medians) -> Targets:
    for step in ("backup", "restore"):
        ratio = _ratio(m.value("sparse", step), m.value("dense", step))
        yield Target(f"{step} time, sparse against dense", ratio, 1.2, False)


def zeros(m: Medians) -> Targets:
    for case in ("disk", "memory"):
        best = m.fastest(case, "read", ("bare read",))
        share = _ratio(m.value(case, "read", best), m.value(case, "backup"), 100)
        yield Target(f"{case}: backup speed against the best ({best})", share, 80, True, "%")


def changed(m: Medians) -> Targets:
    for what, field in (("requests", "requests"), ("time", "wall")):
        large, small = (m.value(case, "incremental", US, field) for case in ("1 TiB", "10 GiB"))
        yield Target(f"{what}, 1 TiB against 10 GiB", _ratio(large, small), 2, False)


def none(m: Medians) -> Targets:
    yield from ()


def clone(m: Medians) -> Targets:
    whole = m.value("origin", "backup", US, "stored")
    for case in ("fresh", "100 incrementals"):
        for step, limit in (("default budget", 1), ("1/64 of the index", 5)):
            share = _ratio(m.value(case, step, US, "stored"), whole, 100)
            yield Target(f"{case}, {step}: share uploaded", share, limit, False, "%")


def latency(m: Medians) -> Targets:
    for step in ("backup", "restore"):
        share = _ratio(m.value("0 ms", step), m.value("50 ms", step), 100)
        yield Target(f"{step} throughput, 50 ms against 0 ms", share, 80, True, "%")


def memory(m: Medians) -> Targets:
    for step in ("backup", "restore", "verify"):
        peak = max(sample.memory or 0 for key, sample in m.items() if key.step == step)
        yield Target(f"{step}: highest peak memory", peak / MIB, 256, False, " MiB")
        large, small = (m.value(case, step, US, "memory") for case in ("20 GiB", "2 GiB"))
        what = f"{step}: peak memory, 20 GiB against 2 GiB"
        yield Target(what, _ratio(large, small), SAME_MEMORY, False)


def tracking(m: Medians) -> Targets:
    for case in ("qcow2", "rbd"):
        ratio = _ratio(m.value("raw", "incremental", "restic"), m.value(case, "incremental"))
        yield Target(f"{case}: incremental speed against restic on a raw copy", ratio, 30, True)


def rbd(m: Medians) -> Targets:
    for step in ("full", "incremental"):
        best = m.fastest("1 TiB", step, ("rbd export-diff",))
        theirs, start = m.value("1 TiB", step, best), m.value("1 TiB", "start-up")
        ours = m.value("1 TiB", step)
        ratio = _ratio(ours - start if ours and start else None, theirs)
        yield Target(f"{step}: time less our start-up, against {best}", ratio, 1.2, False)


def startup(m: Medians) -> Targets:
    ratio = _ratio(m.value("startup", "start"), m.value("startup", "start", "python"))
    yield Target("start-up time against importing asyncio", ratio, 3, False)


def aged(m: Medians) -> Targets:
    stored, live = (m.value(case, "the year", US, "stored") for case in ("aged", "live"))
    yield Target("bytes stored against live data", _ratio(stored, live), 1.15, False)
    ratio = _ratio(m.value("aged", "restore"), m.value("fresh", "restore"))
    yield Target("restore time, aged against fresh", ratio, 1.5, False)


def prune(m: Medians) -> Targets:
    small, many, large = (key.case for key in m if key.case != "empty")
    for what, case, limit in (
        ("100 times the snapshots", many, 2),
        ("10 times the blocks", large, 11),
    ):
        yield Target(
            f"time with {what}",
            _ratio(m.value(case, "prune"), m.value(small, "prune")),
            limit,
            False,
        )


def resume(m: Medians) -> Targets:
    again, whole = (m.value("random", step, US, "stored") for step in ("again", "whole"))
    yield Target("share uploaded by the second run", _ratio(again, whole, 100), 20, False, "%")


def levels(m: Medians) -> Targets:
    for case in dict.fromkeys(key.case for key in m):
        fixed = tuple(key.tool for key in m if key.case == case and key.tool != "auto")
        best = m.fastest(case, "backup", fixed)
        ratio = _ratio(m.value(case, "backup", "auto"), m.value(case, "backup", best))
        yield Target(f"{case}: time of auto against the best level ({best})", ratio, 1.1, False)


def slow_link(m: Medians) -> Targets:
    for peer in ("restic", "kopia"):
        yield _speed(m, "usr", "backup", peer, 1)


def rates(m: Medians) -> Targets:
    for key, sample in m.items():
        slack, is_least = 10 if "--cpus" in key.case else 5, key.step == "least"
        limit = 100 - slack if is_least else 100 + slack
        yield Target(f"{key.case}: {key.step} in 10 s", sample.figure, limit, is_least, "%")


def least_memory(m: Medians) -> Targets:
    peak = max(sample.memory or 0 for sample in m.values())
    yield Target("highest peak memory", peak / MIB, 128, False, " MiB")


def cores(m: Medians) -> Targets:
    one, two, processes = (
        m.value("usr", "backup", way) for way in ("one core", "two threads", "two processes")
    )
    yield Target("speed on two cores against one", _ratio(one, two), 1.8, True)
    yield Target("speed of two processes against two threads", _ratio(two, processes), 1, True)


def gil(m: Medians) -> Targets:
    for key, sample in m.items():
        yield Target(f"{key.case}, {key.tool}: GIL held", sample.figure, 8, False, "%")


def doctor(m: Medians) -> Targets:
    right = sum(key.case == key.step for key in m)
    yield Target("diagnoses that name the slowed part", 100 * right / len(m), 100, True, "%")


def small_files(m: Medians) -> Targets:
    for step in ("backup", "unchanged backup", "restore"):
        yield _speed(m, "small files", step, "restic", 1.4)


def usr_tree(m: Medians) -> Targets:
    yield _speed(m, "usr tree", "backup", "restic", 2)
    ours, restic = (m.value("usr tree", "backup", tool, "stored") for tool in (US, "restic"))
    yield Target("usr tree: bytes stored against restic", _ratio(ours, restic), 1.15, False)


def dump(m: Medians) -> Targets:
    again, first = (m.value("dump", step, US, "stored") for step in ("with insertions", "backup"))
    yield Target("dump: share uploaded again", _ratio(again, first, 100), 10, False, "%")


def one_directory(m: Medians) -> Targets:
    for key, sample in m.items():
        peak = max((sample.memory or 0) / MIB, sample.figure or 0)
        yield Target(f"one directory: peak memory of the {key.step}", peak, 500, False, " MiB")


def file_requests(m: Medians) -> Targets:
    for step in ("backup", "restore"):
        many, few = (m.value(case, step, US, "requests") for case in ("many files", "few files"))
        yield Target(f"{step}: requests for 512 times the files", _ratio(many, few), 1.5, False)


def export_snapshot(m: Medians) -> Targets:
    for case in dict.fromkeys(key.case for key in m):
        for way in ("NBD", "NBD to a file"):
            share = _ratio(m.value(case, "read", "restore"), m.value(case, "read", way), 100)
            yield Target(f"{case}: speed of {way} against restore", share, 70, True, "%")


def export_file(m: Medians) -> Targets:
    for client, ours, other, limit in (
        ("fio", "NBD", "qemu-nbd", 60),
        ("Python", "NVMe/TCP", "NBD", 80),
    ):
        top, bottom = (m.value("1 MiB reads", client, tool, "figure") for tool in (ours, other))
        what = f"1 MiB reads: speed of {ours} against {other}"
        yield Target(what, _ratio(top, bottom, 100), limit, True, "%")
