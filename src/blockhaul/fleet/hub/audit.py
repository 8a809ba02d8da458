"""Who changed what. An entry commits with the change that it describes."""

from typing import NamedTuple

from blockhaul.fleet.hub.columns import moment, searchable
from blockhaul.fleet.hub.paging import Query
from blockhaul.fleet.hub.transaction import Row, Transaction
from blockhaul.fleet.records import AuditEntry, Page
from blockhaul.fleet.routes import AuditQuery
from blockhaul.runtime.text import fitted_text


class Caller(NamedTuple):
    name: str
    address: str
    action: str


def record(
    tx: Transaction, caller: Caller, subject: str, detail: str = "", *, allowed: bool = True
) -> None:
    subject, detail = fitted_text(subject), fitted_text(detail)
    tx.insert(
        "audit",
        time=tx.now,
        actor=caller.name,
        address=caller.address,
        action=caller.action,
        subject=subject,
        detail=detail,
        search=searchable(caller.name, caller.action, subject),
        allowed=allowed,
    )


def list_audit(tx: Transaction, asked: AuditQuery) -> Page[AuditEntry]:
    query = Query("audit", asked).where("actor = ?", asked.actor).where("action = ?", asked.action)
    return query.page(tx, "*", {"id": int}, _records, descending=True, count_all=False)


def _records(rows: list[Row]) -> list[AuditEntry]:
    return [
        AuditEntry(
            id=row.id,
            time=moment(row.time),
            actor=row.actor,
            address=row.address,
            action=row.action,
            subject=row.subject,
            detail=row.detail,
            allowed=bool(row.allowed),
        )
        for row in rows
    ]
