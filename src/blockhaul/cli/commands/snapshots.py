"""`blockhaul snapshots`."""

import time
from argparse import Namespace
from collections.abc import Sequence

from blockhaul.api import DamageError, Snapshot
from blockhaul.cli.connect import connect
from blockhaul.cli.documents import snapshot_document
from blockhaul.cli.output import print_json, print_table, say
from blockhaul.cli.reports import SHORT_ID, local_time
from blockhaul.cli.statuses import DAMAGE_FOUND, DONE, FAILED
from blockhaul.cli.units import size_text

_CLOCK_SLACK = 900


def snapshots(arguments: Namespace) -> int:
    damage: list[DamageError] = []
    with connect(arguments) as repository:
        found = repository.snapshots(arguments.name, on_damage=damage.append)
    status = DONE
    if not found:
        say("there are no snapshots" + (f" named {arguments.name}" if arguments.name else ""))
    if arguments.stale is not None:
        newest = {snapshot.name: snapshot for snapshot in found}.values()
        ages = {each: time.time() - each.time.timestamp() for each in newest}
        # Later snapshots are dated after it, so such a time would hide that backups have stopped.
        for each in (each for each, age in ages.items() if age < -_CLOCK_SLACK):
            say(f"warning: {each.name} is dated in the future, so its age is unknown; check clocks")
        found = [each for each, age in ages.items() if not -_CLOCK_SLACK <= age <= arguments.stale]
        found.sort(key=lambda each: each.time)
        status = FAILED if found or (arguments.name and not newest) else DONE
    if arguments.json:
        print_json([snapshot_document(snapshot) for snapshot in found])
    elif found:
        _print_snapshots(found)
    for error in damage:
        say(f"error: a snapshot is not listed, since {error}; run `blockhaul verify`")
    return DAMAGE_FOUND if damage else status


def _print_snapshots(snapshots: Sequence[Snapshot]) -> None:
    rows = [
        [
            s.id[:SHORT_ID],
            local_time(s.time),
            size_text(s.size),
            s.name,
            _members(s),
            ",".join(s.tags),
        ]
        for s in snapshots
    ]
    print_table([["ID", "TIME", "SIZE", "NAME", "MEMBERS", "TAGS"], *rows])


def _members(snapshot: Snapshot) -> str:
    return ",".join(member.name for member in snapshot.members)
