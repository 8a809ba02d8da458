"""Adding, listing and removing keys. A repository always keeps one that can read."""

import contextlib
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Literal

from blockhaul.engine.names import check_label
from blockhaul.repository.keyring import Keyring
from blockhaul.repository.keys import (
    KEYS,
    MAX_KEYS,
    REMOVED,
    KeyInfo,
    key_ids,
    read_key,
    try_secret,
    write_key,
)
from blockhaul.repository.repo import Repo
from blockhaul.repository.secrets import Secret
from blockhaul.runtime.errors import (
    BlockhaulError,
    DamageError,
    DeniedError,
    ObjectMissingError,
    StoreError,
    UsageError,
)


@dataclass(frozen=True)
class Key:
    id: str
    kind: Literal["password", "key file", "damaged"]
    current: bool
    """Whether this is the key that opened the repository."""
    write_only: bool = False
    label: str = ""
    host: str = ""
    time: datetime | None = None

    @property
    def can_read(self) -> bool:
        return self.kind != "damaged" and not self.write_only


def list_keys(repo: Repo) -> list[Key]:
    """Oldest first."""
    keys = []
    for key_id in key_ids(repo.store):
        with contextlib.suppress(ObjectMissingError):
            keys.append(_describe(repo, key_id))
    return sorted(keys, key=lambda key: key.time.timestamp() if key.time else 0)


def add_key(repo: Repo, secret: Secret, *, write_only: bool, label: str) -> Key:
    if not write_only:
        repo.keyring.require_reading("add a key that can read")
    if label:
        check_label("a key's label", label)
    _refuse_taken(repo, secret, but=None)
    keyring = repo.keyring.without_reading() if write_only else repo.keyring
    return _store(repo, keyring, secret, label)


def replace_key(repo: Repo, secret: Secret) -> Key:
    """The new key is stored, and read back, before the current one is deleted."""
    _refuse_taken(repo, secret, but=repo.key_id)
    new = _store(repo, repo.keyring, secret, _describe(repo, repo.key_id).label)
    try:
        _remove(repo, repo.key_id)
    except StoreError as error:
        raise StoreError(
            f"the new secret works, but so does the old one until `blockhaul key remove "
            f"{repo.key_id}` succeeds: {error}"
        ) from error
    return replace(new, current=True)


def remove_key(repo: Repo, wanted: str, *, dry_run: bool) -> Key:
    repo.keyring.require_reading("remove keys")
    keys = list_keys(repo)
    fitting = [key for key in keys if wanted and key.id.startswith(wanted.lower())]
    if len(fitting) != 1:
        raise BlockhaulError(
            f"{len(fitting) or 'no'} keys start with '{wanted}'; `blockhaul key list` shows the ids"
        )
    key = fitting[0]
    last = BlockhaulError(f"{key.id} is the last key that can read; add another before removing it")
    if not any(other.can_read for other in keys if other is not key):
        raise last
    if not dry_run:
        stored = repo.store.get(KEYS + key.id)
        deleted = _remove(repo, key.id)
        if not any(other.can_read for other in list_keys(repo)):  # the other went meanwhile
            if deleted:
                repo.write_new(KEYS + key.id, stored)
            else:
                repo.store.delete(KEYS + key.id + REMOVED)
            raise last
    return key


def delete_removed_keys(repo: Repo) -> set[str]:
    """Delete the keys that were removed while locked. Returns the names of those still locked."""
    notes = [found.name for found in repo.store.list(KEYS) if found.name.endswith(REMOVED)]
    if not notes or not any(key.can_read for key in list_keys(repo)):
        return set()
    locked = set()
    for note in notes:
        name = note.removesuffix(REMOVED)
        try:
            repo.read_record(note, bool)  # only a holder of the keyring can have written it
            repo.store.delete(name)
            repo.store.delete(note)
        except DeniedError:
            locked.add(name)
        except (DamageError, ObjectMissingError):
            continue
    return locked


def _remove(repo: Repo, key_id: str) -> bool:
    """False if the key is locked. Then a note takes it out of use, and a later prune deletes it."""
    name = KEYS + key_id
    try:
        repo.store.delete(name)
    except DeniedError:
        held = repo.store.retention(name) if repo.config.object_lock else None
        if held is None or held.until <= repo.store.now():
            raise
        repo.write_record(name + REMOVED, True)
        repo.job.warn(
            f"blockhaul no longer accepts key {key_id}, but its object is locked until "
            f"{datetime.fromtimestamp(held.until):%Y-%m-%d %H:%M}. Until a prune deletes it after "
            "that, its secret and access to the bucket are enough to get at the keyring"
        )
        return False
    return True


def _store(repo: Repo, keyring: Keyring, secret: Secret, label: str) -> Key:
    key = _describe(repo, write_key(repo.store, repo.config.repository, keyring, secret, label))
    if key.kind == "damaged":
        with contextlib.suppress(StoreError):
            repo.store.delete(KEYS + key.id)
        raise DamageError(
            "the new key did not read back as it was written, so the keys are as before; "
            f"check {repo.store.location}"
        )
    return key


def _describe(repo: Repo, key_id: str) -> Key:
    current = key_id == repo.key_id
    try:
        stored = read_key(repo.store, key_id)
        info = repo.sealer.open_record(KEYS + key_id, stored.info, KeyInfo)
    except DamageError:
        return Key(key_id, "damaged", current)
    time = datetime.fromtimestamp(info.time / 1e9, UTC)
    kind: Literal["password", "key file"] = "password" if stored.argon2id else "key file"
    return Key(key_id, kind, current, info.write_only, info.label, info.host, time)


def _refuse_taken(repo: Repo, secret: Secret, but: str | None) -> None:
    """A secret that opened two keys would outlive the removal of one, and could read by chance."""
    others = [key_id for key_id in key_ids(repo.store) if key_id != but]
    if len(others) >= MAX_KEYS:
        raise UsageError(f"a repository may have at most {MAX_KEYS} keys; remove one")
    for key_id in others:
        with contextlib.suppress(DamageError, ObjectMissingError):
            if try_secret(key_id, read_key(repo.store, key_id), repo.config.repository, secret):
                raise UsageError(f"the new secret opens key {key_id} already; choose another")
