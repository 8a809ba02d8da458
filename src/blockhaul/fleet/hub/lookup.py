"""Finding the rows that a request names."""

from blockhaul.fleet.hub.refusals import NotFoundError, UnauthorizedError
from blockhaul.fleet.hub.transaction import Row, Transaction


def find_spoke(tx: Transaction, wanted: str) -> Row:
    """An id goes before a name, so no spoke can pass for another by its choice of name."""
    spoke = tx.one("SELECT * FROM spokes WHERE id = ?", wanted)
    if not (spoke := spoke or tx.one("SELECT * FROM spokes WHERE name = ?", wanted)):
        raise NotFoundError(f"there is no spoke '{wanted}'; list the spokes")
    return spoke


def spoke_id(tx: Transaction, wanted: str | None) -> str | None:
    return None if wanted is None else find_spoke(tx, wanted).id


def lock_spoke(tx: Transaction, spoke: str) -> Row:
    """Whoever changes a spoke's jobs, or its volumes, holds this."""
    return tx.one("SELECT * FROM spokes WHERE id = ? FOR UPDATE", spoke)


def lock_job(tx: Transaction, job: str) -> Row:
    """Its row, or None."""
    tx.run("SELECT 1 FROM spokes WHERE id = (SELECT spoke FROM jobs WHERE id = ?) FOR UPDATE", job)
    return tx.one("SELECT * FROM jobs WHERE id = ?", job)


def unknown_spoke() -> UnauthorizedError:
    return UnauthorizedError("the hub does not know this spoke, or has revoked it; enrol it again")


def repository_id(tx: Transaction, spoke: str, name: str) -> str | None:
    statement = "SELECT repository FROM spoke_repositories WHERE spoke = ? AND name = ?"
    repository: str | None = tx.value(statement, spoke, name)
    return repository


def repository_name(tx: Transaction, spoke: str, repository: str | None, usual: str) -> str:
    """What this spoke calls a repository that another calls `usual`."""
    statement = "SELECT name FROM spoke_repositories WHERE spoke = ? AND repository = ?"
    names: list[str] = tx.column(statement, spoke, repository)
    return usual if usual in names or not names else min(names)
