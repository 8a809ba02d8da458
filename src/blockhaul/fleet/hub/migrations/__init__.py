"""The schema: one file of SQL for each change, applied in order and in one transaction.

A file that was released never changes. A new one only adds, so that replicas of the last release
keep working while they are replaced.
"""

from importlib import resources

from blockhaul.fleet.hub.engines import SCHEMA
from blockhaul.fleet.hub.transaction import Transaction
from blockhaul.runtime.errors import UsageError


def scripts() -> list[str]:
    files = sorted(resources.files(__name__).iterdir(), key=lambda file: file.name)
    return [file.read_text("utf-8") for file in files if file.name.endswith(".sql")]


def migrate(tx: Transaction, known: list[str]) -> None:
    tx.lock("migrations")
    if tx.is_postgres:
        if (encoding := tx.value("SHOW server_encoding")) != "UTF8":
            raise UsageError(f"the database's encoding is {encoding}; make one with UTF8")
        if not tx.value("SELECT 1 FROM pg_namespace WHERE nspname = ?", SCHEMA):
            tx.run(f"CREATE SCHEMA {SCHEMA}")
    tx.run("CREATE TABLE IF NOT EXISTS migrations (number INTEGER PRIMARY KEY)")
    applied = tx.value("SELECT count(*) FROM migrations")
    if applied > len(known):
        raise UsageError(
            f"the database has version {applied} of the hub's schema, and this blockhaul knows "
            f"only {len(known)}; upgrade it"
        )
    for number, script in enumerate(known[applied:], applied + 1):
        for statement in filter(str.strip, script.split(";\n")):
            tx.run(statement)
        tx.insert("migrations", number=number)
