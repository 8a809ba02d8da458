"""A Repository: listing it, pruning it, and dropping its bases when it goes. Its data stays."""

import contextlib
from datetime import datetime

from blockhaul.kubernetes import orders
from blockhaul.kubernetes.operator import catalog, kinds
from blockhaul.kubernetes.operator.moves import Moves
from blockhaul.kubernetes.operator.objects import Context, Repository
from blockhaul.kubernetes.operator.runs import LOOK_EVERY
from blockhaul.kubernetes.operator.statuses import Listing, now, seconds_since
from blockhaul.runtime.backoff import pause_after
from blockhaul.runtime.units import counted, parse_duration, size_text

_FIRST_RETRY, _PRUNE_RETRY = 15, 3600  # seconds
_LONGEST_SLEEP = 600


async def reconcile(context: Context, namespace: str, name: str) -> float | None:
    repository = await Repository.load(context, namespace, name)
    if repository is None or repository.is_deleting:
        with contextlib.suppress(KeyError):
            context.metrics.repository_ready.remove(namespace, name)
        return None if repository is None or await _release(repository) else LOOK_EVERY
    await repository.mark(protected=True)
    moves = await Moves.of(repository)
    delay = min(await _sync(repository, moves), await _prune(repository, moves), _LONGEST_SLEEP)
    await repository.save()
    await moves.keep_only(_listing_purpose(repository), _pruning_purpose(repository))
    ready = repository.status.condition("Ready")
    context.metrics.repository_ready.labels(namespace, name).set(
        bool(ready and ready.status == "True")
    )
    return delay


async def _sync(repository: Repository, moves: Moves) -> float:
    """Returns in how many seconds there is more to do."""
    status = repository.status
    request = kinds.digest(repository.generation, repository.annotation(kinds.SYNC_NOW))
    if status.listing is None:
        every = parse_duration(repository.spec.sync_every)
        if status.sync_failures:
            every = pause_after(status.sync_failures, min(every, _FIRST_RETRY), every)
        if request == status.last_sync_request and (left := _left(status.last_sync_time, every)):
            return left
    # With a wrong endpoint a listing is slow to fail, so a mended spec does not wait for it.
    if status.listing is None or (status.listing.request != request and not status.id):
        status.listing = Listing(began=now(), request=request)
        await repository.save()
    listing, purpose = status.listing, _listing_purpose(repository)
    # Once it has had an id, an empty bucket is a loss, and a new repository would hide that.
    task = orders.List(after=listing.after, create=repository.spec.create and not status.id)
    await moves.start(purpose, repository, task)
    if (move := moves.settled(purpose)) is None:
        if not status.id and not status.sync_failures:
            waiting = moves.get(purpose)
            why = (waiting and waiting.message) or "a mover is opening it"
            repository.set_condition("Ready", False, "Opening", why)
        return LOOK_EVERY
    if (page := move.result(orders.Listed)) is None:
        await _end_sync(repository, listing, move.reason, move.message)
    elif status.id not in ("", page.repository_id):
        message = "another repository is at its url now; if that is meant, make the Repository anew"
        await _end_sync(repository, listing, "Replaced", message)
    else:
        status.id = page.repository_id
        await catalog.apply_page(repository, listing, page)
        await _report_damage(repository, page.unreadable)
        if not (page.more and listing.after != task.after):
            status.snapshots, status.backups = listing.snapshots, listing.backups
            await _end_sync(repository, listing, "Listed")
    return 0


async def _report_damage(repository: Repository, unreadable: int) -> None:
    """It stays Ready, so that all else can be restored."""
    if unreadable:
        message = f"{counted(unreadable, 'snapshot')} cannot be read; run `blockhaul verify` on it"
        await repository.report("AllReadable", False, "Damage", message)
    else:
        repository.set_condition("AllReadable", True, "Listed")


async def _end_sync(
    repository: Repository, listing: Listing, reason: str, failure: str = ""
) -> None:
    status, succeeded = repository.status, reason == "Listed" and not failure
    status.listing, status.last_sync_request, status.last_sync_time = None, listing.request, now()
    status.sync_failures = 0 if succeeded else status.sync_failures + 1
    await repository.report("Ready", succeeded, reason, failure or "it can be opened and listed")


async def _prune(repository: Repository, moves: Moves) -> float:
    status, spec, purpose = repository.status, repository.spec, _pruning_purpose(repository)
    if moves.get(purpose) is None:
        if not status.id or status.sync_failures:
            return _LONGEST_SLEEP
        if repository.annotation(kinds.PRUNE_NOW) in ("", status.last_prune_request):
            if not (every := parse_duration(spec.prune.every)):
                return _LONGEST_SLEEP
            if (last := status.condition("Pruned")) and last.status == "False":
                every = min(every, _PRUNE_RETRY)
            since = status.last_prune_time or repository.metadata["creationTimestamp"]
            if left := _left(since, every):
                return left
        await moves.start(purpose, repository, orders.Prune(grace=parse_duration(spec.prune.grace)))
    if (move := moves.settled(purpose)) is None:
        return LOOK_EVERY
    status.last_prune_time, status.last_prune_request = (
        now(),
        repository.annotation(kinds.PRUNE_NOW),
    )
    if result := move.result(orders.Pruned):
        notes = [f"freed {size_text(max(result.bytes_freed, 0))}", *result.warnings]
        await repository.report("Pruned", True, "Pruned", "; ".join(notes))
    else:
        await repository.report("Pruned", False, move.reason, move.message)
    return 0


def _listing_purpose(repository: Repository) -> str:
    listing = repository.status.listing
    return f"list {listing.began.timestamp()} {listing.request} {listing.after}" if listing else ""


def _pruning_purpose(repository: Repository) -> str:
    status = repository.status
    last = status.last_prune_time.timestamp() if status.last_prune_time else 0
    return f"prune {last} {status.last_prune_request}"


def _left(since: datetime | str | None, every: float) -> float:
    return 0 if since is None else max(every - seconds_since(since), 0)


async def _release(repository: Repository) -> bool:
    """Running Backups stop when they see this, and may still leave a base."""
    cluster, namespace = repository.cluster, repository.namespace
    moves = await Moves.of(repository)
    await moves.keep_only()
    async for backup in cluster.each(kinds.BACKUP, namespace, f"{kinds.STATE}={kinds.RUNNING}"):
        if backup.get("status", {}).get("repositoryUid") == repository.uid:
            return False
    labels = f"{kinds.MANAGED},{kinds.BASE_FOR}={repository.uid}"
    bases = await cluster.all(kinds.SNAPSHOT, namespace, labels, brief=True)
    for base in bases:
        await cluster.delete(kinds.SNAPSHOT, base)
    if len(moves):
        return False
    await repository.event("Released", f"its data stays; {counted(len(bases), 'base')} went")
    await repository.mark(protected=False)
    return True
