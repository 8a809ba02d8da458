"""One-time tokens, and the spokes that come with them."""

import secrets
from typing import Literal

from msgspec.structs import replace

from blockhaul.fleet.hub import audit, coverage, spokes
from blockhaul.fleet.hub.audit import Caller
from blockhaul.fleet.hub.columns import decode_labels, digest, encoded, moment, new_id, searchable
from blockhaul.fleet.hub.paging import Query
from blockhaul.fleet.hub.quantities import duration
from blockhaul.fleet.hub.refusals import (
    ConflictError,
    InvalidError,
    NotFoundError,
    UnauthorizedError,
)
from blockhaul.fleet.hub.transaction import Row, Transaction
from blockhaul.fleet.protocol import Enrol, Enrolled, Inventory
from blockhaul.fleet.records import Enrolment, Enrolments, NewEnrolments, Page
from blockhaul.fleet.routes import Listing
from blockhaul.runtime.units import counted

_NO_INVENTORY = Inventory("none", kinds=())


def enrol(tx: Transaction, secret: str, asked: Enrol, address: str) -> Enrolled:
    coverage.hold_policies(tx)
    token = tx.one("SELECT * FROM enrolments WHERE digest = ? FOR UPDATE", digest(secret))
    credential = digest(asked.credential)
    holder = tx.one("SELECT * FROM spokes WHERE credential = ?", credential)
    if token and holder and token.spoke == holder.id:
        return Enrolled(holder.id, holder.name)  # the first reply was lost
    if (state := _state(token, tx.now) if token else "unknown") != "open":
        raise UnauthorizedError(f"the one-time token is {state}; ask an admin for a new one")
    name = token.name or asked.name
    spoke = tx.one("SELECT * FROM spokes WHERE name = ? FOR UPDATE", name)
    if holder and not (spoke and spoke.id == holder.id):
        raise ConflictError(f"this machine is enrolled already, as '{holder.name}'")
    if spoke and token.name:
        tx.update("spokes", spoke.id, credential=credential, session=None, state="offline")
        tx.wake(spoke.id)
    elif not _add_spoke(tx, name, credential):
        raise ConflictError(
            f"there is a spoke '{name}'; choose another name, or replace that spoke with a token "
            "that was made for its name"
        )
    spoke = spokes.note_contact(tx, credential)
    if spokes.describe(tx, spoke, given_labels=decode_labels(token.labels) or None):
        coverage.cover_spoke(tx, spoke.id)
    tx.update("enrolments", token.id, spoke=spoke.id)
    audit.record(tx, Caller(name, address, "enrol"), name, f"with the token {token.id}")
    return Enrolled(spoke.id, name)


def create_enrolments(tx: Transaction, caller: Caller, asked: NewEnrolments) -> Enrolments:
    if asked.name and asked.count > 1:
        raise InvalidError("a name is for one spoke; leave it out, or ask for one token")
    expires = tx.now + duration(asked.valid_for, "valid_for", least=1)
    made = {new_id(): f"bh_enrol_{secrets.token_urlsafe(32)}" for _ in range(asked.count)}
    shared = (asked.name, encoded(asked.labels), tx.now, expires)
    tx.run_many(
        """INSERT INTO enrolments (id, digest, search, name, labels, created, expires)
        VALUES (?, ?, ?, ?, ?, ?, ?)""",
        [(each, digest(made[each]), searchable(each, asked.name), *shared) for each in made],
    )
    audit.record(tx, caller, asked.name or counted(asked.count, "token"), encoded(asked))
    rows = tx.all("SELECT * FROM enrolments WHERE id = ANY(?)", list(made))
    return Enrolments([replace(_record(row, tx.now), secret=made[row.id]) for row in rows])


def revoke_enrolment(tx: Transaction, caller: Caller, wanted: str) -> None:
    token = tx.one("SELECT * FROM enrolments WHERE id = ? FOR UPDATE", wanted)
    if token is None:
        raise NotFoundError(f"there is no one-time token '{wanted}'; list them to see their ids")
    if token.spoke:
        raise ConflictError("that token has been used; revoke its spoke instead")
    tx.update("enrolments", wanted, revoked=True)
    audit.record(tx, caller, token.name or wanted)


def list_enrolments(tx: Transaction, asked: Listing) -> Page[Enrolment]:
    return Query("enrolments", asked).page(
        tx,
        "*",
        {"created": float, "id": str},
        lambda rows: [_record(row, tx.now) for row in rows],
        descending=True,
    )


def _add_spoke(tx: Transaction, name: str, credential: str) -> bool:
    spoke = new_id()
    return tx.insert(
        "spokes", id=spoke, name=name, credential=credential, state="online", last_seen=tx.now
    ) and tx.insert(
        "spoke_details",
        id=spoke,
        search="",
        enrolled=tx.now,
        inventory=encoded(_NO_INVENTORY),
        given_labels="{}",
        labels="{}",
        label_lines="",
    )


def _state(token: Row, now: float) -> Literal["open", "used", "expired", "revoked"]:
    if token.spoke:
        return "used"
    return "revoked" if token.revoked else "expired" if token.expires < now else "open"


def _record(row: Row, now: float) -> Enrolment:
    return Enrolment(
        id=row.id,
        name=row.name,
        labels=decode_labels(row.labels),
        created=moment(row.created),
        expires=moment(row.expires),
        state=_state(row, now),
        spoke=row.spoke,
    )
