"""`blockhaul repositories`."""

from argparse import Namespace

from blockhaul.api import NoRepositoryError, find_repositories
from blockhaul.cli.output import print_json, print_lines
from blockhaul.cli.progress import Reporter
from blockhaul.cli.statuses import DONE
from blockhaul.cli.stores import patience


def repositories(arguments: Namespace) -> int:
    with Reporter(quiet=True) as reporter:
        found = find_repositories(
            arguments.location, as_of=arguments.as_of, observer=reporter, **patience(arguments)
        )
    if not found:
        raise NoRepositoryError(
            f"there is no repository at or below {arguments.location}; check the location, and if "
            "they were deleted from a bucket that keeps versions, give --as-of a time before that"
        )
    if arguments.json:
        print_json([{"location": location} for location in found])
    else:
        print_lines(*found)
    return DONE
