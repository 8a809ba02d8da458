"""`blockhaul untrack`."""

from argparse import Namespace

from blockhaul.api import open_source
from blockhaul.cli.connect import connect
from blockhaul.cli.output import print_json, print_lines
from blockhaul.cli.statuses import DONE
from blockhaul.cli.stores import named_repository


def untrack(arguments: Namespace) -> int:
    source, dry_run = open_source(arguments.source), arguments.dry_run
    if arguments.all or named_repository(arguments) is None:
        removed = list(source.untrack(None, dry_run=dry_run))
    else:
        with connect(arguments) as repository:
            removed = repository.untrack(source, dry_run=dry_run)
    if arguments.json:
        print_json({"removed": removed, "dry_run": dry_run})
    else:
        lines = [f"{'would remove' if dry_run else 'removed'} {name}" for name in removed]
        print_lines(*lines or ["there is nothing to remove"])
    return DONE
