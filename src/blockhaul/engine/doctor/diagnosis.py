"""The measurements in order, and their result. No snapshot, lease or tracking is touched."""

from dataclasses import dataclass

from blockhaul.engine.doctor.cpu import CpuReport, measure_cpu
from blockhaul.engine.doctor.source import SourceReport, measure_source
from blockhaul.engine.doctor.store import StoreReport, measure_store
from blockhaul.engine.doctor.verdict import Verdict, judge
from blockhaul.repository.compression import Compression, check_compression
from blockhaul.repository.repo import Repo
from blockhaul.runtime.errors import UsageError
from blockhaul.runtime.job import Requests
from blockhaul.volumes.source import Source

_LONGEST = 600


@dataclass(frozen=True)
class Diagnosis:
    source: SourceReport | None
    cpu: CpuReport
    store: StoreReport
    verdict: Verdict
    seconds: float
    requests: Requests
    warnings: tuple[str, ...]


def diagnose(
    repo: Repo, source: Source | None, compression: Compression, seconds: float
) -> Diagnosis:
    check_compression(compression)
    if not 0 < seconds <= _LONGEST:
        raise UsageError("--duration must be more than 0 and at most 10m")
    job, block_size = repo.job, repo.config.block_size
    read, sample = measure_source(job, source, block_size, seconds) if source else (None, [])
    cpu = measure_cpu(job, sample, block_size, compression, seconds)
    del sample
    store = measure_store(repo, seconds)
    verdict = judge(job.budget, read, cpu, store)
    return Diagnosis(read, cpu, store, verdict, job.seconds, job.requests, job.warnings)
