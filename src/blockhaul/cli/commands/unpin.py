"""`blockhaul unpin`."""

from argparse import Namespace

from blockhaul.cli.connect import connect
from blockhaul.cli.marks import report_marks
from blockhaul.cli.statuses import DONE


def unpin(arguments: Namespace) -> int:
    with connect(arguments) as repository:
        marked = repository.unpin(arguments.snapshots)
    report_marks(arguments, marked, "unpinned", "is not pinned")
    return DONE
