"""Admins' and viewers' tokens. Only their hashes are stored, and each request checks its own."""

import secrets

from msgspec.structs import replace

from blockhaul.fleet.hub import audit
from blockhaul.fleet.hub.audit import Caller
from blockhaul.fleet.hub.columns import digest, moment, moment_if, new_id, searchable
from blockhaul.fleet.hub.jobs import SCHEDULE
from blockhaul.fleet.hub.paging import Query
from blockhaul.fleet.hub.quantities import duration
from blockhaul.fleet.hub.refusals import ConflictError, NotFoundError, UnauthorizedError
from blockhaul.fleet.hub.transaction import Row, Transaction
from blockhaul.fleet.records import NewToken, Page, Token
from blockhaul.fleet.routes import Listing

_VALID = "revoked IS NULL AND (expires IS NULL OR expires > ?)"
_FROM_FILE = "admin-token-file"
_COMMAND_LINE = Caller("blockhaul hub", "", "create-token")


def authenticate(tx: Transaction, secret: str) -> Row:
    token = tx.one(f"SELECT * FROM tokens WHERE digest = ? AND {_VALID}", digest(secret), tx.now)
    if token is None:
        raise UnauthorizedError("the token is unknown, expired or revoked; ask an admin for one")
    return token


def create_token(tx: Transaction, caller: Caller, asked: NewToken, secret: str = "") -> Token:
    secret, token = secret or f"bh_{asked.role}_{secrets.token_urlsafe(32)}", new_id()
    if asked.name in (SCHEDULE, _COMMAND_LINE.name):
        raise ConflictError(f"'{asked.name}' is what the hub itself acts as; choose another name")
    expires = None
    if asked.valid_for is not None:
        expires = tx.now + duration(asked.valid_for, "valid_for", least=1)
    if not tx.insert(
        "tokens",
        id=token,
        digest=digest(secret),
        name=asked.name,
        search=searchable(asked.name),
        role=asked.role,
        created=tx.now,
        expires=expires,
    ):
        raise ConflictError(f"there is a token '{asked.name}'; revoke it, or choose another name")
    audit.record(tx, caller, asked.name, asked.role)
    return replace(_records(tx.all("SELECT * FROM tokens WHERE id = ?", token))[0], secret=secret)


def revoke_token(tx: Transaction, caller: Caller, wanted: str) -> None:
    tx.lock("tokens")
    token = tx.one("SELECT * FROM tokens WHERE id = ?", wanted) or tx.one(
        "SELECT * FROM tokens WHERE name = ? AND revoked IS NULL", wanted
    )
    if token is None:
        raise NotFoundError(f"there is no token '{wanted}'; list them to see their ids")
    tx.update("tokens", token.id, revoked=token.revoked or tx.now)
    if not tx.one(f"SELECT 1 FROM tokens WHERE role = 'admin' AND {_VALID}", tx.now):
        raise ConflictError("that is the last admin token; make another first")
    audit.record(tx, caller, token.name)


def first_token(tx: Transaction) -> str | None:
    """See to it that a new hub has an admin. Returns the secret, if one was made up."""
    tx.lock("tokens")
    if given := tx.settings.admin_token:
        # One that is known is left as it is, so a restart does not undo a revocation.
        if not tx.one("SELECT 1 FROM tokens WHERE digest = ?", digest(given)):
            older = "UPDATE tokens SET revoked = ? WHERE name = ? AND revoked IS NULL"
            tx.run(older, tx.now, _FROM_FILE)
            create_token(tx, _COMMAND_LINE, NewToken(_FROM_FILE, "admin"), given)
    elif not tx.one("SELECT 1 FROM tokens LIMIT 1"):
        return create_token(tx, _COMMAND_LINE, NewToken("admin", "admin")).secret
    return None


def spare_token(tx: Transaction) -> str | None:
    """For whoever has the database and has lost the tokens."""
    return create_token(tx, _COMMAND_LINE, NewToken(f"admin-{new_id()[:6]}", "admin")).secret


def list_tokens(tx: Transaction, asked: Listing) -> Page[Token]:
    return Query("tokens", asked).page(tx, "*", {"name": str, "id": str}, _records)


def _records(rows: list[Row]) -> list[Token]:
    return [
        Token(
            id=row.id,
            name=row.name,
            role=row.role,
            created=moment(row.created),
            expires=moment_if(row.expires),
            revoked=moment_if(row.revoked),
        )
        for row in rows
    ]
