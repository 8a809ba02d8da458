"""From the three measurements to the slowest of them, and what to do about it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from blockhaul.engine.doctor.cpu import CpuReport
from blockhaul.engine.doctor.source import SourceReport, read_ceiling
from blockhaul.engine.doctor.store import StoreReport
from blockhaul.runtime.budget import Budget

Part = Literal["source", "cpu", "store"]

_CLOSE = 1.3  # measurements of a few seconds differ by about this much
_FAR_LATENCY = 0.02
_MOST_SKEW = 60


@dataclass(frozen=True)
class Verdict:
    rates: dict[Part, float | None]
    """In bytes of the source a second. None if it was not measured, or has nothing to do."""
    bottleneck: Part
    """Among those that were measured."""
    full_backup_seconds: float | None
    """If nothing is deduplicated. None without a source."""
    advice: tuple[str, ...]


def judge(
    budget: Budget, source: SourceReport | None, cpu: CpuReport, store: StoreReport
) -> Verdict:
    filled = 1 - source.zero_share if source and source.read_rate else 1  # zeros go no further
    upload = store.upload_rate
    rates: dict[Part, float | None] = {
        "source": source.read_rate if source else None,
        "cpu": cpu.rate / filled if filled else None,
        "store": upload / cpu.stored_share / filled if upload and filled else None,
    }
    rates["cpu"] = _shared_cpu_rate(budget, rates, source, cpu, store)
    (rate, slowest), *others = sorted((each, part) for part, each in rates.items() if each)
    advice = list(_remedies(slowest, budget, source, cpu, store))
    advice += (
        f"the {'CPU' if part == 'cpu' else part} is nearly as slow, so it would set the pace next"
        for each, part in others
        if each < _CLOSE * rate
    )
    advice += _cautions(source, store)
    return Verdict(rates, slowest, source.data_size / rate if source else None, tuple(advice))


def _shared_cpu_rate(
    budget: Budget,
    rates: dict[Part, float | None],
    source: SourceReport | None,
    cpu: CpuReport,
    store: StoreReport,
) -> float | None:
    """In a backup, reading and uploading take their CPU time from the same cores."""
    if not (alone := rates["cpu"]):
        return None
    cores: dict[Part, float] = {
        "source": source.cores_used if source else 0,
        "cpu": cpu.cores_obtained,
        "store": store.cores_used,
    }
    # Under a limit, CPU time goes on waiting and on small pieces, and does not follow the bytes.
    if source and _CLOSE * (source.read_rate or 0) >= read_ceiling(budget.limits):
        cores["source"] = 0
    if _CLOSE * (store.upload_rate or 0) >= (budget.limits.upload or math.inf):
        cores["store"] = 0
    seconds_a_byte = sum(cores[part] / rate for part, rate in rates.items() if rate)
    available = cpu.cores_obtained * max(1, budget.cpus / budget.workers)
    return min(alone, available / seconds_a_byte) if seconds_a_byte else alone


def _remedies(
    slowest: Part, budget: Budget, source: SourceReport | None, cpu: CpuReport, store: StoreReport
) -> Iterator[str]:
    limits = budget.limits
    if slowest == "source":
        if limits.read or limits.iops:
            yield "raise --limit-read or --limit-iops, if the source's other users can spare it"
        if source and source.entries:
            yield "read less with --exclude; later backups open only the files that changed"
        else:
            yield (
                "read less: with change tracking (rbd:, qmp:, libvirt:, qcow2:, thin lvm:, ebs:) "
                "later backups read only what changed, and fstrim turns free space into holes"
            )
        yield "for a source on another machine, run blockhaul nearer to it"
    elif slowest == "cpu":
        if cpu.cores_obtained < 0.7 * min(budget.cpus, budget.workers):
            yield (
                f"the workers got {cpu.cores_obtained:.2f} of {budget.cpus:g} cores: other "
                "processes or a quota take the rest, so run at a quieter time or raise the quota"
            )
        if budget.workers < budget.cpus:
            yield f"the memory allows only {budget.workers} workers; raise --memory"
        else:
            yield "give it more cores: raise --cpus, or the affinity or quota that it runs under"
        if cpu.level != "off" and cpu.stages["compress"] > 0.5:
            yield "compression takes most of the CPU time; use --compression auto or a lower level"
    else:
        if limits.upload:
            yield "raise --limit-upload, if the link's other users can spare it"
        if cpu.level == "off":
            yield "turn compression on, with --compression auto"
        elif cpu.stored_share < 0.9:
            yield "--compression auto spends spare CPU on higher levels, which sends less"
        if store.latency > _FAR_LATENCY and not limits.upload:
            yield "the store is far away; more --memory keeps more uploads in flight"
        yield "or use a faster link or store, such as a near one that `blockhaul copy` sends on"


def _cautions(source: SourceReport | None, store: StoreReport) -> Iterator[str]:
    features = store.features
    if source and source.cached:
        yield "the source is in the page cache, so its disk was not measured, and may be slower"
    if store.upload_rate is None:
        yield (
            "uploads were not measured, so the store may be the real bottleneck; that takes room "
            "in it, and credentials that may put and delete under probes/"
        )
    if features.delete is False:
        yield (
            f"probes cannot be deleted, so only a short upload was measured, and "
            f"{store.bytes_left:,} bytes stay under probes/ until a prune removes them"
        )
    if features.ranges is False:
        yield "the store returns wrong ranges, which restores need; use another store"
    if features.put_if_absent is False:
        yield "the store ignores put-if-absent, so prune needs --exclusive and nothing else running"
    if abs(store.clock_skew) > _MOST_SKEW:
        yield "this machine's clock or the store's is wrong, and snapshots are dated by the first"
