"""Spokes, and the repositories that they share."""

from argparse import Namespace

from msgspec import UNSET

from blockhaul.cli.admin.showing import Columns, show_facts, show_list, show_outcome
from blockhaul.fleet.client import HubClient
from blockhaul.fleet.records import RepositoryChange, SharedRepository, Spoke, SpokeChange
from blockhaul.fleet.routes import Listing, SpokeQuery
from blockhaul.runtime.errors import BlockhaulError, UsageError
from blockhaul.runtime.units import counted

_SPOKES: Columns[Spoke] = {
    "NAME": lambda spoke: spoke.name,
    "STATE": lambda spoke: spoke.state,
    "LAST SEEN": lambda spoke: spoke.last_seen,
    "VERSION": lambda spoke: spoke.version,
    "VOLUMES": lambda spoke: spoke.volumes,
    "PROBLEMS": lambda spoke: spoke.problems,
    "RUNNING": lambda spoke: spoke.running,
    "QUEUED": lambda spoke: spoke.queued,
    "LABELS": lambda spoke: spoke.labels,
}
_REPOSITORIES: Columns[SharedRepository] = {
    "ID": lambda repository: repository.id,
    "LOCATION": lambda repository: repository.location,
    "SPOKES": lambda repository: repository.spokes,
    "RUNNING": lambda repository: repository.running,
    "MAX JOBS": lambda repository: repository.max_jobs,
}


def spokes_list(hub: HubClient, arguments: Namespace) -> int:
    return show_list(hub, arguments, "list-spokes", SpokeQuery, _SPOKES)


def spokes_show(hub: HubClient, arguments: Namespace) -> int:
    return _show_spoke(arguments, hub.call("get-spoke", arguments.name))


def spokes_set(hub: HubClient, arguments: Namespace) -> int:
    if arguments.labels and arguments.no_labels:
        raise UsageError("give --label or --no-labels, not both")
    change = SpokeChange(
        labels=dict(arguments.labels) if arguments.labels or arguments.no_labels else UNSET,
        max_jobs=UNSET if arguments.max_jobs is None else _most_jobs(arguments),
    )
    if change == SpokeChange():
        raise UsageError("there is nothing to set; give --label, --no-labels or --max-jobs")
    return _show_spoke(arguments, hub.call("change-spoke", arguments.name, change))


def spokes_revoke(hub: HubClient, arguments: Namespace) -> int:
    spoke: Spoke = hub.call("get-spoke", arguments.name)
    if not arguments.dry_run:
        hub.call("revoke-spoke", spoke.id)
    verb = "would revoke" if arguments.dry_run else "revoked"
    jobs = counted(spoke.running + spoke.queued, "unfinished job")
    line = f"{verb} {spoke.name}, with {counted(spoke.volumes, 'volume')} and {jobs}"
    return show_outcome(arguments, {"revoked": spoke.id, "dry_run": arguments.dry_run}, line)


def _show_spoke(arguments: Namespace, spoke: Spoke) -> int:
    facts = {name.lower(): cell(spoke) for name, cell in _SPOKES.items()} | {
        "id": spoke.id,
        "host": spoke.host,
        "enrolled": spoke.enrolled,
        "slots": spoke.slots,
        "max jobs": spoke.max_jobs,
        "repositories": {each.name: each.location for each in spoke.repositories},
        "allows": spoke.kinds,
        "restores to": spoke.targets or "nothing",
        "commands": spoke.commands,
    }
    return show_facts(arguments, spoke, facts)


def repositories_list(hub: HubClient, arguments: Namespace) -> int:
    return show_list(hub, arguments, "list-repositories", Listing, _REPOSITORIES)


def repositories_set(hub: HubClient, arguments: Namespace) -> int:
    for known in hub.items("list-repositories"):
        if arguments.repository in (known.id, known.location):
            change = RepositoryChange(_most_jobs(arguments))
            changed: SharedRepository = hub.call("change-repository", known.id, change)
            limit = "any number of" if changed.max_jobs is None else f"at most {changed.max_jobs:,}"
            return show_outcome(arguments, changed, f"{changed.location}: {limit} jobs at once")
    raise BlockhaulError(
        f"no spoke has the repository {arguments.repository}; "
        "`blockhaul fleet repositories list` shows them"
    )


def _most_jobs(arguments: Namespace) -> int | None:
    return None if arguments.max_jobs == "off" else int(arguments.max_jobs)
