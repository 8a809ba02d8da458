"""The output of `stats --cost`."""

from collections.abc import Sequence
from dataclasses import asdict

from blockhaul.api.costs import THAW_DAYS, Cost
from blockhaul.cli.documents import Document, fields_of, time_document
from blockhaul.cli.output import print_lines, print_table
from blockhaul.cli.reports import SHORT_ID, local_time, without_empty_columns
from blockhaul.runtime.units import counted, size_text


def cost_document(cost: Cost) -> Document:
    return fields_of(cost, "currency month complete prices_source") | {
        "prices_date": cost.prices_date.isoformat(),
        "classes": [asdict(each) for each in cost.classes],
        "snapshots": [
            {"snapshot": each.id, "time": time_document(each.time)}
            | fields_of(each, "name bytes_added bytes_alone month")
            for each in cost.snapshots
        ],
        "backups": [asdict(each) for each in cost.backups],
        "restores": [asdict(each) | {"price": each.price} for each in cost.restores],
    }


def print_cost(cost: Cost) -> None:
    source = f": {cost.prices_source}" * bool(cost.prices_source)
    print_lines("", f"Prices in {cost.currency}, as of {cost.prices_date}{source}")
    _section(
        f"A month of storage: {_money(cost.month)}",
        ["CLASS", "OBJECTS", "STORED", "BILLED", "A MONTH", "MINIMUM PERIOD"],
        [
            [
                each.storage_class,
                f"{each.objects:,}",
                size_text(each.bytes_stored),
                size_text(each.bytes_billed),
                _money(each.month),
                f"{each.minimum_days:g} days; {size_text(each.bytes_young)} is younger, and owes "
                f"{_money(each.committed)} more" * bool(each.minimum_days),
            ]
            for each in cost.classes
        ],
    )
    _section(
        "What each snapshot added, and what it alone holds",
        ["ID", "TIME", "NAME", "ADDED", "ALONE", "A MONTH"],
        [
            [
                each.id[:SHORT_ID],
                local_time(each.time),
                each.name,
                size_text(each.bytes_added),
                size_text(each.bytes_alone),
                _money(each.month),
            ]
            for each in cost.snapshots
        ],
    )
    _print_estimates(cost)


def _print_estimates(cost: Cost) -> None:
    _section(
        "A backup (an estimate)",
        ["NAME", "GOING BY", "ADDS", "REQUESTS", "THEIR PRICE", "THEN A MONTH", "AT LEAST"],
        [
            [
                each.name,
                counted(each.based_on, "incremental") if each.based_on else "its newest snapshot",
                size_text(each.bytes_added),
                f"{each.requests:,}",
                _money(each.price),
                _money(each.month),
                _money(each.committed) if each.committed else "",
            ]
            for each in cost.backups
        ],
    )
    tiers = list(cost.restores[0].thawing) if cost.restores else []
    thawing = [f"THAW {tier.upper()}" for tier in tiers]
    _section(
        "A restore of the newest snapshot (an estimate; egress only if it leaves the provider"
        + f"; one tier of thawing, for {THAW_DAYS} days" * bool(tiers)
        + ")",
        ["NAME", "DOWNLOADS", "REQUESTS", "THEIR PRICE", "RETRIEVAL", *thawing, "EGRESS"],
        [
            [
                each.name,
                size_text(each.bytes_downloaded),
                f"{each.requests:,}",
                _money(each.requests_price),
                _money(each.retrieval) if each.retrieval else "",
                *(_money(each.thawing[tier]) for tier in tiers),
                _money(each.egress),
            ]
            for each in cost.restores
        ],
    )


def _section(title: str, heading: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    if rows:
        print_lines("", title)
        print_table(without_empty_columns(heading, rows))


def _money(amount: float) -> str:
    """Small amounts keep their digits, since they are paid thousands of times."""
    if amount >= 1 or amount == 0:
        return f"{amount:,.2f}"
    if amount < 0.000001:
        return "<0.000001"
    return f"{amount:.4f}" if amount >= 0.001 else f"{amount:.6f}"
