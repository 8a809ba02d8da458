"""Dropping what is old, a batch at a time, so that the database does not grow without bound."""

from blockhaul.fleet.hub.transaction import Transaction

_BATCH = 500
_DAY = 86400
_AUDIT_AT_LEAST = 365 * _DAY
_HAS_NO_PROBLEM = "NOT EXISTS (SELECT 1 FROM problems p WHERE p.{} = t.id)"


def drop_old(tx: Transaction) -> bool:
    """True if there may be more. What a problem still points to stays."""
    old = tx.now - tx.settings.keep_history
    dropped = [
        _drop(
            tx, "jobs", "finished < ? AND id NOT IN (SELECT coalesce(job, '') FROM problems)", old
        ),
        _drop(tx, "problems", "kind = 'vanished' AND since < ?", old),
        _drop(tx, "volumes", f"gone < ? AND {_HAS_NO_PROBLEM.format('volume')}", old),
        _drop(
            tx,
            "spokes",
            f"""state = 'revoked' AND last_seen < ? AND {_HAS_NO_PROBLEM.format("spoke")}
            AND NOT EXISTS (SELECT 1 FROM volumes WHERE spoke = t.id)""",
            old,
        ),
        _drop(
            tx,
            "repositories",
            """max_jobs IS NULL
            AND NOT EXISTS (SELECT 1 FROM spoke_repositories WHERE repository = t.id)""",
        ),
        _drop(tx, "enrolments", "expires < ?", old),
        _drop(tx, "tokens", "coalesce(revoked, expires) < ? AND name <> 'admin-token-file'", old),
        _drop(tx, "audit", "time < ?", min(old, tx.now - _AUDIT_AT_LEAST)),
        _drop(tx, "replicas", "seen < ?", tx.now - 7 * _DAY),
    ]
    return _BATCH in dropped


def _drop(tx: Transaction, table: str, condition: str, *values: object) -> int:
    chosen = f"SELECT id FROM {table} t WHERE {condition} LIMIT {_BATCH} FOR UPDATE SKIP LOCKED"
    return tx.run(f"DELETE FROM {table} WHERE id IN ({chosen})", *values)
