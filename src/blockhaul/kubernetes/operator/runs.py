"""What Backups and Restores share: waiting, progress, a time limit and a verdict."""

from collections.abc import Iterable

from blockhaul.kubernetes.operator.moves import Move
from blockhaul.kubernetes.operator.objects import Backup, Repository, Restore
from blockhaul.kubernetes.operator.statuses import Item, now, seconds_since
from blockhaul.kubernetes.orders import clipped
from blockhaul.runtime.units import parse_duration, size_text

Run = Backup | Restore
LOOK_EVERY = 10.0  # seconds, for what no watch tells


async def repository_of(run: Run) -> Repository | None:
    """Once a run has begun, another Repository of the same name will not do."""
    found = await Repository.load(run.context, run.namespace, run.status.repository)
    is_usable = found and not found.is_deleting and run.status.repository_uid in ("", found.uid)
    return found if is_usable else None


def why_not_ready(run: Run, repository: Repository | None) -> str:
    if repository is None:
        return f"there is no Repository {run.status.repository}"
    ready = repository.status.condition("Ready")
    if repository.status.id and not (ready and ready.reason == "Replaced"):
        return ""
    return f"the Repository {repository.name} is not ready" + (
        f": {ready.message}" if ready else ""
    )


def why_it_must_stop(run: Run, repository: Repository | None) -> str:
    if run.is_deleting:
        return f"the {run.kind.name} was deleted"
    if seconds_since(run.metadata["creationTimestamp"]) > parse_duration(run.spec.timeout):
        late = f"the {run.kind.name} did not end within {run.spec.timeout}"
        return f"{late}: {run.status.message}" if run.status.message else late
    if repository is None and run.status.repository_uid:
        return f"the Repository {run.status.repository} was deleted"
    return ""


async def wait(run: Run, why: str) -> float:
    run.status.phase, run.status.message = "Pending", clipped(why)
    if run.set_condition("Finished", False, "Waiting", why):
        await run.event("Waiting", why)
    await run.save()
    return LOOK_EVERY


def begin(run: Run, repository: Repository, items: list[Item]) -> None:
    status = run.status
    status.start_time, status.repository_uid, status.items = now(), repository.uid, items
    status.message, status.progress = "", f"0/{len(items)}"
    run.set_condition("Finished", False, "Running")


def show_progress(run: Run, moves: Iterable[Move | None], obstacle: str = "") -> None:
    """Bytes are those of the items that are done or have a mover."""
    status, running = run.status, [each for each in moves if each]
    reports = [each.report.progress for each in running if each.report.progress]
    moved = sum(each.bytes_read + each.bytes_written for each in status.items)
    status.bytes_done = moved + sum(each.done for each in reports)
    status.bytes_total = moved + sum(max(each.total or 0, each.done) for each in reports)
    ended = sum(not each.is_open for each in status.items)
    status.progress = f"{ended}/{len(status.items)}, {size_text(status.bytes_done)}"
    status.message = clipped(obstacle or next((m.message for m in running if m.message), ""))


def conclude(run: Run, failure: str = "") -> None:
    """It is Completed only if every item is whole and nothing else failed."""
    status = run.status
    bad = [each for each in status.items if each.phase in ("Failed", "Incomplete")]
    if bad:
        more = f" (and {len(bad) - 1} more)" * (len(bad) > 1)
        failure = "; ".join(filter(None, [f"{bad[0].name}: {bad[0].message}{more}", failure]))
    has_data = any(each.has_data for each in status.items)
    status.phase = "Completed" if not failure else "PartiallyFailed" if has_data else "Failed"
    status.message, status.completion_time = clipped(failure), status.completion_time or now()
    run.set_condition("Finished", True, status.phase)
    run.set_condition("Succeeded", not failure, status.phase, failure)


async def finish(run: Run, failure: str = "") -> None:
    show_progress(run, ())
    conclude(run, failure)
    await run.save()
    status = run.status
    run.context.metrics.runs.labels(run.kind.name, run.namespace, status.phase).inc()
    summary = status.message or f"completed {status.progress}"
    await run.event(str(status.phase), summary, warning=status.phase != "Completed")
