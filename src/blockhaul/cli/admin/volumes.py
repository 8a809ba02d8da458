"""Volumes, and finding one by what people call it."""

from argparse import Namespace

import msgspec

from blockhaul.cli.admin.job_text import HISTORY_COLUMNS
from blockhaul.cli.admin.showing import (
    Columns,
    print_facts,
    print_records,
    print_rows,
    show_list,
    size_or_none,
)
from blockhaul.cli.output import print_lines
from blockhaul.cli.statuses import DONE
from blockhaul.fleet.client import HubClient, HubRefusedError
from blockhaul.fleet.records import MOST_AT_ONCE, Volume
from blockhaul.fleet.routes import JobQuery, VolumeQuery
from blockhaul.runtime.errors import BlockhaulError, UsageError
from blockhaul.runtime.units import duration_text

_LAST_JOBS = 10
_MOST_NAMED = 5
_COLUMNS: Columns[Volume] = {
    "ID": lambda volume: volume.id,
    "NAME": lambda volume: volume.name,
    "SPOKE": lambda volume: volume.spoke_name,
    "STATE": lambda volume: volume.state,
    "SIZE": lambda volume: size_or_none(volume.size),
    "LAST BACKUP": lambda volume: volume.last_backup,
    "POLICIES": lambda volume: volume.policies,
}


def volumes_list(hub: HubClient, arguments: Namespace) -> int:
    return show_list(hub, arguments, "list-volumes", VolumeQuery, _COLUMNS)


def volumes_show(hub: HubClient, arguments: Namespace) -> int:
    volume = find_volume(hub, arguments.volume, arguments.spoke)
    jobs = hub.call("list-jobs", request=JobQuery(limit=_LAST_JOBS, volume=volume.id)).items
    if arguments.json:
        print_records(msgspec.structs.asdict(volume) | {"jobs": jobs})
        return DONE
    more = {
        "source": volume.source,
        "labels": volume.labels,
        "objective": volume.objective and duration_text(volume.objective),
        "last snapshot": volume.last_snapshot,
        "repository": volume.last_repository,
        "last drill": volume.last_drill,
        "problem": volume.error,
    }
    print_facts({name.lower(): cell(volume) for name, cell in _COLUMNS.items()} | more)
    if jobs:
        print_lines("")
        print_rows(jobs, HISTORY_COLUMNS)
    return DONE


def name_volume_by_id(hub: HubClient, arguments: Namespace, spoke: str | None = None) -> None:
    if arguments.volume is not None:
        arguments.volume = find_volume(hub, arguments.volume, spoke).id


def find_volume(hub: HubClient, text: str, spoke: str | None = None) -> Volume:
    """By id, name or source. A text that fits several is refused, and never guessed at."""
    if volume := _by_id(hub, text):  # first, so that no spoke can pose as it by a choice of name
        return volume
    candidates = hub.items("list-volumes", VolumeQuery(limit=MOST_AT_ONCE, q=text, spoke=spoke))
    found: list[Volume] = [each for each in candidates if text in (each.name, each.source)]
    if len(found) > 1:
        named = ", ".join(f"{each.id} on {each.spoke_name}" for each in found[:_MOST_NAMED])
        more = " and more" * (len(found) > _MOST_NAMED)
        raise UsageError(f"{len(found):,} volumes are called {text}; give an id: {named}{more}")
    if found:
        return found[0]
    raise BlockhaulError(
        f"{spoke or 'the hub'} has no volume {text}; `blockhaul fleet volumes list` shows them"
    )


def _by_id(hub: HubClient, text: str) -> Volume | None:
    try:
        volume: Volume | None = hub.call("get-volume", text) if text.isalnum() else None
    except HubRefusedError as error:
        if error.code != "not-found":
            raise
        return None
    return volume
