"""`blockhaul snapshots`."""

import time
from argparse import Namespace
from collections.abc import Callable, Sequence
from datetime import datetime

from blockhaul.api import DamageError, Snapshot
from blockhaul.cli.connect import connect
from blockhaul.cli.documents import listed_document
from blockhaul.cli.output import print_json, print_table, say
from blockhaul.cli.reports import SHORT_ID, local_time, without_empty_columns
from blockhaul.cli.statuses import DAMAGE_FOUND, DONE, FAILED
from blockhaul.runtime.units import size_text

_CLOCK_SLACK = 900


def snapshots(arguments: Namespace) -> int:
    damage: list[DamageError] = []
    with connect(arguments) as repository:
        found = repository.snapshots(
            arguments.name, forgotten=arguments.forgotten, on_damage=damage.append
        )
    status = DONE
    if not found:
        named = f" named {arguments.name}" if arguments.name else ""
        say(f"there are no {'forgotten ' * arguments.forgotten}snapshots{named}")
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
        print_json([listed_document(snapshot) for snapshot in found])
    elif found:
        _print_snapshots(found)
    for error in damage:
        if arguments.forgotten:  # no one needs it any more
            say(f"warning: {error}; it is forgotten, and is not listed")
        else:
            say(f"error: {error}; it is not listed. Run `blockhaul verify`")
            status = DAMAGE_FOUND
    return status


def _print_snapshots(snapshots: Sequence[Snapshot]) -> None:
    rows = [[cell(snapshot) for cell in _COLUMNS.values()] for snapshot in snapshots]
    print_table(without_empty_columns(list(_COLUMNS), rows))


def _verified(snapshot: Snapshot) -> str:
    if (verified := snapshot.verified) is None:
        return ""
    day = _day(verified.time)
    if verified.damaged:
        return f"{day} DAMAGED"
    data_day = verified.data_time and _day(verified.data_time)
    depth = "data" if data_day == day else "structure" + f", data {data_day}" * bool(data_day)
    return f"{day} {depth}" + " (damage found since)" * verified.suspect


def _protected(snapshot: Snapshot) -> str:
    until = snapshot.protected_until
    return local_time(until) + " (lapsed)" * (until.timestamp() < time.time()) if until else ""


def _day(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d}"


_COLUMNS: dict[str, Callable[[Snapshot], str]] = {
    "ID": lambda s: s.id[:SHORT_ID],
    "TIME": lambda s: local_time(s.time),
    "SIZE": lambda s: size_text(s.size),
    "NAME": lambda s: s.name,
    "MEMBERS": lambda s: ",".join(member.name for member in s.members),
    "TAGS": lambda s: ",".join(s.tags),
    "PINNED": lambda s: "pinned" * s.pinned,
    "FORGOTTEN": lambda s: local_time(s.forgotten) if s.forgotten else "",
    "COPY OF": lambda s: (s.original or "")[:SHORT_ID],
    "VERIFIED": _verified,
    "PROTECTED UNTIL": _protected,
}
