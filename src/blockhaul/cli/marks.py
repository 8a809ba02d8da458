"""The output of `forget ID`, `forget --undo`, `pin` and `unpin`."""

from argparse import Namespace
from collections.abc import Sequence

from blockhaul.api import Marked
from blockhaul.cli.documents import fields_of, time_document
from blockhaul.cli.output import print_json, print_lines
from blockhaul.cli.reports import SHORT_ID, local_time


def report_marks(arguments: Namespace, marked: Sequence[Marked], done: str, same: str) -> None:
    """`done` goes before a snapshot that changed, and `same` after one that did not."""
    if arguments.json:
        snapshots = [
            {"snapshot": each.id, "time": time_document(each.time)}
            | fields_of(each, "name state changed")
            for each in marked
        ]
        print_json({"snapshots": snapshots, "dry_run": getattr(arguments, "dry_run", False)})
        return
    for each in marked:
        snapshot = f"{each.id[:SHORT_ID]} ({each.name or 'unreadable'}, {local_time(each.time)})"
        print_lines(f"{done} {snapshot}" if each.changed else f"{snapshot} {same}")
