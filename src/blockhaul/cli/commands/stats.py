"""`blockhaul stats`."""

from argparse import Namespace
from dataclasses import asdict

from blockhaul.api import Stats
from blockhaul.cli.connect import connect
from blockhaul.cli.output import print_json, print_table
from blockhaul.cli.reports import SHORT_ID
from blockhaul.cli.statuses import DAMAGE_FOUND, DONE
from blockhaul.runtime.units import counted, size_text


def stats(arguments: Namespace) -> int:
    if arguments.cost or arguments.prices:
        return _with_cost(arguments)
    with connect(arguments) as repository:
        result = repository.stats()
    if arguments.json:
        print_json(asdict(result))
    else:
        _print_stats(result)
    return DONE


def _with_cost(arguments: Namespace) -> int:
    from blockhaul.cli.costs import cost_document, print_cost  # seldom needed

    with connect(arguments) as repository:
        cost = repository.cost(prices=arguments.prices)
        result = repository.stats()
    if arguments.json:
        print_json(asdict(result) | {"cost": cost_document(cost)})
    else:
        _print_stats(result)
        print_cost(cost)
    return DONE if cost.complete else DAMAGE_FOUND


def _print_stats(stats: Stats) -> None:
    kinds = [[f"  {kind}", size_text(size)] for kind, size in stats.bytes_by_kind.items()]
    print_table(
        [
            ["repository", f"{stats.repository[:SHORT_ID]}, format {stats.format_version}"],
            ["block size", size_text(stats.block_size)],
            ["snapshots", f"{stats.snapshots:,} of {counted(stats.names, 'name')}"],
            ["protected", f"{size_text(stats.bytes_protected)} in all snapshots"],
            ["  not zeros", size_text(stats.bytes_data)],
            ["stored", f"{size_text(stats.bytes_stored)} in {counted(stats.objects, 'object')}"],
            *kinds,
        ]
    )
