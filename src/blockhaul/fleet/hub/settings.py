"""How one replica is set up."""

import secrets
from dataclasses import dataclass, field
from pathlib import Path

from blockhaul.fleet.address import DEFAULT_PORT


@dataclass(frozen=True)
class Settings:
    data: Path
    """The directory of the SQLite database. It is not used with `database`."""
    database: str | None = None
    """A PostgreSQL URL, without a password."""
    database_password: str | None = field(default=None, repr=False)
    listen: tuple[str, int] = ("127.0.0.1", DEFAULT_PORT)
    tls: tuple[Path, Path] | None = None
    """The certificate and its key."""
    admin_token: str | None = field(default=None, repr=False)
    webhook: str | None = field(default=None, repr=False)
    lost_after: float = 300
    """A spoke that is silent this long is offline, and its running attempts have failed."""
    dead_after: float = 15
    """A replica that is silent this long loses its locks and its workflows."""
    keep_history: float = 90 * 86400
    replica: str = field(default_factory=lambda: f"blockhaul-hub-{secrets.token_hex(6)}")
    """Its name to the other replicas, and to PostgreSQL."""
