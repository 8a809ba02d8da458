"""Jobs that an admin asks for. What cannot work is refused here, and not after a wait."""

from msgspec.structs import replace

from blockhaul.fleet.hub import audit, coverage, quantities
from blockhaul.fleet.hub.audit import Caller
from blockhaul.fleet.hub.columns import derived_id, encoded, new_id
from blockhaul.fleet.hub.inventory import volume_id
from blockhaul.fleet.hub.jobs import Draft, add_job, get_job
from blockhaul.fleet.hub.lookup import find_spoke, repository_id, repository_name
from blockhaul.fleet.hub.plans import Plan, find_plan, terms_of
from blockhaul.fleet.hub.problems import Subject
from blockhaul.fleet.hub.refusals import ConflictError, InvalidError, NotFoundError, RefusedError
from blockhaul.fleet.hub.spokes import decode_inventory
from blockhaul.fleet.hub.transaction import Row, Transaction
from blockhaul.fleet.hub.volumes import find_volume
from blockhaul.fleet.policy import JobLimits, Retry
from blockhaul.fleet.protocol import Backup, Copy, Drill, Prune, Restore, Task, Verify
from blockhaul.fleet.records import Job, NewJob, NewJobs, Submitted
from blockhaul.runtime.units import counted

_ONLY_FOR = {
    "snapshot": ("restore", "copy", "verify", "drill"),
    "target": ("restore",),
    "member": ("restore",),
    "paths": ("restore",),
    "overwrite": ("restore",),
    "to": ("copy",),
    "read_data": ("verify",),
}


def start_job(tx: Transaction, caller: Caller, asked: NewJob) -> Job:
    job = get_job(tx, _submit(tx, caller, asked))
    audit.record(tx, caller, job.id, f"on {job.spoke_name}: {encoded(job.task)}")
    return job


def start_jobs(tx: Transaction, caller: Caller, asked: NewJobs) -> Submitted:
    ids = []
    for number, each in enumerate(asked.jobs, 1):
        try:
            ids.append(_submit(tx, caller, each))
        except RefusedError as error:
            raise type(error)(f"job {number} of the batch: {error}") from None
    audit.record(tx, caller, counted(len(ids), "job"), " ".join(ids))
    return Submitted(ids)


def _submit(tx: Transaction, caller: Caller, asked: NewJob) -> str:
    job, request = asked.id or new_id(), derived_id(asked)
    # Asked first, since the fleet may have changed after the request was first sent.
    earlier = "SELECT request FROM jobs WHERE id = ?"
    if not (asked.id and tx.one(earlier, job)) and add_job(tx, _draft(tx, caller, asked, job)):
        return job
    if tx.value(earlier, job) != request:
        raise ConflictError(f"there is another job with the id '{job}'; choose a new id")
    return job


def _draft(tx: Transaction, caller: Caller, asked: NewJob, job: str) -> Draft:
    for name, kinds in _ONLY_FOR.items():
        if getattr(asked, name) and asked.kind not in kinds:
            raise InvalidError(f"a {asked.kind} takes no `{name}`; leave it out")
    spoke, volume = _spoke_and_volume(tx, asked)
    if asked.kind == "prune":  # so that a change to its policy either precedes or withdraws it
        coverage.hold_policies(tx)
    plan = _plan(tx, asked, volume)
    task = _task(tx, asked, spoke, volume, plan, _repository(tx, asked, spoke, volume, plan))
    _check_allowed(tx, spoke, asked.kind, task)
    terms = terms_of(
        asked.retry or (plan.policy.retry if plan else Retry()),
        asked.limits or (plan.policy.limits if plan else JobLimits()),
    )
    if plan and isinstance(task, Backup) and task.repository == plan.policy.repository:
        terms = replace(terms, copy_to=plan.backup_terms.copy_to)
    names = (volume and volume.id, volume and volume.name, plan.name if plan else None)
    about = Subject(spoke.id, spoke.name, *names)
    return Draft(job, about, task, terms, caller.name, request=derived_id(asked))


def _spoke_and_volume(tx: Transaction, asked: NewJob) -> tuple[Row, Row]:
    if asked.volume and asked.source is not None:
        raise InvalidError("give either a `volume` or a `source`, and not both")
    volume = find_volume(tx, asked.volume) if asked.volume else None
    if not (wanted := asked.spoke or (volume and volume.spoke)):
        raise InvalidError("give a `volume`, or the `spoke` that should run the job")
    spoke = find_spoke(tx, wanted)
    if spoke.state == "revoked":
        raise ConflictError(f"the spoke '{spoke.name}' is revoked; name another to run the job")
    if asked.source is not None:
        volume = tx.one("SELECT * FROM volumes WHERE id = ?", volume_id(spoke.id, asked.source))
        if volume is None:
            raise NotFoundError(f"'{spoke.name}' has no source '{asked.source}'; list its volumes")
    return spoke, volume


def _plan(tx: Transaction, asked: NewJob, volume: Row) -> Plan | None:
    if asked.policy:
        return find_plan(tx, asked.policy)
    if asked.kind == "backup" and volume and not asked.repository:
        name = tx.value("SELECT min(policy) FROM coverage WHERE volume = ?", volume.id)
        return find_plan(tx, name) if name else None
    return None


def _repository(tx: Transaction, asked: NewJob, spoke: Row, volume: Row, plan: Plan | None) -> str:
    if asked.repository:
        return asked.repository
    if plan:
        usual = plan.policy.repository
        shared = repository_id(tx, volume.spoke if volume else spoke.id, usual)
        return repository_name(tx, spoke.id, shared, usual)
    if volume and volume.last_repository:
        return repository_name(tx, spoke.id, volume.last_repository_id, volume.last_repository)
    names: list[str] = tx.column("SELECT name FROM spoke_repositories WHERE spoke = ?", spoke.id)
    if len(names) != 1:
        raise InvalidError(f"give a `repository`; '{spoke.name}' has {_listed(names)}")
    return names[0]


def _task(
    tx: Transaction, asked: NewJob, spoke: Row, volume: Row, plan: Plan | None, repository: str
) -> Task:
    def snapshot() -> str:
        return asked.snapshot or _newest(tx, asked, spoke, volume, repository)

    match asked.kind:
        case "backup":
            if not volume or volume.spoke != spoke.id:
                raise InvalidError("a backup needs a `volume`, and runs on that volume's spoke")
            if plan:
                return replace(plan.backup(volume), repository=repository)
            return Backup(repository, volume.source, volume.name)
        case "restore":
            if not asked.target:
                raise InvalidError("a restore needs a `target`, such as rbd:POOL/IMAGE")
            where = (asked.target, asked.member, asked.paths, asked.overwrite)
            return Restore(repository, snapshot(), *where)
        case "copy":
            to = asked.to or (plan and plan.backup_terms.copy_to)
            if not to or to == repository:
                raise InvalidError("a copy needs a second repository in `to`")
            return Copy(repository, to, (snapshot(),) if asked.snapshot or volume else ())
        case "verify":
            share = quantities.data_share(asked.read_data, "read_data")
            return Verify(repository, snapshot() if asked.snapshot or volume else None, share)
        case "drill":
            return Drill(repository, snapshot())
        case "prune":
            return _prune(tx, spoke, volume, plan, repository)


def _newest(tx: Transaction, asked: NewJob, spoke: Row, volume: Row, repository: str) -> str:
    """Where the hub knows no id in that repository, the volume's name finds the newest."""
    if not volume:
        raise InvalidError(f"a {asked.kind} needs a `volume` or a `snapshot`")
    is_there = volume.last_repository_id == repository_id(tx, spoke.id, repository)
    if volume.last_snapshot and is_there:
        return str(volume.last_snapshot)
    if asked.repository or spoke.id == volume.spoke:
        return str(volume.name)
    # Another spoke's repository of the same name may hold another volume of the same name.
    raise InvalidError(
        f"the hub knows of no snapshot of '{volume.name}' that '{spoke.name}' can reach; "
        "give the `repository`, as that spoke calls it"
    )


def _prune(tx: Transaction, spoke: Row, volume: Row, plan: Plan | None, repository: str) -> Prune:
    """With a policy it forgets by that policy's rules. Without, it only frees space."""
    if plan is None:
        return Prune(repository)
    chosen = """SELECT DISTINCT name FROM volumes JOIN coverage ON volume = id
        WHERE spoke = ? AND policy = ? ORDER BY name"""
    names = [volume.name] if volume else tx.column(chosen, spoke.id, plan.name)
    for prune in plan.prunes:
        if names and prune.repository == repository:
            return replace(prune, names=tuple(names))
    return Prune(repository)


def _check_allowed(tx: Transaction, spoke: Row, kind: str, task: Task) -> None:
    offer = decode_inventory(tx.value("SELECT inventory FROM spoke_details WHERE id = ?", spoke.id))
    if kind not in offer.kinds:
        raise InvalidError(
            f"'{spoke.name}' does not offer the job '{kind}'; allow it in the spoke's file, and "
            "see that the spoke runs"
        )
    names = [each.name for each in offer.repositories]
    for name in (task.repository, *([task.to] if isinstance(task, Copy) else [])):
        if name not in names:
            raise InvalidError(f"'{spoke.name}' has no repository '{name}', but {_listed(names)}")


def _listed(names: list[str]) -> str:
    return ", ".join(f"'{name}'" for name in sorted(names)[:10]) or "none"
