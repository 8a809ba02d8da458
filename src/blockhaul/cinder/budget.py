"""The one budget of a child's jobs. The driver works it out too, to refuse bad settings early."""

from blockhaul.cinder.messages import Settings
from blockhaul.runtime.budget import MAX_CPUS, Budget
from blockhaul.runtime.buffers import MIB
from blockhaul.runtime.errors import UsageError
from blockhaul.runtime.limits import Limits

_FOR_LIBRBD = 32 * MIB  # of each job; a Budget does not count it
_LEAST_FOR_A_JOB = 72 * MIB
_LEAST_BESIDE_JOBS = 96 * MIB
_MOST_THREADS = 8


def shared_budget(settings: Settings) -> Budget:
    least = _LEAST_BESIDE_JOBS + settings.jobs * _LEAST_FOR_A_JOB
    if settings.memory < least:
        raise UsageError(
            f"{settings.jobs} jobs need {least // MIB} MiB of memory for each of backup_workers, "
            f"and have {settings.memory // MIB}; raise memory, or lower jobs"
        )
    # Each job has workers for all the cores, so that one alone is not slow. The limit holds them.
    return Budget(
        cpus=min(settings.cpus * settings.jobs, MAX_CPUS),
        memory=settings.memory - settings.jobs * _FOR_LIBRBD,
        shared_by=settings.jobs,
        limits=Limits(cpus=settings.cpus, **settings.limits),
        processes=1 if settings.cpus <= _MOST_THREADS else None,
    )
