"""`blockhaul pin`."""

from argparse import Namespace

from blockhaul.cli.connect import connect
from blockhaul.cli.marks import report_marks
from blockhaul.cli.statuses import DONE


def pin(arguments: Namespace) -> int:
    with connect(arguments) as repository:
        marked = repository.pin(arguments.snapshots)
    report_marks(arguments, marked, "pinned", "was pinned already")
    return DONE
