"""`blockhaul init`."""

from argparse import Namespace

from blockhaul.cli.connect import connect
from blockhaul.cli.output import print_json, print_lines, say
from blockhaul.cli.statuses import DONE


def init(arguments: Namespace) -> int:
    with connect(arguments) as repository:
        location = repository.location
    if arguments.json:
        print_json(
            {"repository": repository.id, "location": location, "block_size": repository.block_size}
        )
    else:
        print_lines(f"created a repository at {location}")
    say("keep the password or key file safe: without it, nothing can be restored")
    return DONE
