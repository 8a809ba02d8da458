"""How values are spelled in the database's columns."""

import hashlib
import secrets
from collections.abc import Mapping
from datetime import UTC, datetime

import msgspec

decode_labels = msgspec.json.Decoder(dict[str, str]).decode


def new_id() -> str:
    return secrets.token_hex(10)


def derived_id(*parts: object) -> str:
    """The same on every replica, so that making a row twice makes one."""
    return hashlib.sha256(msgspec.json.encode(parts)).hexdigest()[:24]


def digest(secret: str) -> str:
    """Secrets are random and long, so a quick hash will do."""
    return hashlib.sha256(secret.encode(errors="surrogateescape")).hexdigest()


def encoded(value: object) -> str:
    return msgspec.json.encode(value, order="deterministic").decode()


def searchable(*texts: str | None) -> str:
    return "\n".join(text for text in texts if text).casefold()


def label_lines(labels: Mapping[str, str]) -> str:
    return "".join(label_line(f"{key}={value}") for key, value in sorted(labels.items()))


def label_line(label: str) -> str:
    return f"\n{encoded(label)}\n"


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def moment_if(seconds: float | None) -> datetime | None:
    return None if seconds is None else moment(seconds)
