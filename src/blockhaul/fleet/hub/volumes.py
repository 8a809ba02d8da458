"""Reading volumes back."""

from collections import defaultdict

from blockhaul.fleet.hub.columns import decode_labels, moment_if
from blockhaul.fleet.hub.lookup import spoke_id
from blockhaul.fleet.hub.paging import Query
from blockhaul.fleet.hub.plans import find_plan
from blockhaul.fleet.hub.problems import OF_VOLUME
from blockhaul.fleet.hub.refusals import NotFoundError
from blockhaul.fleet.hub.transaction import Row, Transaction
from blockhaul.fleet.records import (
    Page,
    Volume,
)
from blockhaul.fleet.routes import VolumeQuery

_COLUMNS = f"""*, (SELECT name FROM spokes WHERE id = volumes.spoke) AS spoke_name,
    (SELECT message {OF_VOLUME}) AS error"""


def find_volume(tx: Transaction, wanted: str) -> Row:
    if not (row := tx.one(f"SELECT {_COLUMNS} FROM volumes WHERE id = ?", wanted)):
        raise NotFoundError(f"there is no volume '{wanted}'; list the volumes to see their ids")
    return row


def get_volume(tx: Transaction, wanted: str) -> Volume:
    return _records(tx, [find_volume(tx, wanted)])[0]


def list_volumes(tx: Transaction, asked: VolumeQuery) -> Page[Volume]:
    query = Query("volumes", asked).where("state = ?", asked.state).labelled(asked.label)
    query.where("spoke = ?", spoke_id(tx, asked.spoke))
    if asked.policy:
        policy = find_plan(tx, asked.policy).name
        query.where("id IN (SELECT volume FROM coverage WHERE policy = ?)", policy)
    return query.page(tx, _COLUMNS, {"sort_key": str, "id": str}, lambda rows: _records(tx, rows))


def _records(tx: Transaction, rows: list[Row]) -> list[Volume]:
    chosen = defaultdict(list)
    statement = "SELECT * FROM coverage WHERE volume = ANY(?) ORDER BY policy"
    for each in tx.all(statement, [row.id for row in rows]):
        chosen[each.volume].append(each)
    return [
        Volume(
            id=row.id,
            spoke=row.spoke,
            spoke_name=row.spoke_name,
            source=row.source,
            name=row.name,
            kind=row.kind,
            size=row.size,
            labels=decode_labels(row.labels),
            state=row.state,
            policies=[each.policy for each in chosen[row.id]],
            objective=min(
                (each.objective for each in chosen[row.id] if each.objective), default=None
            ),
            last_backup=moment_if(row.last_backup),
            last_snapshot=row.last_snapshot,
            last_repository=row.last_repository,
            last_drill=moment_if(row.last_drill),
            error=row.error,
        )
        for row in rows
    ]
