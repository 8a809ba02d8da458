"""`blockhaul commit`."""

from argparse import Namespace

from blockhaul.cli.commands.backup import backup_document, print_backup
from blockhaul.cli.connect import connect
from blockhaul.cli.output import print_json
from blockhaul.cli.resources import budget_of
from blockhaul.cli.statuses import DONE
from blockhaul.cli.thawing import thawing_of


def commit(arguments: Namespace) -> int:
    budget, thawing = budget_of(arguments), thawing_of(arguments)
    with connect(arguments) as repository:
        result = repository.commit(
            arguments.overlays,
            name=arguments.name,
            tags=arguments.tag,
            compression="auto" if arguments.compression is None else arguments.compression,
            thawing=thawing,
            budget=budget,
        )
    if arguments.json:
        print_json(backup_document(result))
    else:
        print_backup(result)
    return DONE
