"""Spokes: whether each is there, and what an admin can do to one."""

import msgspec

from blockhaul.fleet.hub import attempts, audit, coverage, problems
from blockhaul.fleet.hub.audit import Caller
from blockhaul.fleet.hub.columns import (
    decode_labels,
    derived_id,
    encoded,
    label_lines,
    moment,
    searchable,
)
from blockhaul.fleet.hub.lookup import find_spoke, lock_spoke, unknown_spoke
from blockhaul.fleet.hub.paging import Query
from blockhaul.fleet.hub.problems import Subject
from blockhaul.fleet.hub.refusals import SupersededError
from blockhaul.fleet.hub.transaction import Row, Transaction
from blockhaul.fleet.protocol import Inventory
from blockhaul.fleet.records import Page, Spoke, SpokeChange
from blockhaul.fleet.routes import SpokeQuery
from blockhaul.runtime.units import duration_text

_BATCH = 100
_TABLES = "spokes JOIN spoke_details USING (id)"
_COLUMNS = """*, (SELECT count(*) FROM volumes WHERE spoke = spokes.id AND gone IS NULL) AS volumes,
    (SELECT count(*) FROM problems WHERE spoke = spokes.id) AS problems,
    (SELECT count(*) FROM jobs WHERE spoke = spokes.id AND state = 'running') AS running,
    (SELECT count(*) FROM jobs WHERE spoke = spokes.id AND state = 'queued') AS queued"""

decode_inventory = msgspec.json.Decoder(Inventory).decode


def authenticate(tx: Transaction, credential: str) -> None:
    if not tx.one("SELECT 1 FROM spokes WHERE credential = ?", credential):
        raise unknown_spoke()


def note_contact(tx: Transaction, credential: str) -> Row:
    """Authenticates the spoke, and locks it."""
    statement = "UPDATE spokes SET last_seen = ? WHERE credential = ? RETURNING *"
    if not (spoke := tx.one(statement, tx.now, credential)):
        raise unknown_spoke()
    if spoke.state == "offline":
        tx.update("spokes", spoke.id, state="online")
        problems.clear(tx, derived_id("offline", spoke.id))
    return spoke


def check_session(spoke: Row, session: str) -> None:
    if session == spoke.displaced_session:
        raise SupersededError(
            "another process has started with this spoke's credential; if the machine was "
            "cloned, enrol the clone as a spoke of its own"
        )


def note_silence(tx: Transaction) -> bool:
    """Fail the attempts of silent spokes, to free their places. True if there may be more."""
    silent = tx.all(
        f"""SELECT * FROM spokes WHERE state = 'online' AND last_seen < ?
        LIMIT {_BATCH} FOR UPDATE SKIP LOCKED""",
        tx.now - tx.settings.lost_after,
    )
    text = f"the spoke has been silent for more than {duration_text(tx.settings.lost_after)}"
    for spoke in silent:
        tx.update("spokes", spoke.id, state="offline")
        problem, about = derived_id("offline", spoke.id), Subject(spoke.id, spoke.name)
        problems.note(tx, problem, "offline", about, text, spoke.last_seen)
        for job in tx.all("SELECT * FROM jobs WHERE spoke = ? AND state = 'running'", spoke.id):
            attempts.fail_attempt(tx, job, "silence", text)
    return len(silent) == _BATCH


def describe(
    tx: Transaction,
    spoke: Row,
    inventory: Inventory | None = None,
    given_labels: dict[str, str] | None = None,
) -> bool:
    """Store what the spoke, or an admin, says of it. Returns whether its labels changed."""
    old = tx.one("SELECT * FROM spoke_details WHERE id = ?", spoke.id)
    inventory = inventory or decode_inventory(old.inventory)
    given_labels = decode_labels(old.given_labels) if given_labels is None else given_labels
    labels = inventory.labels | given_labels
    tx.update(
        "spoke_details",
        spoke.id,
        search=searchable(spoke.name, inventory.host),
        inventory=encoded(inventory),
        given_labels=encoded(given_labels),
        labels=encoded(labels),
        label_lines=label_lines(labels),
    )
    return bool(encoded(labels) != old.labels)


def change_spoke(tx: Transaction, caller: Caller, wanted: str, change: SpokeChange) -> Spoke:
    coverage.hold_policies(tx)
    spoke = lock_spoke(tx, find_spoke(tx, wanted).id)
    if change.labels is not msgspec.UNSET and describe(tx, spoke, given_labels=change.labels):
        coverage.cover_spoke(tx, spoke.id)
    if change.max_jobs is not msgspec.UNSET:
        tx.update("spokes", spoke.id, max_jobs=change.max_jobs)
        tx.wake(spoke.id)
    audit.record(tx, caller, spoke.name, encoded(change))
    return get_spoke(tx, spoke.id)


def revoke_spoke(tx: Transaction, caller: Caller, wanted: str) -> None:
    """Its volumes and their history stay, so that another spoke can restore them."""
    coverage.hold_policies(tx)
    spoke = lock_spoke(tx, find_spoke(tx, wanted).id)
    tx.update("spokes", spoke.id, state="revoked", credential=None, session=None)
    active = "SELECT * FROM jobs WHERE spoke = ? AND state IN ('queued', 'running')"
    for job in tx.all(active, spoke.id):
        attempts.end(tx, job, "cancelled", cancelling=True, error="the spoke was revoked")
    tx.run(
        "UPDATE volumes SET gone = ?, state = 'gone' WHERE spoke = ? AND gone IS NULL",
        *(tx.now, spoke.id),
    )
    coverage.cover_spoke(tx, spoke.id)
    ended = tx.column("SELECT id FROM problems WHERE spoke = ? AND kind <> 'damaged'", spoke.id)
    problems.refresh_states(tx, problems.clear(tx, *ended))
    tx.wake(spoke.id)
    audit.record(tx, caller, spoke.name)


def get_spoke(tx: Transaction, wanted: str) -> Spoke:
    return _records(tx, [find_spoke(tx, wanted)])[0]


def list_spokes(tx: Transaction, asked: SpokeQuery) -> Page[Spoke]:
    query = Query(_TABLES, asked).where("state = ?", asked.state).labelled(asked.label)
    return query.page(tx, "id, name", {"name": str}, lambda rows: _records(tx, rows))


def _records(tx: Transaction, found: list[Row]) -> list[Spoke]:
    statement = f"SELECT {_COLUMNS} FROM {_TABLES} WHERE id = ANY(?) ORDER BY name"
    return [_record(row) for row in tx.all(statement, [each.id for each in found])]


def _record(row: Row) -> Spoke:
    inventory = decode_inventory(row.inventory)
    return Spoke(
        id=row.id,
        name=row.name,
        state=row.state,
        labels=decode_labels(row.labels),
        version=inventory.version,
        host=inventory.host,
        enrolled=moment(row.enrolled),
        last_seen=moment(row.last_seen),
        slots=row.slots,
        max_jobs=row.max_jobs,
        volumes=row.volumes,
        problems=row.problems,
        running=row.running,
        queued=row.queued,
        repositories=list(inventory.repositories),
        kinds=list(inventory.kinds),
        targets=list(inventory.targets),
        commands=list(inventory.commands),
    )
