"""What each kind of order does with the repository. Each may be done twice."""

from typing import Any

from msgspec.structs import asdict

from blockhaul import api
from blockhaul.kubernetes import orders
from blockhaul.kubernetes.mover.access import open_repository
from blockhaul.kubernetes.mover.source import ClaimsSource, check_attached
from blockhaul.runtime.budget import MIN_MEMORY
from blockhaul.runtime.buffers import MIB
from blockhaul.runtime.limits import LEAST_CPUS
from blockhaul.runtime.machine import available_cpus
from blockhaul.runtime.units import parse_zone

_BESIDE_THE_ENGINE = 64 * MIB  # gRPC or librados, and the maps of changes
_EARLIER = "an earlier attempt had stored it"
_KINDS = {"Block": "volume", "Filesystem": "tree"}


def carry_out(order: orders.Order, namespace: str, observer: api.Observer) -> orders.Result:
    task, budget = order.task, budget_for(order.resources)
    create = isinstance(task, orders.List) and task.create
    with open_repository(order.repository, observer, create=create) as repository:
        match task:
            case orders.BackUp():
                return _back_up(repository, task, namespace, budget)
            case orders.Restore():
                return _restore(repository, task, budget, observer)
            case orders.Describe():
                return _describe(repository, task)
            case orders.Forget():
                return _forget(repository, task, observer)
            case orders.Prune():
                return _prune(repository, task, budget, observer)
            case orders.List():
                damage: list[api.DamageError] = []
                snapshots = map(_stored, repository.snapshots(on_damage=damage.append))
                return orders.page_of(repository.id, snapshots, task.after, len(damage))


def budget_for(resources: orders.Resources) -> api.Budget:
    """It leaves a quarter of the container's memory to the kernel, which counts its own there."""
    least = MIN_MEMORY + _BESIDE_THE_ENGINE
    if resources.memory < least:
        raise api.UsageError(f"a mover needs {least // MIB}Mi of memory at least; raise its limit")
    return api.Budget(
        cpus=max(LEAST_CPUS, min(resources.cpus, available_cpus())),
        memory=max(MIN_MEMORY, resources.memory * 3 // 4 - _BESIDE_THE_ENGINE),
        limits=api.Limits(upload=resources.upload, download=resources.download),
    )


def _back_up(
    repository: api.Repository, task: orders.BackUp, namespace: str, budget: api.Budget
) -> orders.BackedUp:
    for snapshot in repository.snapshots(task.name, on_damage=lambda error: None):
        if task.tags and set(task.tags) <= set(snapshot.tags):
            return orders.BackedUp(
                snapshot=_stored(snapshot),
                tracking={member.name: _EARLIER for member in snapshot.members},
                bytes_read=0,
                bytes_new=0,
                bytes_uploaded=0,
            )
    if any(volume.mode == "Filesystem" for volume in task.volumes):
        budget = budget.for_small_files()
    source = ClaimsSource(task, namespace, repository.block_size)
    result = repository.backup(source, name=task.name, tags=task.tags, budget=budget)
    return orders.BackedUp(
        snapshot=_stored(result.snapshot),
        tracking=dict(result.tracking),
        bytes_read=result.bytes_read,
        bytes_new=result.bytes_new,
        bytes_uploaded=result.bytes_uploaded,
    )


def _restore(
    repository: api.Repository, task: orders.Restore, budget: api.Budget, observer: api.Observer
) -> orders.Restored:
    snapshot = repository.find(task.snapshot)
    members = {member.name: member for member in snapshot.members}
    for target in task.volumes:  # all refusals come before the first disk is touched
        _check_target(target, members.get(target.member))
    written = downloaded = 0
    for target in task.volumes:
        result = repository.restore(
            snapshot,
            target.path,
            member=target.member,
            overwrite=True,
            delete=target.mode == "Filesystem",
            budget=budget,
        )
        written, downloaded = written + result.bytes_written, downloaded + result.bytes_downloaded
        if result.tail_kept:
            observer.note(f"the last {result.tail_kept} bytes of {target.member} stay as they were")
    return orders.Restored(bytes_written=written, bytes_downloaded=downloaded)


def _check_target(target: orders.TargetVolume, member: api.Member | None) -> None:
    if member is None:
        raise api.UsageError(f"the snapshot does not hold {target.member}; choose another")
    if member.kind != _KINDS[target.mode]:
        raise api.UsageError(
            f"{member.name} is a {member.kind}, which a PVC in {target.mode} mode cannot take; "
            "restore it to one of its own volumeMode"
        )
    capacity = check_attached(target)
    if capacity is not None and capacity < member.size:
        raise api.UsageError(
            f"the PVC for {member.name} holds {capacity} bytes, and {member.size} are needed; "
            "restore to a larger one"
        )


def _describe(repository: api.Repository, task: orders.Describe) -> orders.Described:
    snapshot = repository.find(task.snapshot)
    manifests = {
        name: content.decode(errors="replace")
        for name, content in repository.attachments(snapshot).items()
        if name.endswith(".json")
    }
    return orders.Described(snapshot=_stored(snapshot), attachments=manifests)


def _forget(
    repository: api.Repository, task: orders.Forget, observer: api.Observer
) -> orders.Forgotten:
    if task.keep is None:
        listed = repository.snapshots(on_damage=lambda error: observer.warning(str(error)))
        tagged = [each for each in listed if task.tag in each.tags]
        if going := [each for each in tagged if not each.pinned]:
            repository.forget(going)
        return orders.Forgotten(forgotten=len(going), kept=len(tagged) - len(going))
    zone = parse_zone(task.zone)
    try:
        result = repository.forget_by_rules(task.keep, names=task.names, tags=task.tag, zone=zone)
    except api.NoSnapshotError:
        return orders.Forgotten(forgotten=0, kept=0)
    return orders.Forgotten(forgotten=len(result.forgotten), kept=len(result.kept))


def _prune(
    repository: api.Repository, task: orders.Prune, budget: api.Budget, observer: api.Observer
) -> orders.Pruned:
    given: dict[str, Any] = {key: value for key, value in asdict(task).items() if value is not None}
    result = repository.prune(**given, budget=budget)
    if result.waiting_for:
        observer.warning("backups are running, so the next prune finishes this one")
    return orders.Pruned(bytes_freed=result.bytes_freed)


def _stored(snapshot: api.Snapshot) -> orders.Stored:
    return orders.Stored(
        id=snapshot.id,
        name=snapshot.name,
        time=snapshot.time,
        tags=list(snapshot.tags),
        members=[orders.Member(name=m.name, kind=m.kind, size=m.size) for m in snapshot.members],
        consistency=snapshot.consistency,
        problems=sum(member.problems for member in snapshot.members),
    )
