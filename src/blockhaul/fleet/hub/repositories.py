"""Repositories as the whole fleet sees them, and the limit on the jobs that use one at a time."""

from blockhaul.fleet.hub import audit
from blockhaul.fleet.hub.audit import Caller
from blockhaul.fleet.hub.columns import derived_id, encoded, searchable
from blockhaul.fleet.hub.paging import Query
from blockhaul.fleet.hub.refusals import NotFoundError
from blockhaul.fleet.hub.transaction import Row, Transaction
from blockhaul.fleet.protocol import Repository
from blockhaul.fleet.records import Page, RepositoryChange, SharedRepository
from blockhaul.fleet.routes import Listing

_USES = ("repository", "destination")  # a copy takes a place in both
_OF_IT = [f"FROM jobs WHERE {use} = r.id AND finished IS NULL AND state =" for use in _USES]
_RUNNING = "((SELECT count(*) {} 'running') + (SELECT count(*) {} 'running'))".format(*_OF_IT)
_IS_AWAITED = "(EXISTS (SELECT 1 {} 'queued') OR EXISTS (SELECT 1 {} 'queued'))".format(*_OF_IT)
_COLUMNS = f"""r.*, {_RUNNING} AS running,
    (SELECT count(DISTINCT spoke) FROM spoke_repositories WHERE repository = r.id) AS spokes"""


def note_repositories(tx: Transaction, spoke: str, given: tuple[Repository, ...]) -> None:
    ids = {each.name: derived_id("repository", each.location) for each in given}
    known = tx.all("SELECT name, repository FROM spoke_repositories WHERE spoke = ?", spoke)
    if dict(known) == ids:
        return
    for location in sorted({each.location for each in given}):
        repository = derived_id("repository", location)
        tx.insert("repositories", id=repository, location=location, search=searchable(location))
    tx.run("DELETE FROM spoke_repositories WHERE spoke = ?", spoke)
    rows = [(spoke, *each) for each in ids.items()]
    tx.run_many("INSERT INTO spoke_repositories (spoke, name, repository) VALUES (?, ?, ?)", rows)


def full_among(tx: Transaction, repositories: list[str]) -> list[str]:
    """The others stay locked, so they still have room when the transaction commits."""
    limited = "FROM repositories r WHERE id = ANY(?) AND max_jobs IS NOT NULL"
    tx.run(f"SELECT 1 {limited} ORDER BY id FOR UPDATE", repositories)
    return tx.column(f"SELECT id {limited} AND max_jobs <= {_RUNNING}", repositories)


def wake_waiting(tx: Transaction, repositories: list[str]) -> None:
    """For each free place in a limited repository, wake the spokes that have waited longest."""
    for repository, room in tx.all(
        f"""SELECT id, max_jobs - {_RUNNING} AS room FROM repositories r
        WHERE id = ANY(?) AND max_jobs IS NOT NULL AND {_IS_AWAITED}""",
        repositories,
    ):
        for use in _USES if room > 0 else ():
            for spoke in tx.column(
                f"""SELECT spoke FROM jobs j
                WHERE {use} = ? AND finished IS NULL AND state = 'queued' AND not_before <= ?
                    AND (SELECT LEAST(slots, coalesce(max_jobs, slots)) FROM spokes
                        WHERE id = j.spoke AND state = 'online')
                    > (SELECT count(*) FROM jobs WHERE spoke = j.spoke AND state = 'running')
                ORDER BY not_before LIMIT ?""",
                *(repository, tx.now, room * 2),
            ):
                tx.wake(spoke)


def wake_all_waiting(tx: Transaction) -> None:
    """A spoke that was woken may have had no use for its place."""
    wake_waiting(tx, tx.column("SELECT id FROM repositories WHERE max_jobs IS NOT NULL"))


def change_repository(
    tx: Transaction, caller: Caller, wanted: str, change: RepositoryChange
) -> SharedRepository:
    row = tx.one("SELECT * FROM repositories WHERE id = ? OR location = ?", wanted, wanted)
    if row is None:
        raise NotFoundError(f"no spoke has the repository '{wanted}'; list the repositories")
    tx.update("repositories", row.id, max_jobs=change.max_jobs)
    for use in _USES:
        waiting = (
            f"SELECT spoke FROM jobs WHERE {use} = ? AND finished IS NULL AND state = 'queued'"
        )
        for spoke in tx.column(waiting, row.id):
            tx.wake(spoke)
    audit.record(tx, caller, row.location, encoded(change))
    return _records(tx.all(f"SELECT {_COLUMNS} FROM repositories r WHERE id = ?", row.id))[0]


def list_repositories(tx: Transaction, asked: Listing) -> Page[SharedRepository]:
    def records(rows: list[Row]) -> list[SharedRepository]:
        statement = f"SELECT {_COLUMNS} FROM repositories r WHERE id = ANY(?) ORDER BY location"
        return _records(tx.all(statement, [row.id for row in rows]))

    return Query("repositories", asked).page(tx, "id, location", {"location": str}, records)


def _records(rows: list[Row]) -> list[SharedRepository]:
    return [
        SharedRepository(
            id=row.id,
            location=row.location,
            spokes=row.spokes,
            running=row.running,
            max_jobs=row.max_jobs,
        )
        for row in rows
    ]
