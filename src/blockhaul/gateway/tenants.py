"""The tenants' file. One that is wrong in any way is refused whole."""

import math
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

from blockhaul.gateway.targets import fault_of
from blockhaul.runtime.errors import UsageError
from blockhaul.runtime.settings_file import Table, read_toml, read_word, shaped
from blockhaul.runtime.text import path_text
from blockhaul.runtime.units import parse_rate, parse_size
from blockhaul.runtime.watched import File, WillRead

Role = Literal["append-only", "read", "maintain"]

_ROLES: dict[str, Role] = {role: role for role in get_args(Role)}
_WORD = re.compile(r"[A-Za-z0-9][A-Za-z0-9._@-]{0,127}")
_SECRET = re.compile(r"[!-~]{16,256}")
_MOST_MIB = 16


@dataclass(frozen=True)
class Tenant:
    name: str
    access_key: str
    secret_key: str = field(repr=False)
    prefix: str  # empty, or ending in a slash
    role: Role
    quota: int | None = None
    rate: float = math.inf


class Tenants:
    def __init__(self, tenants: Iterable[Tenant]) -> None:
        self.by_access_key: dict[str, Tenant] = {}
        spellings: dict[str, Tenant] = {}
        for tenant in tenants:
            if (other := self.by_access_key.setdefault(tenant.access_key, tenant)) is not tenant:
                raise UsageError(f"{other.name} and {tenant.name} have the same access-key")
            other = spellings.setdefault(tenant.prefix.casefold(), tenant)
            if other.prefix != tenant.prefix:  # one directory, on some filesystems
                raise UsageError(
                    f"the prefixes of {other.name} and {tenant.name} differ only in letter case"
                )
        every = self.by_access_key.values()
        self.limited_prefixes = {tenant.prefix for tenant in every if tenant.quota is not None}


class _Entry(Table, frozen=True):
    access_key: str
    prefix: str
    role: str
    secret_key: str | None = None
    secret_key_file: str | None = None
    quota: str = "off"
    rate: str = "off"


class _File(Table, frozen=True):
    tenants: dict[str, Any]


def read_tenants(path: File, will_read: WillRead = lambda path: None) -> Tenants:
    """`will_read` is told of each file beforehand."""
    will_read(path)
    document, _ = read_toml(path, _MOST_MIB)
    try:
        entries = shaped(document, _File).tenants.items()
        return Tenants(_tenant(name, entry, Path(path), will_read) for name, entry in entries)
    except UsageError as error:
        raise UsageError(f"{path_text(path)}: {error}; correct that") from None


def _tenant(name: str, table: object, path: Path, will_read: WillRead) -> Tenant:
    if not _WORD.fullmatch(name):
        raise UsageError(f"the name {name!r:.80} is not up to 128 letters, digits and . _ @ -")
    entry = shaped(table, _Entry, f"tenants.{name}")
    try:
        if not _WORD.fullmatch(entry.access_key):
            raise UsageError("access-key is not up to 128 letters, digits and . _ @ -")
        if (role := _ROLES.get(entry.role.lower())) is None:
            raise UsageError(f"role is not one of {', '.join(_ROLES)}")
        prefix = entry.prefix.removesuffix("/")
        if entry.prefix and (fault := fault_of(prefix)):
            raise UsageError(f"prefix {fault}")
        secret = _secret(entry, path, will_read)
        quota = None if entry.quota.lower() == "off" else parse_size(entry.quota)
        rate = parse_rate(entry.rate)
    except UsageError as error:
        raise UsageError(f"at tenants.{name}, {error}") from None
    return Tenant(name, entry.access_key, secret, prefix and prefix + "/", role, quota, rate)


def _secret(entry: _Entry, path: Path, will_read: WillRead) -> str:
    if (entry.secret_key is None) == (entry.secret_key_file is None):
        raise UsageError("give either secret-key or secret-key-file")
    secret = entry.secret_key or ""
    if entry.secret_key_file is not None:
        if not entry.secret_key_file.isprintable():
            raise UsageError("secret-key-file holds a control character")
        will_read(source := path.parent / os.path.expanduser(entry.secret_key_file))
        secret = read_word(source, "secret key")
    if not _SECRET.fullmatch(secret):
        raise UsageError("the secret key is not 16 to 256 ASCII characters with no spaces")
    return secret
